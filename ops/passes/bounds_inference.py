"""Which part of each stored stage a part of a later one reads."""

from functools import cache

from ops.ir.affine import Interval, interval
from ops.ir.expressions import Expr
from ops.ir.stages import Stage
from ops.ir.storage import Box, hull, whole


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


def _clamped(bounds: Interval | None, extent: int) -> range:
    first, last = (min(max(bound, 0), extent - 1) for bound in bounds or (0, extent))
    return range(first, last + 1)


def _bounds(index: Expr, ranges: Box) -> Interval | None:
    if index.dtype not in ("int32", "int64"):
        return None
    if index.op == "axis":
        return ranges[index.data].start, ranges[index.data].stop - 1
    if index.op == "constant":
        return index.data, index.data
    if index.op not in ("add", "subtract", "multiply", "floor_divide", "mod"):
        return None
    a, b = (_bounds(argument, ranges) for argument in index.args)
    return a and b and interval(index.op, a, b)
