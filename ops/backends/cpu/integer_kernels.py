"""The CPU's kernels for quantised products. They multiply the integers as they are stored, which is all that the
microkernels can, and take the zero points out of the sum:

    sum((x - a) * (w - b)) = sum(x * w) - a * sum(w - b) - b * sum(x)
"""

from functools import partial
from typing import Any

import numpy as np
from tvm import te

from opforge.graph import Call
from opforge.plugin import Declined, Target
from ops.backends.cpu.conv_kernels import (
    MAX_WINOGRAD_COST,
    PIXELS_AS_ROWS,
    is_depthwise,
    winograd_layer,
    with_tile_shapes,
)
from ops.backends.cpu.gemm.contraction import contraction
from ops.backends.cpu.kernels import PACKED, lanes_of
from ops.backends.cpu.schedules.depthwise import integer_depthwise
from ops.backends.cpu.schedules.loops import Schedule
from ops.backends.cpu.winograd.integer_plans import MIN_STRIP, best_integer_plan, direct_cost, pair_microkernel
from ops.backends.cpu.winograd.integers import integer_winograd, sums_fit
from ops.library import tensors
from ops.library.computes import (
    PrimExpr,
    compute,
    constant,
    dtype_of,
    elementwise,
    notes_of,
    number,
    shape_of,
    value_of,
)
from ops.library.narrow_products import Windows, dense_along, in_whole_steps
from ops.library.onnx.quantization import shape_along, spread
from ops.passes.quantization.transposed import CONV_TRANSPOSE
from ops.registry import registry


def _as_int8(weights: np.ndarray, zero_point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With a zero point of 0 wherever the weights then fit."""
    centred = np.subtract(weights, zero_point, dtype="int16")
    if centred.min(initial=0) >= -128 and centred.max(initial=0) <= 127:
        return centred.astype("int8"), np.zeros((), "int32")
    shift = 128 * (weights.dtype == "uint8")
    return np.subtract(weights, shift, dtype="int16").astype("int8"), np.asarray(zero_point.astype("int32") - shift)


def _filters_as_int8(filters: np.ndarray, zero_points: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    zeros = np.zeros((), "int32") if zero_points is None else zero_points
    return _as_int8(filters, zeros.reshape(-1, *[1] * (filters.ndim - 1)))


def _is_zero(x: te.Tensor | None) -> bool:
    return x is None or ((value := notes_of(x).value) is not None and not value.any())


def _minus_product(total: te.Tensor, left: te.Tensor, right: te.Tensor) -> te.Tensor:
    a, b = notes_of(left).value, notes_of(right).value
    if a is None or b is None:
        product = elementwise(lambda a, b: _wide(a) * _wide(b), left, right)
    else:
        product = constant(np.asarray(np.multiply(a, b, dtype="int32")))
    return elementwise(lambda a, b: a - b, total, product)


def _wide(value: PrimExpr) -> PrimExpr:
    return value.astype("int32")


def _matmul(a: te.Tensor, b: te.Tensor, a_zero: te.Tensor | None = None, b_zero: te.Tensor | None = None) -> te.Tensor:
    depth, in_order = shape_of(a)[-1], tuple(range(b.ndim))
    b_zero = constant(np.zeros((), dtype_of(b))) if b_zero is None else b_zero
    values, zeros = notes_of(b).value, notes_of(b_zero).value
    if values is not None and zeros is not None:
        values, zeros = _as_int8(values, zeros.reshape(shape_along(b_zero, b, -1)))
        b, b_zero = constant(values), constant(zeros)
        column_sums = constant(values.sum(-2, "int32", keepdims=True) - np.int32(values.shape[-2]) * zeros)
    else:
        shift = 128 * (dtype_of(b) == "uint8")
        b_zero = elementwise(lambda zero: _wide(zero) - shift, spread(b_zero, b, -1))
        b = elementwise(lambda value: (_wide(value) - shift).astype("int8"), b, order=in_order, stored=True)
        sums = tensors.reduce(b, "add", [b.ndim - 2], _wide)
        column_sums = elementwise(lambda total, zero: total - number(depth, "int32") * zero, sums, b_zero)
    a = dense_along(a, range(a.ndim))
    total = tensors.matmul(*in_whole_steps(a, b), factor=_wide)
    if a_zero is not None and not _is_zero(a_zero):
        total = _minus_product(total, spread(a_zero, a, -2), column_sums)
    return total if _is_zero(b_zero) else _minus_product(total, b_zero, tensors.reduce(a, "add", [a.ndim - 1], _wide))


@registry.kernel("integer_matmul", device="cpu", ops=["onnx.MatMulInteger"], compute=_matmul, **PACKED)
def integer_matmul(call: Call, target: Target) -> int | Declined:
    """Panels of int8 against register tiles, with the target's instruction for sums of products."""
    if any(len(each.shape) < 2 or not each.size for each in call.inputs[:2] if each):
        return Declined("an operand is a vector, or empty")
    return 40


def _conv(
    x: te.Tensor,
    w: te.Tensor,
    x_zero: te.Tensor | None = None,
    w_zero: te.Tensor | None = None,
    *,
    by_channel: bool = False,
    **window: Any,
) -> te.Tensor:
    filters, _, *sizes = shape_of(w)
    values = np.moveaxis(value_of(w, "w"), 1, -1)
    values, zeros = _filters_as_int8(values, None if w_zero is None else value_of(w_zero, "w_zero_point"))
    if by_channel and zeros.any():
        values, zeros = np.subtract(values, zeros, dtype="int16"), np.zeros((), "int32")
    x_zero = constant(np.zeros((), dtype_of(x))) if x_zero is None else x_zero
    is_centred, x_zero = _is_zero(x_zero), spread(x_zero, x, 1)

    windows = Windows(x, sizes, x_zero, **window)
    total, by_filter = windows.sums(_wide, constant(np.ascontiguousarray(values))), (-1, *[1] * len(sizes))
    if not is_centred:
        sums = values.reshape(filters, -1).sum(1, "int32") - np.int32(values[0].size) * zeros.ravel()
        total = _minus_product(total, x_zero, constant(sums.reshape(by_filter)))
    if zeros.any():
        by_group = windows.sums(_wide)
        inputs = compute(shape_of(total), lambda i: by_group(i[0], i[1] // (filters // windows.group), *i[2:]))
        total = _minus_product(total, constant(np.resize(zeros, filters).reshape(by_filter)), inputs)
    return total


@registry.kernel("integer_conv", device="cpu", ops=["onnx.ConvInteger"], compute=_conv, **PIXELS_AS_ROWS)
def integer_conv(call: Call, target: Target) -> int | Declined:
    """Pixels as rows against panels of int8 filters, with the target's instruction for sums of products."""
    x, weights, x_zero, weights_zero, *_ = (*call.inputs, None, None)
    if any(each and each.value is None for each in (weights, weights_zero)):
        return Declined("the filters are not constants")
    if (x_zero and x_zero.size != 1) or not (x and x.size and weights and weights.size):
        return Declined("the input has several zero points, or an operand is empty")
    return 40


@registry.kernel(
    "integer_conv_transpose",
    device="cpu",
    ops=[CONV_TRANSPOSE.name],
    # A tile that ends between two strides could not have its filters packed ahead.
    schedule=Schedule(contraction, channels_last=True, is_tiled=False),
)
def integer_conv_transpose(call: Call, target: Target) -> int:
    """A small convolution of bytes for each place between two strides."""
    return 40


@registry.kernel(
    "integer_depthwise_conv",
    device="cpu",
    ops=["onnx.ConvInteger"],
    compute=partial(_conv, by_channel=True),
    schedule=Schedule(integer_depthwise, channels_last=True),
)
def integer_depthwise_conv(call: Call, target: Target) -> int | Declined:
    """A channel to a lane, and a column of its window to a step."""
    if not is_depthwise(call):
        return Declined("the convolution is not depthwise")
    return verdict if isinstance(verdict := integer_conv(call, target), Declined) else 50


@registry.kernel(
    "integer_winograd_conv",
    device="cpu",
    ops=["onnx.ConvInteger"],
    compute=_conv,
    # Cut into tiles, a layer would transform its filters for each.
    **with_tile_shapes(Schedule(integer_winograd, channels_last=True, keeps_axes=True, is_tiled=False)),
)
def integer_winograd_conv(call: Call, target: Target) -> int | Declined:
    """The same exact sums from up to four times fewer multiplications, where the target multiplies in 16 bits."""
    operands: Any = (*call.inputs, None, None)
    _, weights, _, zero_points, *_ = operands
    if not pair_microkernel(target):
        return Declined("the target has a quicker product of bytes, or none of pairs")
    if isinstance(verdict := integer_conv(call, target), Declined):
        return verdict
    if isinstance(layer := winograd_layer(call, max(lanes_of(call, target), MIN_STRIP)), Declined):
        return layer
    if not sums_fit(_filters_as_int8(weights.value, zero_points and zero_points.value)[0]):
        return Declined("the filters' sums may pass 25 bits")
    return 45 if best_integer_plan(layer, target).cost(target) < MAX_WINOGRAD_COST * direct_cost(layer, target) else 35
