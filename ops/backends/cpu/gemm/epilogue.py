"""What follows a tile's sums: the fused expression, and its store."""

from dataclasses import dataclass

import numpy as np

from ops.backends.cpu.code import Code, Memory, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.products import Product
from ops.backends.cpu.gemm.tiles import Tiling, by_width
from ops.backends.cpu.schedules.loops import (
    lanes_from,
)
from ops.ir.dimensions import typical
from ops.ir.nests import Nest
from ops.passes.costs import cost_of

MAX_UNROLLED_EPILOGUE = 160


@dataclass(frozen=True)
class Epilogue:
    """Of the tile that has `height` rows from `first_row`, and a vector at each of `columns`."""

    code: Code
    nest: Nest
    product: Product
    tiling: Tiling
    places: Places
    first_row: Value
    height: int
    columns: list[Place]

    def prefetch(self) -> None:
        """A tile's lines arrive while it is summed."""
        product, output = self.product, self.nest.output
        if (
            output.address.stride(product.column.axis) == 1
            and typical(output.buffer.nbytes) > self.code.target.l2_bytes // 2
        ):
            with self.code.loop(self.height) as row:
                span = lanes_from(self.columns[0].base, len(self.columns) * self.tiling.lanes)
                at = self.places | {product.row.axis: Place(self.first_row + row), product.column.axis: span}
                Emitter(self.code, at).prefetch(output, 0)

    def from_registers(self, sums: list[list[Value]]) -> None:
        for is_narrow in by_width(self.code, self.tiling, len(self.columns)):
            (self._column_by_column if is_narrow else self._in_vectors)(sums)

    def _spilled(self, sums: list[list[Value]]) -> Memory:
        values = [value for row in sums for value in row]
        tile = self.code.scratch(values[0].dtype, len(values) * self.tiling.lanes)
        for n, value in enumerate(values):
            tile.store(n * self.tiling.lanes, value)
        return tile

    def _column_by_column(self, sums: list[list[Value]]) -> None:
        tile = self._spilled(sums)
        with self.code.loop(self.height) as row, self.code.loop(self.tiling.columns) as column:
            self._store(Place(self.first_row + row), Place(column), tile.load(row * self.tiling.lanes + column))

    def _in_vectors(self, sums: list[list[Value]]) -> None:
        code, used, vectors = self.code, self.tiling.used_lanes, len(self.columns)
        if vectors == 1 and used * 2 <= code.lanes(sums[0][0].dtype):
            self._rows_together(0, sums)
        elif cost_of(self.nest.value) * self.height * vectors > MAX_UNROLLED_EPILOGUE:
            self.from_memory(self._spilled(sums))
        elif vectors < 3 and self.nest.output.buffer.dtype.bits == 8 and len(self.tiling.adjacent_runs(vectors)) == 1:
            # Four vectors of sums pack into one of bytes.
            for first in range(0, self.height, 4 // vectors):
                self._rows_together(first, sums[first : first + 4 // vectors])
        else:
            for n, values in enumerate(sums):
                self._row(Place(self.first_row).shifted(n), values)

    def from_memory(self, tile: Memory) -> None:
        """A long epilogue is written once, and reads the tile back row by row."""
        lanes, vectors = self.tiling.lanes, len(self.columns)
        with self.code.loop(self.height) as row:
            values = [tile.load((row * vectors + n) * lanes, lanes) for n in range(vectors)]
            self._row(Place(self.first_row + row), values)

    def _row(self, row: Place, values: list[Value]) -> None:
        # As one wide vector, the registers' instructions are interleaved, and hide each other's latency.
        for run in self.tiling.adjacent_runs(len(values)):
            joined = self.code.join([values[n].pick(range(self.tiling.used_lanes)) for n in run])
            self._store(row, lanes_from(self.columns[run[0]].base, joined.lanes), joined)

    def _rows_together(self, first: int, sums: list[list[Value]]) -> None:
        joined = self.code.join([value.pick(range(self.tiling.used_lanes)) for row in sums for value in row])
        row_of, column_of = np.divmod(np.arange(joined.lanes), joined.lanes // len(sums))
        self._store(Place(self.first_row, row_of + first), Place(self.columns[0].base, column_of), joined)

    def _store(self, rows: Place, columns: Place, sums: Value) -> None:
        at = self.places | {self.product.row.axis: rows, self.product.column.axis: columns}
        Emitter(self.code, at, sums).store(self.nest.output, self.nest.value)
