"""Operations on the parts of a float: sign, exponent and fraction."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from ops.backends.cpu.code import Value
from ops.backends.cpu.maths import avx512


def is_nan(x: Value) -> Value:
    return ~x.equals(x)


def fabs(x: Value) -> Value:
    return x.llvm("fabs")


def flip_sign(x: Value) -> Value:
    bits = x.dtype.bits
    return (x.view(f"int{bits}") ^ -(1 << bits - 1)).view(x.dtype)


def rounded(x: Value, rounding: str) -> Value:
    """`floor`, `ceil`, `trunc` or `rint`."""
    if x.code.target.has_rounding:
        return x.llvm(rounding)
    # Beside this number there are no fractions, so adding it rounds.
    large, size = 2.0 ** np.finfo(x.dtype).nmant, fabs(x)
    nearest = (size < large).where(size + large - large, size).llvm("copysign", x)
    if rounding == "trunc":
        nearest = (fabs(nearest) > size).where(fabs(nearest) - 1, nearest)
    elif rounding == "floor":
        nearest = (nearest > x).where(nearest - 1, nearest)
    elif rounding == "ceil":
        nearest = (nearest < x).where(nearest + 1, nearest)
    return nearest.llvm("copysign", x)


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


def round_product(x: Value, factor: float) -> Value:
    """The integer nearest to `x * factor`, for a product of less than 2**22. Adding a large number rounds it."""
    large = 1.5 * 2 ** np.finfo(x.dtype).nmant
    return x.fma(factor, large) - large


def scale(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent` in float32, for a whole exponent from -250 to 250."""
    if avx512.is_available(x):
        return avx512.scale(x, exponent)
    # Two factors, as one could not hold the exponent of a denormal result.
    whole = ((exponent + 1.5 * 2**23).view("int32") << 10) >> 10
    half = whole >> 1
    return x * ((half + 127) << 23).view("float32") * ((whole - half + 127) << 23).view("float32")


def decompose(x: Value) -> tuple[Value, Value]:
    """A float32 as `fraction * 2**exponent`, with the fraction from 0.75 to 1.5.

    For 0, infinity, NaN and negative numbers, `log(fraction) + exponent` is the right logarithm.
    """
    if avx512.is_available(x):
        fraction = avx512.fraction(x, avx512.FROM_THREE_QUARTERS)
        return fraction, avx512.exponent(x) - avx512.exponent(fraction)
    tiny = x < 2.0**-126
    bits = fabs(tiny.where(x * 2.0**23, x)).view("int32")
    whole = (bits - 0x3F400000) >> 23
    fraction = ((bits - 0x3F400000 & 0x7FFFFF) + 0x3F400000).view("float32")
    exponent = whole.cast("float32") - tiny.where(x.code.as_value(23, "float32"), 0)
    special = x.equals(0).where(-math.inf, (x < 0).where(math.nan, x))
    return fraction, ((x > 0) & (x < math.inf)).where(exponent, special)
