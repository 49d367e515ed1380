"""Arithmetic on two or more operands, comparisons, and logic."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opforge.plugin import FLOATS
from workers.converters.pytorch.mappings.unary import is_finite, is_nan, is_negative, truncated
from workers.converters.pytorch.operands import (
    HALVES,
    Number,
    chosen,
    is_number,
    numeric,
    promoted,
    result_type,
    tensor,
)
from workers.converters.pytorch.operators import maps
from workers.converters.tensorflow.elementwise import atan2
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where
from workers.graph.types import TensorType


def operands_of(g: GraphBuilder, *operands: Any, result: TensorType | None = None) -> list[Value]:
    """Promoted, and to the `result`'s float if they are integers. A number is not rounded to a 16-bit float."""
    dtype: str | None = result_type(*operands)
    if result and not any(getattr(x, "dtype", None) in FLOATS and x.rank for x in operands):
        dtype = result.dtype
    if dtype in HALVES and not all(isinstance(x, Value) and x.dtype == dtype for x in operands):
        dtype = "float32"
    return [numeric(g, tensor(g, x, dtype)) for x in operands]


def _signs_differ(g: GraphBuilder, rest: Value, y: Value) -> Value:
    return g.Less(rest * g.Sign(y), 0)


def remainder(g: GraphBuilder, x: Value, y: Value) -> Value:
    """Integers go by a division. OpenVINO's export takes a Mod of int64 for a hash, which its 32 bits would break."""
    if x.dtype in FLOATS:
        return composites.floor_mod(g, x, y)
    rest = x - x / y * y
    return g.Where(_signs_differ(g, rest, y), rest + y, rest)


def floored_quotient(g: GraphBuilder, x: Value, y: Value) -> Value:
    if x.dtype not in FLOATS:
        return x / y - g.cast(_signs_differ(g, x - x / y * y, y), x.dtype)
    # As in Python, 1 // 0.1 is 9, although the quotient rounds to 10.
    return g.Where(g.Equal(y, 0), x / y, g.Round((x - composites.floor_mod(g, x, y)) / y))


def _unless_nan(op_type: str, g: GraphBuilder, x: Value, y: Value) -> Value:
    return where(g, is_nan(g, x), y, where(g, is_nan(g, y), x, g.op(op_type, x, y)))


def log_of_sum(g: GraphBuilder, x: Value, y: Value) -> Value:
    """Two equal infinities have no difference."""
    return g.Max(x, y) + composites.log1p(g, g.Exp(g.Where(g.Equal(x, y), 0, -g.Abs(x - y))))


def _hypot(g: GraphBuilder, x: Value, y: Value) -> Value:
    """Scaled, so that no square overflows. An infinity outweighs even a NaN."""
    scale = g.Max(g.Abs(x), g.Abs(y))
    a, b = (each / g.Where(g.Equal(scale, 0), 1, scale) for each in (x, y))
    return g.Where(g.Or(g.IsInf(x), g.IsInf(y)), math.inf, scale * g.Sqrt(a * a + b * b))


def _times_log(g: GraphBuilder, x: Value, y: Value, logarithm: Value) -> Value:
    return g.Where(g.And(g.Equal(x, 0), g.Not(g.IsNaN(y))), 0, x * logarithm)


def _power_of_two(g: GraphBuilder, shift: Value) -> Value:
    """0 for a shift that is negative, or past the bits."""
    powers = np.array([2**bit for bit in range(64)] + [0], "uint64").astype("int64")
    return g.Gather(powers, g.Where(g.Less(shift, 0), 64, g.Min(shift, 64)))


def _shift_right(g: GraphBuilder, x: Value, shift: Value) -> Value:
    x, shift = g.cast(x, "int64"), g.cast(shift, "int64")
    is_past = g.Or(g.Less(shift, 0), g.Greater(shift, 62))
    return g.Where(is_past, -g.cast(g.Less(x, 0), "int64"), floored_quotient(g, x, g.Max(_power_of_two(g, shift), 1)))


PROMOTING: dict[str, Callable[..., Value]] = {
    "mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar": lambda g, x, y: x * y,
    "floor_divide floor_divide.Scalar": floored_quotient,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": remainder,
    "fmod.Tensor fmod.Scalar": lambda g, x, y: g.Mod(x, y, fmod=1) if x.dtype in FLOATS else x - x / y * y,
    "maximum max.other clamp_min clamp_min.Tensor": lambda g, x, y: g.Max(x, y),
    "minimum min.other clamp_max clamp_max.Tensor": lambda g, x, y: g.Min(x, y),
    "fmax": partial(_unless_nan, "Max"),
    "fmin": partial(_unless_nan, "Min"),
    "heaviside": lambda g, x, y: g.Where(g.Equal(x, 0), y, g.cast(g.Greater(x, 0), x.dtype)),
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar": (
        lambda g, x, shift: g.cast(x, "int64") * _power_of_two(g, g.cast(shift, "int64"))
    ),
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar": _shift_right,
}
# These give floats for integers too.
FLOATING: dict[str, Callable[..., Value]] = {
    "div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar divide.Tensor divide.Scalar": lambda g, x, y: x / y,
    "atan2 arctan2": atan2,
    "hypot": _hypot,
    "copysign.Tensor copysign.Scalar": lambda g, x, y: (
        g.Abs(x) * g.Where(is_negative(g, y), g.constant(-1, x.dtype), 1)
    ),
    "ldexp.Tensor": lambda g, x, y: x * g.Pow(g.constant(2, y.dtype), y),
    "logaddexp": log_of_sum,
    "logaddexp2": lambda g, x, y: log_of_sum(g, x * math.log(2), y * math.log(2)) / math.log(2),
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other": lambda g, x, y: _times_log(g, x, y, g.Log(y)),
    "special_xlog1py": lambda g, x, y: _times_log(g, x, y, composites.log1p(g, y)),
}
COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
COMPARISONS |= {"less": "Less", "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual"}


def _promoting(formula: Callable[..., Value], g: GraphBuilder, x: Number, y: Number) -> Value:
    return formula(g, *operands_of(g, x, y))


def _floating(formula: Callable[..., Value], g: GraphBuilder, x: Number, y: Number, *, result: TensorType) -> Value:
    return formula(g, *operands_of(g, x, y, result=result))


def compare(op_type: str, g: GraphBuilder, x: Number, y: Number) -> Value:
    return g.op(op_type, *(numeric(g, each) for each in promoted(g, x, y)))


def _logical(op_type: str, g: GraphBuilder, x: Value, y: Value) -> Value:
    return g.op(op_type, g.cast(x, "bool"), g.cast(y, "bool"))


def _bitwise(op_type: str, g: GraphBuilder, x: Number, y: Number) -> Value:
    operands = promoted(g, x, y)
    return g.op(op_type if operands[0].dtype == "bool" else f"Bitwise{op_type}", *operands)


for names, formula in PROMOTING.items():
    maps(names)(partial(_promoting, formula))
for names, formula in FLOATING.items():
    maps(names)(partial(_floating, formula))
for name, op_type in COMPARISONS.items():
    maps(f"{name}.Tensor {name}.Scalar")(partial(compare, op_type))
for name in ("and", "or", "xor"):
    maps(f"logical_{name}")(partial(_logical, name.title()))
    names = (
        f"bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor __{name}__.Tensor __{name}__.Scalar"
    )
    maps(names)(partial(_bitwise, name.title()))
maps("ne.Tensor ne.Scalar not_equal.Tensor not_equal.Scalar")(lambda g, x, y: g.Not(compare("Equal", g, x, y)))


def scaled(g: GraphBuilder, x: Value, factor: Number) -> Value:
    return x if is_number(factor, 1) else x * tensor(g, factor, x.dtype)


@maps("add.Tensor add.Scalar")
def add(g: GraphBuilder, x: Number, y: Number, alpha: Number = 1) -> Value:
    first, second = operands_of(g, x, y)
    return first + scaled(g, second, alpha)


@maps("sub.Tensor sub.Scalar subtract.Tensor subtract.Scalar")
def subtract(g: GraphBuilder, x: Number, y: Number, alpha: Number = 1) -> Value:
    first, second = operands_of(g, x, y)
    return first - scaled(g, second, alpha)


maps("rsub.Tensor rsub.Scalar")(lambda g, x, y, alpha=1: subtract(g, y, x, alpha))


@maps("div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode")
def divide(g: GraphBuilder, x: Number, y: Number, *, rounding_mode: str | None, result: TensorType) -> Value:
    forms = {None: lambda g, a, b: a / b, "trunc": lambda g, a, b: truncated(g, a / b), "floor": floored_quotient}
    form: Any = chosen(forms, "rounding_mode", rounding_mode)
    return form(g, *operands_of(g, x, y, result=None if rounding_mode else result))


@maps("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(g: GraphBuilder, x: Number, exponent: Number) -> Value:
    base, times = operands_of(g, x, exponent)
    if base.dtype not in FLOATS:
        return _integer_power(g, base, times)
    if is_number(exponent, 0.5) or is_number(exponent, -0.5):
        return g.Sqrt(base) if is_number(exponent, 0.5) else g.Reciprocal(g.Sqrt(base))
    return g.Pow(base, times)


def _integer_power(g: GraphBuilder, base: Value, exponent: Value) -> Value:
    """By squaring, as runtimes would go through a float. Only 1 and -1 have negative powers that are not 0."""
    bits = 63 if exponent.value is None else max(int(np.abs(exponent.value).max(initial=0)).bit_length(), 1)
    y, square, rest = g.constant(1, base.dtype), base, g.Abs(exponent)
    for _ in range(min(bits, np.iinfo(str(base.dtype)).bits - 1)):
        y, square, rest = y * g.Where(g.Equal(g.Mod(rest, 2), 1), square, 1), square * square, rest / 2
    if exponent.value is not None and (exponent.value >= 0).all():
        return y
    return g.Where(g.And(g.Less(exponent, 0), g.Not(g.Equal(g.Abs(base), 1))), 0, y)


@maps("float_power.Tensor_Tensor float_power.Tensor_Scalar float_power.Scalar")
def float_power(g: GraphBuilder, x: Number, exponent: Number) -> Value:
    return g.Pow(tensor(g, x, "float64"), tensor(g, exponent, "float64"))


@maps("clamp clamp.Tensor clip clip.Tensor")
def clamp(g: GraphBuilder, x: Value, min: Number | None = None, max: Number | None = None) -> Value:
    x, *given = operands_of(g, x, *(each for each in (min, max) if each is not None))
    low, high = (None if each is None else given[at] for each, at in ((min, 0), (max, -1)))
    if low and high and not isinstance(min, Value) and not isinstance(max, Value) and low.value <= high.value:  # type: ignore[operator]
        return g.Clip(x, low, high)
    x = g.Max(x, low) if low else x
    return g.Min(x, high) if high else x


@maps("where.self where.ScalarSelf where.ScalarOther where.Scalar", moves=True)
def choose(g: GraphBuilder, condition: Value, x: Number, y: Number, *, result: TensorType) -> Value:
    return where(g, g.cast(condition, "bool"), tensor(g, x, result.dtype), tensor(g, y, result.dtype))


@maps("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(g: GraphBuilder, x: Value, mask: Value, value: Number) -> Value:
    return where(g, g.cast(mask, "bool"), tensor(g, value, x.dtype), x)


@maps("lerp.Scalar lerp.Tensor", widens=True)
def lerp(g: GraphBuilder, x: Value, end: Value, weight: Number) -> Value:
    return x + (end - x) * tensor(g, weight, x.dtype)


@maps("addcmul")
def add_product(g: GraphBuilder, x: Value, first: Value, second: Value, *, value: Number = 1) -> Value:
    x, first, second = operands_of(g, x, first, second)
    return x + scaled(g, first, value) * second


@maps("addcdiv")
def add_quotient(g: GraphBuilder, x: Value, first: Value, second: Value, *, value: Number = 1) -> Value:
    x, first, second = operands_of(g, x, first, second)
    return x + scaled(g, first, value) / second


@maps("isclose")
def is_close(
    g: GraphBuilder, x: Value, y: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    is_equal = compare("Equal", g, x, y)
    x, y = (g.cast(each, "float64" if x.dtype == "float64" else "float32") for each in (x, y))
    is_near = g.And(is_finite(g, x - y), g.LessOrEqual(g.Abs(x - y), g.Abs(y) * rtol + atol))
    return g.Or(g.Or(is_equal, g.And(g.IsNaN(x), g.IsNaN(y))) if equal_nan else is_equal, is_near)
