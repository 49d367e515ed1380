"""Every primitive by its name."""

import math
import operator
from collections.abc import Callable

from ops.backends.cpu.code import Value
from ops.backends.cpu.maths import arithmetic, transcendental, trigonometry
from ops.backends.cpu.maths.bfloat16 import bfloat16_operand
from ops.backends.cpu.maths.bits import fabs, is_nan, libm, rounded
from ops.backends.cpu.maths.conversions import from_storage, to_bfloat16, to_float16, to_storage
from ops.backends.cpu.maths.power import power
from ops.backends.cpu.maths.quantization import quantize

Primitive = Callable[..., Value]


def _vector_or_libm(vector: Primitive, name: str) -> Primitive:
    return lambda x, *rest: vector(x, *rest) if x.dtype == "float32" and not x.code.plain else libm(name, x, *rest)


def _from_libm(name: str) -> Primitive:
    return lambda *operands: libm(name, *operands)


def _rounding(name: str) -> Primitive:
    return lambda x: rounded(x, name) if x.is_float else x


def _root(x: Value) -> Value:
    """`pow(x, 0.5)`, which is not `sqrt(x)` at -0 and -inf."""
    return x.equals(-math.inf).where(math.inf, (x + 0).llvm("sqrt"))


# Each is within 2 ULP, also where a result overflows or is denormal.
LITERAL_POWERS: dict[float, Primitive] = {
    1: lambda x: x,
    2: arithmetic.square,
    3: lambda x: arithmetic.multiply(arithmetic.square(x), x),
    -1: lambda x: 1 / x,
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
}


def _power(x: Value, y: Value) -> Value:
    if not x.is_float:
        return arithmetic.integer_power(x, y)
    if y.literal in LITERAL_POWERS and not x.code.plain:
        return LITERAL_POWERS[y.literal](x)
    return _vector_or_libm(power, "pow")(x, y)


def _sigmoid(x: Value) -> Value:
    small = PRIMITIVES["exp"](0 - fabs(x))
    return (x < 0).where(small, 1) / (small + 1)


PRIMITIVES: dict[str, Primitive] = {
    "abs": arithmetic.absolute,
    "add": arithmetic.add,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "ceil": _rounding("ceil"),
    "cos": _vector_or_libm(trigonometry.cos, "cos"),
    "divide": arithmetic.divide,
    "equal": Value.equals,
    "bfloat16_from_bits": lambda bits: from_storage(bits, "bfloat16"),
    "bfloat16_operand": bfloat16_operand,
    "bfloat16_to_bits": lambda x: to_storage(x, "bfloat16"),
    "float16_from_bits": lambda bits: from_storage(bits, "float16"),
    "float16_to_bits": lambda x: to_storage(x, "float16"),
    "float32_from_bits": lambda bits: bits.view("float32"),
    "float32_to_bits": lambda x: x.view("uint32"),
    "float64_from_bits": lambda bits: bits.view("float64"),
    "float64_to_bits": lambda x: x.view("uint64"),
    "floor": _rounding("floor"),
    "floor_divide": arithmetic.floor_divide,
    "fmod": arithmetic.fmod,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "invert": operator.invert,
    "isnan": is_nan,
    "left_shift": arithmetic.left_shift,
    "less": operator.lt,
    "less_equal": operator.le,
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
    "mod": arithmetic.mod,
    "multiply": arithmetic.multiply,
    "multiply_add": arithmetic.multiply_add,
    "negative": arithmetic.negative,
    "not_equal": lambda x, y: ~x.equals(y),
    "power": _power,
    "quantize": quantize,
    "right_shift": arithmetic.right_shift,
    "rint": _rounding("rint"),
    "sigmoid": _sigmoid,
    "sign": arithmetic.sign,
    "sin": _vector_or_libm(trigonometry.sin, "sin"),
    "sqrt": lambda x: x.llvm("sqrt"),
    "square": arithmetic.square,
    "squared_difference": lambda x, y: arithmetic.square(arithmetic.subtract(x, y)),
    "subtract": arithmetic.subtract,
    "to_bfloat16": to_bfloat16,
    "to_float16": to_float16,
    "trunc": _rounding("trunc"),
    "where": Value.where,
    **{
        name: _vector_or_libm(getattr(transcendental, name), name)
        for name in ("erf", "exp", "expm1", "log", "log1p", "tanh")
    },
    **{
        name: _from_libm(name)
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "sinh", "tan")
    },
}
