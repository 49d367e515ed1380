"""float32 sine and cosine in vector registers."""

import math

from ops.backends.cpu.code import Value
from ops.backends.cpu.maths.bits import fabs, libm, polynomial, round_product, unless_rare

# pi / 2 in three parts. With fused multiply-adds they reduce an angle up to this size, and the C library does the rest.
QUARTER_TURN = tuple(map(float.fromhex, ("0x1.921fb6p+0", "-0x1.777a5cp-25", "-0x1.ee59dap-50")))
MAX_ANGLE = 2.0**20
# (sin(r) / r - 1) / r**2 and cos(r), in r**2, for |r| a little past pi / 4
SINE_TAIL = (-0.1666665, 0.008331861, -0.00019476091)
COSINE = (1, -0.5, 0.041666605, -0.001388619, 2.4338666e-05)
SIGN_BIT = -(1 << 31)


def _sine(size: Value, quarter_turns: int) -> Value:
    """The bits of the sine of an angle that is not negative, after so many more quarter turns."""
    turns, r = round_product(size, 2 / math.pi), size
    for part in QUARTER_TURN:
        r = turns.fma(-part, r)
    # Beside this number, a whole one stands in the last bits.
    quadrant, square = (turns + (1.5 * 2**23 + quarter_turns)).view("int32") & 3, r * r
    value = (
        (quadrant & 1).equals(0).where((r * square).fma(polynomial(square, SINE_TAIL), r), polynomial(square, COSINE))
    )
    return value.view("int32") ^ (0 - (quadrant >> 1) & SIGN_BIT)


def _or_libm(name: str, x: Value, bits: Value) -> Value:
    if not x.code.target.has_fma:
        return libm(name, x)
    return unless_rare(bits.view("float32"), fabs(x) > MAX_ANGLE, lambda: libm(name, x))


def sin(x: Value) -> Value:
    return _or_libm("sin", x, _sine(fabs(x), 0) ^ (x.view("int32") & SIGN_BIT))


def cos(x: Value) -> Value:
    return _or_libm("cos", x, _sine(fabs(x), 1))
