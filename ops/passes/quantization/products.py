"""Every form of a quantised product as ConvInteger or MatMulInteger, on the dtype that the target multiplies."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.graph import Call, Tensor
from ops.ir.dimensions import Dim, most
from ops.library.dequantized import Dequantized
from ops.library.narrow_products import suits_a_guard
from ops.passes.graph_editor import Operand
from ops.passes.quantization.grids import BYTES, LEAST_SCALE, MOST_SCALE, Grid, grid_of
from ops.passes.quantization.integers import IntegerEditor
from ops.passes.quantization.transposed import CONV_TRANSPOSE

# Two bytes differ by 255 at most, and the sum of their products must fit int32.
MAX_TERMS = 2**31 // 255**2
HIGH_ZERO_POINT = 160


def _multiplied_as(g: IntegerEditor, w: Tensor, adjacent_terms: Dim) -> str:
    """The activations' dtype. A product of bytes that saturates needs a guard, which is made of constants."""
    can_be_guarded = w.value is not None and suits_a_guard(adjacent_terms)
    return "int16" if g.sums_in_16_bits and not can_be_guarded else g.activations


def _sums(
    g: IntegerEditor, call: Call, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Operand = None
) -> Tensor:
    is_conv = "Conv" in call.definition.name
    attrs: Mapping[str, Any] = call.attrs if is_conv else {}
    if is_depthwise := is_conv and w.shape[1] == 1 < attrs.get("group", 1) == w.shape[0]:
        # A depthwise kernel widens what it loads.
        dtype = g.activations if g.activations in BYTES else x.dtype
    else:
        dtype = _multiplied_as(g, w, w.shape[1] if is_conv else w.shape[-2:][0])
    x_zero = x_zero or Tensor.constant(x.name, np.zeros((), x.dtype))
    x, x_zero = g.in_dtype(x, dtype), g.in_dtype(x_zero, dtype)
    if is_mirrored := not is_depthwise and _sits_high(g, x_zero):
        x, x_zero = g.mirrored(x), g.mirrored(x_zero)
    total = g.op("ConvInteger" if is_conv else "MatMulInteger", x, g.in_dtype(w, w.dtype), x_zero, w_zero, **attrs)
    return g.op("Neg", total) if is_mirrored else total


def _sits_high(g: IntegerEditor, zero_point: Tensor) -> bool:
    """Most bytes lie near their zero point. Around a high one, they would often send a guard to its slow step."""
    is_guarded = g.sums_in_16_bits and zero_point.dtype == "uint8"
    return is_guarded and zero_point.value is not None and bool(zero_point.value.min(initial=255) >= HIGH_ZERO_POINT)


def _with_bias(g: IntegerEditor, y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    shape = [-1, *[1] * (len(y.shape) - 2)]
    return g.op("Add", y, g.op("Reshape", bias, np.array(shape)) if bias.value is None else bias.value.reshape(shape))


def _qlinear(g: IntegerEditor, call: Call, *inputs: Any) -> Tensor | None:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias, *_ = (*inputs, None)
    taken, given = grid_of(x.dtype, x_scale, x_zero), grid_of(y_zero.dtype, y_scale, y_zero)
    if not (taken and given and w.dtype in BYTES) or w_scale.value is None or w_scale.value.ndim > 1:
        return None
    total = _with_bias(g, _sums(g, call, x, w, x_zero, w_zero), bias)
    ratio = np.asarray(np.float32(taken.scale) * w_scale.value / np.float32(given.scale))
    steps = g.op("DequantizeLinear", total, ratio, axis=1 if "Conv" in call.definition.name else -1)
    grid = replace(given.in_dtype(g.activations), scale=1.0)
    return g.standing_for(call.outputs[0], g.op("QuantizeLinear", steps, *grid.operands))


def _are_ordinary(scales: np.ndarray, grid: Grid) -> bool:
    """Weight decay leaves dead filters with tiny scales. What those lose to underflow is nothing beside the others."""
    largest = np.abs(scales, dtype="float64").max() * grid.scale
    return bool(largest == 0 or LEAST_SCALE < largest < MOST_SCALE)


def _in_floats_again(g: IntegerEditor, call: Call, x: Tensor, w: Tensor, axis: int) -> Tensor | None:
    """The weights' scale may vary along `axis`: 0 for a convolution's filters, or -1 for a matrix's columns."""
    left, right = g.quantized.get(x), g.quantized.get(w)
    if left is None or not (x.size and w.size) or most(w.shape[-2] if axis else w.size // w.shape[0]) > MAX_TERMS:
        return None
    if right and axis:
        integers, (scale, zero_point) = right.integers, right.grid.operands
    elif isinstance(w, Dequantized) and w.varies_only_along(axis):
        integers, scale, zero_point = Tensor.constant(w.name, w.integers), w.scale.ravel(), w.zero_point.ravel()
    else:
        return None
    if not _are_ordinary(scale, left.grid):
        return None
    total = _sums(g, call, left.integers, integers, Tensor.constant(x.name, left.grid.operands[1]), zero_point)
    return g.op("DequantizeLinear", total, np.asarray(scale * np.float32(left.grid.scale)), axis=axis or 1)


def _conv(g: IntegerEditor, call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return (y := _in_floats_again(g, call, x, w, 0)) and _with_bias(g, y, bias)


def _conv_transpose(g: IntegerEditor, call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor | None:
    left, attrs, sizes = g.quantized.get(x), call.attrs, call.outputs[0].shape[2:]
    if not (left and x.size and w.size and isinstance(w, Dequantized) and w.varies_only_along(1)):
        return None
    if attrs.get("group", 1) > 1 or max(attrs.get("dilations") or [1]) > 1 or w.size // w.shape[1] > MAX_TERMS:
        return None
    centred = np.subtract(w.integers, w.zero_point, dtype="int16")
    has_whole_phases = not any(size % stride for size, stride in zip(sizes, attrs.get("strides") or (), strict=False))
    if not (has_whole_phases and _are_ordinary(w.scale, left.grid)) or (centred != centred.astype("int8")).any():
        return None
    dtype = _multiplied_as(g, w, w.shape[0])
    zero_point = g.in_dtype(Tensor.constant(x.name, left.grid.operands[1]), dtype)
    (total,) = g.call(CONV_TRANSPOSE, [g.in_dtype(left.integers, dtype), centred.astype("int8"), zero_point], attrs)
    return _with_bias(g, g.op("DequantizeLinear", total, w.scale.ravel() * np.float32(left.grid.scale), axis=1), bias)


def _matmul(g: IntegerEditor, call: Call, a: Tensor, b: Tensor) -> Tensor | None:
    return None if call.attrs["adj_x"] or call.attrs["adj_y"] else _in_floats_again(g, call, a, b, -1)


def _gemm(g: IntegerEditor, call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor | None:
    if call.attrs.get("transA") or len(a.shape) != 2 or not isinstance(b, Dequantized):
        return None
    y = _in_floats_again(g, call, a, b.transposed() if call.attrs.get("transB") else b, -1)
    return y and g.as_gemm(call, y, c)


# Each takes the editor, the call and its inputs. It gives the new result, or None to keep the call.
PRODUCTS: dict[str, Callable[..., Tensor | None]] = {
    **dict.fromkeys(("onnx.ConvInteger", "onnx.MatMulInteger"), _sums),
    **dict.fromkeys(("onnx.QLinearConv", "onnx.QLinearMatMul"), _qlinear),
    "batch_matmul": _matmul,
    "onnx.Conv": _conv,
    "onnx.ConvTranspose": _conv_transpose,
    "onnx.Gemm": _gemm,
}
