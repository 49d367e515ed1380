"""A job's life. Each change is one conditional update, so a lost or repeated message does no harm."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, update

from opforge.errors import OpforgeError
from service.store.blobs import Content
from service.store.database import upsert
from service.store.models import Job, JobFile, LogEntry, new_id

UNDER_WAY = ("queued", "running")
STATUSES = (*UNDER_WAY, "succeeded", "failed", "cancelled")
# All but the request, which may be large.
SUMMARY = select(*(column for column in Job.__table__.columns if column.name != "request"))

_INSERT = insert(Job.__table__)  # type: ignore[arg-type]


def get(connection: Connection, job_id: str) -> Mapping[Any, Any] | None:
    return connection.execute(SUMMARY.where(Job.id == job_id)).mappings().first()


def record_hit(
    connection: Connection, kind: str, key: str, artifact_id: str, token_id: str | None
) -> Mapping[str, Any]:
    now = time.time()
    job = {"id": new_id(), "kind": kind, "status": "succeeded", "request_key": key, "cached": True, "attempts": 0}
    job |= {"artifact_id": artifact_id, "token_id": token_id, "created_at": now, "finished_at": now}
    connection.execute(_INSERT, job)
    return job


def enqueue(
    connection: Connection,
    kind: str,
    key: str,
    request: Mapping[str, Any],
    files: Mapping[str, Content],
    token_id: str | None,
) -> tuple[Mapping[Any, Any], bool]:
    """The job for this request, and whether it is new and not an equal one that is under way."""
    job_id = new_id()
    row = upsert(connection, Job).values(
        id=job_id,
        kind=kind,
        status="queued",
        request_key=key,
        active_key=key,
        cached=False,
        token_id=token_id,
        created_at=time.time(),
        request=json.dumps(request),
    )
    # An update that changes nothing makes the insert return the other job.
    shared = row.on_conflict_do_update(index_elements=["active_key"], set_={"active_key": key})
    job = connection.execute(shared.returning(*SUMMARY.selected_columns)).mappings().one()
    for name, content in files.items() if job["id"] == job_id else ():
        connection.execute(insert(JobFile).values(job_id=job_id, name=name, sha256=content.sha256, size=content.size))
    return job, job["id"] == job_id


def files_of(connection: Connection, job_id: str) -> dict[str, Content]:
    rows = connection.execute(select(JobFile.name, JobFile.sha256, JobFile.size).filter_by(job_id=job_id))
    return {name: Content(sha256, size) for name, sha256, size in rows}


def claim(connection: Connection, job_id: str, lease_seconds: float) -> Row[Any] | None:
    now = time.time()
    claimed = update(Job).filter_by(id=job_id, status="queued")
    claimed = claimed.values(
        status="running",
        claim=new_id(),
        attempts=Job.attempts + 1,
        started_at=now,
        lease_expires_at=now + lease_seconds,
    )
    return connection.execute(claimed.returning(Job.__table__)).first()


def _still_held(job: Row[Any]) -> ColumnElement[bool]:
    return (Job.id == job.id) & (Job.status == "running") & (Job.claim == job.claim)


def renew(connection: Connection, job: Row[Any], lease_seconds: float) -> bool:
    """False once the job is cancelled, or given to another worker."""
    return (
        connection.execute(
            update(Job).where(_still_held(job)).values(lease_expires_at=time.time() + lease_seconds)
        ).rowcount
        > 0
    )


def release(connection: Connection, job: Row[Any]) -> None:
    """Give a job back, at no cost to its attempts."""
    connection.execute(update(Job).where(_still_held(job)).values(status="queued", attempts=Job.attempts - 1))


def _end(
    connection: Connection, which: ColumnElement[bool], status: str, error: OpforgeError | None = None, **values: Any
) -> bool:
    if error:
        values |= {"error": json.dumps(error.as_json()), "error_status": error.status}
    ended = update(Job).where(which).values(status=status, active_key=None, finished_at=time.time(), **values)
    job_ids = connection.scalars(ended.returning(Job.id)).all()
    connection.execute(delete(JobFile).where(JobFile.job_id.in_(job_ids)))
    return bool(job_ids)


def succeed(connection: Connection, job: Row[Any], artifact_id: str, cached: bool = False) -> bool:
    return _end(connection, _still_held(job), "succeeded", artifact_id=artifact_id, cached=cached)


def fail(connection: Connection, job: Row[Any], error: OpforgeError) -> None:
    _end(connection, _still_held(job), "failed", error)


def cancel(connection: Connection, job_id: str) -> None:
    _end(connection, (Job.id == job_id) & Job.status.in_(UNDER_WAY), "cancelled")


def recover_lapsed(connection: Connection, max_attempts: int) -> None:
    """Queue again the jobs whose worker died, unless that keeps happening."""
    lapsed = (Job.status == "running") & (Job.lease_expires_at < time.time())
    if connection.scalar(select(Job.id).where(lapsed).limit(1)):
        error = OpforgeError(
            "worker_lost", f"{max_attempts} workers died while building this; check their logs and memory"
        )
        _end(connection, lapsed & (Job.attempts >= max_attempts), "failed", error)
        connection.execute(update(Job).where(lapsed).values(status="queued"))


def queued_before(connection: Connection, moment: float, limit: int) -> Sequence[str]:
    return connection.scalars(
        select(Job.id).where(Job.status == "queued", Job.created_at < moment).order_by(Job.id).limit(limit)
    ).all()


def delete_finished_before(connection: Connection, moment: float) -> None:
    connection.execute(delete(Job).where(Job.finished_at < moment))


def append_log(connection: Connection, job_id: str, text: str) -> None:
    # PostgreSQL's text cannot hold NUL.
    connection.execute(insert(LogEntry).values(id=new_id(), job_id=job_id, text=text.replace("\0", "\ufffd")))


def read_log(connection: Connection, job_id: str) -> str:
    return "".join(connection.scalars(select(LogEntry.text).filter_by(job_id=job_id).order_by(LogEntry.id)))
