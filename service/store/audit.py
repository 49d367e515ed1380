"""The admins' log. An event is written in the transaction of its change, so none is lost or untrue."""

import json
import logging
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Connection, Select, delete, insert, select

from service.store import clock
from service.store.models import AuditEvent, first_id_at, new_id
from service.store.projects import within

Action = Literal["made", "replaced", "revoked", "pinned", "unpinned", "deleted", "cancelled", "limited"]
Kind = Literal["token", "artifact", "op", "pipeline", "job", "project"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Actor:
    """Who does something: a token, or else one of the two below."""

    token_id: str | None
    name: str


ADMIN_SETTING = Actor(None, "OPFORGE_ADMIN_TOKEN")
SERVER = Actor(None, "a command on the server")


@dataclass(frozen=True)
class Subject:
    project: str
    kind: Kind
    id: str
    name: str

    @classmethod
    def of(cls, kind: Kind, row: Any) -> "Subject":
        """A saved op has only its name."""
        return cls(row.project, kind, getattr(row, "id", row.name), row.name)


def visible(project: str) -> Select[Any]:
    return select(AuditEvent.__table__).where(within(AuditEvent.project, project))


def matching(project: str, action: Action | None, kind: Kind | None) -> Select[Any]:
    query = visible(project).where(AuditEvent.action == action) if action else visible(project)
    return query.where(AuditEvent.kind == kind) if kind else query


def record(connection: Connection, actor: Actor, action: Action, subject: Subject, **details: Any) -> None:
    now = clock.now(connection)
    event = insert(AuditEvent).values(
        id=new_id(now),
        project=subject.project,
        action=action,
        kind=subject.kind,
        subject_id=subject.id,
        subject_name=subject.name,
        details=json.dumps(details),
        token_id=actor.token_id,
        token_name=actor.name,
        created_at=now,
    )
    connection.execute(event)
    facts = {subject.kind: subject.id, "project": subject.project, "token_id": actor.token_id}
    log.info("%s %s is %s", subject.kind, subject.id, action, extra=facts)


def forget_before(connection: Connection, moment: float) -> None:
    connection.execute(delete(AuditEvent).where(AuditEvent.id < first_id_at(moment)))
