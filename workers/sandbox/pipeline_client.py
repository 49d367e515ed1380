"""A worker's handle on a sandbox whose child holds one pipeline, and lives from run to run."""

import json
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from workers.pipelines.messages import MAX_MESSAGE_BYTES, MESSAGE, BundleRequest
from workers.sandbox.client import ForkServer, Sandbox
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import misconduct


class PipelineSandbox(Sandbox):
    """It takes one request at a time, the first in `home`. `find_bundle` answers the child's own requests."""

    def __init__(self, server: ForkServer, parent_folder: Path) -> None:
        super().__init__(server)
        self.home = Scratch(Path(tempfile.mkdtemp(dir=parent_folder)))
        self.find_bundle: Callable[[BundleRequest], Path | None] = lambda _: None
        self._unread = b""
        self._pipes: list[int] = []

    def start(self, scratch: Scratch) -> None:
        if scratch is not self.home:
            self._tell(scratch.folder)
            return
        (childs_input, self._to_child), (self._from_child, childs_output) = os.pipe(), os.pipe()
        self._pipes = [self._to_child, self._from_child]
        os.set_blocking(self._to_child, False)
        with os.fdopen(childs_input, "rb"), os.fdopen(childs_output, "wb"):
            self._start_child(scratch, [childs_input, childs_output])

    def wait(self, seconds: float) -> int | None:
        """0 once the request is done, and None until then. If the child has ended, its exit status, never 0."""
        assert self._monitor is not None
        deadline, sources = time.monotonic() + seconds, [self._from_child, self._monitor.fileno()]
        while (left := deadline - time.monotonic()) > 0 and (ready := select.select(sources, [], [], left)[0]):
            if self._monitor.fileno() in ready or not (data := os.read(self._from_child, MAX_MESSAGE_BYTES)):
                return self._last_status()
            self._unread += data
            if self._unread.endswith(b"\n") or len(self._unread) > MAX_MESSAGE_BYTES:
                if (request := self._take_message()) is None:
                    return 0
                self._tell(self.find_bundle(request))
        return None

    def _last_status(self) -> int:
        status = self.abort()
        # Where its monitor says which limit it passed.
        if failure := self.home.read_failure():
            raise failure
        return status or 1

    def _take_message(self) -> BundleRequest | None:
        line, self._unread = self._unread, b""
        try:
            return MESSAGE.validate_json(line)
        except ValidationError:
            raise misconduct("sent a message that cannot be read") from None

    def _tell(self, path: Path | None) -> None:
        try:
            with suppress(BrokenPipeError):  # The wait then finds the child dead.
                os.write(self._to_child, json.dumps(path and str(path)).encode() + b"\n")
        except BlockingIOError:
            raise misconduct("did not read its answers") from None

    def close(self) -> None:
        self.abort()
        while self._pipes:
            os.close(self._pipes.pop())
        shutil.rmtree(self.home.folder, ignore_errors=True)
