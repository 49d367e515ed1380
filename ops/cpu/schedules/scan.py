"""Running sums and products. Each is taken in order, so it rounds as NumPy's does; the lanes hold separate scans."""

from ops.cpu.code import Code
from ops.cpu.evaluate import Evaluator, Place
from ops.cpu.indices import Axis
from ops.cpu.nests import Loop, Nest
from ops.cpu.schedules.loops import (
    WORK_PER_TASK,
    Accumulator,
    ceil_div,
    grid,
    lanes_from,
    places_of,
    strip_start,
    strip_width,
)

# Enough separate scalar scans to hide the latency of one.
INTERLEAVED_ROWS = 4
MAX_VECTORS = 4


def scan(code: Code, nest: Nest) -> None:
    assert nest.scan is not None and nest.scan_loop is not None
    along = nest.scan_loop
    *outer, across = nest.loops or [Loop(Axis(1), 1)]
    if code.plain:
        rows, width = 1, 1
    elif nest.output.address.stride(across.axis) == 1:
        rows, width = 1, strip_width(across.extent, code.lanes(nest.value.dtype), MAX_VECTORS)
    else:
        rows, width = min(INTERLEAVED_ROWS, across.extent), 1
    tasks = nest.points * along.extent * 3 // width // WORK_PER_TASK
    with grid(code, [*(loop.extent for loop in outer), ceil_div(across.extent, rows * width)], tasks) as counters:
        first = lanes_from(strip_start(counters[-1], rows * width, across.extent), width)
        totals = [Accumulator(code, nest.scan.combine, nest.value.dtype, width) for _ in range(rows)]
        with code.loop(along.extent) as step:
            places = places_of(outer, counters) | {
                along.axis: Place(along.extent - 1 - step if nest.scan.reverse else step)
            }
            for row, total in enumerate(totals):
                evaluator = Evaluator(code, places | {across.axis: first.shifted(row)})
                before = total.get()
                total.take(evaluator.value(nest.value))
                evaluator.store_value(nest.output, before if nest.scan.exclusive else total.get())
