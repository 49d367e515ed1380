"""Which part of each stored stage a part of a later one reads."""

import math
from functools import cache

from ops.ir.expressions import Expr
from ops.ir.stages import Stage
from ops.ir.storage import Box, hull, whole

Bounds = tuple[float, float]
ANY: Bounds = (-math.inf, math.inf)


def boxes_read(root: Stage, box: Box) -> dict[Stage, Box]:
    """The boxes may be larger than need be. A read outside a stage is clamped, and so are they."""
    found: dict[Stage, Box] = {}

    @cache
    def visit(stage: Stage, part: Box) -> None:
        ranges = part + whole(stage.reduce_shape)
        for read in (read for read in stage.reads if read.data.size):
            source = read.data
            wanted = tuple(_clamped(_bounds(at, ranges), n) for at, n in zip(read.args, source.shape, strict=True))
            if source.buffer is None:
                visit(source, wanted)
            else:
                found[source] = hull(found.get(source, wanted), wanted)

    visit(root, box)
    return found


def _clamped(bounds: Bounds, extent: int) -> range:
    first, last = (int(min(max(bound, 0), extent - 1)) for bound in bounds)
    return range(first, last + 1)


def _bounds(index: Expr, ranges: Box) -> Bounds:
    if index.dtype not in ("int32", "int64"):
        return ANY
    if index.op == "axis":
        return ranges[index.data].start, ranges[index.data].stop - 1
    if index.op == "constant":
        return index.data, index.data
    if index.op not in ("add", "subtract", "multiply", "floor_divide", "mod"):
        return ANY
    (low, high), (least, most) = operands = [_bounds(argument, ranges) for argument in index.args]
    if ANY in operands:
        return ANY
    if index.op == "add":
        return low + least, high + most
    if index.op == "subtract":
        return low - most, high - least
    if index.op == "multiply":
        products = [a * b for a in (low, high) for b in (least, most)]
        return min(products), max(products)
    if not 0 < least == most:
        return ANY
    if index.op == "floor_divide":
        return low // most, high // most
    return (low % most, high % most) if low // most == high // most else (0, most - 1)
