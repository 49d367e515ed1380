"""A worker's handle on its warm server."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from opforge.errors import OpforgeError
from opforge.specs import Limits
from opforge.targets import Ability
from workers.sandbox.scratch import Scratch

# What Python and the libraries need. The service's own settings hold credentials.
INHERITED: tuple[str, ...] = ("PATH", "PYTHON", "LD_LIBRARY_PATH", "LANG", "LC_", "TMPDIR", "OPENBLAS_")
# What chooses a GPU and its driver.
INHERITED += ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OCL_ICD_", "ROCR_VISIBLE_DEVICES", "RUSTICL_ENABLE")


def server_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
    environment["OPENBLAS_NUM_THREADS"] = "1"  # Threads do not survive a fork.
    return environment


class Sandbox:
    """Runs one build at a time. The folder that holds `zig_cache` is the data folder, which builds cannot read."""

    def __init__(self, zig_cache: Path, limits: Limits) -> None:
        self._command = [sys.executable, "-P", "-m", "workers.sandbox.server", str(zig_cache), limits.model_dump_json()]
        self._start_server()

    def _start_server(self) -> None:
        self._server = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=server_environment()
        )
        assert self._server.stdin is not None and self._server.stdout is not None
        self._orders, self._replies = self._server.stdin, self._server.stdout
        if not (greeting := self._replies.readline()):
            raise RuntimeError("the build server did not start; its log above has the cause")
        self.toolchain: str = json.loads(greeting)["toolchain"]
        # A sentence for each protection that this kernel lacks.
        self.missing_protections: list[str] = json.loads(greeting)["missing_protections"]
        self.hides_files: bool = json.loads(greeting)["hides_files"]
        self.targets = {name: Ability(**each) for name, each in json.loads(greeting)["targets"].items()}

    def ensure_running(self) -> None:
        if self._server.poll() is not None:
            self._start_server()

    def start(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._orders.write(json.dumps(str(scratch.folder)).encode() + b"\n")

    def wait(self, seconds: float | None) -> int | None:
        """The build's exit status, negative for a signal; None while it runs."""
        if not select.select([self._replies], [], [], seconds)[0]:
            return None
        if not (reply := self._replies.readline()):
            self._server.wait()
            return -signal.SIGKILL
        # Here and not in the server, whose memory the next build inherits.
        try:
            self._scratch.check_result()
        except OpforgeError as error:
            self._scratch.replace_with_failure(error)
        return int(reply)

    def abort(self) -> None:
        with suppress(BrokenPipeError):
            self._orders.write(b"\n")
        self.wait(None)

    def close(self) -> None:
        self._orders.close()
        self._server.wait()
