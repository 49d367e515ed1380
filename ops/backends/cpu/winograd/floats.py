"""Winograd in float32, with the filters transformed when compiling, unless the tiles are few."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Places
from ops.backends.cpu.gemm.panels import Panel
from ops.backends.cpu.gemm.slivers import SliverPanel, located, shared_slivers
from ops.backends.cpu.maths.bits import fabs
from ops.backends.cpu.schedules.loops import (
    Accumulator,
    ceil_div,
    lanes_from,
    serial,
    strip_start,
)
from ops.backends.cpu.schedules.packing import packed, with_dense_constants
from ops.backends.cpu.winograd import late
from ops.backends.cpu.winograd.plans import Plan, best_plan
from ops.backends.cpu.winograd.tiles import Tiles, layer_of
from ops.backends.cpu.winograd.transforms import TAPS, filter_transform, input_transform, output_transform
from ops.ir.nests import Nest
from ops.library import reproducible


def winograd(codes: list[Code], nest: Nest, tile: tuple[int, int] | None = None) -> None:
    _InFloats(codes[-1], nest, tile).emit()


def _transformed(plan: Plan, filters: np.ndarray) -> np.ndarray:
    transform = np.kron(*map(filter_transform, plan.tile))
    panels = plan.panel_columns()
    weights = np.empty((plan.panels, plan.positions, plan.layer.channels, panels.shape[1]), "float32")
    for panel, columns in zip(weights, panels, strict=True):
        taps = filters[..., columns].transpose(1, 2, 0, 3).reshape(TAPS**2, -1)
        panel[...] = reproducible.matmul(transform, taps).reshape(panel.shape)
    return weights


class _InFloats(Tiles):
    def __init__(self, code: Code, nest: Nest, tile: tuple[int, int] | None) -> None:
        layer = layer_of(nest, nest.reduce_loops[0])
        plan = best_plan(layer, code.target, tile)
        # A spare vector between positions keeps them from sharing a few sets of the cache.
        self.pitch = (ceil_div(layer.channels, plan.lanes) | 1) * plan.lanes
        inputs = code.scratch("float32", plan.block * plan.positions * self.pitch)
        super().__init__(code, nest, nest.reduce_loops, plan, inputs)
        self.slivers = None if plan.is_late else shared_slivers(code.target, layer.filters)
        packing = replace(plan, lanes=self.slivers.lanes, vectors=1) if self.slivers else plan
        arrange = partial(late.by_vector if plan.is_late else _transformed, packing)
        self.weights = code.memory(packed(self.filters, [*nest.reduce_loops, self.f], arrange))

    def _transform_input(self, slot: Value, number: Value) -> None:
        corner, lanes = self._corner(number), self.plan.lanes
        with self.code.loop(ceil_div(self.c.extent, lanes)) as step:
            channel = strip_start(step, lanes, self.c.extent)
            for position, value in self._transformed_input(corner, lanes_from(channel, lanes), input_transform):
                self.inputs.store(self._input_address(slot, position, channel), value)

    def _multiply(self, panel: Value) -> None:
        code, plan = self.code, self.plan
        if plan.is_late:
            late.multiply(code, plan, self.inputs, self.weights, self.sums, panel)
            return
        with code.loop(plan.positions) as position, code.loop(plan.groups) as group:
            self._multiply_group(panel, position, group)

    def _input_address(self, slot: Value, position: Value, channel: Value) -> Value:
        if self.plan.is_late:
            return late.input_address(self.plan, slot, position, channel)
        return (slot * self.plan.positions + position) * self.pitch + channel

    def _panel(self, number: Value, position: Value) -> Panel | SliverPanel:
        plan, depth = self.plan, int(self.c.extent)
        width, filters = plan.width, plan.layer.filters
        if not self.slivers:
            start = (number * plan.positions + position) * (depth * width)
            return Panel(self.weights, start, depth, plan.vectors, plan.lanes)
        pitch = self.slivers.lanes
        firsts = [(number * width + at).at_most(filters - plan.lanes) for at in range(0, width, plan.lanes)]
        starts = located(self.slivers, plan.positions * depth * pitch, firsts, plan.lanes, filters % width > 0)
        skipped = position.equals(plan.positions - 1).cast("int64") * (plan.positions * (ceil_div(width, pitch) - 1))
        starts = [start + position * (depth * pitch) for start in starts]
        return SliverPanel(self.weights, starts, depth, plan.lanes, pitch, (skipped + 1) * (depth * pitch))

    def _multiply_group(self, number: Value, position: Value, group: Value) -> None:
        code, plan, depth, panel = self.code, self.plan, int(self.c.extent), self._panel(number, position)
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

    def _finish(self, slot: Value, number: Value, panel: Value) -> None:
        code, plan, lanes = self.code, self.plan, self.plan.lanes
        with code.loop(plan.vectors) as vector:
            filters = lanes_from(((panel * plan.vectors + vector) * lanes).at_most(self.f.extent - lanes), lanes)
            first, corner = (slot * plan.vectors + vector) * plan.positions, self._corner(number)
            total, (rows, columns) = code.register("float32", lanes, 0), self._inside(corner)
            for i, values in self._transformed_sums(
                corner, lambda position: self.sums.load((first + position) * lanes, lanes), output_transform
            ):
                total.set(sum(values, total.get()))
                for offset, value in enumerate(values):
                    with code.when(columns > offset):
                        at = self._places(corner, i, offset, filters)
                        Emitter(code, at, value).store(self.nest.output, self.nest.value)
            with code.when((~(fabs(total.get()) < math.inf)).any()), code.loop(rows) as i, code.loop(columns) as j:
                self._directly(self._places(corner, i, j, filters))

    def _directly(self, places: Places) -> None:
        """The transforms would spread a NaN or an infinity over its whole tile, so such a tile is done again."""
        nest = with_dense_constants(self.nest, self.f)
        assert nest.source is not None
        total = Accumulator(self.code, "add", "float32", self.plan.lanes)
        with serial(self.code, nest.reduce_loops[::-1]) as window:
            total.take_term(Emitter(self.code, places | window), nest.source)
        Emitter(self.code, places, total.get()).store(nest.output, nest.value)
