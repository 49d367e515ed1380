"""`/artifacts`"""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection, Row, or_, true

from opforge.errors import invalid
from service.api import schemas
from service.api.context import Admin, Builder, Caller, Reader
from service.api.downloads import bundle_download, file_download, wheel_download
from service.api.errors import HttpError, existing, json_reply
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, PageSize, Text
from service.api.reference import (
    BYTES,
    ZIP,
    file_replies,
    refusals,
    replies,
)
from service.api.views import artifact_view
from service.store import artifacts, audit, projects
from service.store.audit import Subject
from service.store.database import page
from service.store.models import Artifact

router = APIRouter(prefix="/artifacts", tags=["artifacts"])


def _shape(text: str) -> list[int]:
    sizes = [size.strip() for size in re.split("[x,]", text.strip("[]() ")) if size.strip()]
    if not all(re.fullmatch("[0-9]{1,19}", size) for size in sizes):
        raise invalid("bad_request", "shape", "write it as 8x128x64 or 8,128,64")
    return [int(size) for size in sizes]


def find_artifact(caller: Caller, artifact_id: str) -> Row[Any]:
    with caller.service.engine.connect() as connection:
        return existing("artifact", artifacts.get(connection, caller.sees, artifact_id))


def page_of_artifacts(
    caller: Caller,
    op: str | None,
    shapes: Sequence[str],
    target: str | None,
    pinned: bool | None,
    cursor: str | None,
    limit: int,
    part_of_name: str = "",
) -> tuple[Sequence[Row[Any]], str | None]:
    service = caller.service
    op = service.registry.definition(op).name if op and service.registry.knows(op) else op
    target = service.host_target if target == "host" else target
    query = artifacts.matching(caller.sees, op, [_shape(each) for each in shapes if each], target, pinned)
    if part_of_name:
        meant = service.registry.definition(part_of_name).name if service.registry.knows(part_of_name) else part_of_name
        names = (column.icontains(part_of_name, autoescape=True) for column in (Artifact.name, Artifact.op))
        query = query.where(or_(Artifact.op == meant, *names))
    with service.engine.connect() as connection:
        return page(connection, query, Artifact.id, cursor, limit)


@router.get("", responses=replies(schemas.page_of(schemas.Artifact)))
def list_artifacts(
    caller: Reader,
    op: Text | None = None,
    shape: Annotated[list[str] | None, Query(description="A shape that an input takes, as 8x128. May repeat.")] = None,
    target: Text | None = None,
    pinned: bool | None = None,
    cursor: Cursor = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
) -> Response:
    """The newest first."""
    rows, after = page_of_artifacts(caller, op, shape or (), target, pinned, cursor, limit)
    return json_reply({"items": [artifact_view(row) for row in rows], "next": after})


@router.get("/{artifact_id}", responses=replies(schemas.Artifact))
def get_artifact(caller: Reader, artifact_id: Text) -> Response:
    return json_reply(artifact_view(find_artifact(caller, artifact_id)))


@router.get("/{artifact_id}/bundle", responses=file_replies(ZIP))
@router.head("/{artifact_id}/bundle", include_in_schema=False)
def get_bundle(request: Request, caller: Reader, artifact_id: Text) -> Response:
    return bundle_download(request, caller.service, find_artifact(caller, artifact_id))


@router.get("/{artifact_id}/wheel", responses=file_replies(BYTES))
@router.head("/{artifact_id}/wheel", include_in_schema=False)
def get_wheel(
    request: Request,
    caller: Reader,
    artifact_id: Text,
    version: Annotated[str | None, Query(description="By default it is made from the target and the hash.")] = None,
) -> Response:
    """A library as a Python package. `Content-Disposition` has the file name that pip needs."""
    return wheel_download(request, caller.service, find_artifact(caller, artifact_id), version)


@router.get("/{artifact_id}/files/{name:path}", responses=file_replies(BYTES, "*/*"))
@router.head("/{artifact_id}/files/{name:path}", include_in_schema=False)
def get_file(request: Request, caller: Reader, artifact_id: Text, name: str) -> Response:
    return file_download(request, caller.service, find_artifact(caller, artifact_id), name)


@router.put("/{artifact_id}/pin", responses=replies(schemas.Artifact, 409))
def pin_artifact(caller: Builder, artifact_id: Text) -> Response:
    """Keep it from being evicted or deleted."""
    with caller.service.engine.begin() as connection:
        project = existing("artifact", artifacts.get(connection, caller.sees, artifact_id)).project
        projects.lock(connection, project)
        artifact = _set_pin(caller, connection, artifact_id, True)
        cap = caller.service.settings.max_cache_bytes
        if artifacts.total_bytes(connection, project, Artifact.pinned == true()) > cap:
            advice = "unpin others, or raise OPFORGE_MAX_CACHE_BYTES"
            raise HttpError(409, "too_many_pins", f"the pins would take over {cap} bytes; {advice}", limit=cap)
    return json_reply(artifact_view(artifact))


@router.delete("/{artifact_id}/pin", responses=replies(schemas.Artifact))
def unpin_artifact(caller: Admin, artifact_id: Text) -> Response:
    with caller.service.engine.begin() as connection:
        artifact = _set_pin(caller, connection, artifact_id, False)
    return json_reply(artifact_view(artifact))


def _set_pin(caller: Caller, connection: Connection, artifact_id: str, pinned: bool) -> Row[Any]:
    if changed := artifacts.set_pin(connection, caller.sees, artifact_id, pinned):
        audit.record(connection, caller.actor, "pinned" if pinned else "unpinned", Subject.of("artifact", changed))
    return changed or existing("artifact", artifacts.get(connection, caller.sees, artifact_id))


@router.delete("/{artifact_id}", status_code=204, responses=refusals(409))
def delete_artifact(caller: Admin, artifact_id: Text) -> None:
    with caller.service.engine.begin() as connection:
        if removed := artifacts.remove(connection, caller.sees, artifact_id, ~Artifact.pinned):
            audit.record(connection, caller.actor, "deleted", Subject.of("artifact", removed))
    if not removed:
        pin = f"/artifacts/{find_artifact(caller, artifact_id).id}/pin"
        raise HttpError(409, "pinned", f"the artifact is pinned; DELETE {pin} first")
