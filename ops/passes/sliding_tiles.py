"""Tiles of stages whose sizes are dynamic. One is compiled, and it slides over the stage with its task's number."""

import math
from collections.abc import Mapping, Sequence

from opforge.graph import TASK
from ops.ir.dimensions import (
    Dim,
    ceil_divide,
    element,
    exact_quotient,
    is_static,
    least,
    maximum,
    minimum,
    never_exceeds,
)
from ops.ir.module import TileGroup
from ops.ir.sizes import task_number
from ops.ir.stages import Stage, storage_order
from ops.ir.storage import Box, Span, hull
from ops.passes.bounds_inference import boxes_read


def sliding_tile(stage: Stage, steps: Mapping[int, int]) -> TileGroup:
    """Of this many elements along each of these axes, the outermost first."""
    counts = {axis: ceil_divide(stage.shape[axis], step) for axis, step in steps.items()}
    total = math.prod(counts.values())
    number, starts = task_number(total), dict[int, Dim]()
    for position, axis in reversed(list(enumerate(counts))):
        number, digit = (number // counts[axis], number % counts[axis]) if position else (0, number)
        starts[axis] = digit * steps[axis]
    return TileGroup((stage,), (_box(stage, starts, steps),), total)


def _box(stage: Stage, starts: Mapping[int, Dim], steps: Mapping[int, int]) -> Box:
    return tuple(
        Span(starts[axis], starts[axis] + steps[axis]) if axis in starts else Span(0, extent)
        for axis, extent in enumerate(stage.shape)
    )


def _boxes_needed(stages: Sequence[Stage], last_box: Box) -> dict[Stage, Box]:
    boxes = {stages[-1]: last_box}
    for stage in reversed(stages):
        for source, box in boxes_read(stage, boxes[stage]).items():
            boxes[source] = hull(boxes.get(source, box), box)
    return boxes


def _at_the_edges(group: TileGroup) -> tuple[dict[Stage, Box], dict[Stage, Box]]:
    """The boxes of the first tile, and of one that lies no sooner than the last."""
    last, (tile,) = group.stages[-1], group.tiles
    steps = {axis: int(span.size) for axis, span in enumerate(tile) if span.slides}
    # These spans must slide too, or they would be clamped.
    slack = element(TASK, 0, 0, 1)
    ends = {axis: 1 if exact_quotient(last.shape[axis], step) is None else step for axis, step in steps.items()}
    firsts = {axis: slack * step for axis, step in steps.items()}
    lasts = {axis: last.shape[axis] - (1 + slack) * size for axis, size in ends.items()}
    return _boxes_needed(group.stages, _box(last, firsts, steps)), _boxes_needed(group.stages, _box(last, lasts, steps))


def can_slide(group: TileGroup) -> bool:
    """Each box must keep its shape and always meet its stage, since a clamped read takes the nearest element of it.

    Weights are packed when compiling, so their boxes must stay where they are.
    """
    usual, (firsts, lasts) = _boxes_needed(group.stages, group.tiles[0]), _at_the_edges(group)

    def sliding(stage: Stage) -> list[int]:
        return [axis for axis, span in enumerate(usual[stage]) if span.slides]

    def meets(stage: Stage, axis: int) -> bool:
        first, final, extent = firsts[stage][axis], lasts[stage][axis], stage.shape[axis]
        is_inside = least(first.stop) > 0 and never_exceeds(final.start + 1, extent)
        return is_static(usual[stage][axis].size) and first.slides and final.slides and is_inside

    are_fixed = not any(stage.is_constant and sliding(stage) for stage in usual)
    is_dense = all(storage_order(stage)[-1] not in sliding(stage) for stage in group.stages if storage_order(stage))
    return are_fixed and is_dense and all(meets(stage, axis) for stage in group.stages for axis in sliding(stage))


def clipped(group: TileGroup, boxes: Mapping[Stage, Box]) -> dict[Stage, Box]:
    """What a tile computes of each box. One that never passes an end of its stage keeps its static shape."""
    firsts, lasts = _at_the_edges(group)

    def inside(span: Span, first: Span, final: Span, extent: Dim) -> Span:
        start = span.start if least(first.start) >= 0 else maximum(span.start, 0)
        stop = span.stop if never_exceeds(final.stop, extent) else minimum(span.stop, extent)
        return Span(start, stop) if span.slides else span

    return {x: tuple(map(inside, boxes[x], firsts[x], lasts[x], x.shape)) for x in group.stages}
