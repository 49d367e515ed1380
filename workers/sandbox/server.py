"""The fork server. It loads everything once, and then forks a monitor for each sandbox that its worker opens.

Its standard input is a socket. It says there what it can do, and each message that comes back holds a monitor's socket.
"""

import gc
import json
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from opforge.plugin import Accelerator
from opforge.specs import Limits
from ops.plugins import host_target
from workers.build import Builder
from workers.cores import available_cores
from workers.processes import fork
from workers.sandbox.child import Child
from workers.sandbox.confinement import Confinement
from workers.sandbox.devices import probe_devices
from workers.sandbox.monitor import serve_requests
from workers.sandbox.pipeline_child import serve_pipeline
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import Allowance
from workers.sandbox.zig_cache import lend_cache
from workers.toolchain import toolchain_hash
from workers.verification.abilities import abilities


def _warmed_up(zig_cache: Path, limits: Limits) -> Child:
    builder, allowance = Builder(zig_cache.resolve(), limits), Allowance.of(limits)
    child = Child(builder, zig_cache.resolve(), allowance, Confinement(zig_cache.parent, allowance))
    with tempfile.TemporaryDirectory() as folder:
        lend_cache(builder, child.zig_caches, host_target(builder.registry), Path(folder))
        builder.warm_up()
    for device in builder.registry.devices.values():
        if isinstance(device, Accelerator):
            probe_devices(builder.registry, device, device.targets, child.confinement)
    available_cores()
    return child


def main(zig_cache: str, limits: str) -> None:
    control = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    child = _warmed_up(Path(zig_cache), Limits.model_validate_json(limits))
    greeting = {
        "toolchain": toolchain_hash(),
        "host_target": host_target(child.builder.registry),
        "missing_protections": child.confinement.missing_protections(),
        "hides_files": child.confinement.hides_files,
        "targets": {name: vars(each) for name, each in abilities(child.builder.registry).items()},
    }

    def work(scratch: Scratch, pipes: list[int]) -> None:
        """Only a pipeline's child talks to the worker."""
        if pipes:
            serve_pipeline(child, scratch, *pipes)
        else:
            child.build(scratch)

    def monitor(descriptor: int) -> None:
        control.close()
        serve_requests(socket.socket(fileno=descriptor), work, child.allowance)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the monitors.
    gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
    with suppress(ConnectionError):
        control.send(json.dumps(greeting).encode())
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            fork(partial(monitor, *descriptors))
            os.close(*descriptors)


if __name__ == "__main__":
    main(*sys.argv[1:])
