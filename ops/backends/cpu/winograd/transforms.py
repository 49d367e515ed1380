"""The transforms along one axis, for tiles of 2 and of 4 outputs.

The polynomials are evaluated at 0, at pairs of opposite points, and at infinity.
"""

import math
from collections.abc import Sequence

import numpy as np

from ops.backends.cpu.code import Value

TAPS = 3
# The positive points of a tile of 4.
Pairs = tuple[float, float]
# These are exact in float32, and give a fraction of the rounding error of the usual 1 and 2.
FLOAT_PAIRS = (0.625, 1.5)


def span(outputs: int) -> int:
    """The inputs that a tile of this many outputs reads."""
    return outputs + TAPS - 1


def _points(outputs: int, pairs: Pairs) -> list[float]:
    return [0, *(sign * point for point in (pairs if outputs == 4 else [1]) for sign in (1, -1))]


def point_scales(outputs: int, pairs: Pairs = FLOAT_PAIRS) -> np.ndarray:
    points = _points(outputs, pairs)
    return np.array([*(1 / math.prod(p - q for q in points if q != p) for p in points), 1])


def filter_transform(outputs: int) -> np.ndarray:
    powers = [*(np.array([1, p, p * p]) for p in _points(outputs, FLOAT_PAIRS)), np.eye(TAPS)[-1]]
    return np.array(powers) * point_scales(outputs)[:, None]


def at_points(taps: Sequence[Value], outputs: int, pairs: Pairs = FLOAT_PAIRS) -> list[Value]:
    """The filter transform without its scales."""
    first, middle, last = taps
    return [first, *(middle.fma(p, last.fma(p * p, first)) for p in _points(outputs, pairs)[1:]), last]


def input_transform(d: Sequence[Value], pairs: Pairs = FLOAT_PAIRS) -> list[Value]:
    if len(d) == span(2):
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    a, b = pairs

    def at_end(first: int) -> Value:
        return d[first].fma((a * b) ** 2, d[first + 2].fma(-(a**2 + b**2), d[first + 4]))

    def at_pair(point: float, other: float) -> list[Value]:
        even, odd = d[2].fma(-(other**2), d[4]), d[1].fma(-(other**2), d[3])
        return [odd.fma(point, even), odd.fma(-point, even)]

    return [at_end(0), *at_pair(a, b), *at_pair(b, a), at_end(1)]


def output_transform(m: Sequence[Value], pairs: Pairs = FLOAT_PAIRS) -> list[Value]:
    if len(m) == span(2):
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    a, b = pairs
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a.fma(a, odd_b * b),
        even_a.fma(a**2, even_b * b**2),
        odd_a.fma(a**3, odd_b.fma(b**3, m[5])),
    ]
