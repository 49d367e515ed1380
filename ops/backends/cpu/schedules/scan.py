"""Running sums and products. Each is taken in order, so it rounds as NumPy's does; the lanes hold separate scans."""

from opforge.dtypes import DType
from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.maths.primitives import PRIMITIVES
from ops.backends.cpu.schedules.loops import (
    WORK_PER_TASK,
    Accumulator,
    ceil_div,
    grid,
    lanes_from,
    places_of,
    serial,
    strip_start,
    strip_width,
    strips,
)
from ops.ir.dimensions import Dim, is_static, most
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest
from ops.ir.stages import identity_of

# Enough separate scalar scans to hide the latency of one.
INTERLEAVED_ROWS = 4
MAX_VECTORS = 4


def scan(code: Code, nest: Nest) -> None:
    *outer, across = nest.loops or [Loop(Axis(1), 1)]
    if code.plain:
        _in_registers(code, nest, outer, across, rows=1, width=1)
    elif nest.output.address.stride(across.axis) != 1:
        _in_registers(code, nest, outer, across, rows=min(INTERLEAVED_ROWS, most(across.extent)), width=1)
    else:
        width = strip_width(across.extent, code.lanes(nest.value.dtype), MAX_VECTORS)
        if is_static(across.extent) and across.extent > 2 * width:
            _row_by_row(code, nest, outer, across, width)
        else:
            _in_registers(code, nest, outer, across, rows=1, width=width)


def _tasks(nest: Nest, width: int) -> Dim:
    assert nest.scan_loop is not None
    return nest.points * nest.scan_loop.extent * 3 // width // WORK_PER_TASK


def _position(nest: Nest, step: Value) -> Places:
    assert nest.scan is not None and nest.scan_loop is not None
    return {nest.scan_loop.axis: Place(nest.scan_loop.extent - 1 - step if nest.scan.reverse else step)}


def _in_registers(code: Code, nest: Nest, outer: list[Loop], across: Loop, rows: int, width: int) -> None:
    assert nest.scan is not None and nest.scan_loop is not None
    extents = [*(loop.extent for loop in outer), ceil_div(across.extent, rows * width)]
    with grid(code, extents, _tasks(nest, width)) as counters:
        for start, used in strips(counters[-1], rows * width, across.extent):
            first = lanes_from(start, min(width, used))
            totals = [
                Accumulator(code, nest.scan.combine, nest.value.dtype, min(width, used)) for _ in range(min(rows, used))
            ]
            with code.loop(nest.scan_loop.extent) as step:
                places = places_of(outer, counters) | _position(nest, step)
                for row, total in enumerate(totals):
                    emitter = Emitter(code, places | {across.axis: first.shifted(row)})
                    before = total.get()
                    total.take(emitter.value(nest.value))
                    emitter.store_value(nest.output, before if nest.scan.exclusive else total.get())


def _row_by_row(code: Code, nest: Nest, outer: list[Loop], across: Loop, width: int) -> None:
    """Going down one strip at a time would defeat the prefetchers, so a block of totals waits in the first cache."""
    assert nest.scan is not None and nest.scan_loop is not None
    dtype, combine, vectors = nest.value.dtype, nest.scan.combine, ceil_div(across.extent, width)
    block = min(vectors, code.target.l1_bytes // 4 // (width * DType(dtype).itemsize))
    totals = code.scratch(dtype, block * width)
    start, end = code.share(vectors, _tasks(nest, width))
    with serial(code, outer) as places, code.loop((end - start + (block - 1)) / block) as number:
        first = start + number * block
        count = (end - first).at_most(block)
        with code.loop(count) as strip:
            totals.store(strip * width, code.as_value(identity_of(combine, dtype), dtype).spread(width))
        with code.loop(nest.scan_loop.extent) as step, code.loop(count) as strip:
            columns = lanes_from(strip_start(first + strip, width, across.extent), width)
            emitter = Emitter(code, places | _position(nest, step) | {across.axis: columns})
            before = totals.load(strip * width, width)
            after = PRIMITIVES[combine](emitter.value(nest.value), before)
            totals.store(strip * width, after)
            emitter.prefetch(nest.output)
            emitter.store_value(nest.output, before if nest.scan.exclusive else after)
