"""The GEMM driver: sums of products in register tiles, for matrices and for convolutions with channels last.

The output's densest axis is the columns. The `right` operand varies along them and is read in panels, a few vectors
wide. The `left` one is broadcast, a value for each of a few rows, from wherever it lies. A microkernel multiplies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from opforge.dtypes import DType
from ops.backends.cpu.code import Code, Memory, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.maths.arithmetic import add
from ops.backends.cpu.schedules.loops import (
    MAX_UNROLLED_WINDOW,
    ceil_div,
    lanes_from,
    places_of,
    serial,
    unflatten,
    window_points,
)
from ops.backends.cpu.schedules.operands import Operands, microkernel_of
from ops.backends.cpu.schedules.packing import is_packable, packed, transposed
from ops.backends.cpu.schedules.panels import Panel, SharedPanel
from ops.backends.cpu.schedules.products import Product, as_product
from ops.backends.cpu.schedules.reduction import reduction
from ops.backends.cpu.schedules.tiles import choose_tiling, product_tasks, rows_per_tile
from ops.backends.cpu.values import Operand
from ops.ir.expressions import loads, varies_with
from ops.ir.nests import Nest
from ops.passes.costs import cost_of

# Longer sums are taken in blocks, which keeps a panel in cache and the rounding error low.
MAX_DEPTH = 1024
# Repacking a panel for each group of this many rows costs under 1%.
ROWS_PER_PACKING = 1024
MAX_UNROLLED_EPILOGUE = 160
# Waiting for weights from memory costs little if there are few of them, or if many tiles pass over each.
MIN_FETCHED_BYTES, MAX_PASSES_THAT_FETCH = 1 << 17, 64


@dataclass(frozen=True)
class _Share:
    """The slices from `first` up to `end`, of all the rows cut into `total`. It holds `most` at most."""

    first: Value
    end: Value
    total: int
    most: int


def contraction(codes: list[Code], nest: Nest, vectors: int | None = None) -> None:
    product = as_product(nest)
    if product is None:
        reduction(codes, nest)
    else:
        _Contraction(codes[-1], nest, product, vectors).emit()


class _Contraction:
    def __init__(self, code: Code, nest: Nest, product: Product, vectors: int | None) -> None:
        self.code, self.nest, self.operands = code, nest, Operands(code, product)
        self.product = product = self.operands.product
        self.microkernel = self.operands.microkernel
        self.dtype, self.word = self.microkernel.accumulator, self.microkernel.word
        extents = product.row.extent, product.column.extent
        self.tiling = self.packing = choose_tiling(code.target, self.microkernel, *extents, vectors)
        if (owner := code.target.shares_weights_of) and nest.source:
            theirs = microkernel_of(owner, *sorted(nest.source.args, key=lambda x: varies_with(x, product.column.axis)))
            packing = choose_tiling(owner, theirs, *extents, vectors)
            if theirs.kr == self.microkernel.kr and product.column.extent >= packing.lanes >= self.tiling.lanes:
                self.packing = packing
        # In the microkernel's steps.
        self.depth = math.prod(loop.extent for loop in product.depth)
        self.outer_rows = math.prod(loop.extent for loop in product.outer_rows)
        # Blocks are cut from the outermost loop of the sum.
        steps = product.depth[0].extent
        self.terms_a_step = self.depth // steps
        block_steps = ceil_div(steps, min(steps, ceil_div(self.depth, MAX_DEPTH)))
        self.blocks, self.block_depth = ceil_div(steps, block_steps), block_steps * self.terms_a_step
        self.packed_ahead = self._pack_ahead()
        self.packs = self.packed_ahead is None and self._packing_pays()
        self.panel = code.scratch(self.word, self.block_depth * self.tiling.panel_lanes) if self.packs else None

    def _rows_per_tile(self, vectors: int) -> int:
        return rows_per_tile(self.code.target, vectors, self.microkernel.temporaries)

    def _pack_ahead(self) -> Memory | None:
        product = self.product
        if not is_packable(product.right):
            return None
        in_panels, as_words = partial(self.packing.in_panels, depth=self.depth, dtype=self.word), self.operands.as_words
        loops = [*product.batch, *self.operands.terms, product.column]
        return self.code.memory(packed(product.right, loops, lambda values: in_panels(as_words(values))))

    def _packing_pays(self) -> bool:
        product, tiling = self.product, self.tiling
        right = product.right
        reads = self.outer_rows * ceil_div(product.row.extent, self._rows_per_tile(tiling.vectors))
        if right.op != "load" and all(each.buffer.value is not None for each in loads(right)):
            return reads > 1  # Quantised weights.
        if right.op != "load" or right.data.address.stride(product.column.axis) != 1 or self.microkernel.kr > 1:
            return True
        stays_near = self.depth * product.column.extent * self.word.itemsize <= self.code.target.l1_bytes
        return reads > 1 and (not stays_near or tiling.used_lanes < tiling.lanes)

    def _row_groups(self) -> int:
        """Rows go in groups small enough for `left` to stay in cache while the panels pass."""
        rows = self.outer_rows * self.product.row.extent
        step_bytes = DType(self.microkernel.left).nbytes(self.microkernel.kr)
        fitting = self.code.target.l2_bytes // 2 // (self.block_depth * step_bytes)
        return ceil_div(rows, max(fitting, ROWS_PER_PACKING if self.packs else 64))

    def emit(self) -> None:
        code, product, tiling = self.code, self.product, self.tiling
        batch = [loop.extent for loop in product.batch]
        groups = self._row_groups()
        units = math.prod(batch) * groups * tiling.panels
        # Shares are counted in slices of a unit's rows, so that a few large units still divide evenly.
        tiles = self.outer_rows * ceil_div(product.row.extent, self._rows_per_tile(tiling.vectors))
        slices = ceil_div(tiles, groups)
        start, end = code.share(units * slices, product_tasks(code, self.nest, self.dtype, self.microkernel.kr))
        with code.loop((end + (slices - 1)) / slices, start / slices) as unit:
            *counters, group, panel = unflatten(unit, [*batch, groups, tiling.panels])
            first, last = ((edge - unit * slices).at_least(0).at_most(slices) + group * slices for edge in (start, end))
            share = _Share(first, last, groups * slices, slices)
            for first_panel, count, vectors in tiling.panel_kinds():
                with code.when((panel >= first_panel) & (panel < first_panel + count)):
                    self._panel(
                        places_of(product.batch, counters), unit / (groups * tiling.panels), panel, vectors, share
                    )

    def _panel(self, places: Places, batch_number: Value, panel: Value, vectors: int, share: _Share) -> None:
        code, product, tiling = self.code, self.product, self.tiling
        columns = [lanes_from(tiling.vector_start(panel, n), tiling.used_lanes) for n in range(vectors)]
        width = vectors * tiling.lanes
        # Tiles differ by at most one row, so none is too short to keep the multipliers busy.
        per_row = ceil_div(product.row.extent, self._rows_per_tile(vectors))
        short, tall_count = divmod(product.row.extent, per_row)
        tiles = self.outer_rows * per_row
        first_tile, end_tile = share.first * tiles / share.total, share.end * tiles / share.total
        most_tiles = ceil_div(tiles * share.most, share.total)
        partials = code.scratch(self.dtype, most_tiles * (short + 1) * width) if self.blocks > 1 else None

        with code.loop(self.blocks) as block:
            top = block * self.block_depth
            depth = (self.depth - top).at_most(self.block_depth)
            if self.panel is not None:
                self._pack(self.panel, places, columns, top, depth)

            in_order = self._in_order(batch_number, panel, columns, top)

            def right(tile: Value, inner: Places, k: Value) -> list[Value]:
                if in_order is None:
                    return [self._right_vector(places | inner, column) for column in columns]
                if self.packed_ahead is not None and most_tiles <= MAX_PASSES_THAT_FETCH and self._is_large():
                    in_order.fetch_next(k, tile - first_tile, most_tiles)
                return in_order.row(k)

            with code.loop(end_tile, first_tile) as tile:
                *counters, step = unflatten(tile, [*(loop.extent for loop in product.outer_rows), per_row])
                first_row = step * short + step.at_most(tall_count)
                outer = places | places_of(product.outer_rows, counters)
                for height, applies in ((short + 1, step < tall_count), (short, step >= tall_count))[not tall_count :]:
                    with code.when(applies):
                        with code.when(block.equals(self.blocks - 1)):
                            self._prefetch_output(outer, first_row, height, columns)
                        sums = self._tile(outer, first_row, height, vectors, partial(right, tile), top, depth)
                        finish = partial(self._finish, outer, first_row, columns)
                        if partials is None:
                            finish(sums)
                        else:
                            self._carry(partials, (tile - first_tile) * ((short + 1) * width), block, sums, finish)

    def _in_order(self, batch: Value, panel: Value, columns: list[Place], top: Value) -> Panel | SharedPanel | None:
        """The block of the panel that starts at the row `top`, if the right operand is packed."""
        packing, lanes = self.packing, self.tiling.lanes
        if self.panel is not None:
            return Panel(self.panel, self.code.as_value(0, "int64"), self.block_depth, len(columns), lanes)
        if self.packed_ahead is None:
            return None

        def start(panel: Value, width: Operand) -> Value:
            before = batch * len(packing.vector_starts()) * packing.lanes + panel * packing.panel_lanes
            return before * self.depth + top * width

        if packing == self.tiling:
            return Panel(self.packed_ahead, start(panel, len(columns) * lanes), self.block_depth, len(columns), lanes)
        located, (last, _, last_vectors) = list[tuple[Value, Operand]](), packing.panel_kinds()[-1]
        for number, offset in (packing.locate(each.base, lanes) for each in columns if each.base is not None):
            width = (number < last).where(
                self.code.as_value(packing.panel_lanes, "int64"), last_vectors * packing.lanes
            )
            located.append((start(number, width) + offset, width))
        return SharedPanel(self.packed_ahead, located, lanes)

    def _is_large(self) -> bool:
        return self.depth * self.product.column.extent * self.word.itemsize > MIN_FETCHED_BYTES

    def _prefetch_output(self, places: Places, first_row: Value, height: int, columns: list[Place]) -> None:
        """A tile's lines arrive while it is summed."""
        product, output = self.product, self.nest.output
        if output.address.stride(product.column.axis) == 1 and output.buffer.nbytes > self.code.target.l2_bytes // 2:
            with self.code.loop(height) as row:
                span = lanes_from(columns[0].base, len(columns) * self.tiling.lanes)
                at = places | {product.row.axis: Place(first_row + row), product.column.axis: span}
                Emitter(self.code, at).prefetch(output, 0)

    def _right_vector(self, places: Places, column: Place) -> Value:
        at = places | {self.product.column.axis: column}
        return self.operands.right_words(at, self.tiling.used_lanes, self.tiling.lanes)

    def _each_depth(self, top: Value, depth: Value, step: Callable[[Places, Value], None]) -> None:
        """Call `step` in loops over one block of the sum, with the places and the term's number in the block."""
        first, *rest = self.product.depth
        rolled, windows = window_points(rest, MAX_UNROLLED_WINDOW)
        with self.code.loop(depth / self.terms_a_step) as number, serial(self.code, rolled) as inner:
            k, places = number, inner | {first.axis: Place(top / self.terms_a_step + number)}
            for loop in rolled:
                k = k * loop.extent + inner[loop.axis].base  # type: ignore[operator]
            for offset, window in enumerate(windows):
                step(places | window, k * len(windows) + offset)

    def _pack(self, panel: Memory, places: Places, columns: list[Place], top: Value, depth: Value) -> None:
        code, product, lanes = self.code, self.product, self.tiling.lanes
        width, (*outer, inner) = len(columns) * lanes, product.depth
        shortest_block = self.depth - (self.blocks - 1) * self.block_depth
        along_depth = product.right.op == "load" and product.right.data.address.stride(inner.axis) == 1
        if (
            not along_depth
            or self.microkernel.kr > 1
            or outer
            or shortest_block < lanes
            or self.tiling.used_lanes < lanes
        ):

            def copy(at: Places, k: Value) -> None:
                for n, column in enumerate(columns):
                    panel.store(k * width + n * lanes, self._right_vector(places | at, column))

            self._each_depth(top, depth, copy)
            return
        assert columns[0].base is not None
        with code.loop(len(columns)) as n, code.loop((depth + (lanes - 1)) / lanes) as step:
            k = (step * lanes).at_most(depth - lanes)
            first = Place((columns[0].base + n * lanes).at_most(product.column.extent - lanes))
            square = (
                places | {product.column.axis: first.shifted(lane), inner.axis: lanes_from(top + k, lanes)}
                for lane in range(lanes)
            )
            for lane, row in enumerate(transposed([Emitter(code, at).value(product.right) for at in square])):
                panel.store((k + lane) * width + n * lanes, row)

    def _tile(
        self,
        places: Places,
        first_row: Value,
        height: int,
        vectors: int,
        right: Callable[[Places, Value], list[Value]],
        top: Value,
        depth: Value,
    ) -> list[list[Value]]:
        code, product = self.code, self.product
        sums = [[code.register(self.dtype, self.tiling.lanes, 0) for _ in range(vectors)] for _ in range(height)]

        def step(inner: Places, k: Value) -> None:
            factors = right(inner, k)
            for n, registers in enumerate(sums):
                left = self.operands.left(places | inner | {product.row.axis: Place(first_row).shifted(n)})
                for factor, register in zip(factors, registers, strict=True):
                    register.set(self.operands.step(register.get(), left, factor))

        self._each_depth(top, depth, step)
        return [[register.get() for register in registers] for registers in sums]

    def _carry(
        self,
        partials: Memory,
        start: Value,
        block: Value,
        sums: list[list[Value]],
        finish: Callable[[list[list[Value]]], None],
    ) -> None:
        """Add this block to the earlier ones, and finish after the last."""
        lanes, vectors = self.tiling.lanes, len(sums[0])
        totals = []
        for n, value in enumerate(value for row in sums for value in row):
            totals.append((block > 0).where(add(partials.load(start + n * lanes, lanes), value), value))
            partials.store(start + n * lanes, totals[-1])
        with self.code.when(block.equals(self.blocks - 1)):
            finish([totals[at : at + vectors] for at in range(0, len(totals), vectors)])

    def _finish(self, places: Places, first_row: Value, columns: list[Place], sums: list[list[Value]]) -> None:
        code, product, lanes = self.code, self.product, self.tiling.lanes

        used = self.tiling.used_lanes

        def finish_row(row: Place, values: list[Value]) -> None:
            # As one wide vector, the registers' instructions are interleaved, and hide each other's latency.
            for run in self.tiling.adjacent_runs(len(columns)):
                joined = code.join([values[n].pick(range(used)) for n in run])
                at = {product.row.axis: row, product.column.axis: lanes_from(columns[run[0]].base, joined.lanes)}
                Emitter(code, places | at, joined).store(self.nest.output, self.nest.value)

        if len(columns) == 1 and used * 2 <= code.lanes(self.dtype):
            # Narrow rows share a vector.
            row_of, column_of = np.divmod(np.arange(len(sums) * used), used)
            at = {product.row.axis: Place(first_row, row_of), product.column.axis: Place(columns[0].base, column_of)}
            joined = code.join([values[0].pick(range(used)) for values in sums])
            Emitter(code, places | at, joined).store(self.nest.output, self.nest.value)
            return
        if cost_of(self.nest.value) * len(sums) * len(columns) <= MAX_UNROLLED_EPILOGUE:
            for n, values in enumerate(sums):
                finish_row(Place(first_row).shifted(n), values)
            return
        # A long epilogue is written once, and reads the tile back row by row.
        tile = code.scratch(self.dtype, len(sums) * len(columns) * lanes)
        for n, value in enumerate(value for row in sums for value in row):
            tile.store(n * lanes, value)
        with code.loop(len(sums)) as row:
            values = [tile.load((row * len(columns) + n) * lanes, lanes) for n in range(len(columns))]
            finish_row(Place(first_row + row), values)
