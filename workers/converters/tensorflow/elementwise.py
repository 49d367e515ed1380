"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from opforge.dtypes import DType
from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.complex_numbers import ARITHMETIC, PART_DTYPES, Complex, partwise
from workers.converters.tensorflow.operands import along, is_float
from workers.converters.tensorflow.shapes import zeros_like
from workers.converters.tensorflow.windows import is_channels_last
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where

SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Div Elu Erf Exp
    Floor Greater IsInf Less Log LogSoftmax Mul Neg Pow Reciprocal Relu Selu Sigmoid Sign Sin Sinh Softmax Softplus
    Softsign Sqrt Sub Tan Tanh"""
ONNX_NAMES = {name: name for name in SAME_NAME.split()} | {f"Logical{name}": name for name in ("And", "Not", "Or")}
ONNX_NAMES |= {"AddV2": "Add", "Inv": "Reciprocal", "Maximum": "Max", "Minimum": "Min", "RealDiv": "Div"}
ONNX_NAMES |= {"GreaterEqual": "GreaterOrEqual", "LessEqual": "LessOrEqual", "Invert": "BitwiseNot", "IsNan": "IsNaN"}


def _unless_zero(g: GraphBuilder, operand: Value, result: Value) -> Value:
    return g.Where(g.Equal(operand, 0), 0, result)


FORMULAS: dict[str, Callable[..., Value]] = {
    "AddN": lambda g, *terms: reduce(Value.__add__, terms),
    "ApproximateEqual": lambda g, x, y, *, tolerance=1e-5: g.Less(g.Abs(x - y), tolerance),
    "ClipByValue": lambda g, x, low, high: g.Max(g.Min(x, high), low),
    "DivNoNan": lambda g, x, y: _unless_zero(g, y, x / y),
    "Erfc": lambda g, x: 1 - g.Erf(x),
    "Expm1": lambda g, x: g.same_as(composites.expm1(g, x), "expm1", x),
    "IsFinite": lambda g, x: g.Not(g.Or(g.IsNaN(x), g.IsInf(x))),
    "LeakyRelu": lambda g, x, *, alpha=0.2: g.LeakyRelu(x, alpha=alpha),
    "Log1p": lambda g, x: g.same_as(composites.log1p(g, x), "log1p", x),
    "Mod TruncateMod": lambda g, x, y: g.Mod(x, y, fmod=1),
    "MulNoNan": lambda g, x, y: _unless_zero(g, y, x * y),
    "Relu6": lambda g, x: g.Clip(x, 0, 6),
    "Round Rint": lambda g, x: g.Round(x) if is_float(x) else x,
    "Rsqrt": lambda g, x: g.Reciprocal(g.Sqrt(x)),
    "SelectV2": where,
    "Square": lambda g, x: g.same_as(x * x, "square", x),
    "Xdivy": lambda g, x, y: _unless_zero(g, x, x / y),
    "Xlog1py": lambda g, x, y: _unless_zero(g, x, x * composites.log1p(g, y)),
    "Xlogy": lambda g, x, y: _unless_zero(g, x, x * g.Log(y)),
}


def _renamed(op_type: str, g: GraphBuilder, *operands: Value | Complex) -> Value | Complex:
    if op_type in ARITHMETIC and all(isinstance(each, Complex) for each in operands):
        return ARITHMETIC[op_type](g, *operands)
    return g.op(op_type, *operands)


for node_type, op_type in ONNX_NAMES.items():
    maps(node_type)(partial(_renamed, op_type))
for node_types, formula in FORMULAS.items():
    maps(*node_types.split())(formula)
maps("Equal", ignores=["incompatible_shape_error"])(lambda g, x, y: g.Equal(x, y))
maps("NotEqual", ignores=["incompatible_shape_error"])(lambda g, x, y: g.Not(g.Equal(x, y)))


@maps("Cast")
def cast(g: GraphBuilder, x: Any, *, DstT: str, Truncate: bool = False) -> Value | Complex:
    if DstT in PART_DTYPES:
        parts = x if isinstance(x, Complex) else Complex(x, zeros_like(g, x))
        return partwise(cast)(g, parts, DstT=PART_DTYPES[DstT], Truncate=Truncate)
    if DstT == "string" or (DstT == "bool" and isinstance(x, Complex)):
        raise unsupported(f"this cast to {DstT}")
    x = x.real if isinstance(x, Complex) else x
    if Truncate and is_float(x) and DType(DstT).is_float and DType(DstT).itemsize < DType(x.dtype).itemsize:
        raise unsupported("a cast between floats that truncates")
    return g.cast(x, DstT)


def _power_of_two(g: GraphBuilder, shift: Value) -> Value:
    """TensorFlow clamps a shift to the type's bits."""
    bits = np.iinfo(str(shift.dtype)).bits
    if bits == 64 and (shift.value is None or shift.value.max(initial=0) > 62):
        raise unsupported("a shift of 64-bit numbers by 63, or by an amount that depends on the data")
    exponent = g.Min(g.Max(g.cast(shift, "int64"), 0), bits - 1)
    return g.Gather(2 ** np.arange(min(bits, 63)), exponent)


@maps("LeftShift")
def shift_left(g: GraphBuilder, x: Value, shift: Value) -> Value:
    """ONNX shifts only unsigned numbers."""
    return x * g.cast(_power_of_two(g, shift), x.dtype)


@maps("Select")
def select(g: GraphBuilder, condition: Value, x: Value, y: Value) -> Value:
    """A vector of conditions picks whole rows."""
    return where(g, along(g, condition, 0, x.rank) if condition.rank == 1 else condition, x, y)


@maps("BiasAdd", "BiasAddV1")
def bias_add(g: GraphBuilder, x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    return x + (bias if is_channels_last(data_format) else along(g, bias, 1, x.rank))


@maps("SquaredDifference")
def squared_difference(g: GraphBuilder, x: Value, y: Value) -> Value:
    difference = x - y
    return g.same_as(difference * difference, "squared_difference", x, y)


@maps("FloorMod")
def floor_mod(g: GraphBuilder, x: Value, y: Value) -> Value:
    remainder = composites.floor_mod(g, x, y)
    return g.same_as(remainder, "mod", x, y) if is_float(x) else remainder


@maps("FloorDiv")
def floor_divide(g: GraphBuilder, x: Value, y: Value) -> Value:
    return g.Floor(x / y) if is_float(x) else (x - g.Mod(x, y)) / y


@maps("TruncateDiv")
def truncate_divide(g: GraphBuilder, x: Value, y: Value) -> Value:
    quotient = x / y
    return g.Where(g.Less(quotient, 0), g.Ceil(quotient), g.Floor(quotient)) if is_float(x) else quotient


@maps("Atan2")
def atan2(g: GraphBuilder, y: Value, x: Value) -> Value:
    def is_negative(operand: Value) -> Value:
        # The reciprocal tells -0 from 0.
        return g.Less(operand + g.Reciprocal(operand), 0)

    slope = g.Where(g.Equal(g.Abs(y), g.Abs(x)), g.Abs(g.Sign(y)), g.Abs(y / x))
    angle = g.Atan(slope)
    angle = g.Where(is_negative(x), math.pi - angle, angle)
    return g.Where(is_negative(y), -angle, angle)


@maps("Bucketize")
def bucketize(g: GraphBuilder, x: Value, *, boundaries: list[float]) -> Value:
    edges = np.array(boundaries, "float32")
    is_past = g.GreaterOrEqual(g.Unsqueeze(x if is_float(x) else g.cast(x, "float32"), [-1]), edges)
    return g.ReduceSum(g.cast(is_past, "int32"), [-1], keepdims=0)


maps("RightShift")(lambda g, x, shift: g.cast(floor_divide(g, g.cast(x, "int64"), _power_of_two(g, shift)), x.dtype))
