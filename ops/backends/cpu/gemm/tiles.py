"""Register tile sizes for sums of products."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from opforge.plugin import Target
from ops.backends.cpu.code import CACHE_LINE_BYTES, Code, Value
from ops.backends.cpu.gemm.microkernels import Microkernel
from ops.backends.cpu.schedules.loops import WORK_PER_TASK, ceil_div
from ops.ir.dimensions import Dim, is_static, least, most, typical
from ops.ir.nests import Nest

MAX_ROWS = 12
MAX_VECTORS, MAX_DYNAMIC_VECTORS = 12, 4
# Two multipliers of four cycles each need this many sums in flight.
SUMS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Tiling:
    """Columns in vectors, and vectors in panels. The last vector moves back to end at the last column.

    Of a symbolic number of columns, those that fill no panel are in panels of one vector.
    """

    columns: Any
    lanes: int
    vectors: int

    @property
    def used_lanes(self) -> int:
        return min(self.lanes, self.columns) if is_static(self.columns) else self.lanes

    @property
    def may_fill_no_vector(self) -> bool:
        return least(self.columns) < self.used_lanes and self.columns % self.lanes != 0

    @property
    def panel_lanes(self) -> int:
        return self.vectors * self.lanes

    @property
    def panels(self) -> Dim:
        return sum(count for _, count, _ in self.panel_kinds())

    def vector_starts(self) -> list[int]:
        return [min(start, self.columns - self.used_lanes) for start in range(0, self.columns, self.lanes)]

    def vector_start(self, panel: Value, number: int, vectors: int) -> Value:
        """In a panel that has this many vectors."""
        if not is_static(self.columns) and vectors == 1:
            full = self.columns // self.panel_lanes
            start = (panel - full) * self.lanes + full * self.panel_lanes
            return start.at_most(self.columns - self.lanes).at_least(0)
        start = panel * self.panel_lanes + number * self.lanes
        return start.at_most(self.columns - self.used_lanes) if self._may_move_back(number) else start

    def _may_move_back(self, number: int) -> bool:
        return (
            is_static(self.columns)
            and self.columns % self.lanes > 0
            and number == (ceil_div(self.columns, self.lanes) - 1) % self.vectors
        )

    def adjacent_runs(self, vectors: int) -> list[list[int]]:
        """A panel's vectors, in runs whose columns follow one another."""
        return [list(run) for _, run in groupby(range(vectors), self._may_move_back)]

    def in_panels(self, values: np.ndarray, depth: int, dtype: str) -> np.ndarray:
        """Matrices of `depth` rows, each panel after panel."""
        columns = np.add.outer(self.vector_starts(), np.arange(self.lanes)).clip(max=self.columns - 1)
        matrices = values.astype(dtype, copy=False).reshape(-1, depth, self.columns)
        panels = np.split(columns, range(self.vectors, len(columns), self.vectors))
        return np.concatenate([matrices[..., panel].reshape(len(matrices), -1) for panel in panels], 1)

    def panel_kinds(self) -> list[tuple[Any, Any, int]]:
        """The first panel, the count and the vectors of the full panels, and of the narrower last ones."""
        if not is_static(self.columns) and self.vectors > 1:
            full, rest = divmod(self.columns, self.panel_lanes)
            return [(0, full, self.vectors)] + [(full, ceil_div(rest, self.lanes), 1)] * bool(rest)
        full, rest = divmod(ceil_div(self.columns, self.lanes), self.vectors)
        return [(0, full, self.vectors)] + [(full, 1, rest)] * bool(rest)


def by_width(code: Code, tiling: Tiling, vectors: int) -> Iterator[bool]:
    """For each version of a panel's code, whether it is the one for columns that fill no vector."""
    if vectors > 1 or not tiling.may_fill_no_vector:
        yield False
        return
    is_narrow = code.as_value(tiling.columns, "int64") < tiling.lanes
    for version, applies in ((False, ~is_narrow), (True, is_narrow)):
        with code.when(applies):
            yield version


def rows_per_tile(target: Target, vectors: int, microkernel: Microkernel) -> int:
    """As many as fit beside the panel's vectors and a broadcast value."""
    mr = microkernel.mr
    spare = target.vector_registers - mr * vectors - 1 - microkernel.temporaries
    return max(mr, min(MAX_ROWS, spare // vectors) // mr * mr)


def suits_slivers(target: Target, panel_lanes: int, sum_bytes: int = 4) -> bool:
    """Where variants share their weights, a panel must be whole slivers, or lie within one."""
    narrower, wider = sorted([panel_lanes * sum_bytes, CACHE_LINE_BYTES])
    return not (target.shares_weights_of and wider % narrower)


def choose_tiling(
    target: Target, microkernel: Microkernel, row_count: Dim, column_count: Dim, vectors: int | None = None
) -> Tiling:
    # A small typical size must not leave the larger ones a tile that suits only it.
    rows = max(typical(row_count), min(most(row_count), 2 * MAX_ROWS))
    columns = max(typical(column_count), min(most(column_count), target.vector_bytes))
    lanes = target.vector_bytes // (sum_bytes := microkernel.accumulator.itemsize)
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
    widest = widest if is_static(column_count) else max(1, min(MAX_DYNAMIC_VECTORS, columns // lanes))
    choices = [min(vectors, widest)] if vectors else range(1, widest + 1)
    choices = [n for n in choices if n * lanes >= columns or suits_slivers(target, n * lanes, sum_bytes)]
    return replace(min((Tiling(columns, lanes, count) for count in choices), key=cost), columns=column_count)


def product_tasks(code: Code, nest: Nest, dtype: str, kr: int = 1) -> Dim:
    return nest.points * (nest.depth // kr + 8) // code.lanes(dtype) // WORK_PER_TASK
