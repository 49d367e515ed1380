"""From a model's files to its jobs. The page's script sends them to `/convert`, first with `to: check`."""

import re
from collections import Counter

from fastapi import Request, Response

from opforge.manifest import Manifest
from opforge.plugin import DTYPES
from opforge.specs import PRECISIONS
from ops.opsets import DEFAULT_OPSET
from service.api.artifacts import find_artifact
from service.api.context import Builder
from service.api.errors import HttpError
from service.api.parameters import Text
from service.dashboard.rendering import Link, page_router, render
from service.dashboard.targets import target_groups
from service.store import artifacts

OPEN_SHAPES = re.compile(r'options\.inputs: input .*"shape": \[')
LINK = Link("Convert", "/dashboard/convert", "build")
KINDS = {
    "native": ("C library", "With a header and a Python loader. No runtime."),
    "tvm": ("TVM module", "The C library, with a function for tvm_ffi."),
    "onnx": ("ONNX", "One file for ONNX Runtime. Dynamic sizes may stay open."),
    "openvino": ("OpenVINO", "model.xml and model.bin. Dynamic sizes may stay open."),
}

router = page_router()


@router.get(LINK.url)
def convert_page(request: Request, caller: Builder) -> Response:
    service = caller.service
    facts = {"formats": service.registry.formats.values(), "targets": target_groups(service), "opset": DEFAULT_OPSET}
    return render(request, "convert.html", kinds=KINDS, dtypes=DTYPES, precisions=PRECISIONS, **facts)


@router.get(LINK.url + "/checks/{artifact_id}")
def parts_of_check(request: Request, caller: Builder, artifact_id: Text) -> Response:
    """The parts of the page that a check fills in. With the files' hashes, the script need not upload them again."""
    manifest = Manifest.model_validate_json(find_artifact(caller, artifact_id).manifest)
    if not (report := manifest.report):
        raise HttpError(404, "not_found", "that artifact has no report; drop the files again")
    with caller.service.engine.connect() as connection:
        hashes = artifacts.uploads_of(connection, caller.sees, artifact_id)
    return render(
        request,
        "convert_check.html",
        manifest=manifest,
        hashes=hashes,
        blocked=Counter(kind for node in report.nodes for kind in node.blocks or ()),
        # A report has only its problems' messages, and these advise a JSON key where this page has fields.
        lacks_sizes=[kind for kind, problem in report.problems.items() if OPEN_SHAPES.match(problem)],
        kinds={kind: each for kind, each in KINDS.items() if kind in report.converts},
        dtypes=DTYPES,
    )
