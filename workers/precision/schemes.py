"""What each `precision` does to a model. Another one is a function and a row of SCHEMES."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from workers.exporters.openvino_forms.integer_kernels import MAX_EXACT_WEIGHT
from workers.graph.model import Model
from workers.graph.weight_axes import has_channel_axis
from workers.precision.bfloat16 import with_bfloat16_operands
from workers.precision.calibration import calibrate
from workers.precision.dynamic import with_dynamic_ranges
from workers.precision.editing import Editor
from workers.precision.evaluation import Evaluation
from workers.precision.int4 import Int4Weights
from workers.precision.layers import CONVOLUTIONS, Layer
from workers.precision.placement import place
from workers.precision.static import with_qdq
from workers.precision.weights import MAX_WEIGHT

# Gives the model with these of its layers lowered.
Rewrite = Callable[[Sequence[Layer]], Model]


@dataclass(frozen=True)
class Scheme:
    """`layers` has the obstacles that this precision adds. Of the `rewrites`, the one that loses least is used."""

    layers: Sequence[Layer]
    rewrites: Mapping[str, Rewrite]


def int8(model: Model, layers: Sequence[Layer], calibration_data: Evaluation | None, to: str) -> Scheme:
    return _static_int8(model, layers, calibration_data, to) if calibration_data else _dynamic_int8(model, layers)


def _dynamic_int8(model: Model, layers: Sequence[Layer]) -> Scheme:
    layers = _obstructed(layers, _has_no_weights, "it has no weights, and there is no data set")
    layers = _obstructed(layers, _is_transposed, "a transposed convolution needs a data set")
    return Scheme(layers, {"dynamic": partial(with_dynamic_ranges, model)})


def _static_int8(model: Model, layers: Sequence[Layer], calibration_data: Evaluation, to: str) -> Scheme:
    g = Editor(model)
    reason = "it has groups, so its weights cannot have a scale for each output channel"
    layers = _obstructed(layers, lambda layer: not has_channel_axis(g.producers[layer.result]), reason)
    # OpenVINO's integer kernels saturate on some CPUs, unless one operand is small.
    max_weight = MAX_EXACT_WEIGHT if to == "openvino" else MAX_WEIGHT
    if to == "openvino":
        reason = "it has no weights, and OpenVINO's product of two activations can saturate"
        layers = _obstructed(layers, _has_no_weights, reason)
    # ONNX Runtime runs a convolution in integers only if its result is rounded at once.
    closes = to == "onnx"
    tensors = place(g, [each for each in layers if not each.obstacle], lambda _: True, closes).tensors
    found = calibrate(model, sorted(tensors), calibration_data)
    reason = "its input is always zero on the data set, or not finite"
    layers = _obstructed(layers, lambda layer: not found.ranges["min-max"].keys() >= set(layer.activations), reason)
    write = partial(with_qdq, model, means=found.means, closes_convolutions=closes, max_weight=max_weight)
    return Scheme(layers, {method: partial(write, ranges=ranges) for method, ranges in found.ranges.items()})


def bfloat16(model: Model, layers: Sequence[Layer], calibration_data: Evaluation | None, to: str) -> Scheme:
    layers = _obstructed(layers, _is_transposed, "only int8 lowers a transposed convolution")
    return Scheme(layers, {"none": partial(with_bfloat16_operands, model)})


def int4(model: Model, layers: Sequence[Layer], calibration_data: Evaluation | None, to: str) -> Scheme:
    layers = _obstructed(layers, _has_no_weights, "it has no weights")
    layers = _obstructed(layers, lambda layer: layer.op_type in CONVOLUTIONS, "only matrices are lowered to 4 bits")
    return Scheme(layers, {"none": Int4Weights(model)})


def _has_no_weights(layer: Layer) -> bool:
    return len(layer.activations) > 1


def _is_transposed(layer: Layer) -> bool:
    return layer.op_type == "ConvTranspose"


def _obstructed(layers: Sequence[Layer], is_obstructed: Callable[[Layer], bool], reason: str) -> list[Layer]:
    return [replace(each, obstacle=reason) if not each.obstacle and is_obstructed(each) else each for each in layers]


SCHEMES = {"bfloat16": bfloat16, "int8": int8, "int4": int4}
