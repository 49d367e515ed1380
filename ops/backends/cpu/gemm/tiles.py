"""Register tile sizes for sums of products."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from opforge.plugin import Target
from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.gemm.microkernels import Microkernel
from ops.backends.cpu.schedules.loops import WORK_PER_TASK, ceil_div
from ops.ir.nests import Nest

MAX_ROWS = 12
MAX_VECTORS = 12
# Two multipliers of four cycles each need this many sums in flight.
SUMS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Tiling:
    """Columns in vectors, and vectors in panels. The last vector moves back to end at the last column."""

    columns: int
    lanes: int
    vectors: int

    @property
    def used_lanes(self) -> int:
        return min(self.lanes, self.columns)

    @property
    def panel_lanes(self) -> int:
        return self.vectors * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.panel_lanes)

    def vector_starts(self) -> list[int]:
        return [min(start, self.columns - self.used_lanes) for start in range(0, self.columns, self.lanes)]

    def vector_start(self, panel: Value, number: int) -> Value:
        start = panel * self.panel_lanes + number * self.lanes
        return start.at_most(self.columns - self.used_lanes) if self._may_move_back(number) else start

    def _may_move_back(self, number: int) -> bool:
        return self.columns % self.lanes > 0 and number == (ceil_div(self.columns, self.lanes) - 1) % self.vectors

    def adjacent_runs(self, vectors: int) -> list[list[int]]:
        """A panel's vectors, in runs whose columns follow one another."""
        return [list(run) for _, run in groupby(range(vectors), self._may_move_back)]

    def in_panels(self, values: np.ndarray, depth: int, dtype: str) -> np.ndarray:
        """Matrices of `depth` rows, each panel after panel."""
        columns = np.add.outer(self.vector_starts(), np.arange(self.lanes)).clip(max=self.columns - 1)
        matrices = values.astype(dtype, copy=False).reshape(-1, depth, self.columns)
        panels = np.split(columns, range(self.vectors, len(columns), self.vectors))
        return np.concatenate([matrices[..., panel].reshape(len(matrices), -1) for panel in panels], 1)

    def locate(self, column: Value, lanes: int) -> tuple[Value, Value]:
        """The panel of a narrower vector that starts at this column, and its place in the panel's rows."""
        whole, rest = divmod(self.columns, self.lanes)
        vector, lane = column / self.lanes, column % self.lanes
        if rest:
            is_last = column + lanes > whole * self.lanes
            vector, lane = is_last.where(whole, vector), is_last.where(column - (self.columns - self.lanes), lane)
        return vector / self.vectors, vector % self.vectors * self.lanes + lane

    def panel_kinds(self) -> list[tuple[int, int, int]]:
        """The first panel, the count and the vectors of the full panels, and of a narrower last one."""
        full, rest = divmod(ceil_div(self.columns, self.lanes), self.vectors)
        return [(0, full, self.vectors)] + [(full, 1, rest)] * bool(rest)


def rows_per_tile(target: Target, vectors: int, microkernel: Microkernel) -> int:
    """As many as fit beside the panel's vectors and a broadcast value."""
    mr = microkernel.mr
    spare = target.vector_registers - mr * vectors - 1 - microkernel.temporaries
    return max(mr, min(MAX_ROWS, spare // vectors) // mr * mr)


def choose_tiling(
    target: Target, microkernel: Microkernel, rows: int, columns: int, vectors: int | None = None
) -> Tiling:
    lanes = target.vector_bytes // microkernel.accumulator.itemsize
    # An instruction for several terms has only its one width.
    lanes = lanes if microkernel.kr > 1 else min(lanes, 1 << (columns - 1).bit_length())

    def cost(tiling: Tiling) -> float:
        """Issue slots for one term of the sum."""
        total = 0.0
        for _, count, vectors in tiling.panel_kinds():
            tiles = ceil_div(rows, rows_per_tile(target, vectors, microkernel))
            height = rows / tiles
            loads = height + vectors
            # Panel vectors come from farther away than the broadcast values do.
            total += count * tiles * (max(height * vectors, loads, SUMS_IN_FLIGHT) + 0.1 * height + 0.15 * vectors)
        return total

    widest = min(MAX_VECTORS, ceil_div(columns, lanes))
    choices = [min(vectors, widest)] if vectors else range(1, widest + 1)
    return min((Tiling(columns, lanes, count) for count in choices), key=cost)


def product_tasks(code: Code, nest: Nest, dtype: str, kr: int = 1) -> int:
    return nest.points * (nest.depth // kr + 8) // code.lanes(dtype) // WORK_PER_TASK
