"""Tile, block and chunk sizes for Winograd in integers, and what they cost against a direct convolution."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from opforge.plugin import Target
from ops.backends.cpu.gemm.microkernels import Microkernel, microkernel_for, sums_in_16_bits
from ops.backends.cpu.gemm.tiles import SUMS_IN_FLIGHT, rows_per_tile
from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.cpu.winograd.plans import TILE_SHAPES, Layer, Plan
from ops.backends.cpu.winograd.transforms import TAPS, span

# In steps of the microkernel, for a vector at one position.
INPUT_COST, FILTER_COST, OUTPUT_COST = 4, 2, 5
# A block's transformed input may take this share of the second cache, and a row of transformed filters of the first.
INPUT_SHARE, FILTER_SHARE = 0.6, 0.4
MIN_STRIP = 8


def pair_microkernel(target: Target) -> Microkernel | None:
    found = microkernel_for(target, "int16", "int8")
    return found if found and found.kr == 2 and sums_in_16_bits(target) else None


@dataclass(frozen=True)
class IntegerPlan(Plan):
    """The channels are taken in strips, of which the last moves back to end with them, and the strips in chunks."""

    strip: int = 0
    strips_a_chunk: int = 0

    @property
    def strips(self) -> int:
        return ceil_div(self.layer.channels, self.strip)

    @property
    def chunks(self) -> int:
        return ceil_div(self.strips, self.strips_a_chunk)

    def panel_columns(self) -> np.ndarray:
        """The last panel moves back whole."""
        starts = np.minimum(np.arange(self.panels) * self.width, self.layer.filters - self.width)
        return np.add.outer(starts, np.arange(self.width))

    def cost(self, target: Target) -> float:
        steps, vectors = self.strips * self.strip // 2, self.panels * self.vectors
        slots = max(self.rows * self.vectors, SUMS_IN_FLIGHT / 2) + 0.35 * (self.rows + self.vectors)
        products = self.groups * self.panels * (steps + 1.5 * self.chunks) * slots
        transforms = FILTER_COST * steps * vectors + self.block * (INPUT_COST * self.strips + OUTPUT_COST * vectors)
        return self.blocks * self.positions * (products + transforms)


def direct_cost(layer: Layer, target: Target) -> float:
    steps, vectors = TAPS * ceil_div(TAPS * layer.channels, 2), ceil_div(4 * layer.filters, target.vector_bytes)
    return layer.batch * layer.height * layer.width * vectors * steps


@lru_cache
def best_integer_plan(layer: Layer, target: Target, tile: tuple[int, int] | None = None) -> IntegerPlan:
    microkernel, lanes, plans = pair_microkernel(target), target.vector_bytes // 4, list[IntegerPlan]()
    assert microkernel is not None
    strips = [size for size in (2 * lanes, lanes) if MIN_STRIP <= size <= layer.channels]
    widths = [vectors for vectors in (2, 1) if vectors * lanes <= layer.filters]
    for shape, vectors, strip in product([tile] if tile else TILE_SHAPES, widths, strips):
        count, strip_bytes = ceil_div(layer.channels, strip), span(shape[1]) * strip * vectors * lanes * 2
        chunks = ceil_div(count, max(int(FILTER_SHARE * target.l1_bytes // strip_bytes), 1))
        for rows in range(1, rows_per_tile(target, vectors, microkernel) + 1):
            one = Plan(layer, shape, lanes, vectors, rows, 1)
            fitting = max(int(INPUT_SHARE * target.l2_bytes // (one.positions * count * strip * 2 * rows)), 1)
            groups = ceil_div(one.blocks, ceil_div(one.blocks, fitting))
            plans.append(IntegerPlan(layer, shape, lanes, vectors, rows, groups, True, strip, ceil_div(count, chunks)))
    return min(plans, key=lambda plan: plan.cost(target))
