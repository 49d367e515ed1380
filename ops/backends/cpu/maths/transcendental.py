"""float32 functions that stay in vector registers. `python -m benchmarks accuracy` measures their error.

Each polynomial is a near-minimax fit over the interval named beside it.
"""

import math

from ops.backends.cpu.code import Value
from ops.backends.cpu.maths.bits import decompose, fabs, polynomial, round_product, scale

LN2 = math.log(2)
# ln 2 in two parts, the first so short that its product with an exponent is exact.
LN2_HIGH = 0.693145751953125
LN2_LOW = LN2 - LN2_HIGH

# (exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2
EXP_TAIL = (0.49999997, 0.16666543, 0.0416672, 0.00836658, 0.001388251)
# (log(1 + f) - f) / f**2, for f from -0.25 to 0.5
LOG_TAIL = (-0.5000006, 0.3333355, -0.24993442, 0.19977078, -0.16822812, 0.14983916, -0.12067364, 0.05413244)
# erf(x) / x in x**2, for |x| <= 1
ERF_NEAR = (1.1283791, -0.37612325, 0.1128018, -0.026711306, 0.004917545, -0.00056313927)
# log2(1 - erf(x)) in x - 1, for x from 1 to 4, weighted by 1 - erf(x)
ERF_FAR = (-2.6684167, -3.8072124, -1.2165194, -0.059187926, 0.013021814, -0.0016597186)
# 2**r, for |r| <= 1/2
EXP2 = (1.0000001, 0.69314694, 0.2402212, 0.05550713, 0.009675545, 0.0013276482)


def _reduce(x: Value) -> tuple[Value, Value]:
    """x as `n * ln(2) + r`."""
    n = round_product(x, 1 / LN2)
    return n, n.fma(-LN2_LOW, n.fma(-LN2_HIGH, x))


def exp(x: Value) -> Value:
    n, r = _reduce(x.at_least(-105).at_most(89))
    return scale(polynomial(r, (1, 1, *EXP_TAIL)), n)


def expm1(x: Value) -> Value:
    n, r = _reduce(x.at_least(-18).at_most(89))
    near_zero = (r * r).fma(polynomial(r, EXP_TAIL), r)
    one = x.code.as_value(1, "float32")
    # 2**n * (1 + p) - 1, arranged so that nothing cancels when n is 0.
    return scale(near_zero + (1 - scale(one, (0 - n).at_least(-64))), n).llvm("copysign", x)


def _log_from_parts(offset: Value, exponent: Value) -> Value:
    """The logarithm of `(1 + offset) * 2**exponent`."""
    return exponent.fma(LN2, (offset * offset).fma(polynomial(offset, LOG_TAIL), offset))


def log(x: Value) -> Value:
    fraction, exponent = decompose(x)
    return _log_from_parts(fraction - 1, exponent)


def log1p(x: Value) -> Value:
    total = x + 1
    fraction, exponent = decompose(total)
    # Scaling x itself keeps the digits that `x + 1` rounded away.
    shrink = scale(x.code.as_value(1, "float32"), 0 - exponent)
    offset = ((total > 0) & (total < 2.0**24)).where(x.fma(shrink, shrink - 1), fraction - 1)
    return _log_from_parts(offset, exponent).llvm("copysign", x)


def tanh(x: Value) -> Value:
    grown = expm1(fabs(x).at_most(10) * 2)
    return (grown / (grown + 2)).llvm("copysign", x)


def _rough_exp2(x: Value) -> Value:
    """Within 3 ULP where the result is a normal number, in half the steps of `exp`."""
    large = 1.5 * 2**23
    whole = x + large  # Its last bits are the nearest integer.
    return (polynomial(x - (whole - large), EXP2).view("int32") + (whole.view("int32") << 23)).view("float32")


def erf(x: Value) -> Value:
    size = fabs(x).at_most(4)
    far = 1 - _rough_exp2(polynomial(size - 1, ERF_FAR))
    return (size > 1).where(far, size * polynomial(size * size, ERF_NEAR)).llvm("copysign", x)
