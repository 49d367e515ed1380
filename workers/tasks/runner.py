"""Run one job: claim it, build it in the sandbox, and store what came out."""

import json
import logging
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from sqlalchemy import Engine, Row
from sqlalchemy.exc import OperationalError

from opforge.errors import OpforgeError
from opforge.manifest import Manifest
from ops.plugins import cpu_name
from service.settings import Settings
from service.store import artifacts, blobs, jobs, schedules
from workers.sandbox.client import Sandbox
from workers.sandbox.orders import Scratch

# How soon a running build notices a cancel or a stop, and how often its log reaches the database.
POLL_SECONDS = 0.5
MAX_LOG_CHARACTERS = 2**18

log = logging.getLogger(__name__)


def _tune_seconds(job: Row[Any]) -> float:
    return float(json.loads(job.request).get("tune", 0))


@dataclass
class Runner:
    name: str
    settings: Settings
    engine: Engine
    sandbox: Sandbox
    stopping: threading.Event
    busy: bool = field(default=False, init=False)

    def run(self, job_id: str) -> None:
        self.busy = True
        try:
            self.sandbox.ensure_running()
            with self.engine.begin() as connection:
                job = None if self.stopping.is_set() else jobs.claim(connection, job_id, self.settings.lease_seconds)
                if job is None:
                    return
                # An equal job may have ended between this one's cache miss and its insertion.
                if artifact_id := artifacts.built_by(connection, job.request_key, self.sandbox.toolchain):
                    jobs.succeed(connection, job, artifact_id, cached=True)
                    return
                jobs.append_log(connection, job_id, f"attempt {job.attempts}, on {self.name}\n")
            self._run_claimed(job)
        finally:
            self.busy = False

    def _run_claimed(self, job: Row[Any]) -> None:
        try:
            with self._lease(job) as lost, tempfile.TemporaryDirectory(dir=self.scratch_root()) as folder:
                scratch = Scratch(Path(folder))
                self._prepare(job, scratch)
                if self._build(job, scratch, lost):
                    self._store(job, scratch)
        except OpforgeError as error:
            log.info("job %s failed: %s", job.id, error.code)
            with self.engine.begin() as connection:
                jobs.fail(connection, job, error)

    def scratch_root(self) -> Path:
        root = self.settings.home / "scratch" / self.name
        root.mkdir(parents=True, exist_ok=True)
        return root

    @contextmanager
    def _lease(self, job: Row[Any]) -> Iterator[threading.Event]:
        """Renew the lease until the block ends. The event is set if the job is no longer ours."""
        done, lost = threading.Event(), threading.Event()

        def renew() -> None:
            while not done.wait(POLL_SECONDS):
                try:
                    with self.engine.begin() as connection:
                        if not jobs.renew(connection, job, self.settings.lease_seconds):
                            lost.set()
                except OperationalError as error:
                    log.warning("cannot renew the lease of job %s: %s", job.id, error.orig)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield lost
        finally:
            done.set()

    def _prepare(self, job: Row[Any], scratch: Scratch) -> None:
        with self.engine.connect() as connection:
            files = jobs.files_of(connection, job.id)
            if _tune_seconds(job):
                scratch.write_winners(schedules.known(connection, cpu_name(), self.sandbox.toolchain))
        scratch.uploads.mkdir()
        for name, content in files.items():
            with blobs.open_blob(self.engine, content) as source, (scratch.uploads / name).open("wb") as copy:
                shutil.copyfileobj(source, copy, blobs.CHUNK_BYTES)
        scratch.write_order(job.kind, job.request, sorted(files))
        scratch.log.touch()

    def _build(self, job: Row[Any], scratch: Scratch, lost: threading.Event) -> bool:
        """Whether there is a bundle. False if the job was taken from us, or we are stopping."""
        limit = self.settings.build_timeout_seconds + _tune_seconds(job)
        deadline, status = time.monotonic() + limit, None
        self.sandbox.start(scratch)
        try:
            with scratch.log.open(encoding="utf-8", errors="replace") as output:
                while status is None and not (lost.is_set() or self.stopping.is_set()):
                    if time.monotonic() >= deadline:
                        raise OpforgeError(
                            "timeout", f"the build took over {limit:g} s; raise OPFORGE_BUILD_TIMEOUT_SECONDS"
                        )
                    status = self.sandbox.wait(min(POLL_SECONDS, limit))
                    self._copy_log(job, output)
        finally:
            if status is None:
                self.sandbox.abort()
        if status is None:
            with self.engine.begin() as connection:
                jobs.release(connection, job)
            return False
        if status or not (scratch.archive.exists() or scratch.read_failure()):
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise OpforgeError(
                "build_crashed", f"the build's process ended ({cause}); the job's log has its last words"
            )
        if failure := scratch.read_failure():
            raise failure
        return True

    def _copy_log(self, job: Row[Any], output: TextIO) -> None:
        if text := output.read(max(MAX_LOG_CHARACTERS - output.buffer.tell(), 0)):
            with self.engine.begin() as connection:
                jobs.append_log(connection, job.id, text)

    def _store(self, job: Row[Any], scratch: Scratch) -> None:
        manifest = Manifest.model_validate_json((scratch.bundle / "manifest.json").read_bytes())
        with scratch.archive.open("rb") as archive:
            content = blobs.Content.of(archive)
            blobs.write(self.engine, content, archive)
        with self.engine.connect() as connection:
            if manifest.tuning and manifest.tuning.rounds:
                schedules.save(connection, cpu_name(), self.sandbox.toolchain, scratch.read_winners())
            if jobs.succeed(connection, job, artifacts.add(connection, job, self.sandbox.toolchain, manifest, content)):
                connection.commit()
                log.info(
                    "job %s built %s for %s in %.2f s",
                    job.id,
                    manifest.name,
                    manifest.target or manifest.to,
                    time.time() - job.started_at,
                )
