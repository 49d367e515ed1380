"""Sums of products as dot products, for outputs too narrow to fill vectors. Both operands lie along the sum."""

import numpy as np

from ops.backends.cpu.code import Code
from ops.backends.cpu.emitter import Emitter, Place
from ops.backends.cpu.gemm.tiles import product_tasks
from ops.backends.cpu.schedules.loops import Accumulator, ceil_div, fold_each, grid, lanes_from, places_of, strip_start
from ops.backends.cpu.schedules.reduction import reduction
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest

# Steps of a lane between moves to a second total, which keeps the rounding error of a long sum low.
BLOCK_STEPS = 256


def dots(codes: list[Code], nest: Nest) -> None:
    code, source = codes[-1], nest.source
    assert source is not None
    lanes = code.lanes(source.dtype)
    if not nest.loops or len(nest.reduce_loops) != 1 or nest.depth < lanes:
        reduction(codes, nest)
        return
    *outer, rows, row = [Loop(Axis(1), 1)] * max(0, 2 - len(nest.loops)) + nest.loops
    (along,) = nest.reduce_loops
    height, width = _tile_shape(code, rows.extent, row.extent)
    # The longer side is the outer loop, so that the larger operand is read once.
    sides = sorted([(rows, height), (row, width)], key=lambda side: -side[0].extent)
    extents = [*(loop.extent for loop in outer), *(ceil_div(loop.extent, size) for loop, size in sides)]
    steps, tail = divmod(along.extent, lanes)

    with grid(code, extents, product_tasks(code, nest, source.dtype) * 2) as counters:
        corner = {
            loop.axis: Place(strip_start(step, size, loop.extent))
            for (loop, size), step in zip(sides, counters[-2:], strict=True)
        }
        places = places_of(outer, counters) | corner
        tile = [
            places | {rows.axis: corner[rows.axis].shifted(i), row.axis: corner[row.axis].shifted(j)}
            for i in range(height)
            for j in range(width)
        ]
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
            last = lanes_from(None, lanes).shifted(along.extent - lanes)
            for at, total in zip(tile, sums, strict=True):
                total.take(is_new.where(Emitter(code, at | {along.axis: last}).value(source), 0))
        row_of, column_of = np.divmod(np.arange(height * width), width)
        whole = {rows.axis: corner[rows.axis].shifted(row_of), row.axis: corner[row.axis].shifted(column_of)}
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
