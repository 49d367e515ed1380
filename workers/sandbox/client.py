"""A worker's handles on its fork server, and on each sandbox."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from opforge.errors import OpforgeError
from opforge.specs import Limits
from opforge.targets import Ability
from workers.pipelines.messages import MAX_MESSAGE_BYTES
from workers.sandbox.scratch import Scratch

# What Python and the libraries need. The service's own settings hold credentials.
INHERITED: tuple[str, ...] = ("PATH", "PYTHON", "LD_LIBRARY_PATH", "LANG", "LC_", "TMPDIR", "OPENBLAS_")
# What chooses a GPU and its driver.
INHERITED += ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OCL_ICD_", "ROCR_VISIBLE_DEVICES", "RUSTICL_ENABLE")


class ForkServer:
    """Threads may share it. The folder that holds `zig_cache` is the data folder, which its children cannot read."""

    def __init__(self, zig_cache: Path, limits: Limits) -> None:
        self._command = [sys.executable, "-P", "-m", "workers.sandbox.server", str(zig_cache), limits.model_dump_json()]
        self._lock = threading.RLock()
        self._start()

    def _start(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
        environment["OPENBLAS_NUM_THREADS"] = "1"  # Threads do not survive a fork.
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(self._command, stdin=theirs.fileno(), stdout=2, env=environment)
        if not (message := self._control.recv(MAX_MESSAGE_BYTES)):
            self.close()
            raise RuntimeError("the fork server did not start; its log above has the cause")
        greeting = json.loads(message)
        self.toolchain: str = greeting["toolchain"]
        # The richest target that this machine runs.
        self.host_target: str = greeting["host_target"]
        # A sentence for each protection that this kernel lacks.
        self.missing_protections: list[str] = greeting["missing_protections"]
        self.hides_files: bool = greeting["hides_files"]
        self.targets = {name: Ability(**each) for name, each in greeting["targets"].items()}

    def ensure_running(self) -> None:
        with self._lock:
            if self._process.poll() is not None:
                self.close()
                self._start()

    def fork_monitor(self) -> socket.socket:
        """Its socket, which is found closed if the server has just died."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with self._lock, theirs, suppress(ConnectionError):
            self.ensure_running()
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        """Its monitors and their children end with it."""
        self._control.close()
        self._process.wait()


class Sandbox:
    """Runs one child at a time. It keeps its monitor from one to the next, so that a build waits for one fork only."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._monitor: socket.socket | None = None

    @property
    def is_alive(self) -> bool:
        """Whether it has a monitor, with no ending to report."""
        return self._monitor is not None and not select.select([self._monitor], [], [], 0)[0]

    def start(self, scratch: Scratch) -> None:
        self._start_child(scratch, [])

    def _start_child(self, scratch: Scratch, pipes: list[int]) -> None:
        if not (self._monitor and self.is_alive):
            self.abort()
            self._monitor = self._server.fork_monitor()
        self._scratch = scratch
        with suppress(ConnectionError):  # The wait then finds the monitor dead.
            socket.send_fds(self._monitor, [os.fsencode(scratch.folder)], pipes)

    def wait(self, seconds: float) -> int | None:
        """The build's exit status, negative for a signal; None while it runs."""
        assert self._monitor is not None
        if not select.select([self._monitor], [], [], seconds)[0]:
            return None
        if (status := _read_status(self._monitor)) is None:
            return -signal.SIGKILL
        # Here and not in the monitor, whose memory the next build inherits.
        try:
            self._scratch.check_result()
        except OpforgeError as error:
            self._scratch.replace_with_failure(error)
        return status

    def abort(self) -> int:
        """End the monitor. It gives the child's exit status, once none of that child's processes is left."""
        monitor, self._monitor, status = self._monitor, None, None
        if monitor:
            with monitor:
                monitor.shutdown(socket.SHUT_WR)
                status = _read_status(monitor)
        return -signal.SIGKILL if status is None else status


def _read_status(monitor: socket.socket) -> int | None:
    """None if the monitor has ended."""
    with suppress(ConnectionError, ValueError):
        return int(monitor.recv(MAX_MESSAGE_BYTES))
    return None
