"""The primitives of a traced function, on whole tensors that broadcast."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from opforge.dtypes import DType
from workers.converters.tensorflow.operands import is_float
from workers.exporters.custom.script import inexpressible
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where

TRIGONOMETRY = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
SAME = {name: name.title() for name in (*TRIGONOMETRY, "exp", "log", "sqrt", "sigmoid", "erf", "floor", "ceil", "abs")}
SAME |= {name: name.title() for name in ("sign", "add", "equal", "less")}
SAME |= {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "rint": "Round", "isnan": "IsNaN"}
SAME |= {"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual"}
SAME |= {"logical_and": "And", "logical_or": "Or", "logical_not": "Not", "invert": "BitwiseNot"}
SAME |= {"bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor"}
REDUCTIONS = {"add": "ReduceSum", "multiply": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}
# ONNX Runtime has few kernels for these dtypes. The cast back wraps, as the narrow op would.
WIDER = dict.fromkeys(("bool", "int8", "int16", "uint8", "uint16"), "int32") | {"uint32": "int64"}
MAX_WHOLE_EXPONENT = 64


def primitive(g: GraphBuilder, *operands: Value, name: str, dtype: str) -> Value:
    if name == "cast":
        return g.cast(operands[0], dtype)
    if name == "where":
        return where(g, *operands)
    if not name.startswith("logical"):
        operands = tuple(_widened(g, each) for each in operands)
    if name == "rint" and not is_float(operands[0]):
        return g.cast(operands[0], dtype)
    return g.cast(g.op(SAME[name], *operands) if name in SAME else FORMULAS[name](g, *operands), dtype)


def reduction(g: GraphBuilder, x: Value, *, combine: str, axes: list[int]) -> Value:
    # A sum or a product has the same bits with a sign as without.
    wide = g.cast(x, "int64") if x.dtype == "uint64" and combine in ("add", "multiply") else _widened(g, x)
    return g.cast(g.op(REDUCTIONS[combine], wide, axes, keepdims=0), x.dtype)


def checked_index(g: GraphBuilder, index: Value, size: Value) -> Value:
    """A Gather fails on an index past its end, but would count a negative one from there."""
    return g.Gather(g.Range(np.int64(0), size, np.int64(1)), g.Where(g.Less(index, 0), size, index))


def strided(g: GraphBuilder, x: Value, start: Value, count: Value, stride: Value, *, axis: int) -> Value:
    return g.Slice(x, start, start + count * stride, [axis], stride)


def _widened(g: GraphBuilder, x: Value) -> Value:
    return g.cast(x, WIDER.get(x.dtype or "", x.dtype))


def _dividing(function: Callable[[GraphBuilder, Value, Value], Value]) -> Callable[..., Value]:
    """An integer zero divisor gives 0."""

    def guarded(g: GraphBuilder, x: Value, y: Value) -> Value:
        if is_float(y) or (y.value is not None and y.value.all()):
            return function(g, x, y)
        is_zero = g.Equal(y, 0)
        return g.Where(is_zero, 0, function(g, x, g.Where(is_zero, 1, y)))

    return guarded


def _floor_divide(g: GraphBuilder, x: Value, y: Value) -> Value:
    quotient = (x - composites.floor_mod(g, x, y)) / y
    return g.Where(g.Equal(y, 0), x / y, g.Round(quotient)) if is_float(x) else quotient


def _small_count(operand: Value, role: str) -> int:
    if operand.value is None or operand.value.size != 1 or not 0 <= operand.value.item() <= MAX_WHOLE_EXPONENT:
        raise inexpressible(f"{role} must be a constant from 0 to {MAX_WHOLE_EXPONENT}")
    return operand.value.item()


def _power(g: GraphBuilder, x: Value, y: Value) -> Value:
    """Runtimes raise integers through floats."""
    if is_float(x):
        return g.Pow(x, y)
    return reduce(Value.__mul__, [x] * _small_count(y, "the exponent of an integer") or [x * 0 + 1])


def _two_to_the(count: Value) -> int:
    """ONNX shifts only unsigned integers, so a shift is a product or a quotient."""
    bits = _small_count(count, "the count of a shift")
    if bits >= DType(count.dtype).bits - 1:
        raise inexpressible(f"it shifts {count.dtype} by {bits} bits")
    return 2**bits


FORMULAS: dict[str, Callable[..., Value]] = {
    "atan2": composites.atan2,
    "expm1": composites.expm1,
    "floor_divide": _dividing(_floor_divide),
    "fmod": _dividing(lambda g, x, y: g.Mod(x, y, fmod=1)),
    # OpenVINO's own say that NaN is greater.
    "greater": lambda g, x, y: g.Less(y, x),
    "greater_equal": lambda g, x, y: g.LessOrEqual(y, x),
    "left_shift": lambda g, x, count: x * _two_to_the(count),
    "log1p": composites.log1p,
    "mod": _dividing(composites.floor_mod),
    "not_equal": lambda g, x, y: g.Not(g.Equal(x, y)),
    "power": _power,
    "right_shift": lambda g, x, count: _floor_divide(g, x, g.constant(_two_to_the(count), x.dtype)),
    "square": lambda g, x: x * x,
    "squared_difference": lambda g, x, y: (difference := x - y) * difference,
    "trunc": lambda g, x: g.Where(g.Less(x, 0), g.Ceil(x), g.Floor(x)),
}
