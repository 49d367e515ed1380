"""Elementwise ONNX ops that have no twin among our own."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.dtypes import DType
from ops.library.computes import PrimExpr, constant, dtype_of, elementwise, primitive, widen
from ops.library.elementwise import binary, unary
from ops.library.onnx import Operand, dtype_named, listed, one_of, onnx_op, unsupported

OPERANDS_A_STAGE = 16

TRIGONOMETRY = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh")
for op_type in (*TRIGONOMETRY, "Erf", "Sigmoid"):
    onnx_op(op_type, elementwise=True)(unary(op_type.lower()))
for op_type in ("And", "Or", "Xor"):
    onnx_op(f"Bitwise{op_type}", elementwise=True)(binary(f"bitwise_{op_type.lower()}"))
for op_type, operation in {"Add": "add", "Mul": "multiply", "Or": "logical_or", "Xor": "not_equal"}.items():
    onnx_op(op_type, elementwise=True)(binary(operation))
for op_type, operation in {"Greater": "greater", "Less": "less", "LessOrEqual": "less_equal"}.items():
    onnx_op(op_type, elementwise=True)(binary(operation, "bool"))
onnx_op("Div", elementwise=True, fails_on={1: "zero_divisor"})(binary("divide"))
onnx_op("BitwiseNot", elementwise=True)(unary("invert"))
onnx_op("IsNaN", elementwise=True)(unary("isnan", "bool"))


def _combined(
    operation: str, operands: Sequence[te.Tensor], finish: Callable[..., PrimExpr] = lambda v: v
) -> te.Tensor:
    """From left to right, a few operands to a stage, so that fusion can cut a long chain."""

    def running(*values: PrimExpr) -> PrimExpr:
        return reduce(partial(primitive, operation), map(widen, values))

    dtype = dtype_of(operands[0])
    while len(operands) > OPERANDS_A_STAGE:
        operands = [elementwise(running, *operands[:OPERANDS_A_STAGE]), *operands[OPERANDS_A_STAGE:]]
    return elementwise(lambda *values: finish(running(*values)).astype(dtype), *operands)


onnx_op("Max", elementwise=True)(lambda *x: _combined("maximum", x))
onnx_op("Min", elementwise=True)(lambda *x: _combined("minimum", x))
onnx_op("Sum", elementwise=True)(lambda *x: _combined("add", x))


@onnx_op("Mod", elementwise=True, fails_on={1: "zero_divisor"})
def mod(x: te.Tensor, y: te.Tensor, *, fmod: int = 0) -> te.Tensor:
    return binary("fmod" if fmod else "mod")(x, y)


@onnx_op("BitShift", elementwise=True)
def bit_shift(x: te.Tensor, y: te.Tensor, *, direction: str) -> te.Tensor:
    return binary("left_shift" if one_of("direction", direction, "LEFT", "RIGHT") == "LEFT" else "right_shift")(x, y)


@onnx_op("Pow", elementwise=True)
def power(x: te.Tensor, y: te.Tensor) -> te.Tensor:
    work = np.result_type(dtype_of(x), dtype_of(y)).name
    return elementwise(lambda a, b: primitive("power", a.astype(work), b.astype(work)).astype(dtype_of(x)), x, y)


@onnx_op("IsInf", elementwise=True)
def is_inf(x: te.Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> te.Tensor:
    ends = [-math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan]
    return elementwise(lambda v: tirx.any(*(primitive("equal", v, end, dtype="bool") for end in ends)), x)


@onnx_op("Dropout")
def dropout(x: te.Tensor, ratio: Operand = 0.5, training_mode: Operand = None, *, seed: int = 0) -> list[te.Tensor]:
    if any(listed(training_mode, "training_mode")) and (ratio is None or any(listed(ratio, "ratio"))):
        raise unsupported("training mode")
    return [x, elementwise(lambda _: tirx.const(True, "bool"), x)]


def _cast(x: te.Tensor, dtype: str) -> te.Tensor:
    if dtype == "bfloat16":
        # By way of float32, as in PyTorch and ONNX Runtime.
        return elementwise(lambda value: primitive("to_bfloat16", value.astype("float32"), dtype=dtype), x)
    return elementwise(lambda value: tirx.Cast(dtype, value), x)


# `saturate` and `round_mode` concern only 8-bit floats.
onnx_op("Cast", elementwise=True)(lambda x, *, to, saturate=1, round_mode="up": _cast(x, dtype_named(to)))
onnx_op("CastLike")(lambda x, like, *, saturate=1, round_mode="up": _cast(x, dtype_of(like)))


@onnx_op("BitCast", elementwise=True)
def bit_cast(x: te.Tensor, *, to: int) -> te.Tensor:
    source, dtype = dtype_of(x), dtype_named(to)
    integers = f"uint{DType(source).bits}"

    def reinterpreted(value: PrimExpr) -> PrimExpr:
        is_float = DType(source).is_float
        bits = primitive(f"{source}_to_bits", value, dtype=integers) if is_float else value.astype(integers)
        return primitive(f"{dtype}_from_bits", bits, dtype=dtype) if DType(dtype).is_float else bits.astype(dtype)

    return elementwise(reinterpreted, x)


@onnx_op("Clip")
def clip(x: te.Tensor, min: Any = None, max: Any = None) -> te.Tensor:
    for operation, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            with np.errstate(over="ignore"):
                limit = bound if isinstance(bound, te.Tensor) else constant(np.array(bound, dtype_of(x)))
                x = binary(operation)(x, limit)
    return x


def clamp(value: PrimExpr, low: PrimExpr, high: PrimExpr) -> PrimExpr:
    return primitive("minimum", primitive("maximum", value, low), high)


onnx_op("Mean", elementwise=True)(lambda *x: _combined("add", x, lambda total: total / len(x)))
onnx_op("Reciprocal", elementwise=True)(lambda x: elementwise(lambda value: primitive("divide", 1, value), x))
onnx_op("Where", elementwise=True)(lambda condition, x, y: elementwise(tirx.Select, condition, x, y))
onnx_op("Identity", elementwise=True)(lambda x: x)
