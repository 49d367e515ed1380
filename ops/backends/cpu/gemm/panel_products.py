"""Products with `ops.library.panel_weights`. One row reads each weight once, at the speed of memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from opforge.graph import Tensor
from ops.backends.cpu.code import Code, Register, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.block_rounding import RoundedBlocks, round_blocks
from ops.backends.cpu.gemm.epilogue import Epilogue
from ops.backends.cpu.gemm.microkernels import NARROW_STEPS, block_microkernel
from ops.backends.cpu.gemm.products import Product
from ops.backends.cpu.gemm.tiles import MAX_ROWS, Tiling
from ops.backends.cpu.maths.conversions import from_storage
from ops.backends.cpu.schedules.loops import ceil_div, lanes_from, places_of, strips, unflatten, unrolled, versions
from ops.ir.dimensions import at_most, maximum, most
from ops.ir.expressions import loads
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest
from ops.library.panel_weights import PANEL_COLUMNS, terms_a_word

# Far enough to cover the wait for memory.
PREFETCH_BYTES = 4096
# Weights that outweigh handing a task to another thread, when they come from memory.
WEIGHTS_A_TASK = 1 << 16
# Float sums are taken in runs of this many terms, which keeps the rounding error low.
MAX_DEPTH = 1024
# So many rows pay for making floats of a panel once.
MIN_ROWS_TO_UNPACK = 16


@dataclass(frozen=True)
class Layout:
    bits: int
    block_size: int
    zero_point: int
    rounds: int
    # The weights, then the scales and the zero points if there are any.
    tables: Sequence[Tensor]


def panel_product(codes: list[Code], nest: Nest) -> None:
    assert nest.source is not None
    left, *others = nest.source.args
    numbers = [each.data.offset if each.op == "index" else each.data for each in others[:4]]
    layout = Layout(*numbers, tables=[loads(each)[0].buffer for each in others[4:]])  # type: ignore[misc]
    *outer, column = nest.loops
    *outer, row = outer or [Loop(Axis(1), 1)]
    product = Product(left, others[4], [], outer, row, column, nest.reduce_loops or [Loop(Axis(1), 1)])
    if not layout.rounds:
        rows = math.prod(loop.extent for loop in (*outer, row))
        direct = _Bfloat16 if layout.tables[0].dtype == "uint16" else _Floats
        gains = at_most(MIN_ROWS_TO_UNPACK, rows) if layout.tables[0].dtype in ("float16", "uint32") else 0
        for unpacks in versions(codes[-1], gains):
            (_Unpacked if unpacks else direct)(codes[-1], nest, product, layout).emit()
        return
    zero_point = 1 if len(layout.tables) > 2 else layout.zero_point - _shift(codes[-1], layout)
    blocks = round_blocks(codes[-1], product, layout.block_size, -zero_point, interleaves=layout.bits == 4)
    codes.append(Code(codes[-1].target, plain=False))
    _Integers(codes[-1], nest, product, layout, blocks).emit()


def _shift(code: Code, layout: Layout) -> int:
    """An instruction for signed weights takes those of 8 bits less this."""
    return 128 * (layout.bits == 8 and block_microkernel(code.target, 8).right == "int8")


@dataclass(frozen=True)
class _Tile:
    """`row` counts all rows, and `places` has those of the outer ones. `lane` is its first column in the panel."""

    places: Places
    first_row: Value
    row: Value
    height: int
    panel: Value
    lane: Value
    vectors: int


class _Driver:
    """Shares the panels among threads. A subclass sums a tile."""

    left_bytes = 4

    def __init__(self, code: Code, nest: Nest, product: Product, layout: Layout) -> None:
        self.code, self.nest, self.product, self.layout = code, nest, product, layout
        self.lanes, self.depth = code.lanes("float32"), int(nest.depth)
        self.terms, self.blocks = terms_a_word(layout.bits), self.depth // layout.block_size
        self.weights, *self.parameters = layout.tables

    def tallest(self, vectors: int) -> int:
        raise NotImplementedError

    def sums(self, tile: _Tile) -> list[list[Value]]:
        raise NotImplementedError

    def begin(self, panel: Value) -> None:
        """Before its tiles."""

    def emit(self) -> None:
        code, product = self.code, self.product
        outer, rows = [loop.extent for loop in product.outer_rows], product.row.extent
        height, panels = max(min(self.tallest(2), most(rows)), 1), product.column.extent // PANEL_COLUMNS
        tiles = math.prod(outer) * ceil_div(rows, height)
        # The rows of a group stay in the cache while the panels pass.
        group = max(code.target.l2_bytes // 2 // (self.depth * self.left_bytes * height), 8)
        groups = maximum(ceil_div(tiles, group), 1)
        start, end = code.share(panels * groups, panels * PANEL_COLUMNS * self.depth * tiles // WEIGHTS_A_TASK)
        with code.loop(end, start) as unit:
            number, panel = unflatten(unit, [groups, panels])
            self.begin(panel)
            with code.loop((number + 1) * tiles / groups, number * tiles / groups) as tile:
                *counters, step = unflatten(tile, [*outer, ceil_div(rows, height)])
                before = tile / maximum(ceil_div(rows, height), 1) * rows
                for first_row, count in strips(step, height, rows, height // 2):
                    self._rows(places_of(product.outer_rows, counters), first_row, before + first_row, count, panel)

    def _rows(self, places: Places, first_row: Value, row: Value, height: int, panel: Value) -> None:
        code, in_panel = self.code, PANEL_COLUMNS // self.lanes
        vectors = next(n for n in (8, 4, 2) if n <= in_panel and (self.tallest(n) >= height or n == 2))
        with code.loop(in_panel // vectors) as part:
            tile = _Tile(places, first_row, row, height, panel, part * (vectors * self.lanes), vectors)
            first = panel * PANEL_COLUMNS + tile.lane
            columns = [lanes_from(first + n * self.lanes, self.lanes) for n in range(vectors)]
            tiling = Tiling(self.product.column.extent, self.lanes, vectors)
            epilogue = Epilogue(code, self.nest, self.product, tiling, places, first_row, height, columns)
            epilogue.prefetch()
            epilogue.from_registers(self.sums(tile))

    def vectors_of(self, table: Tensor, tile: _Tile, number: Value, fetch_bytes: int = 0) -> list[Value]:
        """One row of the tile's panel of a table."""
        memory, rows = self.code.memory(table), table.size // self.product.column.extent
        address = (tile.panel * rows + number) * PANEL_COLUMNS + tile.lane
        if fetch_bytes:
            memory.prefetch(address + fetch_bytes // memory.dtype.itemsize, tile.vectors * self.lanes)
        return [memory.load(address + n * self.lanes, self.lanes) for n in range(tile.vectors)]

    def floats_of(self, table: Tensor, tile: _Tile, number: Value, fetch_bytes: int = 0) -> list[Value]:
        dtype = "bfloat16" if table.dtype == "uint16" else table.dtype
        return [from_storage(each, dtype).cast("float32") for each in self.vectors_of(table, tile, number, fetch_bytes)]

    def block_parameters(self, tile: _Tile, block: Value) -> list[list[Value]]:
        return [self.floats_of(each, tile, block, PREFETCH_BYTES // 4) for each in self.parameters]

    def registers(self, tile: _Tile, dtype: str) -> list[list[Register]]:
        return [[self.code.register(dtype, self.lanes, 0) for _ in range(tile.vectors)] for _ in range(tile.height)]


class _Floats(_Driver):
    def tallest(self, vectors: int) -> int:
        beside = vectors * (1 + bool(self.parameters) + len(self.parameters)) + 2
        return min((self.code.target.vector_registers - beside) // vectors, MAX_ROWS)

    def sums(self, tile: _Tile) -> list[list[Value]]:
        code, run = self.code, max(MAX_DEPTH // self.layout.block_size, 1)
        if self.blocks <= 2 * run:
            return self._sums_of(tile, code.as_value(0, "int64"), code.as_value(self.blocks, "int64"))
        totals = self.registers(tile, "float32")
        with code.loop(ceil_div(self.blocks, run)) as number:
            sums = self._sums_of(tile, number * run, (number * run + run).at_most(self.blocks))
            for registers, values in zip(totals, sums, strict=True):
                for register, value in zip(registers, values, strict=True):
                    register.set(register.get() + value)
        return _contents(totals)

    def _sums_of(self, tile: _Tile, first_block: Value, end_block: Value) -> list[list[Value]]:
        totals = self.registers(tile, "float32")
        for term, weights in self.terms_of(tile, first_block, end_block):
            for n, registers in enumerate(totals):
                left = self._left(tile, n, term)
                for register, weight in zip(registers, weights, strict=True):
                    register.set(left.fma(weight, register.get()))
        return _contents(totals)

    def terms_of(self, tile: _Tile, first_block: Value, end_block: Value) -> Iterator[tuple[Place, list[Value]]]:
        """Each with the tile's weights for it, inside the loops over these blocks."""
        code, layout = self.code, self.layout
        with code.loop(end_block, first_block) as block:
            if not layout.bits:
                yield Place(block), self.floats_of(self.weights, tile, block, PREFETCH_BYTES)
                return
            scales, zeros, *_ = (*self.block_parameters(tile, block), [layout.zero_point] * tile.vectors)
            with code.loop(words := layout.block_size // self.terms) as number:
                packed = self.vectors_of(self.weights, tile, word := block * words + number, PREFETCH_BYTES)
                for n in range(self.terms):
                    integers = ((each >> n * layout.bits & 2**layout.bits - 1).view("int32") for each in packed)
                    parts = zip(integers, zeros, scales, strict=True)
                    yield (
                        Place(word * self.terms).shifted(n),
                        [(x.cast("float32") - zero) * scale for x, zero, scale in parts],
                    )

    def _left(self, tile: _Tile, row: int, term: Place) -> Value:
        product = self.product
        at = tile.places | {product.row.axis: Place(tile.first_row).shifted(row), product.depth[0].axis: term}
        return Emitter(self.code, at).value(product.left)


class _Bfloat16(_Floats):
    """One instruction makes floats of a vector's even columns, and one of its odd ones. The sums are sorted last."""

    def terms_of(self, tile: _Tile, first_block: Value, end_block: Value) -> Iterator[tuple[Place, list[Value]]]:
        memory, width = self.code.memory(self.weights), 2 * self.lanes
        first = tile.panel * (self.depth * PANEL_COLUMNS) + tile.lane
        for term in unrolled(self.code, end_block, first_block):
            address = first + term * PANEL_COLUMNS
            memory.prefetch(address + PREFETCH_BYTES // 2, tile.vectors * self.lanes)
            pairs = [memory.load(address + n * width, width).view("uint32") for n in range(tile.vectors // 2)]
            yield Place(term), [half.view("float32") for each in pairs for half in (each << 16, each & 0xFFFF0000)]

    def sums(self, tile: _Tile) -> list[list[Value]]:
        halves = np.arange(2 * self.lanes).reshape(2, -1).T.reshape(2, -1).tolist()
        return [
            [self.code.shuffle(row[n : n + 2], half) for n in range(0, tile.vectors, 2) for half in halves]
            for row in super().sums(tile)
        ]


class _Unpacked(_Floats):
    """A panel's floats lie in scratch space, in strips of two vectors."""

    def __init__(self, code: Code, nest: Nest, product: Product, layout: Layout) -> None:
        super().__init__(code, nest, product, layout)
        self.floats = code.scratch("float32", self.depth * PANEL_COLUMNS)

    def tallest(self, vectors: int) -> int:
        return min((self.code.target.vector_registers - 4) // 2, MAX_ROWS) * (vectors == 2)

    def begin(self, panel: Value) -> None:
        first, end = (self.code.as_value(each, "int64") for each in (0, self.blocks))
        with self.code.loop(PANEL_COLUMNS // (2 * self.lanes)) as part:
            strip = _Tile({}, first, first, 0, panel, part * (2 * self.lanes), 2)
            for term, weights in super().terms_of(strip, first, end):
                self.floats.store(self._place(strip, term), self.code.join(weights))

    def terms_of(self, tile: _Tile, first_block: Value, end_block: Value) -> Iterator[tuple[Place, list[Value]]]:
        size = self.layout.block_size
        for term in map(Place, unrolled(self.code, end_block * size, first_block * size)):
            yield term, [self.floats.load(self._place(tile, term) + n * self.lanes, self.lanes) for n in range(2)]

    def _place(self, tile: _Tile, term: Place) -> Value:
        assert term.base is not None
        return tile.lane * self.depth + (term.base + int(term.offsets[0])) * (2 * self.lanes)


class _Integers(_Driver):
    """Each block's sum is exact. It is scaled, and added to a float total."""

    left_bytes = 1

    def __init__(self, code: Code, nest: Nest, product: Product, layout: Layout, blocks: RoundedBlocks) -> None:
        super().__init__(code, nest, product, layout)
        self.microkernel = block_microkernel(code.target, layout.bits)
        self.left, self.steps, self.left_sums = map(code.memory, (blocks.integers, blocks.scales, blocks.sums))
        self.shift = _shift(code, layout)

    def tallest(self, vectors: int) -> int:
        """With few registers, the float totals wait on the stack."""
        registers = self.code.target.vector_registers
        spare = registers - 2 * vectors - 2 - self.microkernel.temporaries
        return min(spare // (vectors * (1 + (registers > 16))), MAX_ROWS)

    def sums(self, tile: _Tile) -> list[list[Value]]:
        code, layout, totals = self.code, self.layout, self.registers(tile, "float32")
        words = layout.block_size // self.terms
        group = min(words, NARROW_STEPS * 4 // self.terms)
        with code.loop(self.blocks) as block:
            sums = self.registers(tile, "int32")
            with code.loop(words // group) as number:
                self._take_words(tile, block * words + number * group, group, sums)
            scales, zeros, *_ = (*self.block_parameters(tile, block), None)
            for row, (own, registers) in enumerate(zip(sums, totals, strict=True)):
                place = (tile.row + row) * self.blocks + block
                step, left_sum = self.steps.load(place), self.left_sums.load(place)
                for n, register in enumerate(registers):
                    # All of these are whole numbers that a float holds.
                    exact = own[n].get().cast("float32")
                    exact = (zeros[n] - self.shift).fma(left_sum, exact) if zeros else exact + left_sum
                    register.set(exact.fma(scales[n] * step, register.get()))
        return _contents(totals)

    def _take_words(self, tile: _Tile, first: Value, count: int, sums: list[list[Register]]) -> None:
        code, pair_sum = self.code, self.microkernel.pair_sum
        running = [[code.register("int16", 2 * self.lanes, 0) for _ in row] for row in sums] if pair_sum else sums
        # Written out, the words of several rows would all be unpacked at once, and spilled.
        with code.loop(count, is_rolled=tile.height > 1) as n:
            self._take_word(tile, first + n, running)
        for total, pairs in zip(chain(*sums), chain(*running), strict=True) if pair_sum else ():
            ones = code.as_value(1, "int16").spread(2 * self.lanes)
            total.set(total.get() + code.intrinsic(pair_sum, "int32", self.lanes, pairs.get(), ones))

    def _take_word(self, tile: _Tile, word: Value, sums: list[list[Register]]) -> None:
        packed = self.vectors_of(self.weights, tile, word, PREFETCH_BYTES)
        for half in range(self.terms // 4):
            if self.layout.bits == 4:
                right = [(each >> 4 if half else each) & 0x0F0F0F0F for each in packed]
            else:
                right = [each ^ 0x80808080 if self.shift else each for each in packed]
            for n, registers in enumerate(sums):
                left = self.left.load((tile.row + n) * self.depth + word * self.terms + 4 * half, 4)
                for register, each in zip(registers, right, strict=True):
                    register.set(self.microkernel.step(register.get(), left, each.view(self.microkernel.right_storage)))


def _contents(registers: list[list[Register]]) -> list[list[Value]]:
    return [[register.get() for register in row] for row in registers]
