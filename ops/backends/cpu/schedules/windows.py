"""Reductions in which each lane is an output of its own, such as depthwise convolutions and pools."""

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import PREFETCH_BYTES, Emitter, Place, Places
from ops.backends.cpu.schedules.loops import (
    ACCUMULATORS,
    MAX_UNROLLED_WINDOW,
    Accumulator,
    ceil_div,
    grid,
    lanes_from,
    places_of,
    register_lanes,
    serial,
    strip_width,
    strips,
    total_dtype,
    vector_strips,
    window_points,
    worthwhile_tasks,
)
from ops.backends.cpu.schedules.packing import with_dense_constants
from ops.ir.dimensions import Dim, is_static, most, typical
from ops.ir.expressions import loads
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest

# Windows up to this size, such as a 7x7 filter's, are summed in float32 as other runtimes do.
MAX_WINDOW = 49
MAX_WINDOWS = 8
# Registers for the inputs that windows share, and for their weights.
WINDOW_OPERANDS = 8


def across_rows(code: Code, nest: Nest, sums: int | None) -> None:
    """Each lane is an output of its own."""
    *outer, rows, row = [Loop(Axis(1), 1)] * max(0, 2 - len(nest.loops)) + nest.loops
    nest = with_dense_constants(nest, row)
    assert nest.source is not None and nest.combine is not None
    lanes = register_lanes(code, nest.source)
    width = strip_width(row.extent, lanes, 1 if typical(rows.extent) >= ACCUMULATORS or code.plain else ACCUMULATORS)
    height = 1 if code.plain else min(most(rows.extent), sums or ACCUMULATORS // ceil_div(width, lanes))
    if not (code.plain or sums) and width <= lanes and len(nest.reduce_loops) > 1:
        height = _window_height(code, rows.extent, most(nest.reduce_loops[-1].extent))
    extents = [*(loop.extent for loop in outer), ceil_div(rows.extent, height), ceil_div(row.extent, width)]
    rolled, windows = window_points(nest.reduce_loops, 1 if code.plain else MAX_UNROLLED_WINDOW)

    source, combine = nest.source, nest.combine

    def sum_tile(tile: list[Places], used: int) -> None:
        totals = [Accumulator(code, combine, total_dtype(nest, nest.depth, MAX_WINDOW), used) for _ in tile]
        with serial(code, rolled) as inner:
            for window in windows:
                for places, total in zip(tile, totals, strict=True):
                    total.take_term(Emitter(code, places | inner | window), source)
        for places, total in zip(tile, totals, strict=True):
            emitter = Emitter(code, places, total.get().cast(source.dtype))
            if nest.output.address.stride(row.axis) == 1 and not code.plain:
                tile_bytes = height * typical(row.extent) * nest.output.buffer.dtype.itemsize
                emitter.prefetch(nest.output, max(PREFETCH_BYTES, tile_bytes))
            emitter.store(nest.output, nest.value)

    with grid(code, extents, worthwhile_tasks(code, nest)) as counters:
        for top, count in strips(counters[-2], height, rows.extent):
            for left, used in vector_strips(counters[-1], width, row.extent, lanes):
                corner = places_of(outer, counters) | {row.axis: lanes_from(left, used)}
                tile = [corner | {rows.axis: Place(top).shifted(n)} for n in range(count)]
                if len(nest.reduce_loops) > 1 and len(nest.loops) > 1 and not code.plain and count == height:
                    _prefetch_windows(code, nest, tile[0], height, counters[-1], extents[-1])
                sum_tile(tile, used)


def _prefetch_windows(code: Code, nest: Nest, corner: Places, height: int, strip: Value, count: Dim) -> None:
    """Each strip of a tile takes one vector from many lines, an order that hardware does not foresee. So each fetches
    its share of a later tile, in the window's last row, which no earlier tile has read."""
    (*_, rows, row), down = nest.loops, nest.reduce_loops[0]
    if not isinstance(down.extent, int) or not is_static(row.extent):
        return
    emitter = Emitter(code, corner | {row.axis: Place(), down.axis: Place().shifted(down.extent - 1)})
    for access in loads(*filter(None, [nest.source])):
        address, pitch = access.address, access.address.stride(rows.axis)
        is_read_densely = (
            address.is_affine and address.stride(row.axis) == 1 and is_static(pitch) and 0 < pitch <= 2 * row.extent
        )
        if is_read_densely and typical(access.buffer.nbytes) > code.target.l2_bytes // 2:
            memory, place = code.memory(access.buffer), emitter.place(address)
            share = ceil_div(height * pitch, count)
            ahead = 2 * max(height * pitch, PREFETCH_BYTES // memory.dtype.itemsize)
            start = strip * share + (int(place.offsets[0]) + ahead)
            memory.prefetch(start if place.base is None else start + place.base, share)


def _window_height(code: Code, extent: Dim, taps: int) -> int:
    """Neighbouring windows share their loads, so more of them are better, unless the last step repeats too many."""
    heights = range(1, min(most(extent), MAX_WINDOWS, code.target.vector_registers - WINDOW_OPERANDS) + 1)
    heights = heights if is_static(extent) else heights[len(heights) // 2 :]
    return min(
        heights, key=lambda height: ceil_div(typical(extent), height) * (max(height, ACCUMULATORS) + min(taps, 3))
    )
