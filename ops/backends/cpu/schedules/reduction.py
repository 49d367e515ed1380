"""Reductions. A long float32 sum adds only a few terms in float32 before it moves on to a float64 total."""

from contextlib import nullcontext
from dataclasses import replace

from opforge.graph import Tensor
from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place
from ops.backends.cpu.schedules.columns import down_columns
from ops.backends.cpu.schedules.loops import (
    ACCUMULATORS,
    Accumulator,
    ceil_div,
    fold,
    fold_each,
    grid,
    lanes_from,
    places_of,
    power_of_two_within,
    register_lanes,
    serial,
    strip_start,
    total_dtype,
    worthwhile_tasks,
)
from ops.backends.cpu.schedules.windows import across_rows
from ops.ir.dimensions import Dim, is_static, least, most, typical
from ops.ir.expressions import Access, expr, loads
from ops.ir.indices import Axis, Index, flat_address
from ops.ir.nests import Loop, Nest
from ops.ir.stages import identity_of

# Terms that one lane may add in float32.
SHORT_SUM = 8
# With fewer outputs than this, each is cut into parts for the threads. The parts are fixed, so the result is too.
MAX_PARTS = 16
MIN_COLUMN = 256
MIN_ROWS_FOLDED, MAX_ROWS_FOLDED, MAX_DEPTH_FOLDED = 8, 16, 1024


def reduction(codes: list[Code], nest: Nest, sums: int | None = None) -> None:
    code = codes[-1]
    if nest.blocks or (not code.plain and _is_along_rows(code, nest)):
        _along_rows(codes, nest)
    elif not code.plain and _is_down_columns(code, nest):
        down_columns(codes, nest, total_dtype(nest, nest.depth, 0))
    else:
        across_rows(code, nest, sums)


def _is_along_rows(code: Code, nest: Nest) -> bool:
    """Whether the terms of one output lie side by side, and fill a vector."""
    assert nest.source is not None
    if not nest.reduce_loops or most(nest.reduce_loops[-1].extent) < register_lanes(code, nest.source):
        return False
    operands = sorted(loads(nest.source), key=lambda access: typical(access.buffer.size))
    return not nest.loops or (bool(operands) and operands[-1].address.stride(nest.reduce_loops[-1].axis) == 1)


def _is_down_columns(code: Code, nest: Nest) -> bool:
    """Whether the terms lie in many whole rows of one tensor, whose totals fit the first cache."""
    assert nest.source is not None
    if len(nest.reduce_loops) != 1 or most(nest.depth) < MIN_COLUMN or not nest.loops or len(loads(nest.source)) != 1:
        return False
    (access,), row = loads(nest.source), nest.loops[-1]
    return (
        access.address.stride(row.axis) == 1 and is_static(row.extent) and row.extent * 8 <= code.target.l1_bytes // 2
    )


def _along_rows(codes: list[Code], nest: Nest) -> None:
    """The lanes share one output's terms, and are combined at the end."""
    code = codes[-1]
    assert nest.source is not None
    tasks = worthwhile_tasks(code, nest)
    parts = min(typical(tasks), MAX_PARTS // typical(nest.points)) if len(nest.reduce_loops) == 1 else 1
    has_rows = nest.loops and typical(nest.loops[-1].extent) >= MIN_ROWS_FOLDED
    if parts < 2 and has_rows and typical(nest.depth) <= MAX_DEPTH_FOLDED:
        _folding_together(code, nest, tasks)
        return
    if parts < 2:
        with grid(code, [loop.extent for loop in nest.loops], tasks) as counters:
            places = places_of(nest.loops, counters)
            total = _row_total(code, nest, places, code.as_value(0, "int64"), 1)
            Emitter(code, places, total.cast(nest.source.dtype)).store(nest.output, nest.value)
        return

    part = Loop(Axis(parts), parts)
    loops = [*nest.loops, part]
    extents = tuple(loop.extent for loop in loops)
    buffer = Tensor("partial results", extents, total_dtype(nest, nest.depth, 0))
    partials = Access(buffer, flat_address([Index.of(loop.axis) for loop in loops], extents, tuple(range(len(loops)))))
    with grid(code, extents, tasks) as counters:
        places = places_of(loops, counters)
        Emitter(code, places).store_value(
            partials, _row_total(code, nest, places, counters[-1], parts).cast(buffer.dtype)
        )
    codes.append(code := Code(code.target, plain=False))
    finish = replace(nest, reduce_loops=[part], source=expr("load", buffer.dtype, data=partials))
    with grid(code, extents[:-1], 1) as counters:
        places = places_of(nest.loops, counters)
        total = _row_total(code, finish, places, code.as_value(0, "int64"), 1)
        Emitter(code, places, total.cast(nest.source.dtype)).store(nest.output, nest.value)


def _folding_together(code: Code, nest: Nest, tasks: Dim) -> None:
    """Several outputs' lanes are combined at once, so that a short row does not wait for its own shuffles."""
    assert nest.source is not None and nest.combine is not None
    *outer, rows = nest.loops
    count = min(register_lanes(code, nest.source), MAX_ROWS_FOLDED, power_of_two_within(rows.extent))
    with grid(code, [*(loop.extent for loop in outer), ceil_div(rows.extent, count)], tasks) as counters:
        places, is_ragged = places_of(outer, counters), least(rows.extent) < count
        first = counters[-1] * count if is_ragged else strip_start(counters[-1], count, rows.extent)
        used = (rows.extent - first).at_most(count) if is_ragged else code.as_value(count, "int64")
        with code.loop(used if is_ragged else count) as row:
            total = _row_lanes(code, nest, places | {rows.axis: Place(first + row)}, code.as_value(0, "int64"), 1)
            totals = code.scratch(total.dtype, count * count)
            totals.store(row * count, fold(total, nest.combine, count))
        results = fold_each([totals.load(n * count, count) for n in range(count)], nest.combine)
        with code.when(used.equals(count)) if is_ragged else nullcontext():
            at = places | {rows.axis: lanes_from(first, count)}
            Emitter(code, at, results.cast(nest.source.dtype)).store(nest.output, nest.value)
        if is_ragged:
            totals.store(0, results)
            with code.loop((used < count).where(used, 0)) as row:
                at = places | {rows.axis: Place(first + row)}
                Emitter(code, at, totals.load(row).cast(nest.source.dtype)).store(nest.output, nest.value)


def _row_total(code: Code, nest: Nest, places: dict[Axis, Place], part: Value, parts: int) -> Value:
    assert nest.combine is not None
    return fold(_row_lanes(code, nest, places, part, parts), nest.combine)


def _row_lanes(code: Code, nest: Nest, places: dict[Axis, Place], part: Value, parts: int) -> Value:
    """One output's result over a part of its terms, still spread over the lanes."""
    source, combine = nest.source, nest.combine
    assert source is not None and combine is not None
    *outer, row = nest.reduce_loops
    lanes = register_lanes(code, source)
    width = min(
        lanes * ACCUMULATORS, power_of_two_within(row.extent), max(power_of_two_within(typical(row.extent)), lanes)
    )
    steps, tail = divmod(row.extent, width)
    total = Accumulator(code, combine, total_dtype(nest, nest.depth // width, SHORT_SUM), min(lanes, width))

    with serial(code, outer) as inner:
        first, end = part * steps / parts, (part + 1) * steps / parts
        with code.loop((end - first + (SHORT_SUM - 1)) / SHORT_SUM) as block:
            start = first + block * SHORT_SUM
            running = Accumulator(code, combine, source.dtype, width)
            with code.loop((start + SHORT_SUM).at_most(end), start) as step:
                running.take_term(Emitter(code, places | inner | {row.axis: lanes_from(step * width, width)}), source)
            total.take(fold(running.get(), combine, lanes))
        with code.when(part.equals(0)):
            if tail:
                (_static_tail if is_static(row.extent) else _dynamic_tail)(code, nest, places | inner, tail, total)
    return total.get()


def _static_tail(code: Code, nest: Nest, places: dict[Axis, Place], tail: Dim, total: Accumulator) -> None:
    """The last vector moves back to end with the row, and drops the lanes that were taken already."""
    assert nest.source is not None
    row, size = nest.reduce_loops[-1], total.register.lanes
    for done in range(row.extent - tail, row.extent, size):
        repeated = max(0, done + size - int(row.extent))
        at = places | {row.axis: lanes_from(None, size).shifted(done - repeated)}
        last = Emitter(code, at).value(nest.source).spread(size)
        nothing = code.as_value(identity_of(total.combine, nest.source.dtype), nest.source.dtype).spread(size)
        total.take(code.shuffle([last, nothing], [n + size * (n < repeated) for n in range(size)]))


def _dynamic_tail(code: Code, nest: Nest, places: dict[Axis, Place], tail: Dim, total: Accumulator) -> None:
    """The same, for one of a symbolic length. A row that fills no vector is taken term by term, in the first lane."""
    assert nest.source is not None
    row, size = nest.reduce_loops[-1], total.register.lanes
    lane, nothing = code.vector(range(size), "int32"), identity_of(total.combine, nest.source.dtype)
    fills = code.as_value(row.extent, "int64") >= size
    with code.when(fills), code.loop(ceil_div(tail, size)) as step:
        done = step * size + (row.extent - tail)
        start = done.at_most(row.extent - size)
        last = Emitter(code, places | {row.axis: lanes_from(start, size)}).value(nest.source)
        total.take((lane >= (done - start).cast("int32")).where(last, nothing))
    if least(row.extent) < size:
        with code.when(~fills), code.loop(row.extent) as term:
            total.take(
                lane.equals(0).where(Emitter(code, places | {row.axis: Place(term)}).value(nest.source), nothing)
            )
