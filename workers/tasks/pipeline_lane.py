"""A worker's lane for pipelines. It has threads and sandboxes of its own, so no run waits behind a build."""

import logging
import threading
import time
from typing import Any

from sqlalchemy import Row

from service.store import claims, clock, jobs
from service.store.models import first_id_at
from workers.tasks.pipeline_attempt import Loaded, PipelineAttempt
from workers.tasks.runner import OVERTAKE_AFTER_SECONDS, Runner
from workers.tasks.scratch import has_room
from workers.tasks.workplace import Workplace

# A worker that builds takes no messages, so the lane looks for itself: most often just after a run.
MIN_POLL_SECONDS, WARM_POLL_SECONDS, COLD_POLL_SECONDS = 0.004, 0.05, 0.25
# Loading a pipeline takes seconds, so a worker that has it loaded gets the first chance.
COLD_DELAY_SECONDS = 0.15

log = logging.getLogger(__name__)


class PipelineLane:
    def __init__(self, place: Workplace, builds: Runner) -> None:
        self._place, self._builds = place, builds
        # The children that have no job, with when they last had. The least recently used is first.
        self._idle: list[tuple[float, Loaded]] = []
        self._lock, self._called = threading.Lock(), threading.Event()
        self._is_busy = False

    def wake(self) -> None:
        self._called.set()

    def poll(self) -> None:
        with self._lock:
            quiet = time.monotonic() - self._idle[-1][0] if self._idle else None
        pause = COLD_POLL_SECONDS if quiet is None else min(max(quiet / 100, MIN_POLL_SECONDS), WARM_POLL_SECONDS)
        self._called.wait(pause)
        self._called.clear()
        self._cool(self._place.settings.warm_pipelines)
        while job := self._claim(0):
            self._is_busy = True
            try:
                self._attempt(job)
            finally:
                self._is_busy = False

    def overtake(self) -> None:
        """A second job at once, for one that a long video holds up."""
        while self._is_busy and (job := self._claim(OVERTAKE_AFTER_SECONDS)):
            self._attempt(job)

    def _claim(self, min_age: float) -> Row[Any] | None:
        place = self._place
        with self._lock:
            warm = {None, *(each.pipeline_id for _, each in self._idle)}
        with place.engine.begin() as connection:
            for job_id, pipeline_id in claims.queued_for_pipelines(connection, self._builds.skills):
                age = max(min_age, 0 if pipeline_id in warm else COLD_DELAY_SECONDS)
                if place.stop.is_asked or (age and job_id > first_id_at(clock.now(connection) - age)):
                    continue
                lease = place.settings.lease_seconds
                if has_room(place.folder) and (job := claims.claim(connection, job_id, place.name, lease)):
                    jobs.append_log(connection, job_id, f"attempt {job.attempts}, on {place.name}\n")
                    return job
        return None

    def _attempt(self, job: Row[Any]) -> None:
        log.info("job %s started", job.id, extra={"job": job.id, "kind": job.kind, "attempt": job.attempts})
        attempt = PipelineAttempt(self._place, job, self._take(job.pipeline_id))
        try:
            attempt.run()
        finally:
            if attempt.loaded:
                with self._lock:
                    self._idle.append((time.monotonic(), attempt.loaded))
            self._cool(self._place.settings.warm_pipelines)

    def _take(self, pipeline_id: str | None) -> Loaded | None:
        with self._lock:
            for position, (_, loaded) in reversed(list(enumerate(self._idle))):
                if loaded.pipeline_id == pipeline_id and loaded.child.is_alive:
                    return self._idle.pop(position)[1]
        return None

    def _cool(self, room: int) -> None:
        """End the children that have died or been idle for long, and the oldest beyond the room."""
        since = time.monotonic() - self._place.settings.warm_seconds
        with self._lock:
            sound = [(at, each) for at, each in self._idle if at > since and each.child.is_alive]
            before, self._idle = self._idle, sound[max(len(sound) - room, 0) :]
            ended = [each for at, each in before if (at, each) not in self._idle]
        for each in ended:
            each.child.close()

    def close(self) -> None:
        self._cool(0)
