"""Every primitive as C, with the CPU's results: integers wrap and never trap, and floats keep NaN and signed zero."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opforge.dtypes import DType
from ops.backends.gpu.code import Code, literal

LIBRARY = "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p sin sinh sqrt tan tanh".split()  # noqa: SIM905
ROUNDINGS = ("ceil", "floor", "rint", "trunc")
COMPARISONS = {"equal": "==", "greater": ">", "greater_equal": ">=", "less": "<", "less_equal": "<=", "not_equal": "!="}


@dataclass(frozen=True)
class Scalar:
    """A variable or a literal of a kernel."""

    code: Code
    text: str
    dtype: str

    def __str__(self) -> str:
        return self.text

    @property
    def is_float(self) -> bool:
        return DType(self.dtype).is_float

    def new(self, text: str, dtype: str | None = None) -> "Scalar":
        return Scalar(self.code, self.code.let(dtype or self.dtype, text), dtype or self.dtype)


def _float_floor_divide(x: Scalar, y: Scalar) -> str:
    """As NumPy does it. The rounded quotient may be whole where the true one is just below."""
    remainder = x.new(f"fmod({x}, {y})")
    quotient = x.new(f"({x} - {remainder}) / {y} - ({_signs_differ(remainder, y)} ? 1 : 0)")
    whole = x.new(f"floor({quotient})")
    nearest = f"{quotient} - {whole} > 0.5f ? {whole} + 1 : {whole}"
    return f"{y} == 0 ? {x} / {y} : {quotient} == 0 ? copysign({quotient}, {x} / {y}) : {nearest}"


def _signs_differ(remainder: Scalar, y: Scalar) -> str:
    return f"({remainder} != 0 && ({remainder} < 0) != ({y} < 0))"


def _mod(x: Scalar, y: Scalar) -> str:
    remainder = apply("fmod", x.dtype, x, y)
    moved = f"{_signs_differ(remainder, y)} ? {remainder} + {y} : {remainder}"
    return f"copysign({moved}, {y})" if x.is_float else moved


def _sigmoid(x: Scalar) -> str:
    small = x.new(f"exp(-fabs({x}))")
    return f"({x} < 0 ? {small} : 1) / ({small} + 1)"


def _quantize(steps: Scalar, zero_point: Scalar) -> str:
    limits = np.iinfo(zero_point.dtype)
    low, high = (literal(limit, steps.dtype) for limit in (limits.min, limits.max))
    return f"({zero_point.dtype})fmin(fmax(rint({steps}) + {zero_point}, {low}), {high})"


def _integer_power(x: Scalar, y: Scalar) -> str:
    """By squaring. A negative exponent gives the exact fraction, truncated."""
    result, base, bits = (x.new(start, _unsigned(x.dtype)) for start in ("1", x.text, y.text))
    with x.code.block(f"for (; {bits}; {bits} >>= 1, {base} *= {base})"):
        x.code.line(f"if ({bits} & 1) {result} *= {base};")
    return f"{y} < 0 && {x} != 1 && !({x} < 0 && {x} == -1) ? 0 : {result}"


def _to_float16(x: Scalar) -> str:
    """An inexact float32 on the way from float64 is made odd, so that it is never a tie."""
    single = x.new(x.text, "float32")
    if x.dtype == "float64":
        odd = f"float32_from_bits((float32_to_bits({single}) - (fabs((float64){single}) > fabs({x}))) | 1)"
        single = single.new(f"{single} == {x} ? {single} : {odd}")
    return f"float16_from_bits(float16_to_bits({single}))"


# A formula of the operands {0}, {1} and {2}. {T} is the first's type, {U} one in which it wraps, and {W} its bits.
Formula = str | Callable[..., str]
OF_ANY: dict[str, Formula] = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in COMPARISONS.items()},
    **{name: f"{name}({{0}})" for bits in (16, 32, 64) for name in (f"float{bits}_from_bits", f"float{bits}_to_bits")},
    "logical_and": "{0} & {1}",
    "logical_not": "!{0}",
    "logical_or": "{0} | {1}",
    "mod": _mod,
    # Adding 0 turns -0 into 0, as NumPy does.
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} + 0",
    "square": lambda x: apply("multiply", x.dtype, x, x).text,
    "squared_difference": lambda x, y: apply("square", x.dtype, apply("subtract", x.dtype, x, y)).text,
    **{name: f"{name}({{0}})" for name in ("bfloat16_from_bits", "bfloat16_to_bits")},
    "to_bfloat16": "bfloat16_from_bits(bfloat16_to_bits({0}))",
    "to_float16": _to_float16,
    "where": "{0} ? {1} : {2}",
}
OF_FLOATS: dict[str, Formula] = OF_ANY | {
    **{name: f"{name}({{0}})" for name in (*LIBRARY, *ROUNDINGS)},
    "abs": "fabs({0})",
    "add": "{0} + {1}",
    "atan2": "atan2({0}, {1})",
    "divide": "{T}_divide({0}, {1})",
    "floor_divide": _float_floor_divide,
    "fmod": "fmod({0}, {1})",
    "isnan": "{0} != {0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "multiply": "{0} * {1}",
    "multiply_add": "fma({0}, {1}, {2})",
    "negative": "-{0}",
    "power": "{T}_pow({0}, {1})",
    "quantize": _quantize,
    "sigmoid": _sigmoid,
    "sqrt": "{T}_sqrt({0})",
    "subtract": "{0} - {1}",
}
IS_MINUS_ONE = "({1} < 0 && {1} == -1)"
SHIFTS_ALL_OUT = "({1} < 0 || {1} >= {W})"
OF_INTEGERS: dict[str, Formula] = OF_ANY | {
    **dict.fromkeys(ROUNDINGS, "{0}"),
    "abs": "{0} < 0 ? 0 - ({U}){0} : ({U}){0}",
    "add": "({U}){0} + ({U}){1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "divide": f"{{1}} == 0 ? 0 : {IS_MINUS_ONE} ? 0 - ({{U}}){{0}} : ({{U}})({{0}} / {{1}})",
    "floor_divide": lambda x, y: f"{apply('divide', x.dtype, x, y)} - {_signs_differ(apply('fmod', x.dtype, x, y), y)}",
    "fmod": f"{{1}} == 0 || {IS_MINUS_ONE} ? 0 : {{0}} % {{1}}",
    "invert": lambda x: f"!{x}" if x.dtype == "bool" else f"~{x}",
    "isnan": "false",
    "left_shift": f"{SHIFTS_ALL_OUT} ? 0 : ({{U}}){{0}} << {{1}}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "multiply": "({U}){0} * ({U}){1}",
    "multiply_add": "({U}){0} * ({U}){1} + ({U}){2}",
    "negative": "0 - ({U}){0}",
    "power": _integer_power,
    "right_shift": f"{SHIFTS_ALL_OUT} ? ({{0}} < 0 ? -1 : 0) : {{0}} >> {{1}}",
    "subtract": "({U}){0} - ({U}){1}",
}
PRIMITIVES = frozenset({*OF_FLOATS, *OF_INTEGERS, "cast", "checked_index"})


def _unsigned(dtype: str) -> str:
    return "uint64" if dtype.endswith("64") else "uint32"


def apply(op: str, dtype: str, *operands: Scalar) -> Scalar:
    first = operands[0]
    formula = (OF_FLOATS if first.is_float else OF_INTEGERS)[op]
    if callable(formula):
        return first.new(formula(*operands), dtype)
    bits = DType(first.dtype).bits
    return first.new(formula.format(*operands, T=first.dtype, U=_unsigned(first.dtype), W=bits), dtype)


def cast(x: Scalar, dtype: str) -> Scalar:
    if dtype == "bool":
        return x.new(f"{x} != 0", dtype)
    if not x.is_float or DType(dtype).is_float:
        return x.new(f"({dtype}){x}", dtype)
    # Out of range, C's result is undefined. Narrow types wrap, as on the CPU.
    wide = dtype if DType(dtype).itemsize >= 4 else "int32"
    limits = np.iinfo(wide)
    below_max = float(np.nextafter(np.array(limits.max + 1.0, x.dtype), np.array(0, x.dtype)))
    held = f"fmin(fmax({x}, {literal(limits.min, x.dtype)}), {literal(below_max, x.dtype)})"
    return x.new(f"{x} != {x} ? 0 : ({wide}){held}", dtype)
