"""Nests without a reduction: vectors along the densest axis of the output."""

import numpy as np

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place
from ops.backends.cpu.maths.tables import table_index
from ops.backends.cpu.schedules.loops import (
    ceil_div,
    grid,
    lanes_from,
    places_of,
    register_lanes,
    strip_width,
    strips,
    vector_strips,
    worthwhile_tasks,
)
from ops.backends.cpu.schedules.tiled_transpose import find_crossing, tiled_transpose
from ops.ir.dimensions import Dim, is_static, most, typical
from ops.ir.expressions import Access, indices, loads
from ops.ir.nests import Loop, Nest
from ops.passes.costs import cost_of

# Rows this short are taken several to a vector.
MAX_SHORT_ROW = 4
# A row of this many steps repays the extra step that aligns it.
MIN_ALIGNED_STEPS = 32
MAX_UNROLLED_COST = 100


def pointwise(code: Code, nest: Nest) -> None:
    tasks = worthwhile_tasks(code, nest)
    lanes = register_lanes(code, nest.value)
    if code.plain or not nest.loops:
        with grid(code, [loop.extent for loop in nest.loops], tasks) as counters:
            Emitter(code, places_of(nest.loops, counters)).store(nest.output, nest.value)
    elif _has_short_rows(nest, lanes):
        _several_rows(code, nest, lanes, tasks)
    elif crossing := find_crossing(nest):
        tiled_transpose(code, nest, crossing, tasks)
    else:
        _along_rows(code, nest, lanes, tasks)


def _has_short_rows(nest: Nest, lanes: int) -> bool:
    short = (
        len(nest.loops) > 1
        and is_static(nest.loops[-1].extent)
        and nest.loops[-1].extent <= min(MAX_SHORT_ROW, lanes - 1)
    )
    return short and all(index.is_affine for index in indices(nest.value))


def _several_rows(code: Code, nest: Nest, lanes: int, tasks: Dim) -> None:
    *outer, rows, row = nest.loops
    count = min(lanes, most(rows.extent))
    with grid(code, [*(loop.extent for loop in outer), ceil_div(rows.extent, count)], tasks) as counters:
        for first, height in strips(counters[-1], count, rows.extent):
            row_of, column_of = np.divmod(np.arange(height * row.extent), int(row.extent))
            places = places_of(outer, counters) | {rows.axis: Place(first, row_of), row.axis: Place(None, column_of)}
            emitter = Emitter(code, places)
            if nest.output.address.stride(rows.axis) == row.extent:
                emitter.prefetch(nest.output)
            emitter.store(nest.output, nest.value)


def _along_rows(code: Code, nest: Nest, lanes: int, tasks: Dim) -> None:
    *outer, row = nest.loops
    accesses = [nest.output, *loads(nest.value)]
    width = strip_width(row.extent, lanes, min(_vectors_per_step(nest, accesses, row), code.target.interleave))
    steps = ceil_div(row.extent, width)
    adjacent = [access for access in accesses if access.address.is_affine and access.address.stride(row.axis) == 1]
    aligns = bool(adjacent) and typical(steps) >= MIN_ALIGNED_STEPS
    with grid(code, [*(loop.extent for loop in outer), steps + aligns], tasks) as counters:
        places, skew = places_of(outer, counters), None
        if aligns:
            # A vector that straddles two cache lines costs two accesses, and callers need not align their buffers.
            widest = max(adjacent, key=lambda access: access.buffer.dtype.itemsize)
            skew = _element_number(Emitter(code, places), widest) & min(width, code.lanes(widest.buffer.dtype)) - 1
        for start, used in vector_strips(counters[-1], width, row.extent, lanes, skew):
            emitter = Emitter(code, places | {row.axis: lanes_from(start, used)})
            for access in adjacent if used == width else ():
                is_large = typical(access.buffer.nbytes) > code.target.l2_bytes
                if nest.blocks and is_large:
                    # The next block's first pass is too light to hide its own wait.
                    emitter.prefetch(access, typical(nest.points) * access.buffer.dtype.itemsize, level=2)
                elif access is nest.output or is_large:
                    emitter.prefetch(access)
            emitter.store(nest.output, nest.value)


def _vectors_per_step(nest: Nest, accesses: list[Access], row: Loop) -> int:
    """Several vectors hide each other's latency. Scattered lanes would only make the code longer."""
    others = [access for access in accesses if not table_index(access)]
    if any(not access.address.is_affine or access.address.stride(row.axis) not in (0, 1) for access in others):
        return 1
    # A table's shuffles take a whole vector of bytes.
    return 4 if len(others) < len(accesses) or cost_of(nest.value) <= MAX_UNROLLED_COST else 2


def _element_number(emitter: Emitter, access: Access) -> Value:
    place = emitter.place(access.address)
    number = emitter.code.memory(access.buffer).element_number() + int(place.offsets[0])
    return number if place.base is None else number + place.base
