"""What the routes work with, as typed dependencies."""

import hmac
from dataclasses import dataclass
from typing import Annotated, Any

from celery import Celery
from fastapi import Depends, Request
from sqlalchemy import Engine, Row

from opforge.plugin import Registry
from service.api import cookies
from service.api.errors import HttpError
from service.api.transactions import ShortTransactions
from service.api.watcher import Watcher
from service.settings import Settings
from service.stopping import Stop
from service.store import sign_ins, tokens


@dataclass(frozen=True)
class Service:
    settings: Settings
    engine: Engine
    short: ShortTransactions
    celery: Celery
    registry: Registry
    host_target: str
    stop: Stop
    watcher: Watcher


@dataclass(frozen=True)
class Caller:
    service: Service
    token_id: str | None
    scopes: list[str]
    token_name: str = "OPFORGE_ADMIN_TOKEN"

    def may(self, scope: str) -> bool:
        return tokens.includes(self.scopes, scope)

    def require(self, scope: str, action: str = "this route") -> None:
        if not self.may(scope):
            raise HttpError(403, "forbidden", f'{action} needs the scope "{scope}"; use a token that has it')


def _unauthorized(problem: str) -> HttpError:
    return HttpError(401, "unauthorized", problem, {"WWW-Authenticate": "Bearer"})


def admin_token(service: Service) -> bytes:
    """Empty if the setting is."""
    setting = service.settings.admin_token
    return setting.get_secret_value().strip().encode() if setting else b""


def _holder_of(service: Service, token: Row[Any] | None) -> Caller:
    if token is None or token.revoked_at:
        raise _unauthorized("the token is unknown or revoked; ask an admin for a new one")
    if token.is_expired:
        raise _unauthorized("the token has expired; ask an admin for a new one")
    return Caller(service, token.id, token.scopes.split(), token.name)


async def by_token(service: Service, secret: bytes) -> Caller:
    if (admin := admin_token(service)) and hmac.compare_digest(secret, admin):
        return Caller(service, None, ["admin"])
    text = secret.decode("latin-1")
    return _holder_of(service, await service.short.run(lambda connection: tokens.find(connection, text)))


async def _by_sign_in(service: Service, cookie: str) -> Caller:
    sign_in = await service.short.run(lambda connection: sign_ins.find(connection, cookie))
    if sign_in and sign_in.token_id:
        return _holder_of(service, await service.short.run(lambda connection: tokens.get(connection, sign_in.token_id)))
    if sign_in and hmac.compare_digest(sign_in.admin_proof, sign_ins.proof(cookie, admin_token(service))):
        return Caller(service, None, ["admin"])
    raise _unauthorized("the sign-in has ended; sign in again")


async def authenticate(request: Request) -> Caller:
    service: Service = request.app.state.service
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and (secret := secret.strip()):
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        return await by_token(service, secret.encode("latin-1"))
    if cookie := request.cookies.get(cookies.SIGN_IN):
        caller = await _by_sign_in(service, cookie)
        if request.method not in ("GET", "HEAD"):
            cookies.refuse_forgery(request, cookie, request.headers.get(cookies.CSRF_HEADER, ""))
        return caller
    raise _unauthorized('send a token, in the header "Authorization: Bearer TOKEN"')


def _needs(scope: str) -> Any:
    async def authorize(request: Request) -> Caller:
        caller = request.state.caller = await authenticate(request)
        caller.require(scope)
        return caller

    return Depends(authorize)


Reader = Annotated[Caller, _needs("read")]
Builder = Annotated[Caller, _needs("build")]
Admin = Annotated[Caller, _needs("admin")]
