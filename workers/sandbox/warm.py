"""A worker's handles on its warm server of pipelines, and on each pipeline's child."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from opforge.specs import Limits
from workers.pipelines.messages import MAX_LINE_BYTES, MESSAGE, Wish
from workers.sandbox.client import server_environment
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import misconduct


class Keeper:
    """The server starts when it is first needed, so a worker that runs no pipeline pays nothing."""

    # The richest target that this machine runs. Known once a child has been forked.
    host_target: str

    def __init__(self, data_folder: Path, limits: Limits) -> None:
        self._command = [
            sys.executable,
            "-P",
            "-m",
            "workers.sandbox.keeper",
            str(data_folder),
            limits.model_dump_json(),
        ]
        self._server: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def fork(self, folder: Path, descriptors: list[int]) -> None:
        with self._lock:
            if self._server is None or self._server.poll() is not None:
                self._start_server()
            socket.send_fds(self._control, [os.fsencode(folder)], descriptors)

    def _start_server(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._server = subprocess.Popen(self._command, stdin=theirs.fileno(), stdout=2, env=server_environment())
        if not (greeting := self._control.recv(MAX_LINE_BYTES)):
            raise RuntimeError("the server of pipelines did not start; its log above has the cause")
        self.host_target = greeting.decode()

    def close(self) -> None:
        if self._server:
            self._control.close()
            self._server.wait()


class Warm:
    """One child and its folder. It takes one order at a time, the first in `home`, and `grant` answers its wishes."""

    def __init__(self, keeper: Keeper, parent_folder: Path) -> None:
        self._keeper, self.home = keeper, Scratch(Path(tempfile.mkdtemp(dir=parent_folder)))
        self.grant: Callable[[Wish], Path | None] = lambda _: None
        self._line: socket.socket | None = None
        self._unread, self._status = b"", 0

    @property
    def is_alive(self) -> bool:
        return self._line is not None and not _ready([self._line.fileno()], 0)

    def start(self, scratch: Scratch) -> None:
        if scratch is not self.home:
            self._tell(scratch.folder)
            return
        self._line, wardens_end = socket.socketpair()
        (orders, self._orders), (self._replies, replies) = os.pipe(), os.pipe()
        os.set_blocking(self._orders, False)
        with wardens_end, os.fdopen(orders, "rb"), os.fdopen(replies, "wb"):
            self._keeper.fork(scratch.folder, [wardens_end.fileno(), orders, replies])

    def wait(self, seconds: float) -> int | None:
        """0 once the order is done, and None until then. If the child has ended, its exit status, which is never 0."""
        assert self._line is not None
        deadline, line = time.monotonic() + seconds, self._line.fileno()
        while time.monotonic() < deadline and (ready := _ready([self._replies, line], deadline - time.monotonic())):
            if line in ready or not (data := os.read(self._replies, MAX_LINE_BYTES)):
                return self._last_status()
            self._unread += data
            if self._unread.endswith(b"\n") or len(self._unread) > MAX_LINE_BYTES:
                if (wish := self._take_message()) is None:
                    return 0
                self._tell(self.grant(wish))
        return None

    def _last_status(self) -> int:
        self.abort()
        # Where its warden says which limit it passed.
        if failure := self.home.read_failure():
            raise failure
        return self._status or 1

    def _take_message(self) -> Wish | None:
        line, self._unread = self._unread, b""
        try:
            return MESSAGE.validate_json(line)
        except ValidationError:
            raise misconduct("sent a message that cannot be read") from None

    def _tell(self, path: Path | None) -> None:
        try:
            with suppress(BrokenPipeError):  # The wait then finds the child dead.
                os.write(self._orders, json.dumps(path and str(path)).encode() + b"\n")
        except BlockingIOError:
            raise misconduct("did not read its answers") from None

    def abort(self) -> None:
        """It returns once none of the child's processes is left."""
        if self._line is None:
            return
        self._status = -signal.SIGKILL
        with self._line, suppress(OSError, ValueError):
            self._line.shutdown(socket.SHUT_WR)
            self._status = int(self._line.recv(MAX_LINE_BYTES))
        self._line = None
        for descriptor in (self._orders, self._replies):
            os.close(descriptor)

    def close(self) -> None:
        self.abort()
        shutil.rmtree(self.home.folder, ignore_errors=True)


def _ready(descriptors: list[int], seconds: float) -> list[int]:
    return select.select(descriptors, [], [], max(seconds, 0))[0]
