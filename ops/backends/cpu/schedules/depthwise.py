"""Depthwise convolutions of bytes. A lane is a channel, and holds a column of its window as the microkernel's terms.

Neighbouring windows share their columns, so each is put together once.
"""

import numpy as np

from opforge.dtypes import DType
from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.microkernels import Microkernel, activation_dtype, microkernel_for, sums_in_16_bits
from ops.backends.cpu.gemm.operands import narrow
from ops.backends.cpu.gemm.tiles import product_tasks
from ops.backends.cpu.schedules.loops import ceil_div, grid, lanes_from, padded, places_of, strip_start, strips
from ops.backends.cpu.schedules.packing import is_packable, packed
from ops.backends.cpu.schedules.reduction import reduction
from ops.ir.dimensions import is_static, most, typical
from ops.ir.expressions import Expr
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest

MAX_TAPS = 81
# Four vectors of sums pack into one of bytes.
PIXELS_AN_EPILOGUE = 4


def integer_depthwise(codes: list[Code], nest: Nest) -> None:
    code, source = codes[-1], nest.source
    if source and source.op == "multiply" and len(nest.loops) > 1 and 0 < len(nest.reduce_loops) < 3:
        image, filters = map(narrow, source.args)
        takes_bytes = activation_dtype(code.target) == image.dtype and not sums_in_16_bits(code.target)
        own = takes_bytes and microkernel_for(code.target, image.dtype, filters.dtype, 1)
        microkernel = own or microkernel_for(code.target, "int16", "int8")
        if microkernel and microkernel.kr > 1 and is_packable(filters) and nest.depth <= MAX_TAPS:
            _by_columns(code, nest, microkernel, image, filters)
            return
    reduction(codes, nest)


def _by_columns(code: Code, nest: Nest, microkernel: Microkernel, image: Expr, filters: Expr) -> None:
    *outer, pixels, channels = nest.loops
    down, across = [*nest.reduce_loops, Loop(Axis(1), 1)][:2]
    kr, lanes = microkernel.kr, code.lanes("int32")
    used, steps = min(lanes, int(channels.extent)), ceil_div(down.extent, kr)
    firsts = [min(first, channels.extent - used) for first in range(0, channels.extent, lanes)]
    dtype = f"int{DType(microkernel.left).bits}"
    # A step of one row meets zeros in the rest of each word, so its weights need no room there.
    stored_rows = [1 if down.extent - step * kr == 1 else kr for step in range(steps)]

    def arranged(values: np.ndarray) -> np.ndarray:
        whole = np.pad(values, ((0, sum(stored_rows) - down.extent), (0, 0), (0, lanes - used)))
        vectors = np.stack([whole[..., first : first + lanes] for first in firsts])
        by_step = np.split(vectors, range(kr, sum(stored_rows), kr), 1)
        return np.concatenate([np.moveaxis(each, 1, -1).reshape(len(firsts), -1) for each in by_step], 1)

    weights = code.memory(packed(filters, [down, across, channels], arranged))

    def factor(vector: Value, step: int, tap: int) -> Value:
        at = vector * (sum(stored_rows) * across.extent) + (step * kr * across.extent + tap * stored_rows[step])
        stored = weights.load(at * lanes, stored_rows[step] * lanes)
        return stored.cast(dtype) if stored_rows[step] == kr else stored.cast("int32").view(dtype)

    heights = range(1, min(most(pixels.extent), code.target.vector_registers // 2) + 1)
    heights = heights if is_static(pixels.extent) else heights[len(heights) // 2 :]
    height = min(
        heights, key=lambda n: ceil_div(typical(pixels.extent), n) * (n + -n % PIXELS_AN_EPILOGUE / 4 + across.extent)
    )
    extents = [*(loop.extent for loop in outer), ceil_div(pixels.extent, height), len(firsts)]

    def column(at: Places, step: int) -> Value:
        rows = (at | {down.axis: Place().shifted(row)} for row in range(down.extent)[step * kr :][:kr])
        values = [Emitter(code, each).value(image).spread(used) for each in rows]
        return _interleaved([padded(each, lanes, 0) if used < lanes else each for each in values], microkernel.left)

    def sum_tile(counters: list[Value], top: Value, height: int) -> None:
        first = strip_start(counters[-1], used, channels.extent)
        places = places_of(outer, counters)
        sums = [code.as_value(0, "int32").spread(lanes)] * height
        for step in range(steps):
            factors = [factor(counters[-1], step, tap) for tap in range(across.extent)]
            for pixel, tap in np.ndindex(height, across.extent):
                at = {pixels.axis: Place(top).shifted(pixel), across.axis: Place().shifted(tap)}
                terms = column(places | at | {channels.axis: lanes_from(first, used)}, step)
                sums[pixel] = microkernel.step(sums[pixel], terms, factors[tap])
        for pixel in range(0, height, PIXELS_AN_EPILOGUE):
            joined = code.join([each.pick(range(used)) for each in sums[pixel : pixel + PIXELS_AN_EPILOGUE]])
            pixel_of, channel_of = np.divmod(np.arange(joined.lanes), used)
            at = {pixels.axis: Place(top, pixel_of + pixel), channels.axis: Place(first, channel_of)}
            Emitter(code, places | at, joined).store(nest.output, nest.value)

    with grid(code, extents, product_tasks(code, nest, "int32", kr)) as counters:
        for top, count in strips(counters[-2], height, pixels.extent):
            sum_tile(counters, top, count)


def _interleaved(rows: list[Value], dtype: str) -> Value:
    """A value of each row in each 32 bits, in this dtype."""
    bits = DType(dtype).bits
    word = rows[0].cast(dtype).view(f"uint{bits}").cast("uint32")
    for number, row in enumerate(rows[1:], 1):
        word = word | row.cast(dtype).view(f"uint{bits}").cast("uint32") << number * bits
    return word.view(dtype)
