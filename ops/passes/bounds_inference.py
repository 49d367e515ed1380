"""Which part of each stored stage a part of a later one reads."""

from functools import cache

from ops.ir.affine import Interval, interval
from ops.ir.dimensions import Dim, is_static, least, most
from ops.ir.expressions import Expr, subexpressions
from ops.ir.stages import Stage
from ops.ir.storage import Box, Span, hull, whole


def boxes_read(root: Stage, box: Box) -> dict[Stage, Box]:
    """The boxes may be larger than need be. A read outside a stage is clamped, and so are they.

    What a sliding span reads slides too, and is not clamped. Elsewhere along a symbolic size, all is taken to be read.
    """
    found: dict[Stage, Box] = {}

    @cache
    def visit(stage: Stage, part: Box) -> None:
        ranges = part + whole(stage.reduce_shape)
        for read in (read for read in stage.reads if read.data.size):
            source = read.data
            wanted = tuple(_span_read(at, ranges, n) for at, n in zip(read.args, source.shape, strict=True))
            if source.buffer is None:
                visit(source, wanted)
            else:
                found[source] = hull(found.get(source, wanted), wanted)

    visit(root, box)
    return found


def _span_read(index: Expr, ranges: Box, extent: Dim) -> Span:
    if not any(ranges[node.data].slides for node in subexpressions(index) if node.op == "axis"):
        return _clamped(_bounds(index, ranges), extent)
    ends = _sliding_ends(index, ranges)
    span = ends and Span(ends[0], ends[1] + 1)
    return span if span and span.slides and is_static(span.size) else Span(0, extent)


def _sliding_ends(index: Expr, ranges: Box) -> tuple[Dim, Dim] | None:
    """The least and the largest value of an index that rises with its axes."""
    if index.dtype != "int64" and index.op != "constant":
        return None
    if index.op == "axis":
        return ranges[index.data].start, ranges[index.data].stop - 1
    if index.op in ("constant", "size"):
        return index.data, index.data
    if index.op not in ("add", "subtract", "multiply", "floor_divide"):
        return None
    a, b = (_sliding_ends(argument, ranges) for argument in index.args)
    if not (a and b) or (index.op == "subtract" and Span(*b).slides):
        return None
    if index.op == "floor_divide":
        return (a[0] // b[0], a[1] // b[0]) if b[0] == b[1] and is_static(b[0]) and b[0] > 0 else None
    if index.op != "multiply":
        return (a[0] + b[0], a[1] + b[1]) if index.op == "add" else (a[0] - b[1], a[1] - b[0])
    (low, high), (factor, other) = (a, b) if b[0] == b[1] and is_static(b[0]) else (b, a)
    return (low * factor, high * factor) if factor == other and is_static(factor) and factor >= 0 else None


def _clamped(bounds: Interval | None, extent: Dim) -> Span:
    if not isinstance(extent, int):
        return Span(0, extent)
    first, last = (min(max(bound, 0), extent - 1) for bound in bounds or (0, extent))
    return Span(first, last + 1)


def _bounds(index: Expr, ranges: Box) -> Interval | None:
    if index.dtype not in ("int32", "int64"):
        return None
    if index.op == "axis":
        return least(ranges[index.data].start), most(ranges[index.data].stop) - 1
    if index.op == "constant":
        return index.data, index.data
    if index.op not in ("add", "subtract", "multiply", "floor_divide", "mod"):
        return None
    a, b = (_bounds(argument, ranges) for argument in index.args)
    return a and b and interval(index.op, a, b)
