"""What the routes work with, as typed dependencies."""

import hmac
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from celery import Celery
from fastapi import Depends, Query, Request
from sqlalchemy import Engine, Row

from opforge.plugin import Registry
from service.api import cookies
from service.api.errors import HttpError, not_found
from service.api.transactions import ShortTransactions
from service.api.watcher import Watcher
from service.settings import Settings
from service.stopping import Stop
from service.store import projects, sign_ins, tokens
from service.store.audit import ADMIN_SETTING, Actor
from service.store.models import DEFAULT_PROJECT
from service.store.quotas import Quotas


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

    @property
    def quotas(self) -> Quotas:
        return Quotas.set_by(self.settings)


@dataclass(frozen=True)
class Caller:
    service: Service
    token_id: str | None
    scopes: list[str]
    token_name: str
    # Where it builds, takes hits, and has its uploads and saved ops.
    project: str
    # What it may look up and list: that project, or `projects.EVERY`.
    sees: str
    manages_all: bool

    @property
    def actor(self) -> Actor:
        return Actor(self.token_id, self.token_name)

    def may(self, scope: str) -> bool:
        return tokens.includes(self.scopes, scope)

    def require(self, scope: str, action: str = "this route") -> None:
        if not self.may(scope):
            raise HttpError(403, "forbidden", f'{action} needs the scope "{scope}"; use a token that has it')

    def require_service_admin(self, action: str) -> None:
        if not self.manages_all:
            advice = f'use an "admin" token of the project "{DEFAULT_PROJECT}"'
            raise HttpError(403, "forbidden", f"{action} needs an admin of the whole service; {advice}")


def _caller(service: Service, actor: Actor, project: str, scopes: list[str]) -> Caller:
    manages_all = tokens.manages_all(project, scopes)
    sees = projects.EVERY if manages_all else project
    return Caller(service, actor.token_id, scopes, actor.name, project, sees, manages_all)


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
    return _caller(service, Actor(token.id, token.name), token.project, token.scopes.split())


async def by_token(service: Service, secret: bytes) -> Caller:
    if (admin := admin_token(service)) and hmac.compare_digest(secret, admin):
        return _caller(service, ADMIN_SETTING, DEFAULT_PROJECT, ["admin"])
    text = secret.decode("latin-1")
    return _holder_of(service, await service.short.run(lambda connection: tokens.find(connection, text)))


async def _by_sign_in(service: Service, cookie: str) -> Caller:
    sign_in = await service.short.run(lambda connection: sign_ins.find(connection, cookie))
    if sign_in and sign_in.token_id:
        token = await service.short.run(lambda connection: tokens.get(connection, projects.EVERY, sign_in.token_id))
        return _holder_of(service, token)
    if sign_in and hmac.compare_digest(sign_in.admin_proof, sign_ins.proof(cookie, admin_token(service))):
        return _caller(service, ADMIN_SETTING, DEFAULT_PROJECT, ["admin"])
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


async def _acting_in(caller: Caller, project: str) -> Caller:
    if project != caller.project:
        # Before any look-up, so that the answer does not tell whether it exists.
        caller.require_service_admin("naming another project")
        look_up = partial(projects.get, project=caller.sees, name=project)
        if not projects.NAME.fullmatch(project) or await caller.service.short.run(look_up) is None:
            raise not_found("project")
    return replace(caller, project=project, sees=project)


_ActingIn = Annotated[str | None, Query(description="For an admin of the whole service: act in this project alone.")]


def _needs(scope: str) -> Any:
    async def authorize(request: Request, project: _ActingIn = None) -> Caller:
        caller = request.state.caller = await authenticate(request)
        caller.require(scope)
        if project:
            caller = request.state.caller = await _acting_in(caller, project)
        return caller

    return Depends(authorize)


Reader = Annotated[Caller, _needs("read")]
Builder = Annotated[Caller, _needs("build")]
Admin = Annotated[Caller, _needs("admin")]
