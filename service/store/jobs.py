"""Jobs as the API sees them: accepted, looked up and cancelled. `claims` has the workers' side."""

import json
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, bindparam, delete, func, insert, select, update

from opforge.errors import OpforgeError
from service.store import clock, counters, tokens, workers
from service.store.audit import Actor
from service.store.blobs import Content
from service.store.database import upsert
from service.store.errors import TryLater
from service.store.models import Interest, Job, JobFile, LogEntry, new_id
from service.store.projects import within
from service.store.routing import Skills, needs_of

UNDER_WAY = ("queued", "running")
ENDED = ("succeeded", "failed", "cancelled")
# These wait in a lane of their own, and are no part of the cache.
PIPELINE_KINDS = CHECK, RUN = "pipeline_check", "pipeline"
# All but the request and the result, which may be large.
_SUMMARY = [column for column in Job.__table__.columns if column.name not in ("request", "result")]

_INSERT = insert(Job.__table__)  # type: ignore[arg-type]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Admission:
    """The rules for new jobs. An engine carries them, as its execution option `admission`."""

    max_waiting: int | None = None
    # The plugin that a key of a request needs, such as ("op", "acme.scale").
    plugins: Mapping[tuple[str, str], str] = field(default_factory=dict)

    def plugins_for(self, request: Mapping[str, Any]) -> str:
        texts = ((key, value) for key, value in request.items() if isinstance(value, str))
        # A target may name a CPU and a device.
        needed = {self.plugins.get((key, part)) for key, value in texts for part in (value, *value.split("+", 1))}
        return " ".join(sorted(filter(None, needed)))


def visible(project: str, *columns: Any) -> Select[*tuple[Any, ...]]:
    """The base of every query that is made for a token."""
    return select(*(columns or _SUMMARY)).select_from(Job).where(within(Job.project, project))


@cache
def _by_id(project: str) -> Select[*tuple[Any, ...]]:
    return visible(project, *_SUMMARY, Job.result).where(Job.id == bindparam("id"))


def get(connection: Connection, project: str, job_id: str) -> Mapping[str, Any] | None:
    found = explained(connection, connection.execute(_by_id(project), {"id": job_id}).mappings())
    return found[0] if found else None


def matching(project: str, status: str | None, kind: str | None) -> Select[Any]:
    query = visible(project).where(Job.status == status) if status else visible(project)
    return query.where(Job.kind == kind) if kind else query


def ended_among(connection: Connection, job_ids: Collection[str]) -> Sequence[str]:
    return connection.scalars(select(Job.id).where(Job.id.in_(job_ids), Job.finished_at.is_not(None))).all()


def explained(connection: Connection, rows: Iterable[Mapping[Any, Any]]) -> list[Mapping[str, Any]]:
    """A queued job gets `blocked`: why no live worker can take it, or None."""
    found = list(rows)
    is_any_queued = any(job["status"] == "queued" for job in found)
    takers = workers.takers(connection) if is_any_queued else []
    return [{**job, "blocked": _why_blocked(job, takers)} if job["status"] == "queued" else job for job in found]


def _why_blocked(job: Mapping[str, Any], takers: Sequence[Skills]) -> OpforgeError | None:
    needed = job["plugins"].split()
    if not takers:
        advice = "run `opforge worker`, or see in GET /workers why those that are up take none"
        return OpforgeError("no_workers", f"no live worker can take this job; {advice}")
    if not any(each.may_take(job["plugins"], by_admin=True) for each in takers):
        lacking = sorted(name for name in needed if any(name not in each.plugins for each in takers))
        problem = f"no live worker can take this job, which needs the plugin {' and '.join(lacking)}"
        return OpforgeError("no_worker_with_plugin", f"{problem}; install it on a worker", {"plugins": lacking})
    if not any(each.may_take(job["plugins"], job["by_admin"]) for each in takers):
        cause = "without Landlock, a worker runs only the jobs of the service's admins"
        advice = "ask an admin to start a worker that has Landlock, or to set OPFORGE_ALLOW_UNCONFINED_BUILDS=true"
        return OpforgeError("no_confined_worker", f"no live worker can take this job: {cause}; {advice}")
    return None


def record_hit(
    connection: Connection, project: str, kind: str, key: str, artifact_id: str, token_id: str | None
) -> Mapping[str, Any]:
    """One insert, as hits are many and must be quick. `housekeeping.count_hits` does the rest."""
    now = clock.now(connection)
    job = {"id": new_id(now), "kind": kind, "status": "succeeded", "request_key": key, "cached": True, "attempts": 0}
    job |= {"artifact_id": artifact_id, "token_id": token_id, "created_at": now, "finished_at": now, "uncounted": True}
    job["project"] = project
    connection.execute(_INSERT, job)
    return job


def enqueue(
    connection: Connection,
    project: str,
    kind: str,
    key: str,
    request: Mapping[str, Any],
    files: Mapping[str, Content],
    token_id: str | None,
    plugins: Collection[str] | None = None,
    may_run_code: bool = False,
) -> tuple[Mapping[str, Any], bool]:
    """The job for this request, and whether it is new and not an equal one that is under way."""
    admission: Admission = connection.get_execution_options().get("admission", Admission())
    # First, since its lock makes submissions take turns, and so keeps the count of waiting jobs exact.
    counters.add(connection, {(project, "misses", ""): int(kind not in PIPELINE_KINDS)})
    now = clock.now(connection)
    job_id = new_id(now)
    row = upsert(connection, Job).values(
        id=job_id,
        project=project,
        kind=kind,
        status="queued",
        # Each run has an artifact of its own.
        request_key=key + job_id if kind == RUN else key,
        active_key=key,
        cached=False,
        token_id=token_id,
        by_admin=tokens.is_service_admin(connection, token_id),
        may_run_code=may_run_code or "language" in request,
        created_at=now,
        request=json.dumps(request),
        is_long=kind != "compile" or bool(request.get("tune")),
        plugins=admission.plugins_for(request) if plugins is None else " ".join(plugins),
        pipeline_id=request.get("pipeline"),
        **needs_of(request),
    )
    # An admin who sends the same request vouches for the other job, which the insert then returns.
    vouched = {"by_admin": Job.by_admin | row.excluded.by_admin}
    shared = row.on_conflict_do_update(index_elements=["active_key"], set_=vouched)
    (job,) = explained(connection, connection.execute(shared.returning(*_SUMMARY)).mappings())
    asked = upsert(connection, Interest).values(job_id=job["id"], token_id=token_id or "")
    connection.execute(asked.on_conflict_do_update(index_elements=["job_id", "token_id"], set_={"withdrawn": False}))
    if job["id"] != job_id:
        return job, False
    if admission.max_waiting:
        check_waiting(connection, token_id, admission.max_waiting)
    for name, content in files.items():
        connection.execute(insert(JobFile).values(job_id=job_id, name=name, sha256=content.sha256, size=content.size))
    log.info("job %s is queued", job_id, extra={"job": job_id, "kind": kind, "project": project, "token_id": token_id})
    return job, True


def check_waiting(connection: Connection, token_id: str | None, limit: int, more: int = 0) -> None:
    waiting = select(func.count()).where(Job.status == "queued", Job.token_id == token_id)
    if (connection.scalar(waiting) or 0) + more > limit:
        advice = "send this when some have started, or raise OPFORGE_MAX_WAITING_JOBS"
        raise TryLater(429, "too_many_jobs", f"this token has {limit} jobs waiting; {advice}", 10, limit=limit)


def files_of(connection: Connection, job_id: str) -> dict[str, Content]:
    rows = connection.execute(select(JobFile.name, JobFile.sha256, JobFile.size).filter_by(job_id=job_id))
    return {name: Content(sha256, size) for name, sha256, size in rows}


def end(
    connection: Connection, which: ColumnElement[bool], status: str, error: OpforgeError | None = None, **values: Any
) -> bool:
    """The one way for a job under way to end. False if `which` matches none."""
    if error:
        values |= {"error": json.dumps(error.as_json()), "error_status": error.status}
    ended = update(Job).where(which).values(status=status, active_key=None, finished_at=clock.NOW, **values)
    found = connection.execute(ended.returning(Job.id, Job.project)).all()
    totals: Counter[counters.Key] = Counter()
    for job_id, project in found:
        for model in (JobFile, Interest):
            connection.execute(delete(model).filter_by(job_id=job_id))
        totals.update([(project, "ended", status), *([(project, "failures", error.code)] if error else [])])
        details = {"job": job_id, "status": status, "code": error and error.code}
        log.info("job %s %s", job_id, f"failed: {error.code}" if error else status, extra=details)
    counters.add(connection, totals)
    return bool(found)


def cancel(connection: Connection, which: ColumnElement[bool], actor: Actor) -> None:
    """For every token that has asked for them. `interests` withdraws only one."""
    end(connection, which & Job.status.in_(UNDER_WAY), "cancelled", cancelled_by=json.dumps(vars(actor)))


def append_log(connection: Connection, job_id: str, text: str) -> None:
    entry_id = new_id(clock.now(connection))
    # PostgreSQL's text cannot hold NUL.
    connection.execute(insert(LogEntry).values(id=entry_id, job_id=job_id, text=text.replace("\0", "\ufffd")))


def read_log(connection: Connection, job_id: str) -> str:
    return "".join(connection.scalars(select(LogEntry.text).filter_by(job_id=job_id).order_by(LogEntry.id)))
