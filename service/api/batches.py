"""`/compile/batch`: a job for each spec and target."""

import json
import logging
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from opforge.batches import MAX_PAIRS, Batch
from opforge.errors import OpforgeError, invalid
from opforge.singleop import Entry, is_entry
from opforge.specs import OpSpec
from service.api import schemas
from service.api.bodies import documented_body, parse_json, read_json, schema_reference
from service.api.context import Caller, Reader, Service
from service.api.errors import json_reply
from service.api.outcomes import Outcome, look_up, wait_for
from service.api.parameters import Wait
from service.api.reference import (
    BINARY,
    ZIP,
    as_json,
    failures,
    reply,
)
from service.api.singleops import submission_of_entry
from service.api.submissions import Submission
from service.store import jobs
from service.store.blobs import CHUNK_BYTES, Content, open_blob
from service.store.errors import STORAGE_FAULTS

log = logging.getLogger(__name__)
router = APIRouter()

Targets = Annotated[list[str] | None, Query(alias="target", description="As `targets` in the body. May be repeated.")]
EXAMPLE = {"op": "batch_matmul", "inputs": [{"shape": [8, 128, 64]}, {"shape": [8, 64, 128]}], "target": "host"}
_BODY = documented_body("application/json", schema_reference(Batch), example={"specs": [EXAMPLE]})
_SUMMARY = as_json(schemas.BatchReply)
_REPLIES = {
    **reply(200, _SUMMARY | {ZIP: BINARY}, meaning=f"All have succeeded. `Accept: {ZIP}` gives their bundles."),
    **reply(202, _SUMMARY),
    **reply(207, _SUMMARY),
    **failures(schemas.BatchReply),
    # A zip that lacks a bundle answers as that item would have.
    **reply(403, as_json(schemas.BatchReply, schemas.ErrorReply)),
    **reply(429, _SUMMARY),
}


@dataclass
class Pair:
    """It has an outcome, or else the refusal that kept it from becoming a job."""

    index: int
    target: str | None = None
    outcome: Outcome | None = None
    refusal: OpforgeError | None = None
    # An ATC entry whose `output_desc` can be checked only against its artifact.
    unchecked: Entry | None = None

    def check_outputs(self) -> None:
        if self.unchecked and self.outcome and self.outcome.artifact:
            ports = json.loads(self.outcome.artifact.manifest)["outputs"]
            try:
                self.unchecked.check_outputs([(port["dtype"], port["shape"]) for port in ports])
            except OpforgeError as error:
                self.outcome, self.refusal = None, error

    @property
    def status(self) -> int:
        """What `/compile` would have answered."""
        if self.outcome is None:
            return self.refusal.status if self.refusal else 500
        job = self.outcome.job
        if job["status"] in jobs.UNDER_WAY:
            return 202
        return 409 if job["status"] == "cancelled" else job.get("error_status") or 200

    def view(self) -> dict[str, Any]:
        job = self.outcome.view() if self.outcome else None
        error = self.refusal.as_json() if self.refusal else job and job["error"]
        return {"spec": self.index, "target": self.target, "status": self.status, "job": job, "error": error}


@router.post("/compile/batch", openapi_extra=_BODY, responses=_REPLIES)
async def compile_batch(request: Request, caller: Reader, targets: Targets = None, wait: Wait = 0) -> Response:
    """Build a library for each spec and target. The body may be an ATC `--singleop` file."""
    service, batch = caller.service, await read_json(request, caller.service.settings, Batch)
    if targets and batch.targets:
        raise invalid("bad_request", "targets", "are given in the URL too; give them once")
    pairs = _pairs(batch.specs, list(dict.fromkeys(targets or batch.targets)))
    for pair in pairs:
        await _submit(caller, pair, batch.specs[pair.index])
    deadline = time.monotonic() + wait
    for pair in pairs:
        if wait and pair.outcome and pair.status == 202:
            latest = await look_up(caller, pair.outcome.job["id"])
            pair.outcome = await wait_for(service, latest, deadline - time.monotonic())
        pair.check_outputs()
    if "application/zip" in request.headers.get("accept", "").lower():
        return await run_in_threadpool(_bundles_reply, service, pairs)
    statuses = {pair.status for pair in pairs}
    return json_reply(_summary(pairs), 202 if 202 in statuses else 200 if statuses == {200} else 207)


def _pairs(specs: Sequence[Any], targets: Sequence[str]) -> list[Pair]:
    if len(specs) * max(len(targets), 1) > MAX_PAIRS:
        problem = f"a batch makes at most {MAX_PAIRS} jobs, one for each spec and target; split it"
        raise invalid("too_large", "specs", problem, limit=MAX_PAIRS)
    # ATC files may start with an entry that only sets a flag.
    ops = [index for index, item in enumerate(specs) if not (is_entry(item) and item.keys() == {"compile_flag"})]
    if not ops:
        raise invalid("bad_request", "specs", "has no op; add one")
    return [Pair(index, target) for index in ops for target in targets] or [Pair(index) for index in ops]


async def _submit(caller: Caller, pair: Pair, item: Any) -> None:
    try:
        submission, pair.unchecked = await run_in_threadpool(_submission, caller, item, pair.target)
        pair.target = submission.canonical.target
        pair.outcome = await submission.send(caller)
    except OpforgeError as error:
        pair.refusal = error
    except STORAGE_FAULTS:
        raise
    except Exception:  # Even a fault of ours in one spec leaves the others their jobs.
        log.exception("spec %d of a batch failed", pair.index)
        pair.refusal = OpforgeError("internal_error", "the service failed on this spec; its log has the cause")


def _submission(caller: Caller, item: Any, target: str | None) -> tuple[Submission, Entry | None]:
    if is_entry(item):
        return submission_of_entry(caller, item, target)
    spec = parse_json(json.dumps(item), OpSpec)
    if target is not None and "target" in spec.model_fields_set:
        raise invalid("bad_request", "target", "the batch has targets too; leave out one or the other")
    return Submission.of_op(caller, spec if target is None else spec.model_copy(update={"target": target})), None


def _summary(pairs: Sequence[Pair]) -> dict[str, Any]:
    statuses = [pair.status for pair in pairs]
    succeeded, under_way = statuses.count(200), statuses.count(202)
    counts = {"succeeded": succeeded, "under_way": under_way, "failed": len(pairs) - succeeded - under_way}
    return {**counts, "items": [pair.view() for pair in pairs]}


def _bundles_reply(service: Service, pairs: Sequence[Pair]) -> Response:
    """Every bundle in a folder of its own or, unless there is one for each pair, an error status."""
    lacking = [pair for pair in pairs if not (pair.outcome and pair.outcome.artifact)]
    if lacking:
        first = next((pair for pair in lacking if pair.status != 202), lacking[0])
        shown = first.view()
        cause = shown["error"] or {
            "code": "cancelled" if first.status == 409 else "not_finished",
            "message": f"its job is {shown['job']['status']}; send the batch again, with ?wait=300",
        }
        message = f"{len(lacking)} of {len(pairs)} bundles are missing; specs[{first.index}]: {cause['message']}"
        error = OpforgeError(cause["code"], message, {"spec": first.index}).as_json()
        return json_reply({"error": error, **_summary(pairs)}, 504 if first.status < 400 else first.status)
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the reply closes it
    _write_bundles(service, pairs, file)
    headers = {"Content-Length": str(file.tell()), "Content-Disposition": 'attachment; filename="batch.zip"'}
    return StreamingResponse(_chunks(file), 200, headers, "application/zip")


def _write_bundles(service: Service, pairs: Sequence[Pair], file: IO[bytes]) -> None:
    # "host" and its name are one target.
    artifacts = {(pair.target, pair.index): pair.outcome.artifact for pair in pairs if pair.outcome}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as whole:
        for (target, index), artifact in artifacts.items():
            assert artifact is not None
            with zipfile.ZipFile(open_blob(service.engine, Content(artifact.sha256, artifact.size))) as bundle:
                for name in bundle.namelist():
                    whole.writestr(f"{target}/{index}_{artifact.name}/{name}", bundle.read(name))
        whole.writestr("batch.json", json.dumps(_summary(pairs)))


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, CHUNK_BYTES), b"")
