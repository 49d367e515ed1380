"""What a project may store: its artifacts, its pipelines' files, and the uploads of its jobs under way."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, select, true

from opforge.errors import InputError
from service.settings import Settings
from service.store import artifacts, clock, counters, projects, uploads
from service.store.blobs import Content
from service.store.models import DEFAULT_PROJECT, Artifact, Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quotas:
    # Of each project that has none of its own, but `default`.
    default_bytes: int
    grace_seconds: float

    @classmethod
    def set_by(cls, settings: Settings) -> "Quotas":
        return cls(settings.project_quota_bytes, settings.grace_seconds)

    def of(self, project: Row[Any]) -> int | None:
        return project.quota_bytes or (None if project.name == DEFAULT_PROJECT else self.default_bytes)

    def of_name(self, connection: Connection, name: str) -> int | None:
        project = projects.get(connection, name, name)
        return self.of(project) if project else self.default_bytes

    def admit(self, connection: Connection, project: str, files: Iterable[Content] = ()) -> None:
        """Make room for a new job with these uploads."""
        if (quota := self._locked_quota(connection, project)) is not None:
            kept = file_sizes(connection, project)
            more = sum({each.sha256: each.size for each in files if each.sha256 not in kept}.values())
            self._make_room(connection, project, quota, sum(kept.values()), more)

    def admit_result(self, connection: Connection, job: Row[Any], toolchain: str, size: int) -> None:
        """Make room for a job's artifact, which takes the place of its uploads and of any artifact that it mends."""
        if (quota := self._locked_quota(connection, job.project)) is not None:
            files = sum(file_sizes(connection, job.project, job.id).values())
            if (more := size - artifacts.mendable_bytes(connection, job.request_key, toolchain)) > 0:
                self._make_room(connection, job.project, quota, files, more)

    def _locked_quota(self, connection: Connection, project: str) -> int | None:
        if (quota := self.of_name(connection, project)) is not None:
            projects.lock(connection, project)
        return quota

    def _make_room(self, connection: Connection, project: str, quota: int, file_bytes: int, more: int) -> None:
        """Evict the project's own artifacts. If that is not enough this raises, and the rollback brings them back."""
        used = file_bytes + artifacts.total_bytes(connection, project)
        # With no room left, no build could be stored.
        excess = used + max(more, 1) - quota
        if excess > 0 and evict(connection, project, excess, clock.now(connection) - self.grace_seconds) < excess:
            raise _exceeded(project, quota, used, more)


def _exceeded(project: str, quota: int, used: int, more: int) -> InputError:
    problem = f'the project "{project}" holds {used:,} bytes of its quota of {quota:,}, and has no room for '
    problem += f"{more:,} more" if more else "a build"
    advice = "delete artifacts or pipelines, or ask an admin of the service for a larger quota"
    details = {"quota_bytes": quota, "used_bytes": used, "needed_bytes": more}
    return InputError("quota_exceeded", f"{problem}; {advice}", details)


def file_sizes(connection: Connection, project: str, but_job: str = "") -> dict[str, int]:
    return {sha256: size for _, sha256, size in connection.execute(uploads.needed(project, but_job))}


def used_bytes(connection: Connection, project: str) -> int:
    return artifacts.total_bytes(connection, project) + sum(file_sizes(connection, project).values())


def lock_evictions(connection: Connection) -> None:
    """Processes take turns, so that no two make room for the same bytes."""
    counters.add(connection, {(counters.NO_PROJECT, "evictions", ""): 0})


def evict(connection: Connection, project: str, wanted: int, unused_since: float, most: int | None = None) -> int:
    """The bytes freed, the least recently used first. Pinned artifacts stay, and those just used."""
    lock_evictions(connection)
    just_hit = select(Job.artifact_id).where(Job.uncounted == true())
    may_go = (Artifact.pinned == False) & (Artifact.used_at < unused_since)  # noqa: E712 - as its index has it
    oldest = artifacts.visible(project, Artifact.id, Artifact.size).where(may_go, Artifact.id.not_in(just_hit))
    freed = evicted = 0
    for artifact_id, size in connection.execute(oldest.order_by(Artifact.used_at).limit(most)).all():
        if freed >= wanted:
            break
        if artifacts.remove(connection, project, artifact_id, may_go):
            log.info("artifact %s is evicted", artifact_id, extra={"artifact": artifact_id, "size": size})
            freed, evicted = freed + size, evicted + 1
    counters.add(connection, {(project, "evictions", ""): evicted})
    return freed
