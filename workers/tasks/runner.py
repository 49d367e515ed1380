"""Take jobs from the database, in an order that starves neither the short nor the long ones."""

import logging
import os
import signal
import threading
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row

from service.store import artifacts, claims, clock, jobs
from service.store.claims import CHECKS, LONG, SHORT, Lane
from service.store.errors import STORAGE_FAULTS, cause_of
from service.store.models import first_id_at
from service.store.routing import Fit, Skills
from workers.sandbox.client import Sandbox
from workers.tasks.attempt import Attempt
from workers.tasks.scratch import has_room
from workers.tasks.workplace import Workplace

# A short job that no other worker has taken in this time is worth starting a second sandbox for.
OVERTAKE_AFTER_SECONDS = 1

log = logging.getLogger(__name__)


class Runner:
    """Runs one build at a time, taking from its lanes in turn."""

    def __init__(self, place: Workplace, lanes: Sequence[Lane] = (CHECKS, SHORT, LONG)) -> None:
        self._place, self._lanes = place, list(lanes)
        self._server, self._sandbox = place.fork_server, Sandbox(place.fork_server)
        # The lanes whose jobs should not wait for the one that it is on.
        self.holds_up: Sequence[Lane] = ()
        self._turn, self._is_called = threading.Lock(), False

    @property
    def skills(self) -> Skills:
        takes_any_job = self._server.hides_files or self._place.settings.allow_unconfined_builds
        return Skills(
            self._place.plugins, self._server.targets, not takes_any_job, not self._server.missing_protections
        )

    def on_message(self) -> None:
        """Each message stands for one job, though not always for the one that it names."""
        self._is_called = True
        try:
            self.run_next()
        except STORAGE_FAULTS as error:
            log.warning("the database failed, so a job waits: %s", cause_of(error))
        finally:
            self._is_called = False

    def poll(self) -> None:
        """Run the jobs whose messages were lost, or that were queued again."""
        while not self._is_called and self.run_next():
            pass

    def run_next(self, only: Sequence[Lane] | None = None) -> bool:
        """Whether there was a job."""
        with self._turn:
            if self._place.stop.is_asked or not has_room(self._place.folder):
                return False
            self._ensure_server()
            job = self._claim([lane for lane in self._lanes if only is None or lane in only])
            if job is None:
                return False
            self._lanes.sort(key=lambda lane: lane == claims.lane_of(job))
            self.holds_up = (CHECKS, SHORT) if job.is_long else (CHECKS,)
            log.info("job %s started", job.id, extra={"job": job.id, "kind": job.kind, "attempt": job.attempts})
            try:
                Attempt(self._place, self._sandbox, job, self._runs(job)).run()
            finally:
                self.holds_up = ()
            return True

    def _runs(self, job: Row[Any]) -> bool:
        return self.skills.fit(job.target, "verify") == Fit.FULL

    def _ensure_server(self) -> None:
        try:
            self._server.ensure_running()
        except RuntimeError:
            os.kill(os.getpid(), signal.SIGTERM)  # Rather than count as live, and build nothing.
            raise

    def _claim(self, lanes: Sequence[Lane]) -> Row[Any] | None:
        place, toolchain = self._place, self._server.toolchain
        with place.engine.connect() as connection:
            while not place.stop.is_asked and (job_id := claims.next_queued(connection, lanes, self.skills)):
                job = claims.claim(connection, job_id, place.name, place.settings.lease_seconds)
                # An equal job may have ended between this one's cache miss and its insertion.
                if job and (artifact_id := artifacts.reuse(connection, job.request_key, toolchain, self._runs(job))):
                    claims.succeed(connection, job, artifact_id, cached=True)
                elif job:
                    jobs.append_log(connection, job_id, f"attempt {job.attempts}, on {place.name}\n")
                    connection.commit()
                    return job
                connection.commit()
        return None


class Overtaker:
    """Runs pre-checks beside any job, and short jobs beside a long one. Its sandbox starts when first needed."""

    def __init__(self, place: Workplace, main: Runner) -> None:
        self._place, self._main = place, main
        self._runner: Runner | None = None

    def poll(self) -> None:
        if self._main.holds_up and not self._runner and not self._place.stop.is_asked and self._is_needed():
            self._runner = Runner(self._place, [CHECKS, SHORT])
        while (lanes := self._main.holds_up) and self._runner and self._runner.run_next(lanes):
            pass

    def _is_needed(self) -> bool:
        with self._place.engine.connect() as connection:
            job_id = claims.next_queued(connection, self._main.holds_up, self._main.skills)
            return job_id is not None and job_id < first_id_at(clock.now(connection) - OVERTAKE_AFTER_SECONDS)
