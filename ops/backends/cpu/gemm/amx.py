"""The driver's tiles on Intel's matrix unit: up to 32 rows by 32 columns, from the panels that VNNI reads."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from opforge.dtypes import DType
from ops.backends.cpu.code import Code, Memory, Value
from ops.backends.cpu.emitter import Emitter, Place
from ops.backends.cpu.gemm.driver import Driver, Pass
from ops.backends.cpu.gemm.epilogue import Epilogue
from ops.backends.cpu.gemm.microkernels import Microkernel
from ops.backends.cpu.gemm.operands import Operands
from ops.backends.cpu.gemm.panels import Panel
from ops.backends.cpu.gemm.tiles import Tiling
from ops.backends.cpu.schedules.loops import ceil_div, serial, strips, tile_height
from ops.ir.dimensions import Dim, is_static, most

# A tile register has this many rows, of as many words.
SIDE = 16
# The registers of the sums, by their row and column, and of the two operands.
SUMS, LEFT, RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
# With fewer rows or steps, vectors are as quick.
MIN_ROWS, MIN_STEPS = 6, 4
# Where a run has too few rows for a tile, vectors take this many at a time.
VECTOR_ROWS = 8


def steps_a_load(operands: Operands) -> int:
    """How many of the microkernel's steps a tile register holds, or 0 if the product does not suit the unit."""
    product, terms, left = operands.product, operands.terms[-1], operands.product.left
    if not operands.microkernel.tile_product or left.op != "load" or not left.data.address.is_affine:
        return 0
    if left.data.address.stride(terms.axis) != 1 or terms.extent % operands.kr:
        return 0
    if not is_static(product.column.extent, terms.extent, left.data.address.stride(product.row.axis)):
        return 0
    if most(product.row.extent) < MIN_ROWS or product.column.extent < SIDE:
        return 0
    return max((n for n in range(MIN_STEPS, SIDE + 1) if product.depth[-1].extent % n == 0), default=0)


class TileUnit:
    """`shapes` has the rows and the words of each register. Strides count elements."""

    def __init__(self, code: Code, microkernel: Microkernel, shapes: dict[int, tuple[int, int]]) -> None:
        self.code, self.microkernel, self.shapes = code, microkernel, shapes

    def _call(self, name: str, *operands: Any) -> None:
        arguments = (tirx.const(each, "uint8") if isinstance(each, int) else each for each in operands)
        self.code.statements.append(tirx.Evaluate(tirx.call_llvm_intrin("", f"llvm.x86.{name}", *arguments)))

    def configure(self) -> None:
        """Palette 1. Each thread has a configuration of its own, and another library may have changed it."""
        config = [1, *[0] * 63]
        for register, (rows, words) in self.shapes.items():
            config[16 + 2 * register], config[48 + register] = 4 * words, rows
        memory = self.code.scratch("uint8", len(config))
        memory.store(0, self.code.vector(config, "uint8"))
        self._call("ldtilecfg", memory.address_of(0))

    def release(self) -> None:
        self._call("tilerelease")

    def zero(self, register: int) -> None:
        self._call("tilezero", register)

    def load(self, register: int, memory: Memory, address: Value, stride: int) -> None:
        self._call(
            "tileloadd64", register, memory.address_of(address), tirx.const(memory.dtype.nbytes(stride), "int64")
        )

    def store(self, register: int, memory: Memory, address: int, stride: int) -> None:
        self._call(
            "tilestored64", register, memory.address_of(address), tirx.const(memory.dtype.nbytes(stride), "int64")
        )

    def multiply(self, sums: int, left: int, right: int) -> None:
        self._call(self.microkernel.tile_product, sums, left, right)


class EmulatedTileUnit(TileUnit):
    """Its registers are scratch space. Its products follow Intel's pseudocode."""

    def configure(self) -> None:
        self.registers = {register: self.code.scratch("int32", SIDE * SIDE) for register in self.shapes}

    def release(self) -> None:
        pass

    def zero(self, register: int) -> None:
        with self.code.loop(SIDE) as row:
            self.registers[register].store(row * SIDE, self.code.as_value(0, "int32").spread(SIDE))

    def load(self, register: int, memory: Memory, address: Value, stride: int) -> None:
        rows, words = self.shapes[register]
        with self.code.loop(rows) as row:
            values = memory.load(address + row * stride, 4 * words // memory.dtype.itemsize)
            self.registers[register].store(row * SIDE, values.view("int32"))

    def store(self, register: int, memory: Memory, address: int, stride: int) -> None:
        rows, words = self.shapes[register]
        with self.code.loop(rows) as row:
            memory.store(row * stride + address, self.registers[register].load(row * SIDE, words).view(memory.dtype))

    def multiply(self, sums: int, left: int, right: int) -> None:
        (rows, steps), kernel = self.shapes[left], self.microkernel
        assert (self.shapes[sums], self.shapes[right]) == ((rows, SIDE), (steps, SIDE))
        if kernel.accumulator.is_float:
            self._multiply_bfloat16(self.registers[sums], self.registers[left], self.registers[right], rows, steps)
            return
        with self.code.loop(rows) as row, self.code.loop(steps) as k:
            total = self.registers[sums].load(row * SIDE, SIDE).view(kernel.accumulator)
            ours = self.registers[left].load(row * SIDE + k).view(DType(kernel.left).storage)
            theirs = self.registers[right].load(k * SIDE, SIDE).view(DType(kernel.right).storage)
            self.registers[sums].store(row * SIDE, kernel.step(total, ours, theirs).view("int32"))

    def _multiply_bfloat16(self, sums: Memory, left: Memory, right: Memory, rows: int, steps: int) -> None:
        """Even and odd terms are summed apart, and then join the sums. Every denormal, read or written, is 0."""
        with self.code.loop(rows, is_rolled=True) as row:
            pairs = self.code.register("float32", 2 * SIDE, 0)
            with self.code.loop(steps, is_rolled=True) as k:
                words = left.load(row * SIDE + k).spread(SIDE), right.load(k * SIDE, SIDE)
                ours, theirs = (_flushed(self.code.join([each << 16, each & -(1 << 16)])) for each in words)
                pairs.set(_flushed(ours.fma(theirs, pairs.get())))
            even, odd = (pairs.get().pick(range(at, at + SIDE)) for at in (0, SIDE))
            total = _flushed(sums.load(row * SIDE, SIDE)) + _flushed(even + odd)
            sums.store(row * SIDE, _flushed(total).view("int32"))


def _flushed(x: Value) -> Value:
    """A float32, or its bits, as AMX takes it."""
    bits = x.view("uint32")
    return (bits & 0x7F800000).equals(0).where(bits & 0x80000000, bits).view("float32")


class AmxDriver(Driver):
    """All tiles have one height, since configuring the unit is slow. The last moves back to end with the rows."""

    def _tiling(self, vectors: int | None) -> Tiling:
        return Tiling(self.product.column.extent, SIDE, min(len(RIGHT), ceil_div(self.product.column.extent, SIDE)))

    def _block_steps(self) -> int:
        return most(self.operands.steps)

    def _height(self, vectors: int) -> int:
        extent, tallest = self.product.row.extent, len(LEFT) * SIDE
        return ceil_div(extent, ceil_div(extent, tallest)) if is_static(extent) else tile_height(extent, tallest)

    def _tile_product(self) -> tuple[Microkernel, int]:
        """Whose instruction the unit runs, and on how many steps at a time."""
        return self.microkernel, steps_a_load(self.operands)

    def emit(self) -> None:
        self.height, (microkernel, self.steps) = self._height(0), self._tile_product()
        self.halves = [min(SIDE, self.height - first) for first in range(0, self.height, SIDE)]
        shapes = dict.fromkeys(RIGHT, (self.steps, SIDE))
        for half, rows in enumerate(self.halves):
            shapes |= {LEFT[half]: (rows, self.steps), **dict.fromkeys(SUMS[half], (rows, SIDE))}
        self.unit = (EmulatedTileUnit if microkernel.is_emulated else TileUnit)(self.code, microkernel, shapes)
        self.unit.configure()
        super().emit()
        self.unit.release()

    def _rows(self, number: Value, tiles: Dim, vectors: int) -> Iterator[tuple[Value, int]]:
        return strips(number, self.height, self.product.row.extent, VECTOR_ROWS, skew=self.code.as_value(0, "int64"))

    def _whole_tile(self, tile: Epilogue, work: Pass) -> None:
        if tile.height != self.height:
            super()._whole_tile(tile, work)
            return
        code, unit, panel, left = self.code, self.unit, work.panel, self.product.left.data
        assert isinstance(panel, Panel)
        *outer, inner = self.product.depth
        blocks = [(half, vector) for half in range(len(self.halves)) for vector in range(len(tile.columns))]
        for half, vector in blocks:
            unit.zero(SUMS[half][vector])
        cursor = code.register("int64", 1, 0)
        with serial(code, outer) as window, code.loop(inner.extent // self.steps) as number:
            k, terms = cursor.get(), Place(number * (self.steps * self.operands.kr))
            cursor.set(k + self.steps)
            if work.fetching:
                panel.fetch_next(k, work.number, work.fetching, self.steps)
            for half, vector in blocks:
                if vector == 0:
                    rows = Place(tile.first_row).shifted(half * SIDE)
                    at = tile.places | window | {self.product.row.axis: rows, self.operands.terms[-1].axis: terms}
                    address, stride = Emitter(code, at).address(left), left.address.stride(self.product.row.axis)
                    unit.load(LEFT[half], code.memory(left.buffer), address, stride)
                if half == 0:
                    unit.load(RIGHT[vector], panel.memory, panel.start + k * panel.width + vector * SIDE, panel.width)
                unit.multiply(SUMS[half][vector], LEFT[half], RIGHT[vector])
        sums = code.scratch(self.dtype, self.height * panel.width)
        for half, vector in blocks:
            unit.store(SUMS[half][vector], sums, (half * panel.width + vector) * SIDE, panel.width)
        tile.from_memory(sums)
