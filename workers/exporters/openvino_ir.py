"""`to: openvino`: IR that OpenVINO makes from the ONNX model, with its weights at their own precision."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import openvino

from opforge.specs import ConvertOptions
from ops.requests import DEFAULT_OPSET
from workers.artifacts import Artifact
from workers.exporters.corrections import corrected
from workers.exporters.isolation import RuntimeProcess, call_isolated
from workers.exporters.loading import why_not_loaded
from workers.exporters.onnx_file import with_output_types
from workers.exporters.openvino_forms.floats import with_accurate_ops
from workers.exporters.openvino_forms.integers import with_exact_integers
from workers.exporters.openvino_forms.widths import refuse_float64_ports
from workers.exporters.opsets import in_opset
from workers.exporters.quantized import with_plain_rounding
from workers.graph.model import Model
from workers.graph.saving import save_apart
from workers.graph.types import TensorType
from workers.manifests import described_model
from workers.verification.verdict import Run

# By default it drops to bfloat16 on CPUs that have it. On one thread it loses the errors of a run.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 2}


def export_openvino(options: ConvertOptions, model: Model, scratch: Path, seconds: float) -> Artifact:
    """`seconds` is how long the runtime may take over one load or run."""
    model = with_exact_integers(corrected(in_opset(model, DEFAULT_OPSET)))
    model = with_output_types(with_plain_rounding(with_accurate_ops(model)))
    path = scratch / "bundle" / "model.xml"

    def load(file: Path) -> Run:
        return RuntimeProcess(lambda: _runner(file, list(model.inputs)), seconds)

    if model.refused:
        raise why_not_loaded(model, "OpenVINO", load, None, scratch)
    path.parent.mkdir()
    try:
        outputs = call_isolated(partial(_write_ir, save_apart(model, scratch / "twin"), path), seconds)
        run = load(path)
    except RuntimeError as error:
        raise why_not_loaded(model, "OpenVINO", load, error, scratch) from None
    refuse_float64_ports(model)
    tensors = {name: each.completed_by(model.tensors[name]) for name, each in zip(model.outputs, outputs, strict=True)}
    manifest = described_model(replace(model, tensors=tensors), options, model=path.name)
    return Artifact(manifest, lambda: nullcontext(run))


def _write_ir(source: Path, path: Path) -> list[TensorType]:
    """Gives the types of the outputs."""
    converted = openvino.Core().read_model(source)
    _keep_ties_in_order(converted)
    openvino.save_model(converted, path, compress_to_fp16=False)
    return list(map(_described, converted.outputs))


def _keep_ties_in_order(model: openvino.Model) -> None:
    """ONNX's TopK puts the first of equal values first, and OpenVINO's only when it is asked to."""
    for op in model.get_ops():
        if op.get_type_name() == "TopK" and op.get_attributes()["sort"] != "none":
            op.set_attribute("stable", True)


def _runner(path: Path, names: list[str]) -> Run:
    compiled = openvino.Core().compile_model(path, "CPU", EXACT)
    return lambda inputs: list(compiled(dict(zip(names, inputs, strict=True))).to_tuple())


def _described(port: Any) -> TensorType:
    shape = port.get_partial_shape()
    sizes = tuple(each.get_length() if each.is_static else None for each in shape) if shape.rank.is_static else None
    return TensorType(port.get_element_type().to_dtype().name, sizes)
