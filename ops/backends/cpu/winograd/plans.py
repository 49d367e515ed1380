"""Tile and block sizes, and what they cost against a direct convolution. Costs are in vector instructions."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from opforge.plugin import Target
from ops.backends.cpu.gemm.microkernels import elementwise_microkernel
from ops.backends.cpu.gemm.tiles import SUMS_IN_FLIGHT, rows_per_tile, suits_slivers
from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.cpu.winograd.transforms import TAPS, span

TILE_SHAPES = ((4, 4), (4, 2), (2, 4), (2, 2))
FLOAT_BYTES = 4
# For a byte of weights from memory, and for a vector through the input or the output transform.
FETCH_COST, TRANSFORM_COST = 0.45, 11
# Tiles that are transformed together: few if the weights stay in cache beside them, else enough to repay a fetch.
FEW_TILES, MANY_TILES = 14, 32
MAX_VECTORS = 4
# With late filters: for a product, which loads its own input, and for transforming a vector of filters.
LATE_PRODUCT_COST, LATE_TRANSFORM_COST = 1.3, 1.7
LATE_TILE, LATE_SPARE_REGISTERS = (4, 4), 8


@dataclass(frozen=True)
class Layer:
    batch: int
    filters: int
    height: int
    width: int
    channels: int

    def direct_cost(self, target: Target) -> float:
        vectors = ceil_div(self.filters * FLOAT_BYTES, target.vector_bytes)
        products = self.batch * self.height * self.width * vectors * self.channels * TAPS**2
        return max(products, FETCH_COST * self.filters * self.channels * TAPS**2 * FLOAT_BYTES)


@dataclass(frozen=True)
class Plan:
    """A block has `groups` of `rows` tiles. Each group's sums for a panel of `vectors` are held in registers."""

    layer: Layer
    tile: tuple[int, int]
    lanes: int
    vectors: int
    rows: int
    groups: int
    # Whether the filters are transformed at run time.
    is_late: bool = False

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.layer.batch, ceil_div(self.layer.height, self.tile[0]), ceil_div(self.layer.width, self.tile[1])

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def positions(self) -> int:
        return span(self.tile[0]) * span(self.tile[1])

    @property
    def block(self) -> int:
        return self.rows * self.groups

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiles, self.block)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.layer.filters, self.width)

    @property
    def weight_bytes(self) -> int:
        values = TAPS**2 if self.is_late else self.positions
        return values * self.layer.channels * self.panels * self.width * FLOAT_BYTES

    def panel_columns(self) -> np.ndarray:
        """Each panel's filters. The last vectors move back to end at the last filter."""
        starts = np.minimum(np.arange(self.panels * self.vectors) * self.lanes, self.layer.filters - self.lanes)
        return np.add.outer(starts, np.arange(self.lanes)).reshape(self.panels, -1)

    def keeps_weights(self, target: Target) -> bool:
        return self.weight_bytes <= target.l2_bytes * 0.6

    def cost(self, target: Target) -> float:
        slots = max(self.rows * self.vectors, self.rows + self.vectors, SUMS_IN_FLIGHT)
        step = (
            LATE_PRODUCT_COST * self.rows + LATE_TRANSFORM_COST
            if self.is_late
            else slots + 0.2 * (self.rows + self.vectors)
        )
        products = self.blocks * self.groups * self.panels * self.positions * (self.layer.channels + 3) * step
        fetches = FETCH_COST * self.weight_bytes * (1 if self.keeps_weights(target) else (self.blocks + 1) / 2)
        vectors = ceil_div(self.layer.channels, self.lanes) + self.panels * self.vectors
        # Fetching mostly overlaps with multiplying.
        overlapped = max(products, fetches) + min(products, fetches) / 4
        return overlapped + self.tiles * self.positions * vectors * TRANSFORM_COST


@lru_cache
def best_plan(layer: Layer, target: Target, tile: tuple[int, int] | None = None) -> Plan:
    lanes = min(target.vector_bytes // FLOAT_BYTES, 1 << min(layer.channels, layer.filters).bit_length() - 1)
    if owner := target.shares_weights_of:
        theirs = best_plan(layer, owner, tile)
        if theirs.is_late and owner.vector_registers == target.vector_registers:
            return theirs
        # Late filters need many registers. A variant with fewer has a copy of its own, so that is the smallest.
        tile = min(TILE_SHAPES) if theirs.is_late else theirs.tile
    plans, widths = [], [count for count in range(1, MAX_VECTORS + 1) if suits_slivers(target, count * lanes)]
    for shape, vectors in product([tile] if tile else TILE_SHAPES, widths):
        for rows in range(1, rows_per_tile(target, vectors, elementwise_microkernel(target, "float32")) + 1):
            one = Plan(layer, shape, lanes, vectors, rows, 1)
            blocks = ceil_div(one.tiles, FEW_TILES if one.keeps_weights(target) else MANY_TILES)
            plans.append(Plan(layer, shape, lanes, vectors, rows, ceil_div(one.tiles, blocks * rows)))
    if not owner and tile in (None, LATE_TILE) and layer.channels % lanes == 0:
        tiles = Plan(layer, LATE_TILE, lanes, 1, 1, 1).tiles
        groups = ceil_div(tiles, (target.vector_registers - LATE_SPARE_REGISTERS) // span(LATE_TILE[1]))
        if tiles <= FEW_TILES:
            plans.append(Plan(layer, LATE_TILE, lanes, 1, ceil_div(tiles, groups), groups, is_late=True))
    return min(plans, key=lambda plan: plan.cost(target))
