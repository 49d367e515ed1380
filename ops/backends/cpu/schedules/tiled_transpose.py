"""Nests that transpose: a load is fetched a square at a time, in whole vectors, and turned in registers."""

from dataclasses import dataclass

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import MAX_SHUFFLED_SPAN, Emitter, Place, Places
from ops.backends.cpu.schedules.loops import ceil_div, grid, lanes_from, places_of, strips
from ops.backends.cpu.schedules.packing import transposed
from ops.ir.dimensions import Dim, most, typical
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
        if load.data.address.is_affine and most(abs(load.data.address.stride(row.axis))) > MAX_SHUFFLED_SPAN
        for loop in outer
        if load.data.address.stride(loop.axis) == 1 and min(most(loop.extent), most(row.extent)) >= MIN_SIDE
    )
    return max(crossings, key=lambda each: typical(each.load.data.buffer.size), default=None)


def tiled_transpose(code: Code, nest: Nest, crossing: Crossing, tasks: Dim) -> None:
    load, across = crossing.load, crossing.loop
    *outer, row = (loop for loop in nest.loops if loop is not across)
    side = min(code.lanes(load.dtype), MAX_SIDE, 1 << min(most(across.extent), most(row.extent)).bit_length() - 1)
    square = code.scratch(load.dtype, side * side)
    value = rewritten(nest.value, lambda node: expr("reduced", load.dtype) if node is load else None)
    # The shorter loop runs inside, so that fewer rows of memory are open at once.
    tiled = sorted((across, row), key=lambda loop: -typical(loop.extent))
    extents = [*(loop.extent for loop in outer), *(ceil_div(loop.extent, side) for loop in tiled)]

    def turn(places: Places, top: Value, left: Value) -> None:
        down = places | {across.axis: lanes_from(top, side)}
        columns = (Emitter(code, down | {row.axis: Place(left).shifted(n)}) for n in range(side))
        for n, values in enumerate(transposed([column.value(load) for column in columns])):
            square.store(n * side, values)
        with code.loop(side) as line:
            at = places | {across.axis: Place(top + line), row.axis: lanes_from(left, side)}
            Emitter(code, at, square.load(line * side, side)).store(nest.output, value)

    with grid(code, extents, tasks) as counters:
        places, steps = places_of(outer, counters), dict(zip(tiled, counters[-2:], strict=True))
        for top, height in strips(steps[across], side, across.extent):
            for left, width in strips(steps[row], side, row.extent):
                if height == width == side:
                    turn(places, top, left)
                    continue
                with code.loop(height) as line, code.loop(width) as column:
                    at = places | {across.axis: Place(top + line), row.axis: Place(left + column)}
                    Emitter(code, at).store(nest.output, nest.value)
