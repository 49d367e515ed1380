"""Where Winograd in integers finds its filters, which stay bytes."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.gemm.operands import in_words
from ops.backends.cpu.gemm.slivers import located, shared_slivers
from ops.backends.cpu.gemm.tiles import Tiling
from ops.backends.cpu.schedules.loops import ceil_div, strip_start
from ops.backends.cpu.schedules.packing import packed
from ops.backends.cpu.winograd.integer_plans import IntegerPlan
from ops.backends.cpu.winograd.transforms import TAPS, span
from ops.ir.expressions import Expr
from ops.ir.nests import Loop

# A step's number, a vector's number in the panel, and that vector's taps. Each lane has two channels in int16.
Taps = tuple[Value, int, list[Value]]
CHANNELS_A_WORD = 4


class PanelFilters:
    """By panel, pair of channels, tap and filter. `loops` are the channels, the window's two and the filters."""

    def __init__(self, code: Code, plan: IntegerPlan, filters: Expr, loops: Sequence[Loop]) -> None:
        self.code, self.plan = code, plan
        self.weights = code.memory(packed(filters, loops, partial(_in_panels, plan)))

    def each_step(self, panel: Value, first_step: Value, steps: Value, row: int) -> Iterator[Taps]:
        """The loop for each row of positions fetches its share of the next chunk."""
        plan, size = self.plan, 2 * self.plan.lanes
        step_size = 2 * TAPS**2 * plan.width
        first = (panel * (plan.strips * plan.strip // 2) + first_step) * step_size
        with self.code.loop(steps) as k:
            share = ceil_div(step_size, span(plan.tile[0]))
            self.weights.prefetch(first + steps * (step_size + row * share) + k * share, share, 2)
            for vector in range(plan.vectors):
                start = first + k * step_size + vector * size
                taps = (self.weights.load(start + tap * 2 * plan.width, size) for tap in range(TAPS**2))
                yield k, vector, [each.cast("int16") for each in taps]


class SliverFilters:
    """As the direct convolution of a variant with VNNI has them: by sliver, tap, word of channels and filter."""

    def __init__(self, code: Code, plan: IntegerPlan, filters: Expr, loops: Sequence[Loop], slivers: Tiling) -> None:
        self.code, self.plan, self.slivers = code, plan, slivers
        self.tap_size = plan.layer.channels // CHANNELS_A_WORD * slivers.lanes
        channels, *window, columns = loops
        self.weights = code.memory(packed(filters, [*window, channels, columns], partial(_in_slivers, slivers)))

    def each_step(self, panel: Value, first_step: Value, steps: Value, row: int) -> Iterator[Taps]:
        plan, pitch, size = self.plan, self.slivers.lanes, TAPS**2 * self.tap_size
        column, top, words = strip_start(panel, plan.width, plan.layer.filters), first_step / 2, steps / 2
        firsts = [column + at for at in range(0, plan.width, plan.lanes)]
        starts = located(self.slivers, size, firsts, plan.lanes, plan.layer.filters % plan.width > 0)
        is_last = ((top + words) * pitch).equals(self.tap_size)
        to_next = is_last.where(ceil_div(plan.width, pitch) * size - top * pitch, words * pitch)
        # Each byte goes to the high half of its int16, from where a shift brings it down with its sign.
        doubled = np.add.outer(np.arange(plan.lanes) * CHANNELS_A_WORD, [0, 0, 1, 1]).ravel()
        with self.code.loop(words) as word:
            rows = [start + (top + word) * pitch for start in starts]
            for tap in range(row, TAPS**2, span(plan.tile[0])):
                for start in rows[:: pitch // plan.lanes]:
                    self.weights.prefetch(start + to_next + tap * self.tap_size, 1, 2)
            for vector, half in np.ndindex(plan.vectors, 2):
                taps = (self.weights.load(rows[vector] + tap * self.tap_size, plan.lanes) for tap in range(TAPS**2))
                pairs = [each.view("int8").pick((doubled + 2 * half).tolist()).view("int16") >> 8 for each in taps]
                yield word * 2 + half, vector, pairs


def stored_filters(code: Code, plan: IntegerPlan, filters: Expr, loops: Sequence[Loop]) -> PanelFilters | SliverFilters:
    slivers = shared_slivers(code.target, plan.layer.filters)
    if slivers and plan.layer.channels % plan.strip == 0 == plan.layer.filters % plan.lanes:
        return SliverFilters(code, plan, filters, loops, slivers)
    return PanelFilters(code, plan, filters, loops)


def _in_panels(plan: IntegerPlan, filters: np.ndarray) -> np.ndarray:
    """A channel that the last strip repeats has zeros there."""
    channels, strip = plan.layer.channels, plan.strip
    last = (plan.strips - 1) * strip
    whole = np.insert(filters, [last] * (-channels % strip), 0, 0).reshape(-1, 2, TAPS**2, plan.layer.filters)
    return np.stack([np.moveaxis(whole[..., columns], 1, -1) for columns in plan.panel_columns()]).copy()


def _in_slivers(slivers: Tiling, filters: np.ndarray) -> np.ndarray:
    words = in_words(filters.reshape(-1, CHANNELS_A_WORD, slivers.columns), "int32")
    return slivers.in_panels(words, len(words), "int32")
