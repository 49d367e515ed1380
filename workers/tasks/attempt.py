"""One try at a claimed build: fetch its uploads, build it in the sandbox, and store what came out."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row

from ops.plugins import cpu_name
from service.store import artifacts, blobs, claims, jobs, schedules, tokens
from workers.sandbox.client import Sandbox
from workers.sandbox.scratch import Scratch
from workers.tasks.leased import Ending, LeasedWork, fetch
from workers.tasks.workplace import Workplace


class Attempt(LeasedWork):
    def __init__(self, place: Workplace, sandbox: Sandbox, job: Row[Any], runs_target: bool) -> None:
        super().__init__(place, job)
        self._sandbox, self._runs_target = sandbox, runs_target
        self._tune_seconds = float(json.loads(job.request).get("tune", 0))

    def _work(self) -> Ending:
        with tempfile.TemporaryDirectory(dir=self._place.folder, ignore_cleanup_errors=True) as folder:
            scratch = Scratch(Path(folder))
            with self._timed("fetch"):
                had_uploads = self._place.patiently(partial(self._prepare, scratch))
            status = self._follow(self._sandbox, scratch, self._tune_seconds)
            if status is None:
                return partial(claims.release, job=self._job)
            self._seconds |= scratch.read_stages()
            self._raise_failure(scratch, status, scratch.archive.exists())
            with self._timed("store"):
                return self._store(scratch, had_uploads)

    def _prepare(self, scratch: Scratch) -> bool:
        """Whether the job has uploads."""
        with self._place.engine.connect() as connection:
            files = jobs.files_of(connection, self._job.id)
            if self._job.by_admin or tokens.has_scope(connection, self._job.token_id, "code"):
                scratch.code_permit.touch()
            if self._tune_seconds:
                toolchain = self._place.fork_server.toolchain
                scratch.write_winners(schedules.known(connection, self._job.project, cpu_name(), toolchain))
        scratch.uploads.mkdir(exist_ok=True)
        for name, content in files.items():
            fetch(self._place.engine, content, scratch.uploads / name)
        scratch.write_request(self._job.kind, self._job.request, sorted(files))
        return bool(files)

    def _store(self, scratch: Scratch, had_uploads: bool) -> Ending:
        manifest = scratch.read_manifest()
        winners = scratch.read_winners() if self._tune_seconds and manifest.tuning and manifest.tuning.rounds else {}
        is_unverified = self._job.need == "verify" and manifest.verification.status == "not_run"
        awaits = is_unverified and not self._runs_target
        with scratch.archive.open("rb") as archive:
            content = blobs.Content.of(archive)
            self._place.patiently(partial(blobs.write, self._place.engine, content, archive))

        def succeed(connection: Connection) -> None:
            # Its lock keeps the job ours, so that a cancelled one leaves no artifact.
            if claims.renew(connection, self._job, self._place.settings.lease_seconds):
                toolchain = self._place.fork_server.toolchain
                self._make_room(connection, content)
                schedules.save(connection, self._job.project, cpu_name(), toolchain, winners)
                artifact_id = artifacts.add(connection, self._job, toolchain, manifest, content, had_uploads, awaits)
                claims.succeed(connection, self._job, artifact_id)

        return succeed
