"""Bearer tokens. Only their hashes are stored; being long and random, they need no slow hash."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Row, Select, bindparam, insert, select, update

from service.store import audit, clock, projects
from service.store.audit import Actor, Subject
from service.store.models import DEFAULT_PROJECT, Token, new_id

# Each includes the ones before it.
SCOPES = ("read", "build", "code", "admin")


def visible(project: str) -> Select[Any]:
    """The base of every query that is made for a token."""
    query = select(Token.__table__, (Token.expires_at <= clock.NOW).label("is_expired"))
    return query.where(projects.within(Token.project, project))


_BY_HASH = visible(projects.EVERY).where(Token.secret_sha256 == bindparam("digest"))


def new_secret() -> str:
    return f"opf_{secrets.token_urlsafe(32)}"


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def add(
    connection: Connection,
    project: str,
    secret: str,
    name: str,
    scopes: Iterable[str],
    days: float | None = None,
    actor: Actor = audit.SERVER,
) -> Row[Any]:
    """A project begins with its first token."""
    if projects.ensure(connection, project):
        audit.record(connection, actor, "made", Subject(project, "project", project, project))
    now = clock.now(connection)
    row = insert(Token).values(
        id=new_id(now),
        project=project,
        name=name,
        secret_sha256=digest_of(secret),
        scopes=" ".join(dict.fromkeys(scopes)),
        created_at=now,
        expires_at=None if days is None else now + days * 86400,
    )
    token = connection.execute(row.returning(Token.__table__)).one()
    audit.record(connection, actor, "made", Subject.of("token", token), scopes=token.scopes.split())
    return token


def find(connection: Connection, secret: str) -> Row[Any] | None:
    return connection.execute(_BY_HASH, {"digest": digest_of(secret)}).first()


def get(connection: Connection, project: str, token_id: str) -> Row[Any] | None:
    return connection.execute(visible(project).where(Token.id == token_id)).first()


def actor_of(connection: Connection, token_id: str | None) -> Actor:
    if token_id is None:
        return audit.ADMIN_SETTING
    return Actor(token_id, connection.scalar(select(Token.name).filter_by(id=token_id)) or "")


def includes(scopes: Iterable[str], scope: str) -> bool:
    return not set(SCOPES[SCOPES.index(scope) :]).isdisjoint(scopes)


def has_scope(connection: Connection, token_id: str | None, scope: str) -> bool:
    """No id stands for OPFORGE_ADMIN_TOKEN."""
    scopes = "admin" if token_id is None else connection.scalar(select(Token.scopes).filter_by(id=token_id))
    return includes((scopes or "").split(), scope)


def manages_all(project: str, scopes: Iterable[str]) -> bool:
    return project == DEFAULT_PROJECT and includes(scopes, "admin")


def is_service_admin(connection: Connection, token_id: str | None) -> bool:
    """No id stands for OPFORGE_ADMIN_TOKEN."""
    if token_id is None:
        return True
    token = connection.execute(select(Token.project, Token.scopes).filter_by(id=token_id)).first()
    return token is not None and manages_all(token.project, token.scopes.split())


def live_admins(connection: Connection, project: str) -> set[str]:
    """Their ids."""
    found = connection.execute(visible(project).where(Token.revoked_at.is_(None), Token.scopes.contains("admin")))
    return {token.id for token in found if not token.is_expired}


def revoke(connection: Connection, token: Row[Any], actor: Actor) -> None:
    revoked = update(Token).where(Token.id == token.id, Token.revoked_at.is_(None)).values(revoked_at=clock.NOW)
    if connection.execute(revoked).rowcount:
        audit.record(connection, actor, "revoked", Subject.of("token", token))
