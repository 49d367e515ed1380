"""`/projects`"""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, WithJsonSchema
from sqlalchemy import Connection, Row
from starlette.concurrency import run_in_threadpool

from opforge.specs import Spec
from service.api import schemas
from service.api.bodies import documented_body, read_json, schema_reference
from service.api.context import Admin, Caller, Reader
from service.api.errors import existing, json_reply
from service.api.parameters import Text
from service.api.reference import (
    replies,
)
from service.api.views import project_view
from service.settings import Bytes
from service.store import audit, projects, quotas

router = APIRouter(prefix="/projects", tags=["projects"])


class QuotaSpec(Spec):
    quota_bytes: Annotated[Bytes, Field(lt=2**63), WithJsonSchema({"type": ["integer", "string"]})] | None = Field(
        description='A number, or a size such as "50GiB". With null, the project has the service\'s default.'
    )


def _view(caller: Caller, connection: Connection, project: Row[Any]) -> dict[str, Any]:
    return project_view(project, caller.service.quotas.of(project), quotas.used_bytes(connection, project.name))


def project_views(caller: Caller, connection: Connection) -> list[dict[str, Any]]:
    return [_view(caller, connection, each) for each in connection.execute(projects.visible(caller.sees)).all()]


@router.get("", responses=replies(schemas.page_of(schemas.Project)))
def list_projects(caller: Reader) -> Response:
    """The token's own, or all of them for an admin of the whole service."""
    with caller.service.engine.connect() as connection:
        return json_reply({"items": project_views(caller, connection), "next": None})


@router.get("/{name}", responses=replies(schemas.Project))
def get_project(caller: Reader, name: Text) -> Response:
    with caller.service.engine.connect() as connection:
        return json_reply(_view(caller, connection, existing("project", projects.get(connection, caller.sees, name))))


def _set_quota(caller: Caller, name: str, quota_bytes: int | None) -> dict[str, Any]:
    with caller.service.engine.begin() as connection:
        project = existing("project", projects.set_quota(connection, name, quota_bytes))
        subject = audit.Subject(name, "project", name, name)
        audit.record(connection, caller.actor, "limited", subject, quota_bytes=caller.service.quotas.of(project))
        return _view(caller, connection, project)


@router.put(
    "/{name}/quota",
    openapi_extra=documented_body("application/json", schema_reference(QuotaSpec), example={"quota_bytes": "50GiB"}),
    responses=replies(schemas.Project),
)
async def set_quota(request: Request, caller: Admin, name: Text) -> Response:
    """Only for an admin of the whole service."""
    caller.require_service_admin("setting a quota")
    spec = await read_json(request, caller.service.settings, QuotaSpec)
    return json_reply(await run_in_threadpool(_set_quota, caller, name, spec.quota_bytes))
