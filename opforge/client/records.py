"""What the service replies with. Keys that a newer service adds are kept as attributes."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from opforge.manifest import Port, Report


class Record(BaseModel):
    model_config = ConfigDict(extra="allow")


class Actor(Record):
    """Who did something. OPFORGE_ADMIN_TOKEN and the server's commands have no `token_id`."""

    token_id: str | None
    name: str


class Artifact(Record):
    id: str
    project: str = "default"
    name: str
    target: str | None = None
    # Of its zip.
    sha256: str
    size: int
    pinned: bool = False
    created_at: str | None = None
    manifest: dict[str, Any] = Field(repr=False)


class Job(Record):
    id: str
    project: str = "default"
    kind: str
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    cached: bool
    created_at: str | None = None
    error: dict[str, Any] | None = None
    # Why no worker can take it, in the shape of an error.
    blocked: dict[str, Any] | None = None
    cancelled_by: Actor | None = None
    # Only in the reply to a cancel: how many other tokens it goes on for.
    wanted_by: int | None = None
    result: Any = None
    artifact: Artifact | None = None

    @property
    def is_under_way(self) -> bool:
        return self.status in ("queued", "running")


class BatchItem(Record):
    """One spec, by its position, for one target. `status` is what `/compile` would have answered."""

    spec: int
    target: str | None
    status: int
    job: Job | None
    error: dict[str, Any] | None


class Check(Report):
    """A dynamic dimension of a port is None."""

    inputs: list[Port]
    outputs: list[Port]


class Token(Record):
    id: str
    project: str = "default"
    name: str
    scopes: list[str]
    created_at: str
    expires_at: str | None
    revoked_at: str | None
    # Only when it is made.
    token: str | None = Field(None, repr=False)


class Project(Record):
    name: str
    created_at: str
    # None if it has no quota.
    quota_bytes: int | None
    used_bytes: int


class Subject(Record):
    kind: str
    id: str
    name: str


class AuditEvent(Record):
    id: str
    project: str
    created_at: str
    by: Actor
    action: str
    subject: Subject
    details: dict[str, Any]
