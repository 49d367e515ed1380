"""`/ops/{name}`: custom ops that are saved for a project."""

import json
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from sqlalchemy import Connection, Row
from starlette.concurrency import run_in_threadpool

from opforge.errors import invalid
from opforge.specs import Spec
from ops.catalogue import describe_ops
from ops.mappings import Key, is_built_in, mapped_by, overlap
from ops.tvm_code.source import parse_file
from service.api import schemas
from service.api.bodies import parse_json, read_short_body, schema_reference
from service.api.context import Builder, Caller, Reader
from service.api.errors import HttpError, json_reply, not_found
from service.api.parameters import Text
from service.api.reference import (
    TEXT,
    as_json,
    refusals,
    replies,
    reply,
)
from service.api.submissions import is_built_in_name
from service.store import audit, saved_ops

MAX_BODY_BYTES, MAX_SAVED_OPS, MAX_MAPPINGS = 2**20, 1000, 100

router = APIRouter(prefix="/ops")


class SavedOpSpec(Spec):
    source: str
    language: Literal["tvm"] | None = Field(None, description="A source that imports TVM is TVM code without this too.")
    entry: str | None = Field(None, max_length=200, description="Of TVM code. By default, its last definition.")


_EXAMPLE = "def twice(x):\n    return 2 * x\n"
_BODY = {
    "application/json": {"schema": schema_reference(SavedOpSpec), "example": {"source": _EXAMPLE}},
    "text/x-python": TEXT | {"example": _EXAMPLE},
}


def saved_op_view(row: Row[Any]) -> dict[str, Any]:
    """As a built-in op is listed."""
    saved_at = datetime.fromtimestamp(row.saved_at, UTC).isoformat(timespec="milliseconds")
    facts = {"name": row.name, "aliases": [], "saved": True, "sha256": row.sha256, "token_id": row.token_id}
    return json.loads(row.description) | facts | {"saved_at": saved_at}


@router.put(
    "/{name}",
    openapi_extra={"requestBody": {"required": True, "content": _BODY}},
    responses=replies(schemas.Op, 409) | reply(201, as_json(schemas.Op)),
)
async def save_op(request: Request, caller: Builder, name: Text) -> Response:
    """The body is the Python file itself, or `{"source": ...}`."""
    _refuse_built_in(caller, name, "replaced; choose another name")
    if not saved_ops.NAME.fullmatch(name):
        raise invalid("bad_name", "name", "must be a letter and up to 63 more letters, digits, or any of _ . -")
    body = await read_short_body(request, MAX_BODY_BYTES, "the source", "send only the op's functions")
    return await run_in_threadpool(_save, caller, name, body)


def _save(caller: Caller, name: str, body: bytes) -> Response:
    registry, text = caller.service.registry, body.decode("utf-8-sig", "replace")
    spec = parse_json(body, SavedOpSpec) if text.lstrip().startswith("{") else SavedOpSpec.model_construct(source=text)
    source = parse_file(spec.source, language=spec.language, entry=spec.entry)
    if source.language:
        caller.require("code", "TVM code is real Python, and saving it")
    elif spec.entry:
        raise invalid("bad_request", "entry", "only TVM code has one; leave this key out")
    keys = list(mapped_by(source, registry))
    if len(keys) > MAX_MAPPINGS:
        raise invalid("too_large", "source", f"maps over {MAX_MAPPINGS} node types; split it into several ops")
    maps = [{"format": key[0], "type": key[1], "overrides": is_built_in(key, registry)} for key in keys]
    for each in (each for each in maps if each["overrides"]):
        caller.require("admin", f'{each["format"]} has a built-in "{each["type"]}", and replacing it for the project')
    with caller.service.engine.begin() as connection:
        saved_ops.lock(connection)
        earlier = _changeable(caller, connection, name)
        _check_room(connection, caller.project, name, keys)
        description = source.op.describe() | {"maps": maps}
        description |= {"language": source.language, "entry": source.op.name} if source.language else {}
        row = saved_ops.save(connection, caller.project, name, source.text, source.digest, description, caller.token_id)
        if not earlier or (earlier.sha256, earlier.description) != (row.sha256, row.description):
            subject = audit.Subject.of("op", row)
            audit.record(connection, caller.actor, "replaced" if earlier else "made", subject, sha256=row.sha256)
    return json_reply(saved_op_view(row), 200 if earlier else 201)


def _refuse_built_in(caller: Caller, name: str, rest: str) -> None:
    if is_built_in_name(name, caller.service.registry):
        raise HttpError(409, "built_in_op", f'"{name[:100]}" is the name of a built-in op, which cannot be {rest}')


def _changeable(caller: Caller, connection: Connection, name: str) -> Row[Any] | None:
    row = saved_ops.get(connection, caller.project, name)
    if row is not None and row.token_id != caller.token_id:
        caller.require("admin", f'another token saved "{name}", and changing it')
    return row


def _check_room(connection: Connection, project: str, name: str, keys: list[Key]) -> None:
    others = [row for row in saved_ops.every(connection, project) if row.name != name]
    if len(others) >= MAX_SAVED_OPS:
        raise HttpError(409, "too_many_ops", f"there are {MAX_SAVED_OPS} saved ops; delete one first")
    for row in others:
        for each in json.loads(row.description)["maps"]:
            if any(overlap(key, (each["format"], each["type"])) for key in keys):
                problem = f'the saved op "{row.name}" maps the {each["format"]} type "{each["type"]}" already'
                raise HttpError(409, "mapping_taken", f"{problem}; replace or delete that op", op=row.name)


@router.get("/{name}", responses=replies(schemas.Op))
def get_op(caller: Reader, name: Text) -> Response:
    """A saved op with its source, or a built-in one."""
    with caller.service.engine.connect() as connection:
        if row := saved_ops.get(connection, caller.project, name):
            return json_reply(saved_op_view(row) | {"source": row.source})
    for entry in describe_ops(caller.service.registry):
        if name in (entry["name"], *entry["aliases"]):
            return json_reply(entry)
    raise not_found("op")


@router.delete("/{name}", status_code=204, responses=refusals(409))
def delete_op(caller: Builder, name: Text) -> None:
    """Jobs that are under way, and the artifacts built from it, stay."""
    with caller.service.engine.begin() as connection:
        saved_ops.lock(connection)
        if (row := _changeable(caller, connection, name)) is None:
            _refuse_built_in(caller, name, "deleted")
            raise not_found("op")
        saved_ops.remove(connection, caller.project, name)
        audit.record(connection, caller.actor, "deleted", audit.Subject.of("op", row))
