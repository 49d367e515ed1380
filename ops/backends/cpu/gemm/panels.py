"""A packed right operand, as the register tiles of a product read it."""

from dataclasses import dataclass

from ops.backends.cpu.code import Memory, Value
from ops.backends.cpu.emitter import PREFETCH_BYTES
from ops.backends.cpu.schedules.loops import ceil_div
from ops.ir.dimensions import Dim, typical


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
