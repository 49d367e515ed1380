"""`/pipelines` and `/steps`"""

import json
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection, Row
from starlette.concurrency import run_in_threadpool

from ops.pipeline_steps import describe_steps
from service.api import schemas
from service.api.bodies import StoredFiles, documented_body, json_part, read_uploads, schema_reference
from service.api.context import Builder, Caller, Reader
from service.api.errors import existing, json_reply
from service.api.outcomes import Outcome, submission_reply, wait_for
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, PageSize, Text, Wait
from service.api.pipeline_jobs import RunInputs, submit_check, submit_run
from service.api.reference import (
    job_replies,
    replies,
)
from service.api.views import pipeline_view
from service.store import audit, pipelines
from service.store.database import page
from service.store.models import Pipeline

CHECK_SECONDS = 300

router = APIRouter(tags=["pipelines"])

_FILE = {"type": "string", "format": "binary"}
_FILES = {"files": {"type": "array", "items": _FILE}}
_PIPELINE = {"config": _FILE, **_FILES, "stored": schema_reference(StoredFiles) | {"example": {}}}
_INPUTS = "JSON: the value of each `input.KEY` that the config reads, under KEY. Or a list of such, each with an `fn`."
_RUN = {**_FILES, "inputs": {"type": "string", "description": _INPUTS, "example": "{}"}}


def _form(required: str, properties: dict[str, Any]) -> dict[str, Any]:
    return documented_body("multipart/form-data", {"type": "object", "required": [required], "properties": properties})


def stored_pipeline(caller: Caller, pipeline_id: str, connection: Connection) -> Row[Any]:
    return existing("pipeline", pipelines.get(connection, caller.sees, pipeline_id))


@router.post(
    "/pipelines", openapi_extra=_form("config", _PIPELINE), responses=job_replies() | replies(schemas.Pipeline)
)
async def create_pipeline(request: Request, caller: Reader, wait: Wait | None = None) -> Response:
    """Store a PaddleCV config with its files, once a worker has checked it.

    Without `wait`, it waits for that unless no worker is up. Until then it gives the job, whose id the pipeline gets.
    """
    service = caller.service
    async with read_uploads(request, service.settings, ["config"], 'send "config" and "files"') as (form, uploads):
        found = await run_in_threadpool(submit_check, caller, form, uploads)
    if isinstance(found, Outcome):
        default = 0 if found.job.get("blocked") else CHECK_SECONDS
        outcome = await wait_for(service, found, default if wait is None else wait)
        if outcome.job["status"] != "succeeded":
            return submission_reply(request, service, outcome)
        found = await service.short.run(partial(stored_pipeline, caller, outcome.job["id"]))
    return json_reply(pipeline_view(found))


@router.post("/pipelines/{pipeline_id}/run", openapi_extra=_form("files", _RUN), responses=job_replies())
async def run_pipeline(request: Request, caller: Builder, pipeline_id: Text, wait: Wait = 0) -> Response:
    """Run it on images, zips of them, and videos. The job's `result` has a record for each image or frame."""
    service = caller.service
    pipeline = await service.short.run(partial(stored_pipeline, caller, pipeline_id))
    async with read_uploads(request, service.settings, ["inputs"], 'send "files" and "inputs"') as (form, uploads):
        inputs = await json_part(form, "inputs", service.settings, RunInputs)
        outcome = await run_in_threadpool(submit_run, caller, pipeline, uploads, inputs)
    return submission_reply(request, service, await wait_for(service, outcome, wait))


@router.get("/pipelines", responses=replies(schemas.page_of(schemas.Pipeline)))
def list_pipelines(caller: Reader, cursor: Cursor = None, limit: PageSize = DEFAULT_PAGE_SIZE) -> Response:
    """The newest first."""
    with caller.service.engine.connect() as connection:
        rows, after = page(connection, pipelines.visible(caller.sees), Pipeline.id, cursor, limit)
    return json_reply({"items": list(map(pipeline_view, rows)), "next": after})


@router.get("/pipelines/{pipeline_id}", responses=replies(schemas.PipelineDetails))
def get_pipeline(caller: Reader, pipeline_id: Text) -> Response:
    """With its files, and the builds that its runs started in the last day."""
    with caller.service.engine.connect() as connection:
        return json_reply(detailed_view(caller, connection, pipeline_id))


def detailed_view(caller: Caller, connection: Connection, pipeline_id: str) -> dict[str, Any]:
    pipeline = stored_pipeline(caller, pipeline_id, connection)
    files = pipelines.files_of(connection, pipeline_id)
    builds = [
        {"step": each.step, "shapes": json.loads(each.shapes), "job": each.job_id, "status": each.status}
        for each in pipelines.builds_of(connection, pipeline_id)
    ]
    hashes = {name: files[name].sha256 for name in sorted(files) if name != pipelines.CONFIG}
    return pipeline_view(pipeline) | {"files": hashes, "builds": builds}


@router.delete("/pipelines/{pipeline_id}", status_code=204)
def delete_pipeline(caller: Builder, pipeline_id: Text) -> None:
    """Its runs under way are cancelled. Their results and its bundles stay."""
    with caller.service.engine.begin() as connection:
        pipeline = stored_pipeline(caller, pipeline_id, connection)
        if pipeline.token_id != caller.token_id:
            caller.require("admin", "another token stored this pipeline, and deleting it")
        pipelines.remove(connection, pipeline_id, caller.actor)
        audit.record(connection, caller.actor, "deleted", audit.Subject.of("pipeline", pipeline))


@router.get("/steps", responses=replies(schemas.page_of(schemas.StepType)))
def list_steps(caller: Reader) -> Response:
    """What a config may use: steps, and the entries of their `PreProcess` and `PostProcess`."""
    return json_reply({"items": describe_steps(caller.service.registry), "next": None})
