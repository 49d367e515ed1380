"""The right operand in panels: packed when compiling, or at run time, or else read where it lies."""

from functools import partial

from ops.backends.cpu.code import Memory, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.operands import Operands
from ops.backends.cpu.gemm.panels import Panel
from ops.backends.cpu.gemm.slivers import SliverPanel, located, shared_slivers
from ops.backends.cpu.gemm.tiles import Tiling, by_width
from ops.backends.cpu.schedules.loops import ceil_div, lanes_from
from ops.backends.cpu.schedules.packing import is_packable, packed, transposed
from ops.ir.dimensions import Dim, is_static, least, typical
from ops.ir.expressions import loads


class RightOperand:
    """A block of a panel has `block_steps` rows. `reads` tiles pass over each."""

    def __init__(self, operands: Operands, tiling: Tiling, block_steps: int, reads: Dim) -> None:
        self.code, self.operands, self.product = operands.code, operands, operands.product
        self.tiling, self.block_steps, self.word = tiling, block_steps, operands.microkernel.word
        is_fixed = is_static(tiling.columns, operands.steps)
        sum_bytes = operands.microkernel.accumulator.itemsize
        self.packing = (shared_slivers(self.code.target, tiling.columns, sum_bytes) if is_fixed else None) or tiling
        self.packed_ahead = self._pack_ahead() if is_fixed and is_packable(self.product.right) else None
        packs = self.packed_ahead is None and self._packing_pays(typical(reads))
        self.panel = self.code.scratch(self.word, block_steps * tiling.panel_lanes) if packs else None

    @property
    def nbytes(self) -> int:
        return self.word.nbytes(typical(self.operands.steps * self.product.column.extent))

    def _pack_ahead(self) -> Memory:
        product, as_words = self.product, self.operands.as_words
        in_panels = partial(self.packing.in_panels, depth=int(self.operands.steps), dtype=self.word)
        loops = [*product.batch, *self.operands.terms, product.column]
        return self.code.memory(packed(product.right, loops, lambda values: in_panels(as_words(values))))

    def _packing_pays(self, reads: int) -> bool:
        right, tiling = self.product.right, self.tiling
        if self.operands.kr > 1 or not is_static(tiling.columns):
            return True
        if right.op != "load" and all(each.buffer.value is not None for each in loads(right)):
            return reads > 1  # Quantised weights.
        if right.op != "load" or right.data.address.stride(self.product.column.axis) != 1:
            return True
        return reads > 1 and (self.nbytes > self.code.target.l1_bytes or tiling.used_lanes < tiling.lanes)

    def block(
        self, places: Places, batch: Value, panel: Value, columns: list[Place], top: Value, count: Value
    ) -> Panel | SliverPanel | None:
        """The panel's `count` rows from `top`, unless the operand is read where it lies."""
        packing, lanes = self.packing, self.tiling.lanes
        if self.panel is not None:
            for is_narrow in by_width(self.code, self.tiling, len(columns)):
                (self._pack_columns if is_narrow else self._pack)(self.panel, places, columns, top, count)
            return Panel(self.panel, self.code.as_value(0, "int64"), self.block_steps, len(columns), lanes)
        if self.packed_ahead is None:
            return None
        steps = int(self.operands.steps)
        first = batch * (len(packing.vector_starts()) * packing.lanes * steps)
        if packing is self.tiling:
            start = first + panel * (packing.panel_lanes * steps) + top * (len(columns) * lanes)
            return Panel(self.packed_ahead, start, self.block_steps, len(columns), lanes)
        firsts, size = [each.base for each in columns if each.base is not None], steps * packing.lanes
        starts = [first + top * packing.lanes + at for at in located(packing, size, firsts, lanes, moves_back=False)]
        slivers, end = ceil_div(self.tiling.panel_lanes, packing.lanes), top + count
        to_next = end.equals(steps).where(slivers * steps - top, count) * packing.lanes
        return SliverPanel(self.packed_ahead, starts, self.block_steps, lanes, packing.lanes, to_next)

    def vector(self, places: Places, column: Place) -> Value:
        at = places | {self.product.column.axis: column}
        return self.operands.right_words(at, self.tiling.used_lanes, self.tiling.lanes)

    def _pack(self, panel: Memory, places: Places, columns: list[Place], top: Value, depth: Value) -> None:
        code, product, lanes = self.code, self.product, self.tiling.lanes
        width, (*outer, inner) = len(columns) * lanes, product.depth
        shortest_block = least((self.operands.steps - 1) % self.block_steps + 1)
        along_depth = product.right.op == "load" and product.right.data.address.stride(inner.axis) == 1
        if self.operands.kr > 1 or not along_depth or outer or min(shortest_block, self.tiling.used_lanes) < lanes:

            def copy(at: Places, k: Value) -> None:
                for n, column in enumerate(columns):
                    panel.store(k * width + n * lanes, self.vector(places | at, column))

            self.operands.each_step(top, depth, copy)
            return
        assert columns[0].base is not None
        with code.loop(len(columns)) as n, code.loop((depth + (lanes - 1)) / lanes) as step:
            k = (step * lanes).at_most(depth - lanes)
            first = Place((columns[0].base + n * lanes).at_most(product.column.extent - lanes))
            square = (
                places | {product.column.axis: first.shifted(lane), inner.axis: lanes_from(top + k, lanes)}
                for lane in range(lanes)
            )
            for lane, row in enumerate(transposed([Emitter(code, at).value(product.right) for at in square])):
                panel.store((k + lane) * width + n * lanes, row)

    def _pack_columns(self, panel: Memory, places: Places, columns: list[Place], top: Value, depth: Value) -> None:
        """One by one, where they fill no vector."""
        lanes, column = self.tiling.lanes, self.product.column

        def copy(at: Places, k: Value) -> None:
            panel.store(k * lanes, self.code.as_value(0, panel.dtype).spread(lanes))
            with self.code.loop(column.extent) as number:
                panel.store(
                    k * lanes + number, self.operands.right_words(places | at | {column.axis: Place(number)}, 1, 1)
                )

        self.operands.each_step(top, depth, copy)
