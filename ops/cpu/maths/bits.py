"""Operations on the parts of a float: sign, exponent and fraction."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from ops.cpu.code import Value

AVX512_LANES = 16


def is_nan(x: Value) -> Value:
    return ~x.equals(x)


def fabs(x: Value) -> Value:
    return x.llvm("fabs")


def flip_sign(x: Value) -> Value:
    bits = np.dtype(x.dtype).itemsize * 8
    return (x.view(f"int{bits}") ^ -(1 << bits - 1)).view(x.dtype)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = x.code.as_value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def libm(name: str, *operands: Value) -> Value:
    """The C library's function, called for each lane."""
    first = (aligned := operands[0].code.align(*operands))[0]
    symbol = name + ("f" if first.dtype == "float32" else "")
    lanes = ([operand.pick([lane]) for operand in aligned] for lane in range(first.lanes))
    return first.code.join(
        [first.code.emit(tirx.call_pure_extern, first.dtype, each, first.dtype, symbol) for each in lanes]
    )


def unless_rare(usual: Value, rare: Value, careful: Callable[[], Value]) -> Value:
    """`usual`, or in the `rare` lanes `careful()`, which runs only if there is one."""
    result = usual.code.register(usual.dtype, usual.lanes, usual)
    with usual.code.when(rare.any()):
        result.set(rare.where(careful(), usual))
    return result.get()


def _avx512(name: str, operands: Sequence[Value], *control: int) -> Value:
    """An unmasked AVX-512 instruction on float32 vectors of any length."""
    code = operands[0].code
    operands = code.align(*operands)
    lanes, parts = operands[0].lanes, []
    for start in range(0, lanes, AVX512_LANES):
        full = [x.pick([min(start + lane, lanes - 1) for lane in range(AVX512_LANES)]) for x in operands]
        every_lane, current_rounding = code.as_value(-1, "int16"), code.as_value(4, "int32")
        arguments = [*full, *(code.as_value(n, "int32") for n in control), full[0], every_lane, current_rounding]
        parts.append(code.intrinsic(f"x86.avx512.mask.{name}.ps.512", "float32", AVX512_LANES, *arguments))
    return code.shuffle(parts, range(lanes))


def _has_avx512(x: Value) -> bool:
    return "avx512f" in x.code.target.cpu_flags


def round_product(x: Value, factor: float) -> Value:
    """The integer nearest to `x * factor`, for a product of less than 2**22. Adding a large number rounds it."""
    large = 1.5 * 2 ** np.finfo(x.dtype).nmant
    return x.fma(factor, large) - large


def scale(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent` in float32, for a whole exponent from -250 to 250."""
    if _has_avx512(x):
        return _avx512("scalef", [x, exponent])
    # Two factors, as one could not hold the exponent of a denormal result.
    whole = ((exponent + 1.5 * 2**23).view("int32") << 10) >> 10
    half = whole >> 1
    return x * ((half + 127) << 23).view("float32") * ((whole - half + 127) << 23).view("float32")


def decompose(x: Value) -> tuple[Value, Value]:
    """A float32 as `fraction * 2**exponent`, with the fraction from 0.75 to 1.5.

    For 0, infinity, NaN and negative numbers, `log(fraction) + exponent` is the right logarithm.
    """
    if _has_avx512(x):
        from_three_quarters_and_nan_if_negative = 0b1111
        fraction = _avx512("getmant", [x], from_three_quarters_and_nan_if_negative)
        return fraction, _avx512("getexp", [x]) - _avx512("getexp", [fraction])
    tiny = x < 2.0**-126
    bits = fabs(tiny.where(x * 2.0**23, x)).view("int32")
    whole = (bits - 0x3F400000) >> 23
    fraction = ((bits - 0x3F400000 & 0x7FFFFF) + 0x3F400000).view("float32")
    exponent = whole.cast("float32") - tiny.where(x.code.as_value(23, "float32"), 0)
    special = x.equals(0).where(-math.inf, (x < 0).where(math.nan, x))
    return fraction, ((x > 0) & (x < math.inf)).where(exponent, special)
