"""The types of the replies, for the API reference. `views` makes the replies, and tests hold those to these."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from opforge.manifest import Manifest, Report
from opforge.targets import Ability
from service.store import audit

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Error(BaseModel):
    code: str = Field(description="It is stable, so programs may go by it.")
    message: str
    details: dict[str, Any] = Field(description="`field` names the part of the request that is at fault.")


class ErrorReply(BaseModel):
    error: Error


class Actor(BaseModel):
    token_id: str | None = Field(description="Null for OPFORGE_ADMIN_TOKEN, and for a command on the server.")
    name: str


class Artifact(BaseModel):
    id: str
    url: str = Field(description="The path of its bundle.")
    project: str
    kind: str
    name: str
    op: str | None = Field(description="Null for a model.")
    target: str
    sha256: str = Field(description="Of its bundle.")
    size: int
    pinned: bool
    created_at: datetime
    manifest: Manifest


class Job(BaseModel):
    id: str
    project: str
    kind: str = Field(description="`compile`, `convert`, `pipeline_check` or `pipeline`.")
    status: Status
    cached: bool = Field(description="Whether the artifact existed before the request.")
    attempts: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    error: Error | None
    cancelled_by: Actor | None
    blocked: Error | None = Field(description="Why no live worker can take it.")
    result: Report | list[dict[str, Any]] | None = Field(description="A check's report, or a pipeline's records.")
    artifact: Artifact | None
    pipeline: str | None = None
    wanted_by: int | None = Field(None, description="In the reply to a cancel: how many tokens it goes on for.")


class BatchItem(BaseModel):
    spec: int = Field(description="Its position in the batch.")
    target: str | None
    status: int = Field(description="What `/compile` would have answered.")
    job: Job | None
    error: Error | None


class BatchReply(BaseModel):
    succeeded: int
    under_way: int
    failed: int
    items: list[BatchItem]
    error: Error | None = Field(None, description="When a zip was asked for, and a bundle is missing.")


class PipelineStep(BaseModel):
    name: str
    type: str
    kind: str
    inputs: list[str]
    writes: list[str]


class Pipeline(BaseModel):
    id: str
    project: str
    name: str
    created_at: datetime
    steps: list[PipelineStep]
    keys: list[str] = Field(description="Of each record.")
    notices: list[str]


class PipelineBuild(BaseModel):
    step: str
    shapes: list[list[int | str | None]]
    job: str
    status: Status | None


class PipelineDetails(Pipeline):
    files: dict[str, str] = Field(description="The SHA-256 of each, by its name.")
    builds: list[PipelineBuild]


class StepType(BaseModel):
    name: str
    kind: str
    summary: str
    settings: list[str]
    writes: list[str]
    reads: list[str] | None = None
    step: str | None = None


class NodeMapping(BaseModel):
    format: str
    type: str
    overrides: bool = Field(description="Whether it replaces a built-in mapping.")


class Op(BaseModel):
    """A built-in op has `kernels`, and a saved one has `saved` and the keys after it."""

    name: str
    aliases: list[str]
    summary: str
    kernels: list[str] | None = None
    inputs: list[str] | None = None
    dtypes: list[str] | None = None
    attrs: dict[str, Any] | None = Field(None, description="A JSON Schema.")
    saved: bool = False
    sha256: str | None = None
    token_id: str | None = None
    saved_at: datetime | None = None
    maps: list[NodeMapping] | None = None
    language: str | None = None
    entry: str | None = None
    source: str | None = Field(None, description="Only from `GET /ops/{name}`.")


class TargetWorkers(BaseModel):
    build: int
    native: int
    emulated: int


class Target(BaseModel):
    name: str
    device: str
    summary: str
    vector_bytes: int
    host: bool
    caveat: str | None
    workers: TargetWorkers
    runs: Literal["native", "emulated"] | None
    reason: str | None = Field(description="Why no live worker runs it.")


class Format(BaseModel):
    name: str
    summary: str
    files: list[str]
    to: list[str]
    nodes: list[str]


class Worker(BaseModel):
    name: str
    host: str
    state: Literal["idle", "building", "draining", "out_of_space"]
    jobs: list[str] = Field(description="Those that the token may see.")
    toolchain: str
    plugins: list[str]
    targets: dict[str, Ability]
    missing_protections: list[str]
    admin_jobs_only: bool
    started_at: datetime
    seen_at: datetime


class Health(BaseModel):
    status: Literal["ok"]


class Readiness(BaseModel):
    status: Literal["ready"]
    workers: int
    broker: Literal["up", "down"]
    missing_protections: list[str]


class Token(BaseModel):
    id: str
    project: str
    name: str
    scopes: list[str]
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class NewToken(Token):
    token: str


class Project(BaseModel):
    name: str
    created_at: datetime
    quota_bytes: int | None = Field(description="Null if it has none.")
    used_bytes: int


class Subject(BaseModel):
    kind: audit.Kind
    id: str
    name: str


class AuditEvent(BaseModel):
    id: str
    project: str
    created_at: datetime
    action: audit.Action
    by: Actor
    subject: Subject
    details: dict[str, Any]


def page_of(item: Any) -> type[BaseModel]:
    after = Field(description="The `cursor` of the next page, or null on the last.")
    return create_model(f"{item.__name__}Page", items=(list[item], ...), next=(str | None, after))
