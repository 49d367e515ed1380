"""Nests that transpose: a load is fetched a square at a time, in whole vectors, and turned in registers."""

from dataclasses import dataclass

from ops.backends.cpu.code import Code
from ops.backends.cpu.emitter import MAX_SHUFFLED_SPAN, Emitter, Place
from ops.backends.cpu.schedules.loops import ceil_div, grid, lanes_from, places_of, strip_start
from ops.backends.cpu.schedules.packing import transposed
from ops.ir.expressions import Expr, expr, rewritten, subexpressions
from ops.ir.nests import Loop, Nest

MIN_SIDE, MAX_SIDE = 4, 16


@dataclass(frozen=True)
class Crossing:
    """A load that is dense along an outer loop, and far apart along the output's rows."""

    load: Expr
    loop: Loop


def find_crossing(nest: Nest) -> Crossing | None:
    *outer, row = nest.loops
    loads = (node for node in subexpressions(nest.value) if node.op == "load" and node.dtype != "bool")
    crossings = (
        Crossing(load, loop)
        for load in loads
        if load.data.address.is_affine and abs(load.data.address.stride(row.axis)) > MAX_SHUFFLED_SPAN
        for loop in outer
        if load.data.address.stride(loop.axis) == 1 and min(loop.extent, row.extent) >= MIN_SIDE
    )
    return max(crossings, key=lambda each: each.load.data.buffer.size, default=None)


def tiled_transpose(code: Code, nest: Nest, crossing: Crossing, tasks: int) -> None:
    load, across = crossing.load, crossing.loop
    *outer, row = (loop for loop in nest.loops if loop is not across)
    side = min(code.lanes(load.dtype), MAX_SIDE, 1 << min(across.extent, row.extent).bit_length() - 1)
    square = code.scratch(load.dtype, side * side)
    value = rewritten(nest.value, lambda node: expr("reduced", load.dtype) if node is load else None)
    # The shorter loop runs inside, so that fewer rows of memory are open at once.
    tiled = sorted((across, row), key=lambda loop: -loop.extent)
    extents = [*(loop.extent for loop in outer), *(ceil_div(loop.extent, side) for loop in tiled)]
    with grid(code, extents, tasks) as counters:
        starts = {loop: strip_start(step, side, loop.extent) for loop, step in zip(tiled, counters[-2:], strict=True)}
        places = places_of(outer, counters)
        down = places | {across.axis: lanes_from(starts[across], side)}
        columns = (Emitter(code, down | {row.axis: Place(starts[row]).shifted(n)}) for n in range(side))
        for n, values in enumerate(transposed([column.value(load) for column in columns])):
            square.store(n * side, values)
        with code.loop(side) as line:
            at = places | {across.axis: Place(starts[across] + line), row.axis: lanes_from(starts[row], side)}
            Emitter(code, at, square.load(line * side, side)).store(nest.output, value)
