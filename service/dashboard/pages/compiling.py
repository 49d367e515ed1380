"""The op catalogue, with a form for each op and an editor for custom ones."""

import json
from collections.abc import Mapping
from typing import Any

import onnx.defs
from fastapi import Request, Response
from sqlalchemy import func
from starlette.concurrency import run_in_threadpool

from opforge.errors import invalid
from opforge.specs import MIN_OPSET
from ops.dsl.source import parse
from ops.names import default_name
from ops.opsets import first_opset_with
from ops.plugins import describe_ops
from service.api.bodies import read_json
from service.api.context import Caller, Reader
from service.api.errors import HttpError
from service.api.parameters import Text
from service.api.saved_ops import SavedOpSpec, saved_op_view
from service.dashboard.op_forms import OpForm, form_of_entry, form_of_onnx, summary_of_onnx
from service.dashboard.pages.jobs import MAX_REQUEST_CHARACTERS
from service.dashboard.rendering import Link, page_router, render
from service.dashboard.targets import target_groups
from service.store import artifacts, jobs, saved_ops
from service.store.models import Artifact, Job

LINK = Link("Compile", "/dashboard/compile")
# What the page opens with.
EXAMPLE = {"op": "batch_matmul", "inputs": [{"shape": [8, 128, 64]}, {"shape": [8, 64, 128]}]}
CUSTOM_EXAMPLE = {
    "source": '''\
def scaled_matmul_relu(a, b, *, alpha=1.0):
    """max(alpha * a @ b, 0)"""
    n, k = a.shape
    c = compute((n, b.shape[1]), lambda i, j: sum(a[i, r] * b[r, j] for r in range(k)))
    return maximum(alpha * c, 0)
''',
    "inputs": [{"shape": [128, 64]}, {"shape": [64, 128]}],
}

router = page_router()


def _catalogue(caller: Caller) -> dict[str, list[dict[str, Any]]]:
    service = caller.service
    with service.engine.connect() as connection:
        saved = list(map(saved_op_view, saved_ops.every(connection, caller.project)))
    entries = describe_ops(service.registry)
    own, standard = ([each for each in entries if each["name"].startswith("onnx.") == side] for side in (False, True))
    standard = [each | {"summary": summary_of_onnx(each["name"].removeprefix("onnx."))} for each in standard]
    return {"Saved by your team": saved, "Built in": own, "ONNX": standard}


def _form(spec: Mapping[str, Any], catalogue: Mapping[str, list[dict[str, Any]]]) -> OpForm:
    if "source" in spec:
        return form_of_entry(parse(spec["source"]).op.describe())
    name = spec["op"]
    for entry in (each for group in catalogue.values() for each in group):
        if name in (entry["name"], *entry["aliases"]) and "inputs" in entry:
            return form_of_entry(entry)
    op_type = name.removeprefix("onnx.")
    if op_type == name or not onnx.defs.has(op_type):
        raise HttpError(404, "not_found", f'there is no op "{name[:100]}"; search the catalogue for it')
    opset = spec.get("opset") or first_opset_with(op_type)
    if not (MIN_OPSET <= opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op_type, opset)):
        problem = f"{opset} is not one in which we build {op_type}; use {first_opset_with(op_type)}"
        raise invalid("bad_opset", "opset", problem)
    return form_of_onnx(op_type, opset)


def _earlier_spec(caller: Caller, table: type[Job | Artifact], row_id: str) -> Mapping[str, Any]:
    fits = func.length(table.request) <= MAX_REQUEST_CHARACTERS
    requests = (jobs if table is Job else artifacts).visible(caller.sees, table.request)
    with caller.service.engine.connect() as connection:
        text = connection.scalar(requests.where(table.id == row_id, table.kind == "compile", fits))
    if text is None:
        problem = "that op's request is not on record, or too long for a form; fill in a new one"
        raise HttpError(404, "not_found", problem)
    spec = json.loads(text)
    # So that it follows an edit of the source.
    return spec | {"name": None} if spec.get("name") == default_name(spec["op"], "op") else spec


@router.get(LINK.url)
def compile_page(
    request: Request,
    caller: Reader,
    op: str = "",
    opset: int | None = None,
    custom: bool = False,
    job: Text = "",
    artifact: Text = "",
    profile: bool = False,
) -> Response:
    """With `job` or `artifact`, the form is filled in from its request, and shows that job's error."""
    spec: Mapping[str, Any] = CUSTOM_EXAMPLE if custom else EXAMPLE
    if job or artifact:
        spec = _earlier_spec(caller, Job if job else Artifact, job or artifact)
    elif op and op != EXAMPLE["op"]:
        spec = {"op": op, "opset": opset}
    catalogue = _catalogue(caller)
    spec = {**spec, "profile": profile or spec.get("profile", False)}
    with caller.service.engine.connect() as connection:
        error = connection.scalar(jobs.visible(caller.sees, Job.error).filter_by(id=job))
    form, targets = _form(spec, catalogue), target_groups(caller.service)
    return render(request, "compile.html", catalogue=catalogue, form=form, spec=spec, targets=targets, error=error)


@router.post(LINK.url + "/fields")
async def fields_of_source(request: Request, caller: Reader) -> Response:
    """The part of the form that follows the editor."""
    body = await read_json(request, caller.service.settings, SavedOpSpec)
    source = await run_in_threadpool(parse, body.source)
    return render(request, "op_fields.html", form=form_of_entry(source.op.describe()), spec={})
