"""`/compile` and `/convert`: a request becomes a cache hit, or a job."""

from collections.abc import Mapping
from typing import Any, BinaryIO

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from opforge.specs import BuildOptions, ConvertOptions, OpSpec
from ops.requests import canonical_convert_options, canonical_op_spec, op_graph
from service.api.bodies import documented_body, read_conversion, read_json, schema_reference
from service.api.context import Caller, Reader
from service.api.outcomes import Outcome, submission_reply, wait_for
from service.api.parameters import Wait
from service.broker import send_build
from service.store import artifacts, blobs, jobs

router = APIRouter(tags=["builds"])

_FORM: dict[str, Any] = {
    "type": "object",
    "required": ["files"],
    "properties": {
        "files": {"type": "array", "items": {"type": "string", "format": "binary"}},
        "options": schema_reference(ConvertOptions),
    },
}


@router.post("/compile", openapi_extra=documented_body("application/json", schema_reference(OpSpec)))
async def compile_op(request: Request, caller: Reader, wait: Wait = 0) -> Response:
    """Build a library for one op."""
    spec = await read_json(request, caller.service.settings, OpSpec)
    outcome = await run_in_threadpool(_submit_op, caller, spec)
    return submission_reply(request, caller.service, await wait_for(caller.service, outcome, wait))


@router.post("/convert", openapi_extra=documented_body("multipart/form-data", _FORM))
async def convert_model(request: Request, caller: Reader, wait: Wait = 0) -> Response:
    """Build a library for a model."""
    service = caller.service
    async with read_conversion(request, service.settings) as (options, files):
        options = canonical_convert_options(options, list(files), service.registry, service.host_target)
        outcome = await run_in_threadpool(_submit, caller, "convert", options, files)
    return submission_reply(request, service, await wait_for(service, outcome, wait))


def _submit_op(caller: Caller, spec: OpSpec) -> Outcome:
    return _submit(caller, "compile", canonical_op_spec(spec, caller.service.registry, caller.service.host_target), {})


def _submit(caller: Caller, kind: str, canonical: BuildOptions, files: Mapping[str, BinaryIO]) -> Outcome:
    service, request = caller.service, canonical.model_dump(exclude_none=True)
    contents = {name: blobs.Content.of(file) for name, file in files.items()}
    key = artifacts.request_key(kind, request, contents)
    with service.engine.begin() as connection:
        if artifact := artifacts.find_hit(connection, key):
            return Outcome(jobs.record_hit(connection, kind, key, artifact.id, caller.token_id), artifact)

    # ONNX's own checker sees users' nodes only in the sandbox.
    if isinstance(canonical, OpSpec) and canonical.opset is None:
        op_graph(canonical, service.registry, service.settings.limits)
    caller.require("build", "this is not in the cache, and building it")
    for name, file in files.items():
        blobs.write(service.engine, contents[name], file)
    with service.engine.begin() as connection:
        job, is_new = jobs.enqueue(connection, kind, key, request, contents, caller.token_id)
    if is_new:
        send_build(service.celery, job["id"])
    return Outcome(job)
