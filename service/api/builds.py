"""`/compile` and `/convert`"""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from opforge.specs import ConvertOptions, OpSpec
from ops.requests import canonical_convert_options
from service.api import batches
from service.api.bodies import StoredFiles, documented_body, read_conversion, read_json, schema_reference
from service.api.context import Reader
from service.api.outcomes import submission_reply, wait_for
from service.api.parameters import Wait
from service.api.reference import (
    job_replies,
)
from service.api.submissions import Conversion, Submission, is_built_in_name

router = APIRouter(tags=["builds"])
router.include_router(batches.router)

_FORM: dict[str, Any] = {
    "type": "object",
    "description": "It needs `files`, `stored`, or both.",
    "properties": {
        "files": {"type": "array", "items": {"type": "string", "format": "binary"}},
        "options": schema_reference(ConvertOptions) | {"example": {"to": "native", "target": "host"}},
        "stored": schema_reference(StoredFiles) | {"example": {}},
    },
}


@router.post(
    "/compile",
    openapi_extra=documented_body("application/json", schema_reference(OpSpec), example=batches.EXAMPLE),
    responses=job_replies(),
)
async def compile_op(request: Request, caller: Reader, wait: Wait = 0) -> Response:
    """Build a library for one op."""
    service = caller.service
    spec = await read_json(request, service.settings, OpSpec)
    canonical = partial(Submission.of_op, caller, spec)
    # A source is parsed and a saved op is looked up. Constants may be many megabytes, and take as long as files do.
    is_built_in = spec.source is None and is_built_in_name(spec.op, service.registry)
    is_quick = is_built_in and not any(each and each.value for each in spec.inputs)
    submission = canonical() if is_quick else await run_in_threadpool(canonical)
    return submission_reply(request, service, await wait_for(service, await submission.send(caller), wait))


@router.post("/convert", openapi_extra=documented_body("multipart/form-data", _FORM), responses=job_replies())
async def convert_model(request: Request, caller: Reader, wait: Wait = 0) -> Response:
    """Build a library for a model."""
    service = caller.service
    async with read_conversion(request, service.settings) as (options, files):
        names = [name for name in files if not name.lower().endswith(".py")] or list(files)
        # An input's value may be large.
        canonical = partial(canonical_convert_options, options, names, service.registry, service.host_target)
        options = await run_in_threadpool(canonical)
        submission = await run_in_threadpool(Conversion, caller, options, files)
        outcome = await submission.send(caller)
    return submission_reply(request, service, await wait_for(service, outcome, wait))
