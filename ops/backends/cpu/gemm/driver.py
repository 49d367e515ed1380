"""The GEMM driver: shares the panels and tiles among threads, and sums each tile in registers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from opforge.dtypes import DType
from ops.backends.cpu.code import Memory, Value
from ops.backends.cpu.emitter import Place, Places
from ops.backends.cpu.gemm.epilogue import Epilogue
from ops.backends.cpu.gemm.microkernels import Step
from ops.backends.cpu.gemm.operands import Operands
from ops.backends.cpu.gemm.panels import Panel
from ops.backends.cpu.gemm.right_operand import RightOperand
from ops.backends.cpu.gemm.slivers import SliverPanel
from ops.backends.cpu.gemm.tiles import Tiling, choose_tiling, product_tasks, rows_per_tile
from ops.backends.cpu.maths.arithmetic import add
from ops.backends.cpu.schedules.loops import (
    ceil_div,
    lanes_from,
    places_of,
    strips,
    tile_height,
    unflatten,
)
from ops.ir.dimensions import Dim, is_static, least, maximum, most
from ops.ir.nests import Nest

# Longer sums are taken in blocks, which keeps a panel in cache and the rounding error low.
MAX_DEPTH = 1024
# Repacking a panel for each group of this many rows costs under 1%.
ROWS_PER_PACKING = 1024
# Waiting for weights from memory costs little if there are few of them, or if many tiles pass over each.
MIN_FETCHED_BYTES, MAX_PASSES_THAT_FETCH = 1 << 17, 64

# Adds one step to a tile's sums: with this instruction, at these places, and of this number in the block.
Take = Callable[[Step, Places, Value], None]


@dataclass(frozen=True)
class Share:
    """The slices from `first` up to `end`, of all the rows cut into `total`. It lies in one of `groups`."""

    first: Value
    end: Value
    total: Dim
    groups: Dim


@dataclass(frozen=True)
class Pass:
    """One tile's pass over `count` steps from `top`. It is this `number` of those `fetching` the next panel."""

    panel: Panel | SliverPanel | None
    top: Value
    count: Value
    number: Value
    fetching: Dim


class Driver:
    def __init__(self, nest: Nest, operands: Operands, vectors: int | None) -> None:
        self.code, self.nest, self.operands, self.product = operands.code, nest, operands, operands.product
        self.microkernel, self.dtype = operands.microkernel, operands.microkernel.accumulator
        self.tiling, self.block_steps = self._tiling(vectors), self._block_steps()
        self.blocks = maximum(ceil_div(operands.steps, self.block_steps), 1)
        self.outer_rows = math.prod(loop.extent for loop in self.product.outer_rows)
        self.tiles = self.outer_rows * self._tiles_a_row(self.tiling.vectors)
        self.right = RightOperand(operands, self.tiling, self.block_steps, self.tiles)

    def _tiling(self, vectors: int | None) -> Tiling:
        extents = self.product.row.extent, self.product.column.extent
        return choose_tiling(self.code.target, self.microkernel, *extents, vectors)

    def _block_steps(self) -> int:
        iterations = most(self.product.depth[0].extent)
        blocks = min(iterations, ceil_div(most(self.operands.steps), MAX_DEPTH))
        return ceil_div(iterations, blocks) * self.operands.steps_an_iteration

    def _height(self, vectors: int) -> int:
        """The most rows of a tile. That of a narrower panel has no fewer."""
        extent, target = self.product.row.extent, self.code.target
        tallest = [rows_per_tile(target, each, self.microkernel) for each in (vectors, self.tiling.vectors)]
        return tallest[0] if is_static(extent) else max(tile_height(extent, each) for each in tallest)

    def _tiles_a_row(self, vectors: int) -> Dim:
        return ceil_div(self.product.row.extent, self._height(vectors))

    def _rows_a_group(self) -> int:
        """Few enough for `left` to stay in cache while the panels pass."""
        step_bytes = DType(self.microkernel.left).nbytes(self.operands.kr)
        fitting = self.code.target.l2_bytes // 2 // (self.block_steps * step_bytes)
        return max(fitting, ROWS_PER_PACKING if self.right.panel else 64)

    def _tiles_a_group(self) -> int:
        """Of a symbolic number of rows."""
        return ceil_div(self._rows_a_group(), self._height(self.tiling.vectors))

    def _row_groups(self) -> Dim:
        if is_static(rows := self.outer_rows * self.product.row.extent):
            return ceil_div(rows, self._rows_a_group())
        return maximum(ceil_div(self.tiles, self._tiles_a_group()), 1)

    def emit(self) -> None:
        code, product, tiling = self.code, self.product, self.tiling
        batch = [loop.extent for loop in product.batch]
        groups = self._row_groups()
        units = math.prod(batch) * groups * tiling.panels
        # Shares are counted in slices of a unit's rows, so that a few large units still divide evenly.
        slices = maximum(ceil_div(self.tiles, groups), 1)
        start, end = code.share(units * slices, product_tasks(code, self.nest, self.dtype, self.microkernel.kr))
        with code.loop((end + (slices - 1)) / slices, start / slices) as unit:
            *counters, group, panel = unflatten(unit, [*batch, groups, tiling.panels])
            first, last = ((edge - unit * slices).at_least(0).at_most(slices) + group * slices for edge in (start, end))
            share = Share(first, last, groups * slices, groups)
            for first_panel, count, vectors in tiling.panel_kinds():
                with code.when((panel >= first_panel) & (panel < first_panel + count)):
                    self._panel(
                        places_of(product.batch, counters), unit / (groups * tiling.panels), panel, vectors, share
                    )

    def _panel(self, places: Places, batch: Value, panel: Value, vectors: int, share: Share) -> None:
        code, product, tiling = self.code, self.product, self.tiling
        columns = [lanes_from(tiling.vector_start(panel, n, vectors), tiling.used_lanes) for n in range(vectors)]
        per_row = self._tiles_a_row(vectors)
        tiles, row_size = self.outer_rows * per_row, vectors * tiling.lanes
        first_tile, end_tile = share.first * tiles / share.total, share.end * tiles / share.total
        passes = ceil_div(tiles, share.groups)
        tile_size = (
            product.row.extent // per_row + 1 if is_static(product.row.extent) else self._height(vectors)
        ) * row_size
        most_passes = passes if is_static(passes) else min(most(tiles), self._tiles_a_group())
        partials = code.scratch(self.dtype, most_passes * tile_size) if self.blocks != 1 else None
        has_few_passes = least(passes) <= MAX_PASSES_THAT_FETCH
        fetches = self.right.packed_ahead and has_few_passes and self.right.nbytes > MIN_FETCHED_BYTES
        with code.loop(self.blocks) as block:
            top = block * self.block_steps
            count = (self.operands.steps - top).at_most(self.block_steps)
            in_order = self.right.block(places, batch, panel, columns, top, count)
            with code.loop(end_tile, first_tile) as tile:
                *counters, number = unflatten(tile, [*(loop.extent for loop in product.outer_rows), per_row])
                outer = places | places_of(product.outer_rows, counters)
                work = Pass(in_order, top, count, tile - first_tile, maximum(passes, 1) if fetches else 0)
                for first_row, height in self._rows(number, per_row, vectors):
                    epilogue = Epilogue(code, self.nest, product, tiling, outer, first_row, height, columns)
                    with code.when(block.equals(self.blocks - 1)):
                        epilogue.prefetch()
                    if partials is None:
                        self._whole_tile(epilogue, work)
                        continue
                    start = work.number * tile_size
                    if not is_static(product.row.extent):  # A tile may be taken in parts.
                        start += (first_row - number * self._height(vectors)).at_least(0) * row_size
                    self._partial_tile(partials, start, block, epilogue, work)

    def _rows(self, number: Value, tiles: Dim, vectors: int) -> Iterator[tuple[Value, int]]:
        """A tile's first row and its height, for each version of its code.

        Of a static number of rows, tiles differ by at most one, so none is too short to keep the multipliers busy.
        """
        extent = self.product.row.extent
        if not isinstance(extent, int):
            yield from strips(number, self._height(vectors), extent)
            return
        short, tall = divmod(extent, int(tiles))
        first = number * short + number.at_most(tall)
        for height, applies in [(short + 1, number < tall), (short, number >= tall)][not tall :]:
            with self.code.when(applies):
                yield first, height

    def _whole_tile(self, tile: Epilogue, work: Pass) -> None:
        tile.from_registers(self._sums(tile, work))

    def _partial_tile(self, partials: Memory, start: Value, block: Value, tile: Epilogue, work: Pass) -> None:
        self._carry(partials, start, block, self._sums(tile, work), tile)

    def _each_step(self, tile: Epilogue, work: Pass, take: Take) -> None:
        self.operands.each_step(work.top, work.count, partial(take, self.microkernel.step))

    def _sums(self, tile: Epilogue, work: Pass) -> list[list[Value]]:
        code, operands, mr, lanes = self.code, self.operands, self.microkernel.mr, self.tiling.lanes
        # The last rows of an instruction that takes several may repeat one.
        groups = np.arange(ceil_div(tile.height, mr) * mr).clip(max=tile.height - 1).reshape(-1, mr)
        sums = [[code.register(self.dtype, mr * lanes, 0) for _ in tile.columns] for _ in groups]

        def take(step: Step, inner: Places, k: Value) -> None:
            at = tile.places | inner
            if work.panel and work.fetching:
                work.panel.fetch_next(k, work.number, work.fetching)
            factors = work.panel.row(k) if work.panel else [self.right.vector(at, column) for column in tile.columns]
            factors = [words.view(DType(self.microkernel.right).storage) for words in factors]
            for rows, registers in zip(groups, sums, strict=True):
                left = code.join(
                    [operands.left(at | {self.product.row.axis: Place(tile.first_row).shifted(n)}) for n in rows]
                )
                for factor, register in zip(factors, registers, strict=True):
                    register.set(step(register.get(), left, factor))

        self._each_step(tile, work, take)
        totals = [[register.get() for register in registers] for registers in sums]
        # Such an instruction holds its sums in square blocks.
        lanes_of = np.arange(mr * lanes).reshape(-1, mr, mr).swapaxes(0, 1).reshape(mr, lanes).tolist()
        return [[total.pick(lanes_of[n % mr]) for total in totals[n // mr]] for n in range(tile.height)]

    def _carry(self, partials: Memory, start: Value, block: Value, sums: list[list[Value]], tile: Epilogue) -> None:
        """Add this block to the earlier ones, and finish after the last."""
        lanes, vectors = self.tiling.lanes, len(sums[0])
        totals = []
        for n, value in enumerate(value for row in sums for value in row):
            totals.append((block > 0).where(add(partials.load(start + n * lanes, lanes), value), value))
            partials.store(start + n * lanes, totals[-1])
        with self.code.when(block.equals(self.blocks - 1)):
            tile.from_registers([totals[at : at + vectors] for at in range(0, len(totals), vectors)])
