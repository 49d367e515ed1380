"""`/compile` and `/convert`: a request becomes a cache hit, or a job."""

from collections.abc import Mapping
from functools import partial
from typing import Any, BinaryIO

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection
from starlette.concurrency import run_in_threadpool

from opforge.specs import BuildOptions, ConvertOptions, OpSpec
from ops.requests import canonical_convert_options, canonical_op_spec, op_graph
from service.api.bodies import documented_body, read_conversion, read_json, schema_reference
from service.api.context import Caller, Reader, Service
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
    service = caller.service
    spec = await read_json(request, service.settings, OpSpec)
    canonical = partial(_Submission.of_op, service, spec)
    # Constants may be many megabytes, and take as long to read as files do.
    submission = await run_in_threadpool(canonical) if any(each and each.value for each in spec.inputs) else canonical()
    return submission_reply(request, service, await wait_for(service, await submission.send(caller), wait))


@router.post("/convert", openapi_extra=documented_body("multipart/form-data", _FORM))
async def convert_model(request: Request, caller: Reader, wait: Wait = 0) -> Response:
    """Build a library for a model."""
    service = caller.service
    async with read_conversion(request, service.settings) as (options, files):
        options = canonical_convert_options(options, list(files), service.registry, service.host_target)
        submission = await run_in_threadpool(_Submission, "convert", options, files)
        outcome = await submission.send(caller)
    return submission_reply(request, service, await wait_for(service, outcome, wait))


class _Submission:
    """A canonical request and its key."""

    def __init__(self, kind: str, canonical: BuildOptions, files: Mapping[str, BinaryIO]) -> None:
        self.kind, self.canonical, self.files = kind, canonical, files
        self.request = canonical.model_dump(exclude_none=True)
        self.contents = {name: blobs.Content.of(file) for name, file in files.items()}
        self.key = artifacts.request_key(kind, self.request, self.contents)

    @classmethod
    def of_op(cls, service: Service, spec: OpSpec) -> "_Submission":
        return cls("compile", canonical_op_spec(spec, service.registry, service.host_target), {})

    async def send(self, caller: Caller) -> Outcome:
        hit = await caller.service.short.run(partial(self._take_hit, caller))
        return hit or await run_in_threadpool(self._enqueue, caller)

    def _take_hit(self, caller: Caller, connection: Connection) -> Outcome | None:
        artifact = artifacts.find_hit(connection, self.key)
        if artifact is None:
            return None
        return Outcome(jobs.record_hit(connection, self.kind, self.key, artifact.id, caller.token_id), artifact)

    def _enqueue(self, caller: Caller) -> Outcome:
        service = caller.service
        # An ONNX op is checked by ONNX's own code, which sees users' nodes only in the sandbox.
        if isinstance(self.canonical, OpSpec) and self.canonical.opset is None:
            op_graph(self.canonical, service.registry, service.settings.limits)
        caller.require("build", "this is not in the cache, and building it")
        for name, file in self.files.items():
            blobs.write(service.engine, self.contents[name], file)
        with service.engine.begin() as connection:
            job, is_new = jobs.enqueue(connection, self.kind, self.key, self.request, self.contents, caller.token_id)
        if is_new:
            send_build(service.celery, job["id"])
        return Outcome(job)
