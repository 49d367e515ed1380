"""Bearer tokens. Only their hashes are stored; being long and random, they need no slow hash."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, insert, select, update

from service.store import clock
from service.store.models import Token, new_id

# Each includes the ones before it.
SCOPES = ("read", "build", "code", "admin")

EVERY = select(Token.__table__, (Token.expires_at <= clock.NOW).label("is_expired"))
_BY_HASH = EVERY.where(Token.secret_sha256 == bindparam("digest"))


def new_secret() -> str:
    return f"opf_{secrets.token_urlsafe(32)}"


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def add(connection: Connection, secret: str, name: str, scopes: Iterable[str], days: float | None = None) -> Row[Any]:
    now = clock.now(connection)
    row = insert(Token).values(
        id=new_id(now),
        name=name,
        secret_sha256=digest_of(secret),
        scopes=" ".join(dict.fromkeys(scopes)),
        created_at=now,
        expires_at=None if days is None else now + days * 86400,
    )
    return connection.execute(row.returning(Token.__table__)).one()


def find(connection: Connection, secret: str) -> Row[Any] | None:
    return connection.execute(_BY_HASH, {"digest": digest_of(secret)}).first()


def get(connection: Connection, token_id: str) -> Row[Any] | None:
    return connection.execute(EVERY.where(Token.id == token_id)).first()


def includes(scopes: Iterable[str], scope: str) -> bool:
    return not set(SCOPES[SCOPES.index(scope) :]).isdisjoint(scopes)


def has_scope(connection: Connection, token_id: str | None, scope: str) -> bool:
    """No id stands for OPFORGE_ADMIN_TOKEN."""
    scopes = "admin" if token_id is None else connection.scalar(select(Token.scopes).filter_by(id=token_id))
    return includes((scopes or "").split(), scope)


def revoke(connection: Connection, token_id: str) -> bool:
    revoked = update(Token).where(Token.id == token_id).values(revoked_at=func.coalesce(Token.revoked_at, clock.NOW))
    return connection.execute(revoked).rowcount > 0
