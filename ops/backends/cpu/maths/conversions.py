"""Casts, and the stored forms of bool, float16 and bfloat16. None calls a compiler's support library."""

import numpy as np

from opforge.dtypes import DType
from ops.backends.cpu.code import Value
from ops.backends.cpu.maths.bits import fabs, is_nan, rounded


def cast(x: Value, dtype: str) -> Value:
    if dtype == "bool":
        return x if x.dtype == "bool" else ~x.equals(0)
    if x.is_float and not DType(dtype).is_float:
        # Out of range, LLVM's result is undefined, and so could be any address. Narrow types wrap, as in C compilers.
        wide = dtype if DType(dtype).itemsize >= 4 else "int32"
        limits = np.iinfo(wide)
        below_max = float(np.nextafter(np.array(limits.max + 1.0, x.dtype), np.array(0, x.dtype)))
        return _truncated(is_nan(x).where(0, x.at_least(float(limits.min)).at_most(below_max)), wide).cast(dtype)
    return x.cast(dtype)


def _truncated(x: Value, dtype: str) -> Value:
    """QEMU 7 aborts on RISC-V's truncating vector conversions, which would leave a build unverified."""
    if "v" not in x.code.target.cpu_flags:
        return x.cast(dtype)
    if dtype == "uint64":
        return x.code.join([x.pick([lane]).cast(dtype) for lane in range(x.lanes)])
    signed = "int32" if dtype == "int32" and x.lanes > 1 else "int64"
    return x.code.intrinsic("lrint", signed, x.lanes, rounded(x, "trunc")).cast(dtype)


def from_storage(stored: Value, dtype: str) -> Value:
    if dtype == "bool":
        return ~stored.equals(0)
    if dtype == "bfloat16":
        return (stored.cast("int32") << 16).view("float32")
    return _from_half_bits(stored) if dtype == "float16" else stored


def to_storage(x: Value, dtype: str) -> Value:
    if dtype == "bool":
        return x.cast("uint8")
    if dtype == "bfloat16":
        return (to_bfloat16(x).view("uint32") >> 16).cast("uint16")
    return _to_half_bits(x) if dtype == "float16" else x


def to_bfloat16(x: Value) -> Value:
    """The nearest bfloat16 to a float32, as a float32. A NaN stays one, whichever of its bits are set."""
    bits = x.view("uint32")
    nearest = is_nan(x).where(bits | 0x400000, bits + (bits >> 16 & 1) + 0x7FFF)
    return (nearest >> 16 << 16).view("float32")


def to_float16(x: Value) -> Value:
    """The nearest float16, as a float32."""
    return _from_half_bits(_to_half_bits(_rounded_to_odd(x) if x.dtype == "float64" else x.cast("float32")))


def _rounded_to_odd(x: Value) -> Value:
    """A float32 that rounds to the same float16 as x does: an inexact one is made odd, so that it is never a tie."""
    nearest = x.cast("float32")
    bits, back = nearest.view("int32") & 0x7FFFFFFF, nearest.cast("float64")
    truncated = (fabs(back) > fabs(x)).where(bits - 1, bits)
    return back.equals(x).where(nearest, (truncated | 1).view("float32").llvm("copysign", nearest))


def _from_half_bits(stored: Value) -> Value:
    if stored.code.target.has_float16:
        return stored.view("float16").cast("float32")
    bits = stored.cast("int32")
    size = bits & 0x7FFF
    normal = ((size << 13) + (112 << 23)).view("float32")
    special = ((size << 13) | 0x7F800000).view("float32")
    result = (size < 0x400).where(size.cast("float32") * 2.0**-24, (size < 0x7C00).where(normal, special))
    return (result.view("int32") | (bits & 0x8000) << 16).view("float32")


def _to_half_bits(x: Value) -> Value:
    if x.code.target.has_float16:
        return x.cast("float16").view("uint16")
    size = fabs(x).at_most(65536)
    bits = is_nan(x).where(0, size.view("int32"))
    # Beside 0.5, a float32's last place is a float16 denormal's, so the addition does the rounding.
    denormal = (size + 0.5).view("int32") - 0x3F000000
    normal = bits + (bits >> 13 & 1) + (0xFFF - (112 << 23)) >> 13
    result = is_nan(x).where(0x7E00, (size < 2.0**-14).where(denormal, normal))
    return (result | x.view("int32") >> 16 & 0x8000).cast("uint16")
