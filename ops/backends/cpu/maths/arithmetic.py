"""Exact arithmetic: integers wrap and never trap, and floats keep NaN and the sign of zero."""

import math
import operator
from collections.abc import Callable

import numpy as np

from ops.backends.cpu.code import Value
from ops.backends.cpu.maths.bits import fabs, flip_sign, is_nan, libm, rounded, unless_rare


def _wrapping(operation: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """TVM tells LLVM that wide integers never overflow. At twice the width none does, and LLVM narrows it again."""
    bits = x.dtype.bits
    if bits < 32:
        return operation(x, y)
    left, right = (value.view(f"int{bits}").cast(f"int{2 * bits}") for value in (x, y))
    return operation(left, right).cast(f"int{bits}").view(x.dtype)


def add(x: Value, y: Value) -> Value:
    return x + y if x.is_float else _wrapping(operator.add, x, y)


def subtract(x: Value, y: Value) -> Value:
    return x - y if x.is_float else _wrapping(operator.sub, x, y)


def multiply(x: Value, y: Value) -> Value:
    # The fence keeps LLVM from fusing this with a later addition, so each target rounds alike.
    return (x * y).llvm("arithmetic.fence") if x.is_float else _wrapping(operator.mul, x, y)


def multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.fma(y, total) if x.is_float else add(multiply(x, y), total)


def square(x: Value) -> Value:
    return multiply(x, x)


def negative(x: Value) -> Value:
    return flip_sign(x) if x.is_float else subtract(x.code.as_value(0, x.dtype), x)


def absolute(x: Value) -> Value:
    return fabs(x) if x.is_float else (x < 0).where(negative(x), x)


def sign(x: Value) -> Value:
    # Adding 0 turns -0 into 0, as NumPy does.
    return (x > 0).where(1, (x < 0).where(-1, x + 0))


def _is_plain_bound(y: Value) -> bool:
    """Against a literal that is neither NaN nor a zero with its two signs, one instruction is exact."""
    return y.literal is not None and abs(y.literal) > 0


def _keeping_nan(x: Value, extreme: Value) -> Value:
    """Without the fence, LLVM takes exponential time over an unrolled chain of these on scalars."""
    result = is_nan(x).where(x, extreme)
    return result.llvm("arithmetic.fence") if result.lanes == 1 else result


def maximum(x: Value, y: Value) -> Value:
    if x.dtype == "bool":
        return x | y
    if _is_plain_bound(y):
        return (y > x).where(y, x)
    greater = (x > y).where(x, y)
    return _keeping_nan(x, greater) if x.is_float else greater


def minimum(x: Value, y: Value) -> Value:
    if x.dtype == "bool":
        return x & y
    if _is_plain_bound(y):
        return (y < x).where(y, x)
    lesser = (x < y).where(x, y)
    return _keeping_nan(x, lesser) if x.is_float else lesser


def _is_minus_one(y: Value) -> Value:
    return y.equals(-1) & (y < 0)


def _safe_divisor(y: Value) -> Value:
    """The CPU traps on a zero divisor, and on INT_MIN / -1."""
    return (y.equals(0) | _is_minus_one(y)).where(1, y)


def divide(x: Value, y: Value) -> Value:
    """Integers truncate, and a zero divisor gives 0."""
    if x.is_float:
        return x / y
    return y.equals(0).where(0, _is_minus_one(y).where(negative(x), x / _safe_divisor(y)))


def _signs_differ(remainder: Value, y: Value) -> Value:
    return ~remainder.equals(0) & ((remainder < 0) ^ (y < 0))


def floor_divide(x: Value, y: Value) -> Value:
    if x.is_float:
        # As NumPy does it. The rounded quotient may be whole where the true one is just below.
        remainder = fmod(x, y)
        quotient = (x - remainder) / y - _signs_differ(remainder, y).cast(x.dtype)
        whole = rounded(quotient, "floor")
        whole = quotient.equals(0).where(
            quotient.llvm("copysign", x / y), (quotient - whole > 0.5).where(whole + 1, whole)
        )
        return y.equals(0).where(x / y, whole)
    return subtract(divide(x, y), _signs_differ(fmod(x, y), y).cast(x.dtype))


def fmod(x: Value, y: Value) -> Value:
    code = x.code
    if not x.is_float:
        return x % _safe_divisor(y)
    if code.plain or (x.dtype == "float64" and not code.target.has_fma):
        return libm("fmod", x, y)
    # Below the limit the quotient is at most one too large, and the remainder is exact: with a fused multiply-add, or
    # else because float64 holds the whole product.
    size, divisor = (fabs(value).cast(x.dtype if code.target.has_fma else "float64") for value in (x, y))
    quotient = rounded(size / divisor, "trunc")
    remainder = flip_sign(quotient).fma(divisor, size)
    remainder = (remainder < 0).where(remainder + divisor, remainder).cast(x.dtype).llvm("copysign", x)
    usual = (quotient < 2.0 ** np.finfo(x.dtype).nmant) & (divisor < math.inf)
    return unless_rare(remainder, ~usual, lambda: _fmod_by_lane(x, y))


def _fmod_by_lane(x: Value, y: Value) -> Value:
    """A loop through memory keeps the rare path small."""
    code = x.code
    x, y = code.align(x, y)
    lanes = code.scratch(x.dtype, 2 * x.lanes)
    lanes.store(0, x)
    lanes.store(x.lanes, y)
    with code.loop(x.lanes) as lane:
        lanes.store(lane, libm("fmod", lanes.load(lane), lanes.load(lane + x.lanes)))
    return lanes.load(0, x.lanes)


def mod(x: Value, y: Value) -> Value:
    remainder = fmod(x, y)
    remainder = _signs_differ(remainder, y).where(add(remainder, y), remainder)
    return remainder.llvm("copysign", y) if x.is_float else remainder


def integer_power(x: Value, y: Value) -> Value:
    """By squaring. A negative exponent gives the exact fraction, truncated."""
    code = x.code
    x, y = code.align(x, y)
    result, base, exponent = (code.register(x.dtype, x.lanes, initial) for initial in (1, x, y))
    with code.loop(x.dtype.bits), code.when((~exponent.get().equals(0)).any()):
        factor, bits = base.get(), exponent.get()
        result.set(multiply(result.get(), (bits & 1).equals(0).where(1, factor)))
        base.set(square(factor))
        exponent.set(bits >> 1)
    return ((y < 0) & ~(x.equals(1) | _is_minus_one(x))).where(0, result.get())


def _shifts_everything_out(count: Value) -> Value:
    return (count < 0) | (count >= count.dtype.bits)


def left_shift(x: Value, count: Value) -> Value:
    """LLVM leaves a shift by the whole width or more undefined. Here no bit is left."""
    everything = _shifts_everything_out(count)
    return everything.where(0, x << everything.where(0, count))


def right_shift(x: Value, count: Value) -> Value:
    """The sign fills the vacated bits, however many they are."""
    everything = _shifts_everything_out(count)
    return (everything & (x >= 0)).where(0, x >> everything.where(x.dtype.bits - 1, count))
