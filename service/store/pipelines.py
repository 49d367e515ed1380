"""Stored pipelines, their files, and the builds that they have started."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, Select, delete, func, insert, select, update

from service.store import audit, blobs, jobs, tokens
from service.store.blobs import Content
from service.store.clock import NOW
from service.store.database import upsert
from service.store.models import Job, Pipeline, PipelineBuild, PipelineFile
from service.store.projects import within

# The name of the config among a pipeline's files. No upload's is empty, so it sorts first.
CONFIG = ""
# After this long, a build that failed is tried again.
RETRY_SECONDS = 86400


def visible(project: str, *columns: Any) -> Select[*tuple[Any, ...]]:
    """The base of every query that is made for a token."""
    return select(*(columns or [Pipeline.__table__])).select_from(Pipeline).where(within(Pipeline.project, project))


def get(connection: Connection, project: str, pipeline_id: str) -> Row[Any] | None:
    return connection.execute(visible(project).filter_by(id=pipeline_id)).first()


def find(connection: Connection, project: str, key: str) -> Row[Any] | None:
    return connection.execute(visible(project).filter_by(request_key=key).order_by(Pipeline.id)).first()


def count(connection: Connection, project: str) -> int:
    return connection.scalar(visible(project, func.count())) or 0


def add(connection: Connection, job: Row[Any], name: str, description: str) -> None:
    """It takes over the files of the job that checked it."""
    facts = {"project": job.project, "request_key": job.request_key, "token_id": job.token_id, "created_at": NOW}
    connection.execute(insert(Pipeline).values(id=job.id, name=name, description=description, **facts))
    files = [{"name": name, **vars(content)} for name, content in jobs.files_of(connection, job.id).items()]
    connection.execute(insert(PipelineFile).values(pipeline_id=job.id), files)
    subject = audit.Subject(job.project, "pipeline", job.id, name)
    audit.record(connection, tokens.actor_of(connection, job.token_id), "made", subject)


def files_of(connection: Connection, pipeline_id: str) -> dict[str, Content]:
    query = select(PipelineFile.name, PipelineFile.sha256, PipelineFile.size).filter_by(pipeline_id=pipeline_id)
    return {name: Content(sha256, size) for name, sha256, size in connection.execute(query)}


def remove(connection: Connection, pipeline_id: str, actor: audit.Actor) -> None:
    """Its runs under way are cancelled. The bundles that it had built stay in the cache."""
    lock(connection, pipeline_id)
    jobs.cancel(connection, Job.pipeline_id == pipeline_id, actor)
    blobs.touch(connection, {content.sha256 for content in files_of(connection, pipeline_id).values()})
    connection.execute(delete(Pipeline).filter_by(id=pipeline_id))


def builds_of(connection: Connection, pipeline_id: str, step: str | None = None) -> Sequence[Row[Any]]:
    """Those of the last day, each with its job's status."""
    query = select(PipelineBuild.__table__, Job.status).outerjoin(Job, Job.id == PipelineBuild.job_id)
    query = query.where(PipelineBuild.pipeline_id == pipeline_id, PipelineBuild.asked_at > NOW - RETRY_SECONDS)
    query = query if step is None else query.where(PipelineBuild.step == step)
    return connection.execute(query.order_by(PipelineBuild.asked_at)).all()


def may_build(connection: Connection, pipeline_id: str, step: str, key: str) -> bool:
    """For a bundle that the cache lacks. If its last build succeeded, it was evicted or the toolchain has changed."""
    statuses = {build.request_key: build.status for build in builds_of(connection, pipeline_id, step)}
    return statuses.get(key, "succeeded") == "succeeded"


def lock(connection: Connection, pipeline_id: str) -> bool:
    """Whether it is still there. An update that changes nothing takes the lock."""
    unchanged = update(Pipeline).filter_by(id=pipeline_id).values(name=Pipeline.name)
    return connection.execute(unchanged).rowcount > 0


def note_build(connection: Connection, pipeline_id: str, step: str, shapes: str, job: Mapping[str, Any]) -> None:
    old = PipelineBuild.asked_at < NOW - RETRY_SECONDS
    connection.execute(delete(PipelineBuild).where(PipelineBuild.pipeline_id == pipeline_id, old))
    which = {"pipeline_id": pipeline_id, "step": step, "request_key": job["request_key"]}
    latest = {"job_id": job["id"], "asked_at": NOW}
    row = upsert(connection, PipelineBuild).values(shapes=shapes, **which, **latest)
    connection.execute(row.on_conflict_do_update(index_elements=list(which), set_=latest))
