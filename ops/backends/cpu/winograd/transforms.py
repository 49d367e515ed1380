"""The transforms along one axis, for tiles of 2 and of 4 outputs.

The polynomials are evaluated at 0, at pairs of opposite points, and at infinity. 5/8 and 3/2 are exact in float32,
and give a fraction of the rounding error of the usual 1 and 2.
"""

import math
from collections.abc import Sequence

import numpy as np

from ops.backends.cpu.code import Value

TAPS = 3
A, B = 0.625, 1.5
POINTS = {2: (0, 1, -1), 4: (0, A, -A, B, -B)}


def span(outputs: int) -> int:
    """The inputs that a tile of this many outputs reads."""
    return outputs + TAPS - 1


def point_scales(outputs: int) -> np.ndarray:
    points = POINTS[outputs]
    return np.array([*(1 / math.prod(p - q for q in points if q != p) for p in points), 1])


def filter_transform(outputs: int) -> np.ndarray:
    powers = [*(np.array([1, p, p * p]) for p in POINTS[outputs]), np.eye(TAPS)[-1]]
    return np.array(powers) * point_scales(outputs)[:, None]


def at_points(taps: Sequence[Value], outputs: int) -> list[Value]:
    """The filter transform without its scales."""
    first, middle, last = taps
    return [first, *(middle.fma(p, last.fma(p * p, first)) for p in POINTS[outputs][1:]), last]


def input_transform(d: Sequence[Value]) -> list[Value]:
    if len(d) == span(2):
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]

    def at_end(first: int) -> Value:
        return d[first].fma((A * B) ** 2, d[first + 2].fma(-(A**2 + B**2), d[first + 4]))

    def at_pair(point: float, other: float) -> list[Value]:
        even, odd = d[2].fma(-(other**2), d[4]), d[1].fma(-(other**2), d[3])
        return [odd.fma(point, even), odd.fma(-point, even)]

    return [at_end(0), *at_pair(A, B), *at_pair(B, A), at_end(1)]


def output_transform(m: Sequence[Value]) -> list[Value]:
    if len(m) == span(2):
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a.fma(A, odd_b * B),
        even_a.fma(A**2, even_b * B**2),
        odd_a.fma(A**3, odd_b.fma(B**3, m[5])),
    ]
