"""The tables. Times are seconds since 1970, and JSON is text, so that SQLite and PostgreSQL behave alike."""

import secrets
from typing import Annotated

from sqlalchemy import BigInteger, Double, ForeignKey, Index, MetaData, Text, UniqueConstraint, false, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


def new_id(moment: float) -> str:
    """Ids sort by age, so one serves as a page's cursor."""
    return first_id_at(moment) + secrets.token_hex(7)


def first_id_at(moment: float) -> str:
    """Every id that was made earlier sorts before this."""
    return f"{max(int(moment * 1e6), 0):014x}"


Flag = Annotated[bool, mapped_column(server_default=false())]
# Separated by spaces.
Names = Annotated[str, mapped_column(server_default="")]
DEFAULT_PROJECT = "default"
# The project that a row belongs to.
Owner = Annotated[str, mapped_column(server_default=DEFAULT_PROJECT)]


class Base(DeclarativeBase):
    type_annotation_map = {str: Text, float: Double, int: BigInteger}  # noqa: RUF012 - SQLAlchemy's form
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )


class Project(Base):
    """It begins with its first token."""

    __tablename__ = "projects"

    name: Mapped[str] = mapped_column(primary_key=True)
    # None for the setting's.
    quota_bytes: Mapped[int | None]
    created_at: Mapped[float]


class AuditEvent(Base):
    """Who changed what. Names are copied, as it outlives what it is about."""

    __tablename__ = "audit_events"
    __table_args__ = (Index(None, "project", "id"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str]
    action: Mapped[str]
    kind: Mapped[str]
    subject_id: Mapped[str]
    subject_name: Mapped[str]
    details: Mapped[str]
    token_id: Mapped[str | None]
    token_name: Mapped[str]
    created_at: Mapped[float]


class Upload(Base):
    """A project has sent these bytes, so it may name them by their hash."""

    __tablename__ = "uploads"

    project: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(primary_key=True)
    used_at: Mapped[float]


class Token(Base):
    __tablename__ = "tokens"

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[Owner]
    name: Mapped[str]
    secret_sha256: Mapped[str] = mapped_column(unique=True)
    # Separated by spaces.
    scopes: Mapped[str]
    created_at: Mapped[float]
    expires_at: Mapped[float | None]
    revoked_at: Mapped[float | None]


class SignIn(Base):
    """A browser that is signed in to the dashboard."""

    __tablename__ = "sign_ins"

    # Of its cookie.
    secret_sha256: Mapped[str] = mapped_column(primary_key=True)
    token_id: Mapped[str | None]
    # In place of a token's id: OPFORGE_ADMIN_TOKEN, hashed with the cookie as the key.
    admin_proof: Mapped[str | None]
    expires_at: Mapped[float]


class Blob(Base):
    __tablename__ = "blobs"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    # A blob that nothing refers to is kept a while after this, for the write or download that may be under way.
    touched_at: Mapped[float] = mapped_column(index=True)


class Chunk(Base):
    __tablename__ = "chunks"

    sha256: Mapped[str] = mapped_column(ForeignKey(Blob.sha256, ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    data: Mapped[bytes]
    # Lets a read of any part be checked before it is sent.
    digest: Mapped[str] = mapped_column(server_default="")


class Folder(Base):
    """Where this database's objects lie in a bucket."""

    __tablename__ = "folders"

    name: Mapped[str] = mapped_column(primary_key=True)
    # The bucket and the prefix.
    url: Mapped[str]
    # Its marker in the bucket has this count too, unless another database has gone on with it.
    turn: Mapped[int]
    # If not, it is only read.
    is_owned: Mapped[Flag]
    # Its blobs were moved to the database, where new ones go too.
    is_closed: Mapped[Flag]
    # The key after which the next clean-up looks for orphans.
    listed_to: Mapped[str] = mapped_column(server_default="")


class StoredObject(Base):
    __tablename__ = "objects"
    __table_args__ = (Index(None, "folder", "sha256"),)

    key: Mapped[str] = mapped_column(primary_key=True)
    folder: Mapped[str] = mapped_column(ForeignKey(Folder.name))
    # None while it is written, and again when it waits to be deleted.
    sha256: Mapped[str | None] = mapped_column(ForeignKey(Blob.sha256), unique=True)
    size: Mapped[int]
    # When its write last made progress.
    touched_at: Mapped[float]
    # The SHA-256 of each chunk, end to end. None until all are stored.
    digests: Mapped[bytes | None]


class Artifact(Base):
    __tablename__ = "artifacts"
    __table_args__ = (
        UniqueConstraint("request_key", "toolchain"),
        Index(None, "op", "id"),
        Index(None, "target", "id"),
        Index(None, "pinned", "used_at", "size"),
        Index(None, "project", "id"),
        Index("ix_artifacts_eviction", "project", "pinned", "used_at", "size"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[Owner]
    request_key: Mapped[str]
    toolchain: Mapped[str]
    kind: Mapped[str]
    # None for a model.
    op: Mapped[str | None]
    target: Mapped[str]
    name: Mapped[str]
    sha256: Mapped[str] = mapped_column(ForeignKey(Blob.sha256), index=True)
    size: Mapped[int]
    created_at: Mapped[float]
    build_seconds: Mapped[float]
    manifest: Mapped[str]
    used_at: Mapped[float] = mapped_column(server_default="0")
    pinned: Mapped[Flag]
    # It is no hit until it has been built again.
    damaged: Mapped[Flag]
    # Its worker could not run it, so it is built again once one can.
    awaits_verifier: Mapped[Flag]
    # To build it again from. None if that would take uploads, which are not kept.
    request: Mapped[str | None]
    # The SHA-256 of each upload, by its name.
    uploads: Mapped[str] = mapped_column(server_default="{}")


class ArtifactShape(Base):
    """The shape of one of an artifact's inputs, as `8x128x64`."""

    __tablename__ = "artifact_shapes"

    shape: Mapped[str] = mapped_column(primary_key=True)
    artifact_id: Mapped[str] = mapped_column(ForeignKey(Artifact.id, ondelete="CASCADE"), primary_key=True, index=True)


class ArtifactRange(Base):
    """The sizes that one axis may have, of an input with dynamic dimensions."""

    __tablename__ = "artifact_ranges"

    artifact_id: Mapped[str] = mapped_column(ForeignKey(Artifact.id, ondelete="CASCADE"), primary_key=True)
    input: Mapped[int] = mapped_column(primary_key=True)
    axis: Mapped[int] = mapped_column(primary_key=True)
    rank: Mapped[int] = mapped_column(index=True)
    min: Mapped[int]
    max: Mapped[int]
    step: Mapped[int]
    # The first axis that is the same dimension.
    equals_axis: Mapped[int]


_STARTED = text("started_at IS NOT NULL")


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "status", "id"),
        Index(None, "kind", "id"),
        Index("ix_jobs_kind_status", "kind", "status", "id"),
        Index(None, "uncounted", postgresql_where=text("uncounted"), sqlite_where=text("uncounted = 1")),
        Index(None, "project", "id"),
        Index("ix_jobs_project_status", "project", "status", "id"),
        Index("ix_jobs_started", "project", "started_at", postgresql_where=_STARTED, sqlite_where=_STARTED),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[Owner]
    kind: Mapped[str]
    status: Mapped[str]
    request_key: Mapped[str]
    # The request key until the job ends. Being unique, it makes equal requests share one job.
    active_key: Mapped[str | None] = mapped_column(unique=True)
    cached: Mapped[bool]
    token_id: Mapped[str | None]
    # An admin of every project started or joined it, so a worker that cannot confine builds may take it.
    by_admin: Mapped[Flag]
    # No foreign key: a job's record outlives its artifact.
    artifact_id: Mapped[str | None]
    error: Mapped[str | None]
    error_status: Mapped[int | None]
    attempts: Mapped[int] = mapped_column(default=0)
    # Names the one claim that may still finish the job.
    claim: Mapped[str | None]
    lease_expires_at: Mapped[float | None]
    created_at: Mapped[float]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]
    # The canonical spec or options. A cache hit has none.
    request: Mapped[str | None]
    # Conversions and tuned builds wait in a lane of their own.
    is_long: Mapped[Flag]
    # Those that a worker must have to take it.
    plugins: Mapped[Names]
    # What `routing` picks its worker by.
    target: Mapped[str] = mapped_column(server_default="")
    need: Mapped[str] = mapped_column(server_default="build")
    may_run_code: Mapped[Flag]
    worker: Mapped[str | None]
    # A cache hit that the counters do not have yet.
    uncounted: Mapped[Flag]
    # Of a run. No foreign key: a job's record outlives its pipeline.
    pipeline_id: Mapped[str | None]
    # A run's records.
    result: Mapped[str | None]
    # An `Actor`.
    cancelled_by: Mapped[str | None]


class Interest(Base):
    """A token that has asked for a job, until the job ends."""

    __tablename__ = "interests"

    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id, ondelete="CASCADE"), primary_key=True)
    # Empty for OPFORGE_ADMIN_TOKEN.
    token_id: Mapped[str] = mapped_column(primary_key=True)
    withdrawn: Mapped[Flag]


class JobFile(Base):
    """An upload, until its job ends."""

    __tablename__ = "job_files"

    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id, ondelete="CASCADE"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(ForeignKey(Blob.sha256), index=True)
    size: Mapped[int]


class LogEntry(Base):
    __tablename__ = "log_entries"

    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey(Job.id, ondelete="CASCADE"), index=True)
    text: Mapped[str]


class Worker(Base):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    toolchain: Mapped[str]
    seen_at: Mapped[float]
    live_until: Mapped[float]
    host: Mapped[str] = mapped_column(server_default="")
    plugins: Mapped[Names]
    # An `Ability` for each target.
    targets: Mapped[str] = mapped_column(server_default="{}")
    missing_protections: Mapped[str] = mapped_column(server_default="[]")
    admin_jobs_only: Mapped[Flag]
    # Why it takes no jobs: `draining` or `out_of_space`.
    paused: Mapped[str | None]
    started_at: Mapped[float] = mapped_column(server_default="0")


class Counter(Base):
    __tablename__ = "counters"

    project: Mapped[Owner] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    label: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float]


class Sample(Base):
    """The highest figures that were seen in one minute. The first three are the counters' totals."""

    __tablename__ = "samples"

    # Or `projects.EVERY`, for the whole service.
    project: Mapped[Owner] = mapped_column(primary_key=True)
    minute: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    hits: Mapped[float]
    misses: Mapped[float]
    saved_seconds: Mapped[float]
    queued: Mapped[int]
    running: Mapped[int]
    workers: Mapped[int]


class TunedSchedule(Base):
    """A `Winner` of tuning."""

    __tablename__ = "tuned_schedules"

    project: Mapped[Owner] = mapped_column(primary_key=True)
    cpu: Mapped[str] = mapped_column(primary_key=True)
    toolchain: Mapped[str] = mapped_column(primary_key=True)
    # A hash of the op, its attrs, its inputs' shapes and dtypes, the target, and the kernels that accept it.
    layer: Mapped[str] = mapped_column(primary_key=True)
    op: Mapped[str]
    shapes: Mapped[str]
    kernel: Mapped[str]
    variant: Mapped[str]
    final: Mapped[bool]


class SavedOp(Base):
    """A custom op's source, stored under a name for its project."""

    __tablename__ = "saved_ops"

    project: Mapped[Owner] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    source: Mapped[str]
    sha256: Mapped[str]
    # Its entry in the catalogue, with its mappings.
    description: Mapped[str]
    token_id: Mapped[str | None]
    saved_at: Mapped[float]


class Pipeline(Base):
    """A config that has been checked. It has the id of the job that checked it."""

    __tablename__ = "pipelines"

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[Owner]
    request_key: Mapped[str] = mapped_column(index=True)
    name: Mapped[str]
    description: Mapped[str]
    token_id: Mapped[str | None]
    created_at: Mapped[float]


class PipelineFile(Base):
    """An upload, until its pipeline is deleted."""

    __tablename__ = "pipeline_files"

    pipeline_id: Mapped[str] = mapped_column(ForeignKey(Pipeline.id, ondelete="CASCADE"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(ForeignKey(Blob.sha256), index=True)
    size: Mapped[int]


class PipelineBuild(Base):
    """The latest build that a pipeline started for one of its models, on one target."""

    __tablename__ = "pipeline_builds"

    pipeline_id: Mapped[str] = mapped_column(ForeignKey(Pipeline.id, ondelete="CASCADE"), primary_key=True)
    step: Mapped[str] = mapped_column(primary_key=True)
    request_key: Mapped[str] = mapped_column(primary_key=True)
    shapes: Mapped[str]
    job_id: Mapped[str]
    asked_at: Mapped[float]
