"""Winograd on bytes, for CPUs that multiply them in 16 bits. It is exact.

Transformed bytes fit int16. The output transform has fractions, so it is taken times their denominator, modulo 2**32.
The denominator's odd part has an inverse there, and its even part is shifted out. The filters are transformed at run
time, a few at once, so that they stay bytes in the library.
"""

import math
from collections.abc import Sequence

import numpy as np

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter
from ops.backends.cpu.maths.modular import Modular
from ops.backends.cpu.schedules.loops import lanes_from, strip_start
from ops.backends.cpu.schedules.reduction import reduction
from ops.backends.cpu.winograd.integer_filters import stored_filters
from ops.backends.cpu.winograd.integer_plans import IntegerPlan, best_integer_plan, pair_microkernel
from ops.backends.cpu.winograd.tiles import Tiles, layer_of
from ops.backends.cpu.winograd.transforms import TAPS, at_points, input_transform, output_transform, point_scales, span
from ops.ir.nests import Nest

PAIRS = (1, 2)
# Of the output transform along one axis, by the tile's outputs.
DENOMINATORS = {2: 2, 4: 24}
# The shift takes up to 6 of a sum's 31 bits.
MAX_SUM = 2**25


def sums_fit(filters: np.ndarray) -> bool:
    """Whether these int8 filters' sums stay within MAX_SUM, for any input of int8 or of uint8."""
    rows = filters.reshape(len(filters), -1)
    return all(256 * abs(side(rows, 0).sum(1, "int64")).max() < MAX_SUM for side in (np.minimum, np.maximum))


def integer_winograd(codes: list[Code], nest: Nest, tile: tuple[int, int] | None = None) -> None:
    if nest.source is None or nest.source.op != "multiply":  # A window's own sum, for the filters' zero point.
        reduction(codes, nest)
        return
    _InIntegers(codes[-1], nest, tile).emit()


def _input_transform(values: Sequence[Value]) -> list[Value]:
    return input_transform([Modular.of(each.cast("int16")) for each in values], PAIRS)


def _output_transform(sums: Sequence[Value]) -> list[Value]:
    outputs = len(sums) - TAPS + 1
    scales = np.rint(point_scales(outputs, PAIRS) * DENOMINATORS[outputs])
    return output_transform([Modular.of(each) * scale for each, scale in zip(sums, scales, strict=True)], PAIRS)


class _InIntegers(Tiles):
    plan: IntegerPlan

    def __init__(self, code: Code, nest: Nest, tile: tuple[int, int] | None) -> None:
        *taps, channels = nest.reduce_loops
        plan = best_integer_plan(layer_of(nest, channels), code.target, tile)
        self.microkernel = pair_microkernel(code.target)
        self.chunk = plan.strips_a_chunk * plan.strip
        # A spare line between positions keeps them from sharing a few sets of the cache.
        self.pitch = plan.block * self.chunk + 32
        inputs = code.scratch("int16", plan.chunks * plan.positions * self.pitch)
        super().__init__(code, nest, [channels, *taps], plan, inputs)
        self.row_of_filters = code.scratch("int16", span(plan.tile[1]) * self.chunk * plan.width)
        self.weights = stored_filters(code, plan, self.filters, [channels, *taps, self.f])

    def _input_address(self, chunk: Value, position: Value, slot: Value) -> Value:
        """In the order that the products read them."""
        return (chunk * self.plan.positions + position) * self.pitch + slot * self.chunk

    def _sum_address(self, position: Value, slot: Value, vector: Value | int) -> Value:
        return (position * self.plan.block + slot) * self.plan.width + vector * self.plan.lanes

    def _transform_input(self, slot: Value, number: Value) -> None:
        corner, plan = self._corner(number), self.plan
        with self.code.loop(plan.strips) as strip:
            channels = lanes_from(strip_start(strip, plan.strip, self.c.extent), plan.strip)
            chunk, offset = strip / plan.strips_a_chunk, strip % plan.strips_a_chunk * plan.strip
            for position, value in self._transformed_input(corner, channels, _input_transform):
                self.inputs.store(self._input_address(chunk, position, slot) + offset, value)

    def _multiply(self, panel: Value) -> None:
        code, plan = self.code, self.plan
        height, width = map(span, plan.tile)
        with code.loop(plan.chunks) as chunk, code.loop(height) as i:
            first_strip = chunk * plan.strips_a_chunk
            steps = (plan.strips - first_strip).at_most(plan.strips_a_chunk) * (plan.strip // 2)
            for row in range(height):
                with code.when(i.equals(row)):
                    self._transform_filters(panel, first_strip * (plan.strip // 2), steps, row)
            with code.loop(width, is_rolled=True) as j, code.loop(plan.groups, is_rolled=True) as group:
                self._multiply_group(chunk, steps, i * width + j, j, group)

    def _transform_filters(self, panel: Value, first_step: Value, steps: Value, row: int) -> None:
        """For one row of positions."""
        plan = self.plan
        for k, vector, taps in self.weights.each_step(panel, first_step, steps, row):
            columns = [at_points(list(map(Modular.of, taps[x::TAPS])), plan.tile[0], PAIRS) for x in range(TAPS)]
            for j, value in enumerate(at_points([each[row] for each in columns], plan.tile[1], PAIRS)):
                self.row_of_filters.store((k * 2 + j * self.chunk) * plan.width + vector * 2 * plan.lanes, value)

    def _multiply_group(self, chunk: Value, steps: Value, position: Value, j: Value, group: Value) -> None:
        code, plan, lanes = self.code, self.plan, self.plan.lanes
        assert self.microkernel is not None
        first_slot = group * plan.rows
        sums = {key: code.register("int32", lanes, 0) for key in np.ndindex(plan.rows, plan.vectors)}
        places = {(row, vector): self._sum_address(position, first_slot + row, vector) for row, vector in sums}
        if plan.chunks > 1:
            with code.when(chunk > 0):
                for key, total in sums.items():
                    total.set(self.sums.load(places[key], lanes))
        start = self._input_address(chunk, position, first_slot)
        with code.loop(steps, is_rolled=True) as k:
            at = (j * self.chunk + k * 2) * plan.width
            factors = [self.row_of_filters.load(at + n * 2 * lanes, 2 * lanes) for n in range(plan.vectors)]
            for row in range(plan.rows):
                left = self.inputs.load(start + k * 2 + row * self.chunk, 2)
                for vector, factor in enumerate(factors):
                    sums[row, vector].set(self.microkernel.step(sums[row, vector].get(), left, factor))
        for key, total in sums.items():
            self.sums.store(places[key], total.get())

    def _finish(self, slot: Value, number: Value, panel: Value) -> None:
        code, plan, corner = self.code, self.plan, self._corner(number)
        denominator = math.prod(DENOMINATORS[outputs] for outputs in plan.tile)
        shift = (denominator & -denominator).bit_length() - 1
        inverse = int(np.uint32(pow(denominator >> shift, -1, 2**32)).view("int32"))
        # The epilogue is written once, for a whole panel's width.
        sums = code.scratch("int32", math.prod(plan.tile) * plan.width)
        with code.loop(plan.vectors, is_rolled=True) as vector:
            for i, values in self._transformed_sums(
                corner, lambda at: self.sums.load(self._sum_address(at, slot, vector), plan.lanes), _output_transform
            ):
                for j, value in enumerate(values):
                    sums.store((i * plan.tile[1] + j) * plan.width + vector * plan.lanes, (value * inverse) >> shift)
        filters = lanes_from(strip_start(panel, plan.width, self.f.extent), plan.width)
        rows, columns = self._inside(corner)
        with code.loop(rows, is_rolled=True) as y, code.loop(columns, is_rolled=True) as x:
            pixel = sums.load((y * plan.tile[1] + x) * plan.width, plan.width)
            Emitter(code, self._places(corner, y, x, filters), pixel).store(self.nest.output, self.nest.value)
