"""What every try at a claimed job does: hold its lease, follow its sandbox, keep its log, and end it once."""

import errno
import logging
import os
import shutil
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Row

from opforge.errors import InputError, OpforgeError
from service.store import blobs, claims, counters, jobs, reads
from service.store.errors import STORAGE_FAULTS, is_out_of_space
from service.store.quotas import Quotas
from service.upkeep import repeat
from workers.sandbox.client import Sandbox
from workers.sandbox.scratch import Scratch
from workers.tasks.scratch import has_room
from workers.tasks.workplace import Workplace

# How soon a running build notices a cancel or a stop, and how often its log reaches the database.
POLL_SECONDS = 0.5
MAX_LOG_CHARACTERS = 2**18
# Faults that may be the machine's, so that another try may go better. Zig reports a linker of its own
# that was killed as it does any other failure.
CRASHES = ("build_crashed", "link_failed")
RETRIED = (*CRASHES, "out_of_space")

Ending = Callable[[Connection], object]

log = logging.getLogger(__name__)


def _out_of_space(place: str) -> OpforgeError:
    return OpforgeError("out_of_space", f"{place} is out of space; make room there, and send the request again")


def fetch(engine: Engine, content: blobs.Content, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with blobs.open_blob(engine, content) as source, path.open("wb") as copy:
        shutil.copyfileobj(source, copy, blobs.CHUNK_BYTES)
    reads.take()  # A row keeps these bytes, so nobody else needs these notes.


class LeasedWork(ABC):
    def __init__(self, place: Workplace, job: Row[Any]) -> None:
        self._place, self._job = place, job
        self._seconds = {"queued": job.started_at - job.created_at} if job.attempts == 1 else {}
        self._output, self._saved_characters = "", 0
        self._lost = threading.Event()

    @abstractmethod
    def _work(self) -> Ending: ...

    def run(self) -> None:
        done = threading.Event()
        repeat(self._renew, POLL_SECONDS, done, f"renewing the lease of job {self._job.id}")
        try:
            try:
                self._place.patiently(partial(self._end, self._work()))
            except Exception as error:
                self._place.patiently(partial(self._end, self._after(error)), even_if_full=True)
        finally:
            done.set()

    def _renew(self) -> None:
        with self._place.engine.begin() as connection:
            if not claims.renew(connection, self._job, self._place.settings.lease_seconds):
                self._lost.set()

    def _make_room(self, connection: Connection, result: blobs.Content) -> None:
        """Raises if the job's project has none for its artifact."""
        quotas = Quotas.set_by(self._place.settings)
        quotas.admit_result(connection, self._job, self._place.fork_server.toolchain, result.size)

    def _after(self, error: Exception) -> Ending:
        if isinstance(error, blobs.Damaged):
            ours = OpforgeError("damaged", "a stored upload was damaged; send the request again")
        elif isinstance(error, OpforgeError):
            ours = error
        elif is_out_of_space(error):
            ours = _out_of_space("the worker's disk" if isinstance(error, OSError) else "the database")
        else:
            log.error("job %s met a fault of the worker", self._job.id, exc_info=error, extra={"job": self._job.id})
            ours = OpforgeError("internal_error", f"the worker failed with {type(error).__name__}; see its log")
        is_away = isinstance(error, STORAGE_FAULTS)
        # The signal that stops us may have reached the build too.
        if self._place.stop.is_asked and (is_away or ours.code in CRASHES):
            return partial(claims.release, job=self._job)
        attempts = self._place.settings.max_attempts if is_away or ours.code in RETRIED else 0
        return partial(claims.retry_or_fail, job=self._job, error=ours, max_attempts=attempts)

    def _end(self, ending: Ending) -> None:
        with self._place.engine.begin() as connection:
            self._save_output(connection)
            ending(connection)
            counters.add(connection, counters.of_stages(self._job.project, self._seconds))
        seconds = {stage: round(took, 3) for stage, took in self._seconds.items()}
        log.debug("job %s took %s", self._job.id, seconds, extra={"job": self._job.id, "seconds": seconds})

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[stage] = time.monotonic() - start

    def _follow(self, sandbox: Sandbox, scratch: Scratch, extra_seconds: float = 0) -> int | None:
        """The exit status. None if the job was taken from us, or we are stopping."""
        limit = self._place.settings.build_timeout_seconds + extra_seconds
        deadline = time.monotonic() + limit
        # Opened first, since the build could put something else in its place.
        with scratch.log.open("w+", encoding="utf-8", errors="replace") as output:
            sandbox.start(scratch)
            while True:
                status = sandbox.wait(min(POLL_SECONDS, limit))
                self._output += output.read(MAX_LOG_CHARACTERS - len(self._output))
                if status is not None:
                    return status
                if self._lost.is_set() or self._place.stop.is_due or time.monotonic() >= deadline:
                    break
                with suppress(*STORAGE_FAULTS):
                    with self._place.engine.begin() as connection:
                        self._save_output(connection)
                    self._saved_characters = len(self._output)
        sandbox.abort()
        if time.monotonic() >= deadline:
            raise OpforgeError("timeout", f"the job took over {limit:g} s; raise OPFORGE_BUILD_TIMEOUT_SECONDS")
        return None

    def _save_output(self, connection: Connection) -> None:
        if text := self._output[self._saved_characters :]:
            jobs.append_log(connection, self._job.id, text)

    def _raise_failure(self, scratch: Scratch, status: int, is_complete: bool) -> None:
        failure = None if status else scratch.read_failure()
        if not (status or failure) and is_complete:
            return
        # A compiler or linker that finds the disk full fails in its own way.
        is_ours = not isinstance(failure, InputError)
        if not has_room(scratch.folder) or (is_ours and os.strerror(errno.ENOSPC) in self._output):
            raise _out_of_space("the worker's disk")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        problem = f"the build's process ended ({cause}); the job's log has its last words"
        raise failure or OpforgeError("build_crashed", problem)
