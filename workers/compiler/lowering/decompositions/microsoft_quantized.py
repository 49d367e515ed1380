"""The ops that ONNX Runtime's quantiser writes in its own domain, as standard ops between QDQ nodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from opforge.graph import Tensor
from ops.library.onnx import unsupported
from workers.compiler.lowering.decompositions.blocks import cast, dims, scaled
from workers.compiler.lowering.decompositions.cells import CELLS, Gates, Transition
from workers.compiler.lowering.decompositions.recurrent import over_steps
from workers.compiler.lowering.nodes import Lowering
from workers.graph.loops import loop
from workers.registry import registry

Operand = Tensor | None
NAME_STARTS = ("QLinear", "QGemm", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLSTM")


def is_quantized_contrib_op(node: onnx.NodeProto) -> bool:
    """These are written out as soon as a model is read, so that verification sees each rounding."""
    return node.op_type.startswith(NAME_STARTS) and ("onnx", f"{node.domain}.{node.op_type}") in registry.mappings


@registry.maps("onnx", "com.microsoft.QuantizeLinear")
def quantize(g: Lowering, x: Tensor, scale: Operand, zero_point: Operand = None, *, axis: int = 1) -> Tensor:
    return g.op("QuantizeLinear", x, scale, zero_point, axis=axis)


@registry.maps("onnx", "com.microsoft.DequantizeLinear")
def dequantize(g: Lowering, x: Operand, scale: Operand, zero_point: Operand = None, *, axis: int = 1) -> Tensor:
    return g.op("DequantizeLinear", x, scale, zero_point, axis=axis)


def _like(g: Lowering, y: Tensor, x: Operand, scale: Operand, zero_point: Operand = None) -> Tensor:
    """Quantised to the dtype of x, which a missing zero point does not give."""
    assert x is not None
    return quantize(g, y, scale, zero_point or g.constant(0, x.dtype))


def _binary(op_type: str, g: Lowering, *operands: Operand) -> Tensor:
    y = g.op(op_type, dequantize(g, *operands[:3]), dequantize(g, *operands[3:6]))
    return _like(g, y, operands[0], *operands[6:])


def _unary(op_type: str, g: Lowering, *operands: Operand, channels_last: int = 0, **attrs: Any) -> Tensor:
    x = dequantize(g, *operands[:3])
    if not channels_last:
        return _like(g, g.op(op_type, x, **attrs), operands[0], *operands[3:])
    last = len(dims(x)) - 1
    y = g.op(op_type, g.op("Transpose", x, perm=[0, last, *range(1, last)]), **attrs)
    return _like(g, g.op("Transpose", y, perm=[0, *range(2, last + 1), 1]), operands[0], *operands[3:])


FORMS: dict[str, Callable[..., Tensor]] = dict.fromkeys(("Add", "Mul"), _binary)
FORMS |= dict.fromkeys(("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"), _unary)
for _op_type, _form in FORMS.items():
    registry.maps("onnx", f"com.microsoft.QLinear{_op_type}")(partial(_form, _op_type))


@registry.maps("onnx", "com.microsoft.QLinearSoftmax")
def softmax(g: Lowering, *operands: Operand, axis: int = -1, **attrs: int) -> Tensor:
    """Its attribute `opset` is that of the Softmax it came from. Before 13, that took the later axes too."""
    x = dequantize(g, *operands[:3])
    if attrs["opset"] >= 13:
        y = g.op("Softmax", x, axis=axis)
    else:
        y = g.op("Reshape", g.op("Softmax", g.op("Flatten", x, axis=axis)), g.op("Shape", x))
    return _like(g, y, operands[0], *operands[3:])


@registry.maps("onnx", "com.microsoft.QLinearConcat")
def concat(g: Lowering, scale: Tensor, zero_point: Tensor, *operands: Tensor, axis: int) -> Tensor:
    parts = (dequantize(g, *operands[start : start + 3]) for start in range(0, len(operands), 3))
    return quantize(g, g.op("Concat", *parts, axis=axis), scale, zero_point)


@registry.maps("onnx", "com.microsoft.QLinearWhere")
def where(g: Lowering, condition: Tensor, *operands: Tensor) -> Tensor:
    y = g.op("Where", condition, dequantize(g, *operands[:3]), dequantize(g, *operands[3:6]))
    return _like(g, y, operands[0], *operands[6:])


@registry.maps("onnx", "com.microsoft.QGemm")
def gemm(
    g: Lowering,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    bias: Operand = None,
    y_scale: Operand = None,
    y_zero_point: Operand = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Its bias is in the steps of the sums, so `alpha` scales that too."""
    factors = dequantize(g, a, a_scale, a_zero_point), dequantize(g, b, b_scale, b_zero_point, axis=int(not transB))
    shift = bias and g.op("Mul", cast(g, bias, "float32"), g.op("Mul", a_scale, b_scale))
    y = scaled(g, g.op("Gemm", *factors, shift, transA=transA, transB=transB), alpha)
    return quantize(g, y, y_scale, y_zero_point) if y_scale else y


def _rounded(g: Lowering, x: Tensor) -> Tensor:
    return g.op("DequantizeLinear", *g.ops("DynamicQuantizeLinear", 3, x))


def _lstm_on_a_rounded_state(gates: Gates, **attrs: int) -> tuple[Tensor | None, Transition]:
    bias, step = CELLS["LSTM"].prepare(gates, **attrs)
    return bias, lambda projected, hidden, cell: step(projected, _rounded(gates.g, hidden), cell)


@registry.maps("onnx", "com.microsoft.DynamicQuantizeLSTM", ignores=["hidden_size"])
def dynamic_lstm(
    g: Lowering,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Operand,
    lengths: Operand,
    initial_h: Operand,
    initial_c: Operand,
    p: Operand,
    *parameters: Tensor,
    **attrs: Any,
) -> list[Tensor]:
    """Its weights have their gates last. The input is rounded once, and the hidden state in every step."""
    if lengths:
        # The ranges would depend on what ONNX Runtime's buffers hold past a sequence's end.
        raise unsupported('its input "sequence_lens"')

    def real(integers: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        zeros, steps = (g.op("Reshape", cast(g, each, "float32"), [0, 1, -1]) for each in (zero_point, scale))
        return g.op("Transpose", g.op("Mul", g.op("Sub", cast(g, integers, "float32"), zeros), steps), perm=[0, 2, 1])

    cell = replace(CELLS["LSTM"], prepare=_lstm_on_a_rounded_state)
    weights = [real(w, *parameters[:2]), real(r, *parameters[2:]), b, p]
    return over_steps(g, loop, cell, _rounded(g, x), weights, None, [initial_h, initial_c], **attrs)
