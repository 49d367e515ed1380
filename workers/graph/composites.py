"""Functions that the default opset lacks, written in the ops that it has."""

import math
from functools import reduce

from opforge.dtypes import DType
from workers.graph.builder import GraphBuilder, Value


def expm1(g: GraphBuilder, x: Value) -> Value:
    """Unlike `exp(x) - 1`, this product does not cancel near 0."""
    return g.Tanh(x * 0.5) * (g.Exp(x) + 1)


def log1p(g: GraphBuilder, x: Value) -> Value:
    """Near 0, where `1 + x` loses digits, it is the series of 2 atanh(x / (x + 2))."""
    near_zero = 2 * x / (x + 2)
    square = near_zero * near_zero / 4
    series = reduce(lambda total, power: total * square + 1 / power, range(13, 0, -2), g.constant(1 / 15, x.dtype))
    return g.Where(g.Less(g.Abs(x), 0.2), near_zero * series, g.Log(x + 1))


def atan2(g: GraphBuilder, y: Value, x: Value) -> Value:
    angle = g.Atan(y / g.Where(g.And(g.Equal(x, 0), g.Equal(y, 0)), 1, x))
    return g.Where(g.Less(x, 0), g.Where(g.Less(y, 0), angle - math.pi, angle + math.pi), angle)


def floor_mod(g: GraphBuilder, x: Value, y: Value) -> Value:
    """The remainder with the divisor's sign. For floats, ONNX has only the one with the dividend's."""
    if not DType(x.dtype).is_float:
        return g.Mod(x, y)
    remainder = g.Mod(x, y, fmod=1)
    return g.Where(g.Less(remainder * g.Sign(y), 0), remainder + y, remainder)


def cumprod(g: GraphBuilder, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """Each round multiplies by the products twice as far back."""
    size, axis = x.dim(axis), axis % x.rank

    def shifted(products: Value, distance: int) -> Value:
        start, pads = (distance, x.rank + axis) if reverse else (0, axis)
        kept = g.Slice(products, [start], [start + size - distance], [axis])
        return g.Pad(kept, [distance * (position == pads) for position in range(2 * x.rank)], 1)

    products = shifted(x, 1) if exclusive and size else x
    for doubling in range(max(size - 1, 0).bit_length()):
        products = products * shifted(products, 2**doubling)
    return products
