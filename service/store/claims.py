"""A worker's hold on a job. Each change is one conditional update, so a lost or repeated message does no harm."""

import logging
import secrets
from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, func, select, update

from opforge.errors import OpforgeError
from service.store import jobs, workers
from service.store.clock import NOW
from service.store.models import Job
from service.store.routing import Fit, Skills

# The values of `is_long`, and the pre-checks. A worker names the lanes that it takes from, the preferred one first.
SHORT, LONG, CHECKS = False, True, "check"
Lane = bool | str

_KIND = (Job.is_long, Job.target, Job.need, Job.plugins, Job.by_admin, Job.may_run_code)
_IS_QUEUED, _IS_FOR_PIPELINE = Job.status == "queued", Job.kind.in_(jobs.PIPELINE_KINDS)
_HEADS: Select[*tuple[Any, ...]] = (
    select(func.min(Job.id), Job.project, *_KIND).where(_IS_QUEUED, ~_IS_FOR_PIPELINE).group_by(*_KIND, Job.project)
)
_PIPELINE_HEADS = (
    select(func.min(Job.id), Job.project, Job.pipeline_id, Job.plugins, Job.by_admin)
    .where(_IS_QUEUED, _IS_FOR_PIPELINE)
    .group_by(Job.pipeline_id, Job.plugins, Job.by_admin, Job.project)
)

log = logging.getLogger(__name__)


def _turns(connection: Connection, projects: Collection[str]) -> dict[str, tuple[int, float]]:
    """The lowest is next: the project with the fewest jobs running, and then the one that was served longest ago."""
    if len(projects) < 2:
        return dict.fromkeys(projects, (0, 0))
    turns = {}
    for project in projects:
        running = jobs.visible(project, func.count()).where(Job.status == "running")
        served_at = jobs.visible(project, func.max(Job.started_at)).where(Job.started_at.is_not(None))
        turns[project] = (connection.scalar(running) or 0, connection.scalar(served_at) or 0)
    return turns


def lane_of(job: Row[Any]) -> Lane:
    return CHECKS if job.need == CHECKS else bool(job.is_long)


def next_queued(connection: Connection, lanes: Sequence[Lane], skills: Skills) -> str | None:
    """The first job that no other live worker suits better: by lane, then by the projects' turns, then by age."""
    heads = [head for head in connection.execute(_HEADS) if lane_of(head) in lanes]
    others, turns = cache(partial(workers.takers, connection)), _turns(connection, {head.project for head in heads})
    heads.sort(key=lambda head: (lanes.index(lane_of(head)), turns[head.project], head[0]))
    for job_id, _, _, *needs in heads:
        fit = skills.fit(*needs)
        if fit == Fit.FULL or (fit != Fit.MAY_NOT_TAKE and all(other.fit(*needs) <= fit for other in others())):
            return str(job_id)
    return None


def queued_for_pipelines(connection: Connection, skills: Skills) -> list[tuple[str, str | None]]:
    """The oldest job of each pipeline, with that pipeline's id, by turn and then by age. A check has no id yet."""
    heads = [head for head in connection.execute(_PIPELINE_HEADS) if skills.may_take(head.plugins, head.by_admin)]
    turns = _turns(connection, {head.project for head in heads})
    return [(head[0], head.pipeline_id) for head in sorted(heads, key=lambda head: (turns[head.project], head[0]))]


def claim(connection: Connection, job_id: str, worker: str, lease_seconds: float) -> Row[Any] | None:
    claimed = update(Job).filter_by(id=job_id, status="queued")
    claimed = claimed.values(
        status="running",
        claim=secrets.token_hex(14),
        worker=worker,
        attempts=Job.attempts + 1,
        started_at=NOW,
        lease_expires_at=NOW + lease_seconds,
    )
    return connection.execute(claimed.returning(Job.__table__)).first()


def _still_held(job: Row[Any]) -> ColumnElement[bool]:
    return (Job.id == job.id) & (Job.status == "running") & (Job.claim == job.claim)


def renew(connection: Connection, job: Row[Any], lease_seconds: float) -> bool:
    """False once the job is cancelled, or given to another worker."""
    renewed = update(Job).where(_still_held(job)).values(lease_expires_at=NOW + lease_seconds)
    return connection.execute(renewed).rowcount > 0


def succeed(connection: Connection, job: Row[Any], artifact_id: str | None, **values: Any) -> bool:
    return jobs.end(connection, _still_held(job), "succeeded", artifact_id=artifact_id, **values)


def fail(connection: Connection, job: Row[Any], error: OpforgeError) -> None:
    jobs.end(connection, _still_held(job), "failed", error)


def _requeue(connection: Connection, which: ColumnElement[bool], cause: str, **values: Any) -> None:
    queued = update(Job).where(which).values(status="queued", worker=None, **values)
    for job_id in connection.scalars(queued.returning(Job.id)).all():
        jobs.append_log(connection, job_id, f"queued again: {cause}\n")
        log.info("job %s is queued again: %s", job_id, cause, extra={"job": job_id})


def release(connection: Connection, job: Row[Any]) -> None:
    """Give a job back, at no cost to its attempts."""
    _requeue(connection, _still_held(job), "its worker was stopped", attempts=Job.attempts - 1)


def retry_or_fail(connection: Connection, job: Row[Any], error: OpforgeError, max_attempts: int) -> None:
    """For a fault that may be the machine's and not the job's."""
    if job.attempts < max_attempts:
        _requeue(connection, _still_held(job), error.message)
    else:
        fail(connection, job, error)


def recover(connection: Connection, max_attempts: int, dead_worker: str | None = None) -> None:
    """Queue again the jobs of a dead worker, or else those whose lease has lapsed, unless that keeps happening."""
    is_lost = Job.worker == dead_worker if dead_worker else Job.lease_expires_at < NOW
    lost = (Job.status == "running") & is_lost
    if connection.scalar(select(Job.id).where(lost).limit(1)):
        problem = f"the worker died in the last of {max_attempts} attempts; check the workers' logs and memory"
        _requeue(connection, lost & (Job.attempts < max_attempts), "its worker died")
        jobs.end(connection, lost & (Job.attempts >= max_attempts), "failed", OpforgeError("worker_lost", problem))
