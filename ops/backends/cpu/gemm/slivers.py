"""Weights that every variant of a library for a mixed fleet reads: slivers of columns, one cache line wide.

A narrow tile reads one sliver in order, and a wide one several side by side. In one target's wider panels, the others
would use a part of each row, and so only a part of their caches.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opforge.plugin import Target
from ops.backends.cpu.code import CACHE_LINE_BYTES, Memory, Value
from ops.backends.cpu.emitter import PREFETCH_BYTES
from ops.backends.cpu.gemm.tiles import Tiling
from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.cpu.values import Operand
from ops.ir.dimensions import Dim, typical


def shared_slivers(target: Target, columns: int, sum_bytes: int = 4) -> Tiling | None:
    """A sliver is a panel of one wide vector."""
    lanes = CACHE_LINE_BYTES // sum_bytes
    return Tiling(columns, lanes, 1) if target.shares_weights_of and columns >= lanes else None


def located(slivers: Tiling, size: int, firsts: Sequence[Value], lanes: int, moves_back: bool) -> list[Value]:
    """Where the vectors of a panel start, from their first columns. A sliver has `size` words."""
    whole, rest = divmod(slivers.columns, slivers.lanes)

    def start(column: Value) -> Value:
        usual = column / slivers.lanes * size + column % slivers.lanes
        in_last = column + (whole * size + slivers.lanes - slivers.columns)
        return (column + lanes > whole * slivers.lanes).where(in_last, usual) if rest else usual

    if rest or moves_back:
        return list(map(start, firsts))
    # Constant distances take no registers.
    offsets = (divmod(number * lanes, slivers.lanes) for number in range(len(firsts)))
    return [start(firsts[0]) + (sliver * size + lane) for sliver, lane in offsets]


@dataclass(frozen=True)
class SliverPanel:
    """`depth` rows, `pitch` apart, from the start of each vector. The next panel's lie `to_next` farther on."""

    memory: Memory
    starts: list[Value]
    depth: int
    lanes: int
    pitch: int
    to_next: Operand

    @property
    def _slivers(self) -> list[Value]:
        return self.starts[:: self.pitch // self.lanes]

    def row(self, k: Value) -> list[Value]:
        row_bytes = self.memory.dtype.nbytes(len(self._slivers) * self.pitch)
        for start in self._slivers if self.depth * row_bytes > self.memory.code.target.l1_bytes // 2 else ():
            self.memory.prefetch(start + (k + ceil_div(PREFETCH_BYTES, row_bytes)) * self.pitch, self.pitch)
        return [self.memory.load(start + k * self.pitch, self.lanes) for start in self.starts]

    def fetch_next(self, k: Value, number: Value, passes: Dim, rows: int = 1) -> None:
        """As a whole panel does, with as few instructions: each pass fetches a share of one sliver, or of a few."""
        count, code = len(self._slivers), self.memory.code
        if not isinstance(passes, int) or passes < count:
            ahead = self.to_next + (number * self.depth + k) * ceil_div(self.pitch, passes)
            for start in self._slivers:
                self.memory.prefetch(start + ahead, rows * ceil_div(self.pitch, typical(passes)), level=2)
            return
        start, step = self._slivers[0], ceil_div(self.pitch, passes // count)
        for sliver, other in enumerate(self._slivers[1:], 1):
            start = (number % count).equals(sliver).where(other, start)
        ahead = code.as_value(self.to_next, "int64") + (number / count * self.depth + k) * step
        self.memory.prefetch(start + ahead, rows * step, level=2)
