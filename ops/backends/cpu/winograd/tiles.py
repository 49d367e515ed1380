"""For each block of tiles: transform the input, multiply at each position of a tile, and transform back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from ops.backends.cpu.code import Code, Memory, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.operands import narrow
from ops.backends.cpu.schedules.loops import WORK_PER_TASK, ceil_div, unflatten
from ops.backends.cpu.winograd.plans import Layer, Plan
from ops.backends.cpu.winograd.transforms import TAPS, span
from ops.ir.dimensions import typical
from ops.ir.nests import Loop, Nest

Transform = Callable[[Sequence[Value]], list[Value]]
# A tile's image, and its first row and column.
Corner = tuple[Value, Value, Value]


def layer_of(nest: Nest, channels: Loop) -> Layer:
    return Layer(*(typical(loop.extent) for loop in (*nest.loops, channels)))


class Tiles(ABC):
    """A slot is a tile's place in its block. `inputs` holds the block's transformed input, and `sums` a panel's."""

    def __init__(self, code: Code, nest: Nest, window: Sequence[Loop], plan: Plan, inputs: Memory) -> None:
        assert nest.source is not None
        self.code, self.nest, self.plan, self.inputs = code, nest, plan, inputs
        self.image, self.filters = map(narrow, nest.source.args)
        self.n, self.f, self.y, self.x = nest.loops
        self.c, self.ky, self.kx = window
        self.grid = (self.n.extent, ceil_div(self.y.extent, plan.tile[0]), ceil_div(self.x.extent, plan.tile[1]))
        self.tiles = math.prod(self.grid)
        self.sums = code.scratch(nest.source.dtype, plan.block * plan.vectors * plan.positions * plan.lanes)

    @abstractmethod
    def _transform_input(self, slot: Value, number: Value) -> None: ...

    @abstractmethod
    def _multiply(self, panel: Value) -> None: ...

    @abstractmethod
    def _finish(self, slot: Value, number: Value, panel: Value) -> None: ...

    def emit(self) -> None:
        code, plan = self.code, self.plan
        blocks = ceil_div(self.tiles, plan.block)
        tasks = int(plan.cost(code.target)) * blocks // (plan.blocks * WORK_PER_TASK)
        start, end = code.share(blocks * plan.panels, tasks)
        with code.loop((end + (plan.panels - 1)) / plan.panels, start / plan.panels) as block:
            first = block * plan.block
            with code.loop(plan.block) as slot:
                # The last block is filled up with its last tile.
                self._transform_input(slot, (first + slot).at_most(self.tiles - 1))
            first_panel, end_panel = (edge - block * plan.panels for edge in (start, end))
            with code.loop(end_panel.at_most(plan.panels), first_panel.at_least(0)) as panel:
                self._multiply(panel)
                with code.loop((self.tiles - first).at_most(plan.block)) as slot:
                    self._finish(slot, first + slot, panel)

    def _corner(self, number: Value) -> Corner:
        image, row, column = unflatten(number, self.grid)
        return image, row * self.plan.tile[0], column * self.plan.tile[1]

    def _inside(self, corner: Corner) -> tuple[Value, Value]:
        """How many of a tile's rows and columns the output has."""
        (_, top, left), (height, width) = corner, self.plan.tile
        return (self.y.extent - top).at_most(height), (self.x.extent - left).at_most(width)

    def _places(self, corner: Corner, row: Value, column: Value | int, filters: Place) -> Places:
        image, top, left = corner
        x = Place(left).shifted(column) if isinstance(column, int) else Place(left + column)
        return {self.n.axis: Place(image), self.f.axis: filters, self.y.axis: Place(top + row), self.x.axis: x}

    def _both_ways(
        self, transform: Transform, column: Callable[[Value], list[Value]], rows: Value | int
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Each row's number and values, in a loop. A tile does not fit the registers, so it waits in memory halfway."""
        code, width = self.code, span(self.plan.tile[1])
        with code.loop(width) as j:
            values = transform(column(j))
            lanes = values[0].lanes
            halfway = code.scratch(values[0].dtype, len(values) * width * lanes)
            for i, value in enumerate(values):
                halfway.store((j + i * width) * lanes, value)
        with code.loop(rows) as row:
            yield row, transform([halfway.load((row * width + j) * lanes, lanes) for j in range(width)])

    def _transformed_input(
        self, corner: Corner, channels: Place, transform: Transform
    ) -> Iterator[tuple[Value, Value]]:
        """Each position, with its value."""
        (image, top, left), (height, width) = corner, map(span, self.plan.tile)
        # The window's axes reach the whole image, where an output axis of one element would be gone from the address.
        # Past the edge, any value serves: it goes only into outputs that are not stored.
        rows = [Place((top + i).at_most(self.y.extent + TAPS - 2)) for i in range(height)]

        def column(j: Value) -> list[Value]:
            at = {self.n.axis: Place(image), self.c.axis: channels}
            at[self.kx.axis] = Place((left + j).at_most(self.x.extent + TAPS - 2))
            values = (Emitter(self.code, at | {self.ky.axis: row}).value(self.image) for row in rows)
            return [value.spread(len(channels.offsets)) for value in values]

        for i, values in self._both_ways(transform, column, height):
            yield from ((i * width + j, value) for j, value in enumerate(values))

    def _transformed_sums(
        self, corner: Corner, sum_at: Callable[[Value], Value], transform: Transform
    ) -> Iterator[tuple[Value, list[Value]]]:
        height, width = map(span, self.plan.tile)
        rows, _ = self._inside(corner)
        return self._both_ways(transform, lambda j: [sum_at(j + i * width) for i in range(height)], rows)
