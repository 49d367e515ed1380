"""`to: openvino`: IR that OpenVINO makes from the ONNX model, with its weights at their own precision."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from opforge.specs import ConvertOptions
from ops.requests import DEFAULT_OPSET
from workers.artifacts import Artifact
from workers.exporters.corrections import corrected
from workers.exporters.isolation import RuntimeProcess, call_isolated
from workers.exporters.loading import why_not_loaded
from workers.exporters.onnx_file import with_output_types
from workers.exporters.openvino_forms.decoders import without_decoder_ops
from workers.exporters.openvino_forms.floats import with_accurate_ops
from workers.exporters.openvino_forms.integers import with_exact_integers
from workers.exporters.openvino_forms.widths import refuse_float64_ports
from workers.exporters.opsets import in_opset
from workers.exporters.quantized import with_plain_rounding
from workers.exporters.variables import make_stateful
from workers.graph.float8 import without_float8
from workers.graph.model import Model
from workers.graph.saving import save_apart
from workers.graph.types import TensorType
from workers.manifests import described_model
from workers.verification.verdict import Reset, Run

# By default it drops to bfloat16 on CPUs that have it. On one thread it loses the errors of a run.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 2}


def export_openvino(options: ConvertOptions, model: Model, scratch: Path, seconds: float) -> Artifact:
    """`seconds` is how long the runtime may take over one load or run."""
    model = with_exact_integers(corrected(without_decoder_ops(in_opset(without_float8(model), DEFAULT_OPSET))))
    model = with_output_types(with_plain_rounding(with_accurate_ops(model)))
    path = scratch / "bundle" / "model.xml"

    def load(file: Path) -> Run:
        return RuntimeProcess(lambda: _runner(file, list(model.given_inputs)), seconds)

    if model.refused:
        raise why_not_loaded(model, "OpenVINO", load, None, scratch)
    path.parent.mkdir()
    try:
        outputs = call_isolated(partial(_write_ir, save_apart(model, scratch / "twin"), path, model), seconds)
        run = load(path)
    except RuntimeError as error:
        raise why_not_loaded(model, "OpenVINO", load, error, scratch) from None
    refuse_float64_ports(model)
    tensors = {
        name: each.completed_by(model.tensors[name]) for name, each in zip(model.given_outputs, outputs, strict=True)
    }
    manifest = described_model(replace(model, tensors=tensors), options, model=path.name)
    return Artifact(manifest, lambda: nullcontext(run))


def _write_ir(source: Path, path: Path, model: Model) -> list[TensorType]:
    """Gives the types of the outputs."""
    converted = openvino.Core().read_model(source)
    _keep_ties_in_order(converted)
    make_stateful(converted, model)
    # Otherwise, on some CPUs, it rounds the activations before 8-bit weights in a way of its own.
    converted.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    openvino.save_model(converted, path, compress_to_fp16=False)
    return list(map(_described, converted.outputs))


def _keep_ties_in_order(model: openvino.Model) -> None:
    """ONNX's TopK puts the first of equal values first, and OpenVINO's only when it is asked to."""
    for op in model.get_ops():
        if op.get_type_name() == "TopK" and op.get_attributes()["sort"] != "none":
            op.set_attribute("stable", True)


def _runner(path: Path, names: list[str]) -> Run:
    compiled = openvino.Core().compile_model(path, "CPU", EXACT)
    request = compiled.create_infer_request()
    are_bfloat16 = [port.get_element_type() == openvino.Type.bf16 for port in compiled.outputs]

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if isinstance(inputs, Reset):
            request.reset_state()
            return []
        results = request.infer(dict(zip(names, map(_as_tensor, inputs), strict=True))).to_tuple()
        return [each.view("bfloat16") if is_so else each for each, is_so in zip(results, are_bfloat16, strict=True)]

    return run


def _as_tensor(array: np.ndarray) -> Any:
    """OpenVINO gives and takes the bits of bfloat16 as float16."""
    if array.dtype.name != "bfloat16":
        return array
    return openvino.Tensor(np.array(array, order="C").view("float16"), openvino.Shape(array.shape), openvino.Type.bf16)


def _described(port: Any) -> TensorType:
    shape = port.get_partial_shape()
    sizes = tuple(each.get_length() if each.is_static else None for each in shape) if shape.rank.is_static else None
    kind = port.get_element_type()
    return TensorType("bfloat16" if kind == openvino.Type.bf16 else kind.to_dtype().name, sizes)
