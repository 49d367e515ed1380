"""What the schedules share: threaded grids, vector widths and accumulators."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ops.backends.cpu.code import Code, Register, Value
from ops.backends.cpu.emitter import Emitter, Place
from ops.backends.cpu.maths.arithmetic import multiply_add
from ops.backends.cpu.maths.primitives import PRIMITIVES
from ops.ir.dimensions import Dim, exact_quotient, is_static, least, maximum, most, typical
from ops.ir.expressions import Expr, subexpressions
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest
from ops.ir.stages import identity_of
from ops.passes.costs import cost_of

# Vector instructions that outweigh handing a task to another thread.
WORK_PER_TASK = 12_000
# A loop this long divides evenly enough among threads.
SHAREABLE_EXTENT = 32
# A branch after every few taps of a window is often mispredicted.
MAX_UNROLLED_WINDOW = 9
# Independent accumulators, to hide the latency of one.
ACCUMULATORS = 4
UNROLLED_STEPS = 4


@dataclass(frozen=True)
class Schedule:
    """`emit` writes a nest into the last of the functions, and may add ones that run after it.

    With `keeps_axes`, the nest has a loop for each axis of the stage, in the order of its shape. Where the stage is cut
    into tiles, their sizes are multiples of `tile`. One that `inlines_operands` reads each element only a few times, so
    views and masks are computed where it reads them. `flops` counts those of a nest whose term only names its operands.
    """

    emit: Callable[[list[Code], Nest], None]
    channels_last: bool = False
    keeps_axes: bool = False
    tile: tuple[int, ...] = ()
    weight_growth: int = 1
    is_tiled: bool = True
    inlines_operands: bool = False
    flops: Callable[[Nest], Dim] | None = None


def ceil_div(count: Any, size: Any) -> Any:
    return -(-count // size)


def worthwhile_tasks(code: Code, *nests: Nest) -> Dim:
    if code.block_origin:
        return 1
    work = sum(nest.points * (cost_of(nest.value) + 1 + nest.depth * cost_of(nest.source)) for nest in nests)
    blocks = math.prod(ceil_div(block.extent, block.height) for block in nests[0].blocks)
    return work * blocks // code.lanes("float32") // WORK_PER_TASK


def register_lanes(code: Code, *terms: Expr | None) -> int:
    """The lanes of one register of the widest value."""
    dtypes = {node.dtype for node in subexpressions(*filter(None, terms)) if node.op not in ("index", "constant")}
    return min(map(code.lanes, dtypes), default=code.lanes("float32"))


def unflatten(number: Value, extents: Sequence[Dim]) -> list[Value]:
    """The digits of a mixed-radix number, most significant first."""
    digits, rest = [], number.code.unsigned(number, math.prod(extents))
    for extent in reversed(extents[1:]):
        digits.append((rest % extent).cast("int64"))
        rest = rest / extent
    return [rest.cast("int64"), *reversed(digits)] if extents else []


@contextmanager
def grid(code: Code, extents: Sequence[Dim], tasks: Dim) -> Iterator[list[Value]]:
    """Nested loops, of which this task runs its share: of the first long one, or else of all of them as one."""
    if not is_static(*extents):
        with _dynamic_grid(code, extents, tasks) as counters:
            yield counters
        return
    shared = next((at for at, extent in enumerate(extents) if extent >= SHAREABLE_EXTENT), None)
    start, end = code.share(math.prod(extents) if shared is None else extents[shared], tasks)
    with ExitStack() as loops:
        if shared is None:
            yield unflatten(loops.enter_context(code.loop(end, start)), extents)
        else:
            yield [
                loops.enter_context(code.loop(end, start) if at == shared else code.loop(extent))
                for at, extent in enumerate(extents)
            ]


@contextmanager
def _dynamic_grid(code: Code, extents: Sequence[Dim], tasks: Dim) -> Iterator[list[Value]]:
    """Any loop may turn out short, so the outer ones are shared as one. Only its rows need a division."""
    totals = list(accumulate(extents, operator.mul))
    enough = next((at for at, total in enumerate(totals) if least(total) >= SHAREABLE_EXTENT), len(extents) - 1)
    last_dynamic = max(at for at, extent in enumerate(extents) if not is_static(extent))
    is_long = typical(totals[last_dynamic]) >= SHAREABLE_EXTENT
    shared = min(enough, last_dynamic) if is_long else enough
    start, end = code.share(totals[shared], tasks)
    length = maximum(extents[shared], 1)
    with ExitStack() as loops:
        counters = list[Value]()
        if shared:
            row = loops.enter_context(code.loop((end + (length - 1)) / length, start / length))
            counters, start, end = unflatten(row, extents[:shared]), start - row * length, end - row * length
            start, end = start.at_least(0), end.at_most(length)
        counters.append(loops.enter_context(code.loop(end, start)))
        yield counters + [loops.enter_context(code.loop(extent)) for extent in extents[shared + 1 :]]


def places_of(loops: Sequence[Loop], counters: Sequence[Value]) -> dict[Axis, Place]:
    return {loop.axis: Place(counter) for loop, counter in zip(loops, counters, strict=False)}


@contextmanager
def serial(code: Code, loops: Sequence[Loop]) -> Iterator[dict[Axis, Place]]:
    with ExitStack() as stack:
        yield places_of(loops, [stack.enter_context(code.loop(loop.extent)) for loop in loops])


def unrolled(code: Code, end: Any, start: Any = 0) -> Iterator[Value]:
    """A loop's counter, for each copy of its body."""
    count = end - start
    whole = count // UNROLLED_STEPS if isinstance(count, int) else count / UNROLLED_STEPS
    with code.loop(whole) as number:
        first = number * UNROLLED_STEPS + start
        yield from (first + n if n else first for n in range(UNROLLED_STEPS))
    if not isinstance(count, int) or count % UNROLLED_STEPS:
        with code.loop(end, whole * UNROLLED_STEPS + start) as rest:
            yield rest


def versions(code: Code, truth: Dim) -> Iterator[bool]:
    """Each value that a truth of sizes may have, inside the branch where it has it."""
    if is_static(truth):
        yield bool(truth)
        return
    for value in (True, False):
        with code.when(code.as_value(truth, "int64").equals(int(value))):
            yield value


def window_points(loops: Sequence[Loop], limit: int) -> tuple[list[Loop], list[dict[Axis, Place]]]:
    """The outer loops, and each point of the innermost ones, which are written out if they have this many at most."""
    counts = (math.prod(loop.extent for loop in loops[n:]) for n in range(len(loops) + 1))
    kept = next(n for n, count in enumerate(counts) if is_static(count) and count <= limit)
    points = np.ndindex(*(loop.extent for loop in loops[kept:]))
    return list(loops[:kept]), [
        {loop.axis: Place().shifted(at) for loop, at in zip(loops[kept:], point, strict=True)} for point in points
    ]


def power_of_two_within(size: Dim) -> int:
    return 1 << max(most(size), 1).bit_length() - 1


def strip_width(extent: Dim, lanes: int, most_vectors: int) -> int:
    """The lanes to take in one step along a loop. The last step overlaps the one before, so there is no tail."""
    if most(extent) <= lanes:
        return extent if isinstance(extent, int) else power_of_two_within(extent)
    usual = max(typical(extent), lanes)
    widths = [lanes << doubling for doubling in range(most_vectors.bit_length()) if lanes << doubling <= usual]
    step_overhead = lanes // 2
    return min(widths, key=lambda width: ceil_div(usual, width) * (width + step_overhead))


def strip_start(step: Value, width: Dim, extent: Dim) -> Value:
    return step * width if exact_quotient(extent, width) is not None else (step * width).at_most(extent - width)


def strips(
    step: Value, width: int, extent: Dim, *narrower: int, skew: Value | None = None
) -> Iterator[tuple[Value, int]]:
    """The start and the width of one of a loop's steps, for each version of the step's code.

    A symbolic extent may be less than the width. So the step is also written for the `narrower` widths and for 1, which
    take short loops and short ends. With a `skew`, steps start that much sooner, and end with the widest that fits.
    """
    code, widths = step.code, [width]
    for each in (*narrower, 1):
        if 0 < each < widths[-1] and least(extent) < widths[-1] and exact_quotient(extent, widths[-1]) is None:
            widths.append(each)
    start = (
        strip_start(step, width, extent) if skew is None else (step * width - skew).at_least(0).at_most(extent - width)
    )
    # A skewed loop has one step more, even if it is empty.
    if len(widths) == 1 and (skew is None or least(extent) >= width):
        yield start, width
        return
    size = code.as_value(extent, "int64")
    rest = size - step * width
    is_wide = (size >= width) & (rest > min(2 * widths[1], width // 2)) if skew is None else size >= width
    with code.when(is_wide):
        yield start, width
    with code.when(~is_wide):
        for wider, each in pairwise(widths):
            fits = size >= each if wider == width else (size >= each) & (size < wider)
            with code.when(fits), code.loop((rest + (each - 1)) / each) as number:
                yield (step * width + number * each).at_most(extent - each), each


def vector_strips(
    step: Value, width: int, extent: Dim, lanes: int, skew: Value | None = None
) -> Iterator[tuple[Value, int]]:
    return strips(step, width, extent, lanes, lanes // 4, skew=skew)


def tile_height(extent: Dim, tallest: int) -> int:
    """For `strips` of a symbolic number of rows: one that wastes few of the typical number, and suits others too."""
    heights = range(min(tallest, max(most(extent), 1)), 0, -1)[: 1 + tallest // 4]
    return min(heights, key=lambda height: ceil_div(typical(extent), height) * (height + 0.5))


def lanes_from(start: Value | None, width: int) -> Place:
    return Place(start, np.arange(width))


def total_dtype(nest: Nest, terms_per_lane: Dim, limit: int) -> str:
    assert nest.source is not None
    long_sum = nest.combine == "add" and nest.source.dtype == "float32" and most(terms_per_lane) > limit
    return "float64" if long_sum else nest.source.dtype


class Accumulator:
    """A reduction's running result, in one register."""

    def __init__(self, code: Code, combine: str, dtype: str, lanes: int) -> None:
        self.combine = combine
        self.register: Register = code.register(dtype, lanes, identity_of(combine, dtype))

    def get(self) -> Value:
        return self.register.get()

    def take(self, value: Value) -> None:
        self.register.set(PRIMITIVES[self.combine](value.cast(self.register.dtype), self.get()))

    def take_term(self, emitter: Emitter, source: Expr) -> None:
        if self.combine == "add" and source.op == "multiply" and source.dtype == self.register.dtype:
            self.register.set(multiply_add(*map(emitter.value, source.args), self.get()))  # type: ignore[call-arg]
        else:
            self.take(emitter.value(source))


def fold(value: Value, combine: str, lanes: int = 1) -> Value:
    """Combine halves until this many lanes are left. The width is a power of two."""
    while value.lanes > lanes:
        half = value.lanes // 2
        value = PRIMITIVES[combine](value.pick(range(half)), value.pick(range(half, value.lanes)))
    return value


def fold_each(vectors: list[Value], combine: str) -> Value:
    """A vector of each vector's result. Folding them in pairs takes a third of the shuffles."""
    code, count, lanes = vectors[0].code, len(vectors), vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = [[vectors[at], vectors[min(at + 1, len(vectors) - 1)]] for at in range(0, len(vectors), 2)]
        vectors = [
            PRIMITIVES[combine](*(code.shuffle(pair, range(odd, 2 * lanes, 2)) for odd in (0, 1))) for pair in pairs
        ]
    return code.shuffle(vectors, range(count))


def padded(value: Value, lanes: int, fill: float) -> Value:
    """A vector lengthened to this many lanes."""
    code = value.code
    return code.shuffle(
        [value, code.as_value(fill, value.dtype).spread(value.lanes)], [min(n, value.lanes) for n in range(lanes)]
    )
