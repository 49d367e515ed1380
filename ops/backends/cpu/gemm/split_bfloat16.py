"""float32 products on AMX. A float32 is the sum of three bfloat16 pieces, and six of their nine products matter.

The driver packs float32 panels as ever, so weights keep their size. Both operands are split into scratch space: a panel
once for each group of rows, and the group once for all panels.
"""

import itertools
from dataclasses import replace

import numpy as np

from opforge.plugin import Target
from ops.backends.cpu.code import Code, Memory, Value
from ops.backends.cpu.emitter import Emitter, Places
from ops.backends.cpu.gemm.amx import LEFT, RIGHT, SIDE, SUMS, AmxDriver
from ops.backends.cpu.gemm.driver import Driver, Pass
from ops.backends.cpu.gemm.epilogue import Epilogue
from ops.backends.cpu.gemm.microkernels import Microkernel, microkernel_for
from ops.backends.cpu.schedules.loops import ceil_div, lanes_from, places_of, strip_start, unflatten
from ops.ir.expressions import varies_with

HIGH, MIDDLE, LOW = PIECES = range(3)
# The pieces of the left and of the right. The small products are all summed first, so that none is rounded to the last
# place of a large sum. Each shares an operand with the one before.
SWEEPS = (((LOW, HIGH), (MIDDLE, HIGH), (MIDDLE, MIDDLE), (HIGH, MIDDLE), (HIGH, LOW)), ((HIGH, HIGH),))
# The terms of one instruction. A word holds a term of the first half, and the same term of the second.
CHUNK = 2 * SIDE
# Pieces of such sizes, and of 0, are multiples of 2**-63. So no product or sum is denormal, and none overflows.
SMALLEST, LARGEST = 2.0**-40, 2.0**48
# Splitting a panel takes about as long as one tile's pass over it.
MIN_ROWS_A_GROUP = 64
# Of a register tile of float32. With two vectors, these keep the multipliers busy.
FLOAT32_ROWS = 4


def split_microkernel(target: Target) -> Microkernel | None:
    found = microkernel_for(target, "bfloat16", "bfloat16")
    return found if found and found.tile_product else None


def can_split(values: np.ndarray) -> bool:
    sizes = np.abs(values)
    return bool((((sizes >= SMALLEST) & (sizes <= LARGEST)) | (sizes == 0)).all())


class _Splitter:
    """Splits vectors, and remembers the lanes that have met a value which `can_split` refuses."""

    def __init__(self, code: Code) -> None:
        self.least, self.most = code.register("uint32", SIDE, 2**32 - 1), code.register("uint32", SIDE, 0)

    def _pieces(self, x: Value) -> list[Value]:
        """In the high halves of words."""
        size = x.view("uint32") & 0x7FFFFFFF
        self.least.set(self.least.get().llvm("umin", size - 1))  # 0 wraps to the top.
        self.most.set(self.most.get().llvm("umax", size))
        pieces = []
        for _ in (HIGH, MIDDLE):
            pieces.append((x.view("uint32") + 0x8000) & 0xFFFF0000)
            x = x - pieces[-1].view("float32")
        return [*pieces, x.view("uint32")]

    def store(self, first: Value, second: Value, memory: Memory, address: Value, pitch: int) -> None:
        for piece, low, high in zip(PIECES, self._pieces(first), self._pieces(second), strict=True):
            memory.store(address + piece * pitch, low >> 16 | high)

    def refused(self) -> Value:
        smallest, largest = np.array([SMALLEST, LARGEST], "float32").view("uint32").tolist()
        return ((self.least.get() < smallest - 1) | (self.most.get() > largest)).cast("int32")


class SplitDriver(AmxDriver):
    """For static sizes, and one loop of rows.

    Where a row or a column has a value that cannot be split, its sums are float32's own. That is decided for each sum,
    since tiles overlap, and those that threads write twice must agree.
    """

    def _block_steps(self) -> int:
        return Driver._block_steps(self)

    def _rows_a_group(self) -> int:
        row_bytes = len(PIECES) * 2 * int(self.operands.steps)
        return max(self.code.target.l2_bytes // 2 // row_bytes, MIN_ROWS_A_GROUP)

    def _tile_product(self) -> tuple[Microkernel, int]:
        microkernel = split_microkernel(self.code.target)
        assert microkernel
        return microkernel, SIDE

    def emit(self) -> None:
        code, height, chunks = self.code, self._height(0), ceil_div(self.block_steps, CHUNK)
        # Each block of each tile of a group has a slot, and a tag that says whose pieces are in it.
        self.slots = ceil_div(self.tiles, self._row_groups()) * self.blocks
        self.slot_size, self.tags = chunks * len(PIECES) * height * SIDE, code.scratch("int64", self.slots)
        self.left_pieces = code.scratch("uint32", self.slots * self.slot_size)
        self.right_pieces = code.scratch("uint32", chunks * len(PIECES) * self.tiling.panel_lanes * SIDE)
        self.refused_rows = code.scratch("int32", self.slots * CHUNK)
        self.refused_columns = code.scratch("int32", self.tiling.panel_lanes)
        self.terms = code.scratch("float32", self.block_steps + CHUNK)
        self.sums = code.scratch("float32", height * self.tiling.panel_lanes)
        with code.loop(self.slots) as slot:
            self.tags.store(slot, code.as_value(-1, "int64"))
            self.refused_rows.store(slot * CHUNK, code.as_value(0, "int32").spread(CHUNK))
        super().emit()

    def _whole_tile(self, tile: Epilogue, work: Pass) -> None:
        self._sum_block(tile, work)
        tile.from_memory(self.sums)

    def _partial_tile(self, partials: Memory, start: Value, block: Value, tile: Epilogue, work: Pass) -> None:
        self._sum_block(tile, work)
        with self.code.loop(tile.height * len(tile.columns)) as n:
            value = self.sums.load(n * SIDE, SIDE)
            total = (block > 0).where(partials.load(start + n * SIDE, SIDE) + value, value)
            partials.store(start + n * SIDE, total)
            self.sums.store(n * SIDE, total)
        with self.code.when(block.equals(self.blocks - 1)):
            tile.from_memory(self.sums)

    def _sum_block(self, tile: Epilogue, work: Pass) -> None:
        code, chunks = self.code, (work.count + (CHUNK - 1)) / CHUNK
        tag = (tile.first_row + (self.height - 1)) / self.height * self.blocks + work.top / self.block_steps
        slot, step = tag % self.slots, self.tiles * self.blocks
        for loop in (loop for loop in self.product.batch if varies_with(self.product.left, loop.axis)):
            tag, step = tag + tile.places[loop.axis].base * step, step * loop.extent  # type: ignore[operator]
        with code.when(work.number.equals(0)):
            self._split_panel(tile, work, chunks)
        with code.when(~self.tags.load(slot).equals(tag)):
            self.tags.store(slot, tag)
            self._split_rows(tile, work, chunks, slot)
        self._multiply(len(tile.columns), work, chunks, slot)
        refused = self.refused_rows.load(slot * CHUNK, CHUNK), self.refused_columns.load(0, len(tile.columns) * SIDE)
        with code.when((refused[0] > 0).any() | (refused[1] > 0).any()):
            self._redo_in_float32(tile, work, slot)

    def _term(self, k: Value) -> Places:
        return places_of(self.product.depth, unflatten(k, [loop.extent for loop in self.product.depth]))

    def _split_panel(self, tile: Epilogue, work: Pass, chunks: Value) -> None:
        code, pitch = self.code, len(tile.columns) * SIDE * SIDE
        has_tail = self.block_steps % CHUNK or self.operands.steps % CHUNK

        def row(k: Value) -> list[Value]:
            last = k.at_most(work.count - 1) if has_tail else k
            at = tile.places | self._term(work.top + last)
            values = work.panel.row(last) if work.panel else [self.right.vector(at, each) for each in tile.columns]
            return [(k < work.count).where(value, 0) for value in values] if has_tail else values

        splitters = [_Splitter(code) for _ in tile.columns]
        with code.loop(chunks) as chunk, code.loop(SIDE, is_rolled=True) as word:
            halves, start = (row(chunk * CHUNK + word + at) for at in (0, SIDE)), chunk * (len(PIECES) * pitch)
            for n, (splitter, first, second) in enumerate(zip(splitters, *halves, strict=True)):
                splitter.store(first, second, self.right_pieces, start + (word + n * SIDE) * SIDE, pitch)
        self.refused_columns.store(0, code.join([splitter.refused() for splitter in splitters]))

    def _split_rows(self, tile: Epilogue, work: Pass, chunks: Value, slot: Value) -> None:
        """A row's terms are first laid end to end, as the runs of a convolution's window may be of any length."""
        code, (*outer, inner), pitch = self.code, self.product.depth, self.height * SIDE
        length = code.as_value(inner.extent, "int64") if outer else work.count
        width = min(SIDE, int(inner.extent), int(self.operands.steps - 1) % self.block_steps + 1)
        self.terms.store(work.count, code.as_value(0, "float32").spread(CHUNK))
        with code.loop(self.height) as row:
            at = tile.places | places_of([self.product.row], [tile.first_row + row])
            with code.loop(work.count / length) as run, code.loop((length + (width - 1)) / width) as number:
                first, offset = self._term(work.top + run * length), (number * width).at_most(length - width)
                terms = first | {inner.axis: lanes_from(offset if outer else work.top + offset, width)}
                self.terms.store(
                    run * length + offset, Emitter(code, at | terms).value(self.product.left).spread(width)
                )
            splitter, start = _Splitter(code), slot * self.slot_size + row * SIDE
            with code.loop(chunks, is_rolled=True) as chunk:
                low, high = (self.terms.load(chunk * CHUNK + half, SIDE) for half in (0, SIDE))
                splitter.store(low, high, self.left_pieces, start + chunk * (len(PIECES) * pitch), pitch)
            self.refused_rows.store(slot * CHUNK + row, (splitter.refused() > 0).any().cast("int32"))

    def _multiply(self, vectors: int, work: Pass, chunks: Value, slot: Value) -> None:
        unit, blocks = self.unit, list(np.ndindex(len(self.halves), vectors))
        for half, vector in blocks:
            unit.zero(SUMS[half][vector])
        for sweep in SWEEPS:
            with self.code.loop(chunks, is_rolled=True) as chunk:
                if work.panel and work.fetching and len(sweep) > 1:
                    work.panel.fetch_next(chunk * CHUNK, work.number, work.fetching, CHUNK)
                held = dict[int, int]()
                for (ours, theirs), (half, vector) in itertools.product(sweep, blocks):
                    if held.get(LEFT[half]) != ours:
                        row = (chunk * len(PIECES) + ours) * self.height + half * SIDE
                        unit.load(LEFT[half], self.left_pieces, slot * self.slot_size + row * SIDE, SIDE)
                    if held.get(RIGHT[vector]) != theirs:
                        square = (chunk * len(PIECES) + theirs) * vectors + vector
                        unit.load(RIGHT[vector], self.right_pieces, square * (SIDE * SIDE), SIDE)
                    held |= {LEFT[half]: ours, RIGHT[vector]: theirs}
                    unit.multiply(SUMS[half][vector], LEFT[half], RIGHT[vector])
        for half, vector in blocks:
            unit.store(SUMS[half][vector], self.sums, (half * vectors * SIDE + vector) * SIDE, vectors * SIDE)

    def _redo_in_float32(self, tile: Epilogue, work: Pass, slot: Value) -> None:
        code, vectors, height = self.code, len(tile.columns), min(self.height, FLOAT32_ROWS)
        with code.loop(ceil_div(self.height, height), is_rolled=True) as number:
            first = strip_start(number, height, self.height)
            rows = self.refused_rows.load(slot * CHUNK + first, height)
            columns = [self.refused_columns.load(n * SIDE, SIDE) for n in range(vectors)]
            with code.when((rows > 0).any() | (code.join(columns) > 0).any()):
                part = replace(tile, first_row=tile.first_row + first, height=height)
                for row, sums in enumerate(self._sums(part, replace(work, fetching=0))):
                    for n, value in enumerate(sums):
                        at, is_refused = ((first + row) * vectors + n) * SIDE, (rows.pick([row]) | columns[n]) > 0
                        self.sums.store(at, is_refused.where(value, self.sums.load(at, SIDE)))
