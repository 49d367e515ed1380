"""float32 `pow`, as `2 ** (y * log2(x))`. The product reaches 150 and needs 24 bits after the point."""

import math

import numpy as np

from ops.backends.cpu.code import Value
from ops.backends.cpu.maths import avx512
from ops.backends.cpu.maths.bits import decompose, fabs, is_nan, polynomial, round_product, rounded, scale, unless_rare

# log2(m) / s in s**2, where s = (m - 1) / (m + 1), for m from 0.75 to 1.5
LOG2_SERIES = (2.885390081836089, 0.9617966217192403, 0.577092346880084, 0.4112062780785184, 0.34839295047860386)
# (2**r - 1) / r, for |r| <= 0.5
EXP2_TAIL = (0.6931472, 0.24022648, 0.055503324, 0.009618438, 0.0013398901, 0.00015353342)
LOG2_E = 1 / math.log(2)
LOG2_E_HIGH = float(np.float32(LOG2_E))
# (log2(1 + r) - r * LOG2_E_HIGH) / r, for |r| < 1 / 32
LOG2_TAIL = (LOG2_E - LOG2_E_HIGH, *(-LOG2_E * (-1) ** n / n for n in range(2, 7)))
# Past this, the result is infinite or 0.
MAX_EXPONENT = 200
TABLE_SIZE = 32


def _short_reciprocal(centre: float) -> float:
    """1 / centre, in so few bits that `m * reciprocal - 1` is exact for every m near the centre."""
    for bits in range(8, 5, -1):
        reciprocal = round(2**bits / centre) / 2**bits
        if all(abs((centre + side / (2 * TABLE_SIZE)) * reciprocal - 1) <= 2.0 ** (1 - bits) for side in (-1, 1)):
            break
    return reciprocal


RECIPROCALS = [_short_reciprocal(1 + step / TABLE_SIZE) for step in range(TABLE_SIZE)]
# The high part has 16 bits after the point, so adding an exponent to it is exact.
LOGS_HIGH = [round(-math.log2(reciprocal) * 2**16) / 2**16 for reciprocal in RECIPROCALS]
LOGS_LOW = [-math.log2(reciprocal) - high for reciprocal, high in zip(RECIPROCALS, LOGS_HIGH, strict=True)]


def _product_by_table(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """With the logarithm as a sum of two float32s."""
    fraction, exponent = avx512.fraction(x, avx512.FROM_ONE), avx512.exponent(x)
    rounds_up = fraction >= 2 - 0.5 / TABLE_SIZE
    fraction, exponent = rounds_up.where(fraction * 0.5, fraction), rounds_up.where(exponent + 1, exponent)
    entry = fraction.fma(TABLE_SIZE, 2.0**23).view("int32")
    r = fraction.fma(avx512.look_up(RECIPROCALS, entry), -1)
    coarse = exponent + avx512.look_up(LOGS_HIGH, entry)
    head = r.fma(LOG2_E_HIGH, coarse)
    tail = r.fma(polynomial(r, LOG2_TAIL), avx512.look_up(LOGS_LOW, entry))
    high = head + tail
    low = (head - high) + tail + r.fma(LOG2_E_HIGH, coarse - head)
    product = y * high
    whole = round_product(product, 1)
    return product, whole, y.fma(low, y.fma(high, 0 - whole))


def _product_in_float64(x: Value, y: Value) -> tuple[Value, Value, Value]:
    fraction, exponent = (part.cast("float64") for part in decompose(x))
    s = (fraction - 1) / (fraction + 1)
    product = s.fma(polynomial(s * s, LOG2_SERIES), exponent) * y.cast("float64")
    whole = round_product(product.cast("float32"), 1)
    return product.cast("float32"), whole, (product - whole.cast("float64")).cast("float32")


def power(x: Value, y: Value) -> Value:
    size = fabs(x)
    product, whole, rest = (_product_by_table if avx512.is_available(x) else _product_in_float64)(size, y)
    usual = scale(polynomial(rest, (1, *EXP2_TAIL)), whole)
    in_range = fabs(product) < MAX_EXPONENT

    def by_c_rules() -> Value:
        is_whole = y.equals(rounded(y, "trunc"))
        is_odd = is_whole & ~(y * 0.5).equals(rounded(y * 0.5, "trunc"))
        extreme = ((size > 1) ^ (y < 0)).where(x.code.as_value(math.inf, "float32"), 0)
        result = size.equals(1).where(1, in_range.where(usual, extreme))
        result = is_odd.where(result.llvm("copysign", x), result)
        undefined = is_nan(x) | is_nan(y) | ((x < 0) & (x > -math.inf) & ~is_whole)
        return (x.equals(1) | y.equals(0)).where(1, undefined.where(math.nan, result))

    return unless_rare(usual, (x < 0) | ~in_range, by_c_rules)
