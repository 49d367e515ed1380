"""A packed right operand, as the register tiles of a product read it."""

from dataclasses import dataclass

from ops.backends.cpu.code import CACHE_LINE_BYTES, Memory, Value
from ops.backends.cpu.emitter import PREFETCH_BYTES
from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.cpu.values import Operand
from ops.ir.dimensions import Dim, typical

ROWS_FETCHED_AHEAD = 16


@dataclass(frozen=True)
class Panel:
    """`depth` rows of `vectors` each, from `start`."""

    memory: Memory
    start: Value
    depth: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def row(self, k: Value) -> list[Value]:
        size, address = self.memory.dtype.itemsize, self.start + k * self.width
        if self.depth * self.width * size > self.memory.code.target.l1_bytes // 2:
            self.memory.prefetch(address + PREFETCH_BYTES // size, self.width)
        return [self.memory.load(address + n * self.lanes, self.lanes) for n in range(self.vectors)]

    def fetch_next(self, k: Value, number: Value, passes: Dim, rows: int = 1) -> None:
        """Bring the next panel from memory a little at each step of the passes over this one, so that none waits."""
        step = ceil_div(self.width, passes)
        start = self.start + self.depth * self.width + (number * self.depth + k) * step
        self.memory.prefetch(start, rows * ceil_div(self.width, typical(passes)), level=2)


@dataclass(frozen=True)
class SharedPanel:
    """Narrower vectors out of the panels of another target. Each has its first row's address, and its rows' pitch."""

    memory: Memory
    columns: list[tuple[Value, Operand]]
    lanes: int

    def row(self, k: Value) -> list[Value]:
        per_line = max(1, CACHE_LINE_BYTES // self.memory.dtype.nbytes(self.lanes))
        for start, pitch in self.columns[::per_line]:
            self.memory.prefetch(start + (k + ROWS_FETCHED_AHEAD) * pitch, 1)
        return [self.memory.load(start + k * pitch, self.lanes) for start, pitch in self.columns]

    def fetch_next(self, k: Value, number: Value, passes: Dim, rows: int = 1) -> None:
        """The next panel lies in the same rows."""
