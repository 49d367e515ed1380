"""Convolutions in groups too narrow to fill a vector. Several groups share one, each with its own input's lanes."""

import itertools

import numpy as np

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place
from ops.backends.cpu.gemm.contraction import contraction
from ops.backends.cpu.gemm.products import Product, as_product
from ops.backends.cpu.gemm.tiles import product_tasks
from ops.backends.cpu.maths.arithmetic import multiply_add
from ops.backends.cpu.schedules.loops import ceil_div, grid, places_of, serial, strip_start, strips, tile_height
from ops.backends.cpu.schedules.packing import is_packable, packed
from ops.ir.dimensions import is_static, least
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest

MAX_UNROLLED_TAPS = 3


def narrow_groups(codes: list[Code], nest: Nest) -> None:
    product = as_product(nest)
    if product and len(product.batch) == 1 and product.left.op == "load" and product.left.data.address.is_affine:
        (group,), stride = product.batch, product.left.data.address.stride
        *window, channel = product.depth if least(stride(group.axis)) > 1 else [*product.depth, Loop(Axis(1), 1)]
        # A window over a whole plane merges into the channels, which are unrolled.
        if is_packable(product.right) and stride(group.axis) == channel.extent <= 2 * product.column.extent:
            _side_by_side(codes[-1], nest, product, window, channel)
            return
    contraction(codes, nest)


def _side_by_side(code: Code, nest: Nest, product: Product, window: list[Loop], channel: Loop) -> None:
    (group,), row, column, dtype = product.batch, product.row, product.column, product.right.dtype
    count = min(code.lanes(dtype) // column.extent, group.extent)
    steps, width = ceil_div(group.extent, count), count * column.extent
    firsts = np.minimum(np.arange(steps) * count, group.extent - count)

    def by_vector(filters: np.ndarray) -> np.ndarray:
        return np.stack([filters[..., first : first + count, :] for first in firsts], dtype=dtype)

    weights = code.memory(packed(product.right, [*window, channel, group, column], by_vector))
    # Neighbouring pixels share the shuffles of their inputs where the taps between them are unrolled.
    *rolled, across = window if window and window[-1].extent <= MAX_UNROLLED_TAPS else [*window, Loop(Axis(1), 1)]
    tallest = (code.target.vector_registers - 4) // 3
    height = (
        ceil_div(row.extent, ceil_div(row.extent, tallest))
        if is_static(row.extent)
        else tile_height(row.extent, tallest)
    )
    group_of = np.arange(width) // column.extent

    def lanes(first: Value, inner: Loop) -> dict[Axis, Place]:
        outer_lanes, inner_lanes = np.divmod(np.arange(count * int(inner.extent)), int(inner.extent))
        return {group.axis: Place(first, outer_lanes), inner.axis: Place(None, inner_lanes)}

    extents = [*(loop.extent for loop in product.outer_rows), ceil_div(row.extent, height), steps]
    with grid(code, extents, product_tasks(code, nest, dtype)) as counters:
        first = strip_start(counters[-1], count, group.extent)
        for top, pixels in strips(counters[-2], height, row.extent):
            tile = [places_of(product.outer_rows, counters) | {row.axis: Place(top).shifted(n)} for n in range(pixels)]
            sums = [code.register(dtype, width, 0) for _ in tile]
            cursor = code.register("int64", 1, counters[-1] * (nest.depth * width))
            with serial(code, rolled) as inner:
                start = cursor.get()
                for number, tap in itertools.product(range(channel.extent), range(across.extent)):
                    factor = weights.load(start + (tap * channel.extent + number) * width, width)
                    at = inner | lanes(first, channel) | {across.axis: Place().shifted(tap)}
                    for places, total in zip(tile, sums, strict=True):
                        inputs = Emitter(code, places | at).value(product.left)
                        mine = inputs.pick((group_of * channel.extent + number).tolist())
                        total.set(multiply_add(mine, factor, total.get()))
                cursor.set(start + across.extent * channel.extent * width)
            for places, total in zip(tile, sums, strict=True):
                Emitter(code, places | lanes(first, column), total.get()).store(nest.output, nest.value)
