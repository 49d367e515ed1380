"""Long reductions down a few columns, such as a global pool with channels last. Memory is read once, in order."""

from opforge.graph import Tensor
from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place
from ops.backends.cpu.maths.primitives import PRIMITIVES
from ops.backends.cpu.schedules.loops import (
    Accumulator,
    ceil_div,
    grid,
    lanes_from,
    places_of,
    register_lanes,
    strip_start,
    strip_width,
    worthwhile_tasks,
)
from ops.ir.dimensions import typical
from ops.ir.nests import Nest
from ops.ir.stages import identity_of

# Terms that a lane adds in float32 before they join a float64 total.
ROWS_A_BLOCK = 16
# The parts are fixed, so the result does not depend on the threads.
MAX_PARTS, MIN_ROWS_A_PART = 8, 256
MAX_VECTORS = 2


def down_columns(codes: list[Code], nest: Nest, total_dtype: str) -> None:
    code, source, combine = codes[-1], nest.source, nest.combine
    assert source is not None and combine is not None
    (*outer, row), (down,) = nest.loops, nest.reduce_loops
    width = strip_width(row.extent, register_lanes(code, source), MAX_VECTORS)
    strips, parts = ceil_div(row.extent, width), max(1, min(MAX_PARTS, typical(down.extent) // MIN_ROWS_A_PART))
    extents = [loop.extent for loop in outer]
    partials = Tensor("partial results", (nest.points // row.extent, parts, strips, width), total_dtype)

    def cell(code: Code, counters: list[Value], part: Value, strip: Value) -> Value:
        number = code.as_value(0, "int64")
        for counter, extent in zip(counters, extents, strict=False):
            number = number * extent + counter
        return ((number * parts + part) * strips + strip) * width

    with grid(code, [*extents, parts], worthwhile_tasks(code, nest)) as counters:
        totals, part = code.memory(partials), counters[-1]
        first, end = part * down.extent / parts, (part + 1) * down.extent / parts
        with code.loop(strips) as strip:
            nothing = code.as_value(identity_of(combine, total_dtype), total_dtype)
            totals.store(cell(code, counters, part, strip), nothing.spread(width))
        with code.loop((end - first + (ROWS_A_BLOCK - 1)) / ROWS_A_BLOCK) as block, code.loop(strips) as strip:
            places = places_of(outer, counters) | {row.axis: lanes_from(strip_start(strip, width, row.extent), width)}
            top, running = first + block * ROWS_A_BLOCK, Accumulator(code, combine, source.dtype, width)
            with code.loop((top + ROWS_A_BLOCK).at_most(end), top) as step:
                running.take_term(Emitter(code, places | {down.axis: Place(step)}), source)
            at = cell(code, counters, part, strip)
            totals.store(at, PRIMITIVES[combine](running.get().cast(total_dtype), totals.load(at, width)))

    codes.append(code := Code(code.target, plain=False))
    with grid(code, [*extents, strips], 1) as counters:
        total, strip = Accumulator(code, combine, total_dtype, width), counters[-1]
        with code.loop(parts) as part:
            total.take(code.memory(partials).load(cell(code, counters, part, strip), width))
        places = places_of(outer, counters) | {row.axis: lanes_from(strip_start(strip, width, row.extent), width)}
        Emitter(code, places, total.get().cast(source.dtype)).store(nest.output, nest.value)
