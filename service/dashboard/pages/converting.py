"""From a model's files to its jobs. The page's script sends them to `/convert`, first with `to: check`."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response

from opforge.manifest import Manifest
from opforge.plugin import DTYPES
from opforge.specs import PRECISIONS
from ops.mappings import SAVED_OPS_FILE
from ops.opsets import DEFAULT_OPSET
from service.api.artifacts import find_artifact
from service.api.context import Builder, Caller
from service.api.errors import HttpError, existing
from service.api.parameters import Text
from service.dashboard import bundles
from service.dashboard.drafts import convert_draft
from service.dashboard.pages.artifact import files_of
from service.dashboard.rendering import Link, page_router, render
from service.dashboard.reports import lacks_sizes
from service.dashboard.targets import names_in, target_groups
from service.store import jobs
from service.store.models import Job

LINK = Link("Convert", "/dashboard/convert", "build")
KINDS = {
    "native": ("C library", "With a header and a Python loader. No runtime."),
    "tvm": ("TVM module", "The C library, with a function for tvm_ffi."),
    "onnx": ("ONNX", "One file for ONNX Runtime. Dynamic sizes may stay open."),
    "openvino": ("OpenVINO", "model.xml and model.bin. Dynamic sizes may stay open."),
}

router = page_router()


def _earlier(caller: Caller, job_id: str, artifact_id: str) -> tuple[Mapping[str, Any], Mapping[str, str]]:
    """A request's options, and the hashes of its files. A job that failed has given up its files."""
    if job_id:
        query = jobs.visible(caller.sees, Job.request, Job.artifact_id).filter_by(id=job_id, kind="convert")
        with caller.service.engine.connect() as connection:
            job = existing("job", connection.execute(query).first())
            files = {name: each.sha256 for name, each in jobs.files_of(connection, job_id).items()}
        files.pop(SAVED_OPS_FILE, None)
        if job.request:
            return json.loads(job.request), files or files_of(caller, job.artifact_id or "")
        artifact_id = job.artifact_id or ""
    artifact = find_artifact(caller, artifact_id)
    if artifact.kind != "convert":
        raise HttpError(404, "not_found", "that artifact is no converted model; drop a model's files on Convert")
    return Manifest.model_validate_json(artifact.manifest).request, files_of(caller, artifact.id)


@router.get(LINK.url)
def convert_page(
    request: Request, caller: Builder, job: Text = "", artifact: Text = "", profile: bool = False
) -> Response:
    """With `job` or `artifact`, the form is filled in from its request."""
    service, targets = caller.service, target_groups(caller.service)
    options, files = _earlier(caller, job, artifact) if job or artifact else ({}, {})
    seed = convert_draft(options, files, service.host_target, names_in(targets)) | (
        {"profile": True} if profile else {}
    )
    draft = {"seed": seed, "name": "" if job or artifact else "convert", "sent": job and f"job/{job}"}
    facts = {"formats": service.registry.formats.values(), "targets": targets, "opset": DEFAULT_OPSET, "draft": draft}
    return render(request, "convert.html", kinds=KINDS, dtypes=DTYPES, precisions=PRECISIONS, **facts)


@router.get(LINK.url + "/checks/{artifact_id}")
def report_of_check(request: Request, caller: Builder, artifact_id: Text) -> Response:
    """With the facts that the page's script needs. Given the files' hashes, it need not upload them again."""
    artifact = find_artifact(caller, artifact_id)
    manifest = Manifest.model_validate_json(artifact.manifest)
    if not (report := manifest.report):
        raise HttpError(404, "not_found", "that artifact has no report; drop the files again")
    with bundles.opened(caller.service.engine, artifact) as archive:
        outline = bundles.outline_url(artifact, archive)
    facts = manifest.model_dump(include={"inputs", "outputs"}, exclude_none=True)
    facts |= {"hashes": files_of(caller, artifact_id), "outline": outline}
    return render(
        request,
        "convert_check.html",
        report=report,
        facts=facts | {"refused": [node.model_dump(include={"name", "reason"}) for node in report.nodes]},
        blocked=Counter(kind for node in report.nodes for kind in node.blocks or ()),
        lacks_sizes=lacks_sizes(report),
        kinds={kind: each for kind, each in KINDS.items() if kind in report.converts},
    )
