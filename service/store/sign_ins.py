"""Browsers that are signed in. Each has a random cookie, of which only the hash is stored."""

import hmac
import secrets
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select

from service.store.clock import NOW
from service.store.models import SignIn
from service.store.tokens import digest_of

LIFE_SECONDS = 14 * 86400


def proof(cookie: str, fact: bytes) -> str:
    """Without the cookie, it says nothing of the fact: a copy of the database gives no way to test guesses."""
    return hmac.new(cookie.encode(), fact, "sha256").hexdigest()


def add(connection: Connection, token_id: str | None, admin_token: bytes) -> str:
    """The new cookie. With no token's id, it holds for as long as the admin token is this one."""
    cookie = secrets.token_urlsafe(32)
    row = insert(SignIn).values(
        secret_sha256=digest_of(cookie),
        token_id=token_id,
        admin_proof=None if token_id else proof(cookie, admin_token),
        expires_at=NOW + LIFE_SECONDS,
    )
    connection.execute(row)
    return cookie


def find(connection: Connection, cookie: str) -> Row[Any] | None:
    current = select(SignIn.__table__).where(SignIn.secret_sha256 == digest_of(cookie), SignIn.expires_at > NOW)
    return connection.execute(current).first()


def remove(connection: Connection, cookie: str) -> None:
    connection.execute(delete(SignIn).filter_by(secret_sha256=digest_of(cookie)))


def forget_expired(connection: Connection) -> None:
    connection.execute(delete(SignIn).where(SignIn.expires_at <= NOW))
