"""A softmax that takes a row's scores block by block, and keeps only their largest and the sum of their weights."""

import math
from collections.abc import Callable

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.maths.bits import polynomial
from ops.backends.cpu.maths.transcendental import EXP2
from ops.backends.cpu.schedules.loops import fold
from ops.ir.dimensions import Dim, most

# Less than this of the largest weight counts as 0. That keeps clear of the denormals, which cost 100 cycles each.
LEAST_WEIGHT = 2.0**-100
MAX_HEADROOM = 24
# Beside this number, a small whole one is the last bits.
WHOLE = 1.5 * 2**23

# From the first key's place in the block and the scores of the keys from there on, to their new scores.
Modify = Callable[[Value, Value], Value]


def _exp(x: Value, halvings: int = 0) -> Value:
    """Of a number up to 0 or NaN, and halved so many times."""
    bias = WHOLE + 127 - halvings
    whole = x.fma(1 / math.log(2), bias)
    power = (whole.view("int32") << 23).view("float32")
    return (x < math.log(LEAST_WEIGHT)).where(
        0, polynomial(x.fma(1 / math.log(2), bias - whole), (1, *EXP2[1:])) * power
    )


def _finite(peak: Value) -> Value:
    return peak.equals(-math.inf).where(0, peak)


class OnlineSoftmax:
    """For `rows` rows, of which `height` have a block of scores at a time. Those are read in strips of `width`."""

    def __init__(self, code: Code, rows: int, height: int, block: int, width: int, keys: Dim) -> None:
        self.code, self.width, self.lanes = code, width, code.lanes("float32")
        # Whole vectors are stored on either side of a row's scores.
        self._stride = block + 2 * self.lanes
        self.scores = code.scratch("float32", height * self._stride)
        self._peaks, self.totals = code.scratch("float32", rows), code.scratch("float32", rows)
        # The weights add up to no more than 1, so the undivided sum of the values cannot overflow.
        self._halvings = min(most(keys).bit_length(), MAX_HEADROOM)

    def start_of(self, line: Value | int) -> Value:
        """In `scores`."""
        return self.code.as_value(line, "int64") * self._stride + self.lanes

    def begin(self, row: Value, sink: Value) -> None:
        self._peaks.store(row, sink)
        self.totals.store(row, _exp(sink - _finite(sink), self._halvings))

    def weigh(
        self,
        row: Value,
        line: Value | int,
        strips: tuple[Value, Value],
        seen: tuple[Value, Value],
        modify: Modify | None,
    ) -> Value:
        """Turn the scores in these strips into weights, and give the factor for what the row has summed so far."""
        code, scores, lanes, origin = self.code, self.scores, self.lanes, self.start_of(line)
        low, high = (each * self.width for each in strips)
        first = seen[0].at_least(low).at_most(high)
        end = seen[1].at_least(first).at_most(high)
        if modify:
            with code.loop(vectors := (end - first) / lanes) as number:
                at = first + number * lanes
                scores.store(origin + at, modify(at, scores.load(origin + at, lanes)).spread(lanes))
            with code.loop(end, first + vectors * lanes) as at:
                scores.store(origin + at, modify(at, scores.load(origin + at)))
        hidden = code.as_value(-math.inf, "float32").spread(lanes)
        with code.loop((first - low + (lanes - 1)) / lanes) as number:
            scores.store(origin + first - (number + 1) * lanes, hidden)
        with code.loop((high - end + (lanes - 1)) / lanes) as number:
            scores.store(origin + end + number * lanes, hidden)

        before = self._peaks.load(row)
        peaks = code.register("float32", self.width, before)
        with code.loop(strips[1], strips[0]) as strip:
            # This passes over NaN, whose weight then spoils the row.
            peaks.set(peaks.get().at_least(scores.load(origin + strip * self.width, self.width)))
        peak = peaks.get()
        while peak.lanes > 1:
            peak = peak.pick(range(half := peak.lanes // 2)).at_least(peak.pick(range(half, 2 * half)))
        totals, base = code.register("float32", self.width, 0), _finite(peak)
        with code.loop(strips[1], strips[0]) as strip:
            weights = _exp(scores.load(at := origin + strip * self.width, self.width) - base, self._halvings)
            scores.store(at, weights)
            totals.set(totals.get() + weights)
        factor = _exp(before - base)
        self._peaks.store(row, peak)
        self.totals.store(row, self.totals.load(row).fma(factor, fold(totals.get(), "add")))
        return factor
