"""Products for a few tiles against many filters. Transformed filters would take longer to fetch than to make."""

import numpy as np

from ops.backends.cpu.code import Code, Memory, Value
from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.cpu.winograd.plans import Plan
from ops.backends.cpu.winograd.transforms import TAPS, at_points, point_scales, span

STEPS_FETCHED_AHEAD = 2


def by_vector(plan: Plan, filters: np.ndarray) -> np.ndarray:
    """The filters as they are, one vector of them after another."""
    return np.stack([filters[..., columns] for columns in plan.panel_columns()], dtype="float32")


def input_address(plan: Plan, slot: Value, position: Value | int, first_channel: Value) -> Value:
    """A vector's worth of channels lies together, for all positions and tiles."""
    return first_channel * (plan.positions * plan.block) + (slot + position * plan.block) * plan.lanes


def multiply(code: Code, plan: Plan, inputs: Memory, filters: Memory, sums: Memory, panel: Value) -> None:
    """Fills `sums` by tile and position. A step takes a vector's worth of channels, which fit the first cache."""
    lanes, (height, width) = plan.lanes, map(span, plan.tile)
    channel_size = TAPS**2 * lanes
    first = panel * (plan.layer.channels * channel_size)

    def row_of_positions(i: int, first_tile: Value, channel: Value) -> None:
        start = first + channel * channel_size
        row, cells = input_address(plan, first_tile, i * width, channel), first_tile * (plan.positions * lanes)
        places = {(n, j): cells + (n * plan.positions + i * width + j) * lanes for j, n in np.ndindex(width, plan.rows)}
        totals = {key: code.register("float32", lanes, sums.load(at, lanes)) for key, at in places.items()}
        with code.loop(lanes) as k:
            share, row_share = ceil_div(channel_size, height), width * plan.block
            filters.prefetch(start + (k + i * lanes) * share + STEPS_FETCHED_AHEAD * lanes * channel_size, share, 2)
            inputs.prefetch(row + (k + lanes) * row_share, row_share)
            taps = [filters.load(start + k * channel_size + tap * lanes, lanes) for tap in range(TAPS**2)]
            factors = at_points([at_points(taps[x::TAPS], plan.tile[0])[i] for x in range(TAPS)], plan.tile[1])
            for (n, j), total in totals.items():
                total.set(factors[j].fma(inputs.load(row + k + (j * plan.block + n) * lanes), total.get()))
        for key, total in totals.items():
            sums.store(places[key], total.get())

    with code.loop(plan.block * plan.positions) as cell:
        sums.store(cell * lanes, code.as_value(0, "float32").spread(lanes))
    with code.loop(plan.layer.channels // lanes) as step, code.loop(plan.groups) as group:
        for i in range(height):
            row_of_positions(i, group * plan.rows, step * lanes)
    with code.loop(plan.block) as slot:
        for position, scale in enumerate(np.kron(*map(point_scales, plan.tile))):
            at = slot * (plan.positions * lanes) + position * lanes
            sums.store(at, sums.load(at, lanes) * scale)
