"""A worker's hold on a job. Each change is one conditional update, so a lost or repeated message does no harm."""

import logging
import secrets
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, func, select, update

from opforge.errors import OpforgeError
from service.store import jobs, workers
from service.store.clock import NOW
from service.store.models import Job
from service.store.routing import Fit, Skills

# The values of `is_long`. A worker names the lanes that it takes from, the preferred one first.
SHORT, LONG = False, True

_KIND = (Job.is_long, Job.target, Job.need, Job.plugins, Job.by_admin, Job.may_run_code)
_IS_QUEUED, _IS_FOR_PIPELINE = Job.status == "queued", Job.kind.in_(jobs.PIPELINE_KINDS)
_HEADS: Select[*tuple[Any, ...]] = (
    select(func.min(Job.id), *_KIND).where(_IS_QUEUED, ~_IS_FOR_PIPELINE).group_by(*_KIND)
)
_PIPELINE_HEADS = (
    select(func.min(Job.id), Job.pipeline_id, Job.plugins, Job.by_admin)
    .where(_IS_QUEUED, _IS_FOR_PIPELINE)
    .group_by(Job.pipeline_id, Job.plugins, Job.by_admin)
)

log = logging.getLogger(__name__)


def next_queued(connection: Connection, lanes: Sequence[bool], skills: Skills) -> str | None:
    """The oldest job that no other live worker suits better, in the first lane that has one."""
    heads = [head for head in connection.execute(_HEADS) if head.is_long in lanes]
    others = cache(partial(workers.takers, connection))
    for job_id, _, *needs in sorted(heads, key=lambda head: (lanes.index(head.is_long), head[0])):
        fit = skills.fit(*needs)
        if fit == Fit.FULL or (fit != Fit.MAY_NOT_TAKE and all(other.fit(*needs) <= fit for other in others())):
            return str(job_id)
    return None


def queued_for_pipelines(connection: Connection, skills: Skills) -> list[tuple[str, str | None]]:
    """The oldest job of each pipeline, with that pipeline's id, the oldest first. A check has none yet."""
    heads = connection.execute(_PIPELINE_HEADS)
    return sorted((job, pipeline) for job, pipeline, plugins, by_admin in heads if skills.may_take(plugins, by_admin))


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
