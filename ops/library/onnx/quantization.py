"""ONNX's quantised ops. Products of integers are summed exactly, in int32."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.library import tensors
from ops.library.computes import (
    PrimExpr,
    compute,
    constant,
    dtype_of,
    elementwise,
    normalize_axis,
    notes_of,
    number,
    primitive,
    replaced,
    shape_of,
    widen,
)
from ops.library.onnx import dtype_named, onnx_op
from ops.library.onnx.convolutions import conv
from ops.library.onnx.linear import matmul

# The primitive `quantize` takes no more.
MAX_STEPS = 2.0**30


def _zero(dtype: str) -> te.Tensor:
    return constant(np.zeros((), dtype))


def shape_along(parameter: te.Tensor, x: te.Tensor, axis: int) -> tuple[int, ...]:
    """The shape in which a scale or a zero point broadcasts to `x`: one for all, or one a step along the axis."""
    shape = shape_of(parameter)
    if math.prod(shape) == 1:
        return ()
    if len(shape) > 1:
        return shape
    axis = normalize_axis(axis, x.ndim)
    if shape[0] != shape_of(x)[axis]:
        problem = f"{shape[0]} scales or zero points do not fit axis {axis} of {list(shape_of(x))}"
        raise invalid("bad_shape", "inputs", f"{problem}; give one, or one for each position")
    return (*shape, *[1] * (x.ndim - 1 - axis))


def spread(parameter: te.Tensor, x: te.Tensor, axis: int, block_size: int = 0) -> te.Tensor:
    if not block_size or math.prod(shape_of(parameter)) == 1:
        shape, value = shape_along(parameter, x, axis), notes_of(parameter).value
        return tensors.reshape(parameter, shape) if value is None else constant(value.reshape(shape))
    axis = normalize_axis(axis, x.ndim)
    blocks = replaced(shape_of(x), axis, -(-shape_of(x)[axis] // block_size))
    if shape_of(parameter) != blocks:
        problem = f"blocks of {block_size} need scales and zero points of the shape {list(blocks)}"
        raise invalid("bad_shape", "inputs", f"{problem}, not {list(shape_of(parameter))}")
    return compute(shape_of(x), lambda i: parameter(*replaced(i, axis, i[axis] // block_size)))


def _saturated(steps: PrimExpr, zero_point: PrimExpr) -> PrimExpr:
    """The nearest value of the zero point's dtype, this many steps from it."""
    return primitive("quantize", primitive("minimum", steps, MAX_STEPS), zero_point, dtype=dtype_of(zero_point))


# `saturate` concerns only 8-bit floats.
@onnx_op("QuantizeLinear")
def quantize_linear(
    x: te.Tensor,
    scale: te.Tensor,
    zero_point: te.Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> te.Tensor:
    if zero_point is None:
        zero_point = _zero(dtype_named(output_dtype) if output_dtype else "uint8")
    work = dtype_named(precision) if precision else "float32"

    def quantized(value: PrimExpr, step: PrimExpr, zero: PrimExpr) -> PrimExpr:
        steps = primitive("divide", widen(value.astype(work)), widen(step.astype(work)))
        return _saturated(widen(steps.astype(work)), zero)

    return elementwise(quantized, x, *(spread(each, x, axis, block_size) for each in (scale, zero_point)))


@onnx_op("DequantizeLinear")
def dequantize_linear(
    x: te.Tensor,
    scale: te.Tensor,
    zero_point: te.Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> te.Tensor:
    dtype = dtype_named(output_dtype) if output_dtype else dtype_of(scale)

    def real(value: PrimExpr, step: PrimExpr, zero: PrimExpr) -> PrimExpr:
        return ((value.astype("int32") - zero.astype("int32")).astype("float32") * widen(step)).astype(dtype)

    parameters = (scale, _zero(dtype_of(x)) if zero_point is None else zero_point)
    along = (spread(each, x, axis, block_size) for each in parameters)
    return elementwise(real, x, *along, recomputed=dtype_of(x).bits <= 16)


@onnx_op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: te.Tensor) -> list[te.Tensor]:
    def end_of_range(combine: str) -> te.Tensor:
        extreme = tensors.reshape(tensors.reduce(x, combine, range(x.ndim)), ())
        return elementwise(lambda value: primitive(combine, value, 0), extreme)

    low, high = end_of_range("minimum"), end_of_range("maximum")
    scale = elementwise(lambda a, b: tirx.Select(b > a, (b - a) / 255, number(1, "float32")), low, high)
    zero_point = elementwise(lambda a, s: _saturated(primitive("negative", a / s), number(0, "uint8")), low, scale)
    return [quantize_linear(x, scale, zero_point), scale, zero_point]


def _centred(x: te.Tensor, zero_point: te.Tensor | None, axis: int) -> te.Tensor:
    """`x - zero_point` in int32. Weights stay a constant, which kernels pack when compiling."""
    zero_point = _zero(dtype_of(x)) if zero_point is None else zero_point
    values, zeros = notes_of(x).value, notes_of(zero_point).value
    if values is not None and zeros is not None:
        return constant(np.subtract(values, zeros.reshape(shape_along(zero_point, x, axis)), dtype="int32"))
    return elementwise(lambda value, zero: value.astype("int32") - zero.astype("int32"), x, spread(zero_point, x, axis))


def _requantized(total: te.Tensor, scales: Sequence[te.Tensor], zero_point: te.Tensor) -> te.Tensor:
    """A sum of products in the output's steps. The scales are those of the two factors and of the output."""
    ratio = elementwise(lambda left, right, out: widen(left) * widen(right) / widen(out), *scales)
    return elementwise(lambda t, r, zero: _saturated(t.astype("float32") * r, zero), total, ratio, zero_point)


@onnx_op("MatMulInteger")
def matmul_integer(
    a: te.Tensor, b: te.Tensor, a_zero_point: te.Tensor | None = None, b_zero_point: te.Tensor | None = None
) -> te.Tensor:
    return matmul(_centred(a, a_zero_point, -2), _centred(b, b_zero_point, -1))


@onnx_op("QLinearMatMul")
def qlinear_matmul(
    a: te.Tensor,
    a_scale: te.Tensor,
    a_zero_point: te.Tensor,
    b: te.Tensor,
    b_scale: te.Tensor,
    b_zero_point: te.Tensor,
    y_scale: te.Tensor,
    y_zero_point: te.Tensor,
) -> te.Tensor:
    total = matmul_integer(a, b, a_zero_point, b_zero_point)
    scales = [spread(a_scale, total, -2), spread(b_scale, total, -1), spread(y_scale, total, -2)]
    return _requantized(total, scales, spread(y_zero_point, total, -2))


@onnx_op("ConvInteger")
def conv_integer(
    x: te.Tensor,
    w: te.Tensor,
    x_zero_point: te.Tensor | None = None,
    w_zero_point: te.Tensor | None = None,
    **window: Any,
) -> te.Tensor:
    return conv(_centred(x, x_zero_point, 1), _centred(w, w_zero_point, 0), **window)


@onnx_op("QLinearConv")
def qlinear_conv(
    x: te.Tensor,
    x_scale: te.Tensor,
    x_zero_point: te.Tensor,
    w: te.Tensor,
    w_scale: te.Tensor,
    w_zero_point: te.Tensor,
    y_scale: te.Tensor,
    y_zero_point: te.Tensor,
    b: te.Tensor | None = None,
    **window: Any,
) -> te.Tensor:
    total = conv(_centred(x, x_zero_point, 1), _centred(w, w_zero_point, 0), b, **window)
    scales = [tensors.reshape(x_scale, ()), spread(w_scale, total, 1), tensors.reshape(y_scale, ())]
    return _requantized(total, scales, tensors.reshape(y_zero_point, ()))
