"""`/tokens`"""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from sqlalchemy import Connection, Row
from starlette.concurrency import run_in_threadpool

from opforge.errors import invalid
from opforge.specs import Spec
from service.api import schemas
from service.api.bodies import documented_body, read_json, schema_reference
from service.api.context import Admin, Caller
from service.api.errors import HttpError, existing, json_reply
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, PageSize, Text
from service.api.reference import (
    refusals,
    replies,
)
from service.api.views import token_view
from service.store import projects, tokens
from service.store.database import page
from service.store.models import DEFAULT_PROJECT, Token

router = APIRouter(prefix="/tokens", tags=["tokens"])


class TokenSpec(Spec):
    name: Text = Field(min_length=1, max_length=200)
    scopes: list[Literal["read", "build", "code", "admin"]] = Field(min_length=1)
    expires_in_days: float | None = Field(None, gt=0, le=36500, strict=True)
    project: str | None = Field(None, description="By default, the caller's own. A new name makes a project.")


_EXAMPLE = {"name": "ci", "scopes": ["build"], "expires_in_days": 90}


def _create(caller: Caller, spec: TokenSpec) -> dict[str, Any]:
    secret, project = tokens.new_secret(), caller.project if spec.project is None else spec.project
    if not projects.NAME.fullmatch(project):
        raise invalid("bad_name", "project", projects.NAME_RULE)
    if project != caller.project:
        caller.require_service_admin("making a token of another project")
    with caller.service.engine.begin() as connection:
        token = tokens.add(connection, project, secret, spec.name, spec.scopes, spec.expires_in_days, caller.actor)
    return token_view(token) | {"token": secret}


@router.post(
    "",
    openapi_extra=documented_body("application/json", schema_reference(TokenSpec), example=_EXAMPLE),
    responses=replies(schemas.NewToken),
)
async def create_token(request: Request, caller: Admin) -> Response:
    """The reply is the only place where the token is ever shown."""
    spec = await read_json(request, caller.service.settings, TokenSpec)
    return json_reply(await run_in_threadpool(_create, caller, spec), headers={"Cache-Control": "no-store"})


@router.get("", responses=replies(schemas.page_of(schemas.Token)))
def list_tokens(caller: Admin, cursor: Cursor = None, limit: PageSize = DEFAULT_PAGE_SIZE) -> Response:
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, tokens.visible(caller.sees), Token.id, cursor, limit)
    return json_reply({"items": [token_view(row) for row in rows], "next": after})


def _keep_an_admin(caller: Caller, connection: Connection, token: Row[Any]) -> None:
    is_default = token.project == DEFAULT_PROJECT
    has_other_way_in = caller.service.settings.admin_token is not None if is_default else caller.manages_all
    # So that two admins who revoke each other do not both succeed.
    projects.lock(connection, token.project)
    if not has_other_way_in and tokens.live_admins(connection, token.project) == {token.id}:
        problem = f'"{token.name}" is the last admin token of the project "{token.project}"'
        raise HttpError(409, "last_admin", f"{problem}; make another first, or revoke it with ?force=true")


@router.delete("/{token_id}", status_code=204, responses=refusals(409))
def revoke_token(
    caller: Admin,
    token_id: Text,
    force: Annotated[bool, Query(description="Even if it is its project's last admin token.")] = False,
) -> None:
    with caller.service.engine.begin() as connection:
        token = existing("token", tokens.get(connection, caller.sees, token_id))
        if not force:
            _keep_an_admin(caller, connection, token)
        tokens.revoke(connection, token, caller.actor)
