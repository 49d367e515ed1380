"""The warm server. It reads a scratch folder's path from each line, forks a build there, and prints how it ended.

Any line during a build stops that build. The end of the input stops the build and the server.
"""

import gc
import json
import os
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from opforge.plugin import Accelerator
from opforge.specs import Limits
from ops.plugins import host_target
from workers.build import Builder
from workers.sandbox.child import Child
from workers.sandbox.confinement import Confinement
from workers.sandbox.devices import probe_devices
from workers.sandbox.forking import adopt_orphans, run_watched
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import Allowance
from workers.sandbox.zig_cache import lend_cache
from workers.toolchain import toolchain_hash
from workers.verification.abilities import abilities


def main(zig_cache: str, limits: str) -> None:
    # What a plugin prints must not be taken for a reply.
    orders, replies = os.fdopen(0, "rb", buffering=0), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    adopt_orphans()
    zig_caches = Path(zig_cache).resolve()
    builder = Builder(zig_caches, Limits.model_validate_json(limits))
    with tempfile.TemporaryDirectory() as folder:
        lend_cache(builder, zig_caches, host_target(builder.registry), Path(folder))
        builder.warm_up()
    allowance = Allowance.of(builder.limits)
    child = Child(builder, zig_caches, allowance, Confinement(Path(zig_cache).parent, allowance))
    for device in builder.registry.devices.values():
        if isinstance(device, Accelerator):
            probe_devices(builder.registry, device, device.targets, child.confinement)
    gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
    with suppress(BrokenPipeError):
        greeting = {
            "toolchain": toolchain_hash(),
            "missing_protections": child.confinement.missing_protections(),
            "hides_files": child.confinement.hides_files,
            "targets": {name: vars(each) for name, each in abilities(builder.registry).items()},
        }
        replies.write(f"{json.dumps(greeting)}\n".encode())
        for line in orders:
            if line.strip():
                scratch = Scratch(Path(json.loads(line)))
                status = run_watched(partial(child.run, scratch), scratch, allowance, orders.fileno(), replies.fileno())
                replies.write(f"{status}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
