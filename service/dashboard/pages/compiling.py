"""The op catalogue, with a form for each op and an editor for custom ones."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import onnx.defs
from fastapi import Request, Response
from sqlalchemy import func
from starlette.concurrency import run_in_threadpool

from opforge.errors import invalid
from opforge.specs import MIN_OPSET, imports_tvm
from ops.catalogue import describe_ops
from ops.dsl.source import parse
from ops.names import default_name
from ops.opsets import first_opset_with
from ops.tvm_code.source import parse_tvm
from service.api.bodies import read_json
from service.api.context import Caller, Reader
from service.api.errors import HttpError, json_reply
from service.api.parameters import Text
from service.api.saved_ops import SavedOpSpec, saved_op_view
from service.dashboard import samples
from service.dashboard.drafts import compile_draft
from service.dashboard.op_forms import OpForm, form_of_entry, form_of_onnx, form_of_source, summary_of_onnx
from service.dashboard.pages.jobs import MAX_REQUEST_CHARACTERS
from service.dashboard.rendering import Link, page_router, render
from service.dashboard.targets import names_in, target_groups
from service.store import artifacts, jobs, saved_ops
from service.store.models import Artifact, Job

LINK = Link("Compile", "/dashboard/compile")

router = page_router()


class Definition(SavedOpSpec):
    """What decides a form's fields: an op and its opset, or a source."""

    source: str = ""
    op: Text = ""
    opset: int | None = None


def _catalogue(caller: Caller) -> dict[str, list[dict[str, Any]]]:
    service = caller.service
    with service.engine.connect() as connection:
        saved = list(map(saved_op_view, saved_ops.every(connection, caller.project)))
    entries = describe_ops(service.registry)
    own, standard = ([each for each in entries if each["name"].startswith("onnx.") == side] for side in (False, True))
    standard = [each | {"summary": summary_of_onnx(each["name"].removeprefix("onnx."))} for each in standard]
    return {"Saved by your team": saved, "Built in": own, "ONNX": standard}


def _form(caller: Caller, spec: Mapping[str, Any]) -> OpForm:
    if spec.get("language"):
        return form_of_source(parse_tvm(spec.get("source", ""), entry=spec.get("entry")))
    if "source" in spec:
        if imports_tvm(spec["source"]):
            raise invalid("tvm_code", "source", "This imports TVM, which the subset of Python cannot.", language="tvm")
        return form_of_source(parse(spec["source"]))
    name = spec.get("op", "")
    for entry in describe_ops(caller.service.registry):
        if name in (entry["name"], *entry["aliases"]) and "inputs" in entry:
            return form_of_entry(entry)
    with caller.service.engine.connect() as connection:
        saved = saved_ops.NAME.fullmatch(name) and saved_ops.get(connection, caller.project, name)
    if saved:
        return replace(_form(caller, {"source": saved.source, **saved_ops.language_of(saved)}), name=name)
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
    spec: Mapping[str, Any] = next(iter(samples.SOURCES.values())) if custom else samples.CATALOGUE
    if job or artifact:
        spec = _earlier_spec(caller, Job if job else Artifact, job or artifact)
    elif op and op != samples.CATALOGUE["op"]:
        spec = {"op": op, "opset": opset}
    spec = {**spec, "profile": profile or spec.get("profile", False)}
    with caller.service.engine.connect() as connection:
        error = connection.scalar(jobs.visible(caller.sees, Job.error).filter_by(id=job))
    form, targets = _form(caller, spec), target_groups(caller.service)
    seed = partial(compile_draft, host=caller.service.host_target, listed=names_in(targets))
    name = "" if job or artifact or opset else "custom" if "source" in spec else f"op/{form.name}"
    offered = samples.SOURCES if "source" in spec else {}
    return render(
        request,
        "compile.html",
        catalogue=_catalogue(caller),
        form=form,
        draft={"seed": seed(spec, form), "name": name, "sent": ""},
        samples={title: seed(each, _form(caller, each)) for title, each in offered.items()},
        targets=targets,
        error=error,
    )


@router.post(LINK.url + "/fields")
async def fields_of_definition(request: Request, caller: Reader) -> Response:
    """A source is only parsed, so this needs no scope to run it."""
    body = await read_json(request, caller.service.settings, Definition)
    form = await run_in_threadpool(_form, caller, body.model_dump(exclude_unset=True))
    return json_reply(form.as_json())
