"""`/tokens`"""

import logging
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from opforge.specs import Spec
from service.api.bodies import documented_body, read_json, schema_reference
from service.api.context import Admin, Service
from service.api.errors import json_reply, not_found
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, PageSize, Text
from service.api.views import token_view
from service.store import tokens
from service.store.database import page
from service.store.models import Token

router = APIRouter(prefix="/tokens", tags=["tokens"])

log = logging.getLogger(__name__)


class TokenSpec(Spec):
    name: Text = Field(min_length=1, max_length=200)
    scopes: list[Literal["read", "build", "code", "admin"]] = Field(min_length=1)
    expires_in_days: float | None = Field(None, gt=0, le=36500, strict=True)


def _create(service: Service, spec: TokenSpec) -> dict[str, Any]:
    secret = tokens.new_secret()
    with service.engine.begin() as connection:
        token = tokens.add(connection, secret, spec.name, spec.scopes, spec.expires_in_days)
    log.info("token %s is made", token.id, extra={"token_id": token.id, "scopes": token.scopes})
    return token_view(token) | {"token": secret}


@router.post("", openapi_extra=documented_body("application/json", schema_reference(TokenSpec)))
async def create_token(request: Request, caller: Admin) -> Response:
    """The reply is the only place where the token is ever shown."""
    spec = await read_json(request, caller.service.settings, TokenSpec)
    return json_reply(await run_in_threadpool(_create, caller.service, spec), headers={"Cache-Control": "no-store"})


@router.get("")
def list_tokens(caller: Admin, cursor: Cursor = None, limit: PageSize = DEFAULT_PAGE_SIZE) -> Response:
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, select(Token.__table__), Token.id, cursor, limit)
    return json_reply({"items": [token_view(row) for row in rows], "next": after})


@router.delete("/{token_id}", status_code=204)
def revoke_token(caller: Admin, token_id: Text) -> None:
    with caller.service.engine.begin() as connection:
        if not tokens.revoke(connection, token_id):
            raise not_found("token")
    log.info("token %s is revoked", token_id, extra={"token_id": token_id})
