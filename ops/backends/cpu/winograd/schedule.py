"""For each block of tiles: transform the input, multiply at each position of a tile, and transform back."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.panels import Panel, SharedPanel
from ops.backends.cpu.gemm.tiles import Tiling
from ops.backends.cpu.maths.bits import fabs
from ops.backends.cpu.schedules.loops import (
    WORK_PER_TASK,
    Accumulator,
    ceil_div,
    lanes_from,
    serial,
    strip_start,
    unflatten,
)
from ops.backends.cpu.schedules.packing import packed, with_dense_constants
from ops.backends.cpu.winograd import late
from ops.backends.cpu.winograd.plans import FLOAT_BYTES, Layer, Plan, best_plan
from ops.backends.cpu.winograd.transforms import TAPS, filter_transform, input_transform, output_transform, span
from ops.ir.dimensions import typical
from ops.ir.nests import Nest
from ops.library import reproducible

Transform = Callable[[Sequence[Value]], list[Value]]


def winograd(codes: list[Code], nest: Nest, tile: tuple[int, int] | None = None) -> None:
    _Winograd(codes[-1], nest, tile).emit()


def _transformed(plan: Plan, filters: np.ndarray) -> np.ndarray:
    transform = np.kron(*map(filter_transform, plan.tile))
    panels = plan.panel_columns()
    weights = np.empty((plan.panels, plan.positions, plan.layer.channels, panels.shape[1]), "float32")
    for panel, columns in zip(weights, panels, strict=True):
        taps = filters[..., columns].transpose(1, 2, 0, 3).reshape(TAPS**2, -1)
        panel[...] = reproducible.matmul(transform, taps).reshape(panel.shape)
    return weights


class _Winograd:
    def __init__(self, code: Code, nest: Nest, tile: tuple[int, int] | None) -> None:
        assert nest.source is not None
        self.code, self.nest, (self.image, self.filters) = code, nest, nest.source.args
        self.n, self.f, self.y, self.x = nest.loops
        self.c, self.ky, self.kx = nest.reduce_loops
        layer = Layer(*(typical(loop.extent) for loop in (*nest.loops, self.c)))
        self.plan = plan = best_plan(layer, code.target, tile)
        self.grid = (self.n.extent, ceil_div(self.y.extent, plan.tile[0]), ceil_div(self.x.extent, plan.tile[1]))
        self.tiles = math.prod(self.grid)
        # A spare vector between positions keeps them from sharing a few sets of the cache.
        self.pitch = (ceil_div(layer.channels, plan.lanes) | 1) * plan.lanes
        self.inputs = code.scratch("float32", plan.block * plan.positions * self.pitch)
        self.sums = code.scratch("float32", plan.block * plan.vectors * plan.positions * plan.lanes)
        self.halfway = code.scratch("float32", plan.positions * plan.lanes)
        owner = code.target.shares_weights_of
        self.packing = best_plan(layer, owner, tile) if owner else plan
        arrange = partial(late.by_vector if plan.is_late else _transformed, self.packing)
        self.weights = code.memory(packed(self.filters, [*nest.reduce_loops, self.f], arrange))

    def emit(self) -> None:
        code, plan = self.code, self.plan
        blocks = ceil_div(self.tiles, plan.block)
        tasks = int(plan.cost(code.target)) * blocks // (plan.blocks * WORK_PER_TASK)
        start, end = code.share(blocks * plan.panels, tasks)
        with code.loop((end + (plan.panels - 1)) / plan.panels, start / plan.panels) as block:
            first = block * plan.block
            with code.loop(plan.block) as tile:
                # The last block is filled up with its last tile.
                self._transform_input(tile, (first + tile).at_most(self.tiles - 1))
            first_panel, end_panel = (edge - block * plan.panels for edge in (start, end))
            with code.loop(end_panel.at_most(plan.panels), first_panel.at_least(0)) as panel:
                if plan.is_late:
                    late.multiply(
                        code, plan, self.inputs, self.weights, self.sums, self._located(panel, 0), self.packing.lanes
                    )
                else:
                    with code.loop(plan.positions) as position, code.loop(plan.groups) as group:
                        self._multiply(panel, position, group)
                with code.loop((self.tiles - first).at_most(plan.block)) as tile, code.loop(plan.vectors) as vector:
                    column = ((panel * plan.vectors + vector) * plan.lanes).at_most(self.f.extent - plan.lanes)
                    self._finish(tile * plan.vectors + vector, first + tile, column)

    def _corner(self, number: Value) -> tuple[Value, Value, Value]:
        image, row, column = unflatten(number, self.grid)
        return image, row * self.plan.tile[0], column * self.plan.tile[1]

    def _down_columns(self, transform: Transform, column: Callable[[Value], list[Value]]) -> None:
        """The first half of a transform. A tile does not fit the registers, so its rows wait in `halfway`."""
        width, lanes = span(self.plan.tile[1]), self.plan.lanes
        with self.code.loop(width) as j:
            for i, value in enumerate(transform(column(j))):
                self.halfway.store((j + i * width) * lanes, value)

    def _along_row(self, transform: Transform, i: Value) -> list[Value]:
        width, lanes = span(self.plan.tile[1]), self.plan.lanes
        return transform([self.halfway.load((i * width + j) * lanes, lanes) for j in range(width)])

    def _transform_input(self, slot: Value, number: Value) -> None:
        code, plan = self.code, self.plan
        image, top, left = self._corner(number)
        height, width = map(span, plan.tile)
        # The window's axes reach the whole image, where an output axis of one element would be gone from the address.
        # Past the edge, any value serves: it goes only into outputs that are not stored.
        rows = [Place((top + i).at_most(self.y.extent + TAPS - 2)) for i in range(height)]
        with code.loop(ceil_div(self.c.extent, plan.lanes)) as step:
            channel = strip_start(step, plan.lanes, self.c.extent)
            places = {self.n.axis: Place(image), self.c.axis: lanes_from(channel, plan.lanes)}

            def column(j: Value) -> list[Value]:
                at = places | {self.kx.axis: Place((left + j).at_most(self.x.extent + TAPS - 2))}
                return [Emitter(code, at | {self.ky.axis: row}).value(self.image).spread(plan.lanes) for row in rows]

            self._down_columns(input_transform, column)
            with code.loop(height) as i:
                for j, value in enumerate(self._along_row(input_transform, i)):
                    self.inputs.store(self._input_address(slot, i * width + j, channel), value)

    def _input_address(self, slot: Value, position: Value, channel: Value) -> Value:
        if self.plan.is_late:
            return late.input_address(self.plan, slot, position, channel)
        return (slot * self.plan.positions + position) * self.pitch + channel

    def _located(self, panel: Value, vector: int) -> Value:
        """Where the weights of one of the panel's vectors start."""
        plan, packing = self.plan, self.packing
        panel_size = packing.weight_bytes // FLOAT_BYTES // packing.panels
        if packing is plan:
            return panel * panel_size + vector * plan.lanes
        column = ((panel * plan.vectors + vector) * plan.lanes).at_most(self.f.extent - plan.lanes)
        number, offset = Tiling(self.f.extent, packing.lanes, packing.vectors).locate(column, plan.lanes)
        return number * panel_size + offset

    def _multiply(self, number: Value, position: Value, group: Value) -> None:
        code, plan, depth = self.code, self.plan, int(self.c.extent)
        width = self.packing.vectors * self.packing.lanes
        starts = [self._located(number, vector) + position * (depth * width) for vector in range(plan.vectors)]
        panel: Panel | SharedPanel = Panel(self.weights, starts[0], depth, plan.vectors, plan.lanes)
        if self.packing is not plan:
            panel = SharedPanel(self.weights, [(start, width) for start in starts], plan.lanes)
        slots = [group * plan.rows + row for row in range(plan.rows)]
        sums = [[code.register("float32", plan.lanes, 0) for _ in range(plan.vectors)] for _ in slots]
        with code.loop(depth) as k:
            factors = panel.row(k)
            panel.fetch_next(k, group, plan.groups)
            for slot, registers in zip(slots, sums, strict=True):
                left = self.inputs.load(self._input_address(slot, position, k))
                for factor, register in zip(factors, registers, strict=True):
                    register.set(factor.fma(left, register.get()))
        for slot, registers in zip(slots, sums, strict=True):
            for vector, register in enumerate(registers):
                self.sums.store(
                    ((slot * plan.vectors + vector) * plan.positions + position) * plan.lanes, register.get()
                )

    def _finish(self, slot: Value, number: Value, column: Value) -> None:
        code, plan, lanes = self.code, self.plan, self.plan.lanes
        image, top, left = self._corner(number)
        height, width = map(span, plan.tile)
        places = {self.n.axis: Place(image), self.f.axis: lanes_from(column, lanes)}
        rows, columns = (self.y.extent - top).at_most(plan.tile[0]), (self.x.extent - left).at_most(plan.tile[1])

        def sums(j: Value) -> list[Value]:
            return [self.sums.load((slot * plan.positions + i * width + j) * lanes, lanes) for i in range(height)]

        self._down_columns(output_transform, sums)
        total = code.register("float32", lanes, 0)
        with code.loop(rows) as i:
            values = self._along_row(output_transform, i)
            total.set(sum(values, total.get()))
            for offset, value in enumerate(values):
                with code.when(columns > offset):
                    at = places | {self.y.axis: Place(top + i), self.x.axis: Place(left).shifted(offset)}
                    Emitter(code, at, value).store(self.nest.output, self.nest.value)
        with code.when((~(fabs(total.get()) < math.inf)).any()), code.loop(rows) as i, code.loop(columns) as j:
            self._directly(places | {self.y.axis: Place(top + i), self.x.axis: Place(left + j)})

    def _directly(self, places: Places) -> None:
        """The transforms would spread a NaN or an infinity over its whole tile, so such a tile is done again."""
        nest = with_dense_constants(self.nest, self.f)
        assert nest.source is not None
        total = Accumulator(self.code, "add", "float32", self.plan.lanes)
        with serial(self.code, nest.reduce_loops[::-1]) as window:
            total.take_term(Emitter(self.code, places | window), nest.source)
        Emitter(self.code, places, total.get()).store(nest.output, nest.value)
