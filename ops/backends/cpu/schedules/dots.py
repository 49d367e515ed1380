"""Sums of products as dot products, for outputs too narrow to fill vectors. Both operands lie along the sum."""

import numpy as np

from ops.backends.cpu.code import Code
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.tiles import product_tasks
from ops.backends.cpu.schedules.loops import (
    Accumulator,
    ceil_div,
    fold_each,
    grid,
    lanes_from,
    places_of,
    strips,
)
from ops.backends.cpu.schedules.reduction import reduction
from ops.ir.dimensions import is_static, most, typical
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest

# Steps of a lane between moves to a second total, which keeps the rounding error of a long sum low.
BLOCK_STEPS = 256


def dots(codes: list[Code], nest: Nest) -> None:
    code, source = codes[-1], nest.source
    assert source is not None
    lanes = code.lanes(source.dtype)
    if not nest.loops or len(nest.reduce_loops) != 1 or not is_static(nest.depth) or nest.depth < lanes:
        reduction(codes, nest)
        return
    *outer, rows, row = [Loop(Axis(1), 1)] * max(0, 2 - len(nest.loops)) + nest.loops
    height, width = _tile_shape(code, *(max(typical(each.extent), min(most(each.extent), 8)) for each in (rows, row)))
    # The longer side is the outer loop, so that the larger operand is read once.
    sides = sorted([(rows, height), (row, width)], key=lambda side: -typical(side[0].extent))
    extents = [*(loop.extent for loop in outer), *(ceil_div(loop.extent, size) for loop, size in sides)]
    with grid(code, extents, product_tasks(code, nest, source.dtype) * 2) as counters:
        steps = {loop: step for (loop, _), step in zip(sides, counters[-2:], strict=True)}
        for top, count in strips(steps[rows], height, rows.extent):
            for left, used in strips(steps[row], width, row.extent):
                row_of, column_of = np.divmod(np.arange(count * used), used)
                _sum_tile(
                    code,
                    nest,
                    places_of(outer, counters),
                    {rows.axis: Place(top, row_of), row.axis: Place(left, column_of)},
                )


def _sum_tile(code: Code, nest: Nest, places: Places, whole: Places) -> None:
    """`whole` has a lane for each sum."""
    source, (along,) = nest.source, nest.reduce_loops
    assert source is not None
    lanes, count = code.lanes(source.dtype), len(next(iter(whole.values())).offsets)
    steps, tail = divmod(int(along.extent), lanes)
    tile = [places | {axis: Place(at.base).shifted(at.offsets[n]) for axis, at in whole.items()} for n in range(count)]
    sums = [Accumulator(code, "add", source.dtype, lanes) for _ in tile]
    with code.loop(ceil_div(steps, BLOCK_STEPS)) as block:
        parts = sums if steps <= BLOCK_STEPS else [Accumulator(code, "add", source.dtype, lanes) for _ in tile]
        with code.loop((steps - block * BLOCK_STEPS).at_most(BLOCK_STEPS)) as step:
            terms = {along.axis: lanes_from((block * BLOCK_STEPS + step) * lanes, lanes)}
            for at, part in zip(tile, parts, strict=True):
                part.take_term(Emitter(code, at | terms), source)
        for total, part in zip(sums, parts, strict=True):
            if part is not total:
                total.take(part.get())
    if tail:
        is_new = code.vector(range(lanes), "int32") >= lanes - tail
        last = lanes_from(None, lanes).shifted(int(along.extent) - lanes)
        for at, total in zip(tile, sums, strict=True):
            total.take(is_new.where(Emitter(code, at | {along.axis: last}).value(source), 0))
    Emitter(code, places | whole, fold_each([total.get() for total in sums], "add")).store(nest.output, nest.value)


def _tile_shape(code: Code, rows: int, columns: int) -> tuple[int, int]:
    """The tile that needs the fewest loads and multiplications, counting the overlap at the edges."""
    registers = code.target.vector_registers
    shapes = [
        (h, w)
        for h in range(1, min(rows, 8) + 1)
        for w in range(1, min(columns, 8) + 1)
        if h * w + min(h, w) + 2 <= registers
    ]
    return min(
        shapes, key=lambda s: ceil_div(rows, s[0]) * ceil_div(columns, s[1]) * (max(s[0] * s[1], 8) + s[0] + s[1])
    )
