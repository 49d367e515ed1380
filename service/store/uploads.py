"""Which project has sent which bytes. Equal bytes are stored once, so the blobs alone would tell of others' files."""

from collections.abc import Collection

from sqlalchemy import CompoundSelect, Connection, delete, select, tuple_, union, update

from service.store.clock import NOW
from service.store.database import upsert
from service.store.models import Job, JobFile, Pipeline, PipelineFile, Upload
from service.store.projects import EVERY, within


def add(connection: Connection, project: str, hashes: Collection[str]) -> None:
    """Only for bytes that the project has really sent. They go in order, so that two writers cannot deadlock."""
    if hashes:
        row = upsert(connection, Upload).values(project=project, used_at=NOW)
        row = row.on_conflict_do_update(index_elements=["project", "sha256"], set_={"used_at": NOW})
        connection.execute(row, [{"sha256": sha256} for sha256 in sorted(set(hashes))])


def reuse(connection: Connection, project: str, sha256: str) -> bool:
    """Whether the project has sent them. If so, they are marked as used."""
    used = update(Upload).filter_by(project=project, sha256=sha256).values(used_at=NOW)
    return connection.execute(used).rowcount > 0


def needed(project: str, but_job: str = "") -> CompoundSelect[str, str, int]:
    """The project, hash and size of each file that a job under way or a pipeline keeps, once."""
    # Few jobs have files, and millions may be on record.
    owner = select(Job.project).where(Job.id == JobFile.job_id).scalar_subquery()
    of_jobs = select(owner.label("project"), JobFile.sha256, JobFile.size)
    of_pipelines = select(Pipeline.project, PipelineFile.sha256, PipelineFile.size).join(PipelineFile)
    return union(
        of_jobs.where(within(owner, project), JobFile.job_id != but_job),
        of_pipelines.where(within(Pipeline.project, project)),
    )


def forget_unused_since(connection: Connection, moment: float) -> None:
    """By the project's own use alone, however long another keeps the same bytes."""
    files = needed(EVERY).subquery()
    is_needed = tuple_(Upload.project, Upload.sha256).in_(select(files.c.project, files.c.sha256))
    connection.execute(delete(Upload).where(Upload.used_at < moment, ~is_needed))
