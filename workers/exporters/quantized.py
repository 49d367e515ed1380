"""Keep quantised models right in the runtimes that they are exported to.

On x86 without VNNI, both add pairs of uint8 x int8 products in 16 bits, which full-range weights overflow.
"""

from copy import deepcopy
from functools import partial

import numpy as np
import onnx

from workers.exporters.openvino_forms.integer_kernels import suits_integer_kernels, with_fenced_scales
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model, attributes, dependents
from workers.graph.rewriting import Rewriter
from workers.graph.types import TensorType
from workers.graph.unsigned_weights import with_other_sign
from workers.verification.dataflow import LAYERS

MOVERS = {"Gather", "GatherND", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


def _is_quantized(model: Model) -> bool:
    """Whether its activations are, and not only its weights."""
    return any(_is(node, "DequantizeLinear") and node.input[0] not in model.weights for node in model.nodes)


def _is(node: onnx.NodeProto, *op_types: str) -> bool:
    return not node.domain and node.op_type in op_types


def with_unsigned_integers(model: Model) -> Model:
    """For ONNX Runtime, whose uint8 kernels are exact. The ports stay as they are.

    It also fails to load int8 from opset 21 on: its optimiser adds a QuantizeLinear that states int8, and then gives
    that a uint8 zero point.
    """
    if not _is_quantized(model):
        return model
    g, twins = Rewriter(model), dict[str, str]()

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        g.nodes, twin, operands = [], deepcopy(node), g.operands(node)
        if _is(node, "DequantizeLinear") and operands[0].dtype == "int8" and not any(operands[2:]):
            operands[2:] = [g.ConstantOfShape(g.Shape(operands[1]), value=np.zeros(1, "int8"))]
            twin.input[2:] = [operands[2].name]
        is_signed = len(operands) == 3 and operands[2] and operands[2].dtype == "int8"
        if _is(node, "DequantizeLinear") and is_signed:
            twin.input[0] = twins.get(node.input[0]) or with_other_sign(g, operands[0]).name
            twin.input[2] = with_other_sign(g, operands[2]).name
            return [*g.nodes, twin]
        if _is(node, "QuantizeLinear") and is_signed and not attributes(node).get("output_dtype"):
            twin.input[2] = with_other_sign(g, operands[2]).name
        elif _is(node, *MOVERS) and node.input[0] in twins:
            twin.input[0] = twins[node.input[0]]
        else:
            return [node]
        twin.output[:] = [g.tensor(TensorType("uint8"), name).name for name in node.output]
        twin.name = twin.output[0]
        twins.update(zip(node.output, twin.output, strict=True))
        # Whichever of the two nothing reads is pruned.
        return [*g.nodes, twin, node]

    return g.rewrite(step)


def with_plain_rounding(model: Model) -> Model:
    """For OpenVINO, whose QuantizeLinear rounds some ties the wrong way, and not at all before a sum that it fuses.

    Without one it computes in floats. So where its integer kernels are exact, each stays, behind the plain rounding.
    """
    if not any(_is(node, "QuantizeLinear", "DynamicQuantizeLinear") for node in model.nodes):
        return model
    g = Rewriter(model)
    # Behind a sum of products the last bit is noise already, and an exact quotient would double the model's time.
    noisy = dependents([node.output[0] for node in model.nodes if node.op_type in LAYERS], model.nodes)
    runs_in_integers, twins = suits_integer_kernels(g), dict[str, list[str]]()

    def as_uint8(
        _: GraphBuilder, x: Value, scale: Value, zero_point: Value, *, name: str, is_exact: bool, **__: object
    ) -> Value:
        """Beside int8 activations, some kernels drop the weights' last bit."""
        is_signed, scale = zero_point.dtype == "int8", g.Reshape(scale, [])
        zero_point = g.Reshape(with_other_sign(g, zero_point) if is_signed else zero_point, [])
        integers = g.QuantizeLinear(_steps(g, x, scale, 8, is_exact) * scale, scale, zero_point)
        twins[name] = [integers.name if is_signed else name, scale.name, zero_point.name]
        return with_other_sign(g, integers) if is_signed else integers

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        is_exact = noisy.isdisjoint(node.input)
        if runs_in_integers and _is(node, "QuantizeLinear"):
            return g.apply(partial(as_uint8, name=node.output[0], is_exact=is_exact), node)
        if _is(node, "DequantizeLinear") and node.input[0] in twins:
            twin = deepcopy(node)
            twin.input[:] = twins[node.input[0]]
            return [twin]
        if _is(node, "DynamicQuantizeLinear"):
            return g.apply(partial(_rounded_to_its_range, is_exact=is_exact), node)
        if not _is(node, "QuantizeLinear") or len(node.input) < 3:
            return [node]
        _, scale, zero_point = g.operands(node)
        is_usual = scale.shape in ((), (1,)) and zero_point and zero_point.dtype in ("int8", "uint8", "int16", "uint16")
        return g.apply(partial(_rounded, is_exact=is_exact), node) if is_usual and scale.dtype == "float32" else [node]

    return with_fenced_scales(g.rewrite(step)) if runs_in_integers else g.rewrite(step)


def _rounded(g: GraphBuilder, x: Value, scale: Value, zero_point: Value, *, is_exact: bool, **_: object) -> Value:
    limits = np.iinfo(str(zero_point.dtype))
    steps = _steps(g, x, g.Reshape(scale, []), limits.bits, is_exact)
    steps += g.cast(g.Reshape(zero_point, []), "float32")
    return g.cast(g.Clip(steps, limits.min, limits.max), zero_point.dtype)


def _steps(g: GraphBuilder, x: Value, scale: Value, bits: int, is_exact: bool) -> Value:
    x = g.cast(x, "float32")
    return g.Round(_quotient(g, x, scale, bits) if is_exact else x / scale)


def _quotient(g: GraphBuilder, x: Value, scale: Value, bits: int) -> Value:
    """`x / scale` to its last bit, which decides a tie. OpenVINO's Div multiplies by the reciprocal.

    This corrects the nearest half by the exact remainder. Veltkamp's split leaves room in `high` for that product.
    """
    if scale.value is not None and np.frexp(scale.value)[0] == 0.5:
        return x / scale
    spread, most = scale * (2 ** (bits + 2) + 1), 2 ** (bits + 1)
    high = spread - (spread - scale)
    halves = g.Round(g.Clip(x / (scale / 2), -most, most))
    return halves / 2 + (x - halves * (high / 2) - halves * ((scale - high) / 2)) / scale


def _rounded_to_its_range(g: GraphBuilder, x: Value, *, is_exact: bool) -> list[Value]:
    low, high = g.Min(g.ReduceMin(x, keepdims=0), 0), g.Max(g.ReduceMax(x, keepdims=0), 0)
    rough = (high - low) / 255
    scale = g.Where(g.Equal(low, high), 1, rough + (high - low - 256 * rough + rough) / 255)
    zero_point = g.cast(g.Round(g.Clip(_quotient(g, -low, scale, 8), 0, 255)), "uint8")
    return [_rounded(g, x, scale, zero_point, is_exact=is_exact), scale, zero_point]
