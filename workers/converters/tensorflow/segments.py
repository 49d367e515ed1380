"""Ops that sort rows into groups, or put groups together again."""

from collections.abc import Callable
from functools import partial

import numpy as np

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.indexing import gather, scatter
from workers.converters.tensorflow.operands import along, is_float, positions, reshaped, scalar, size_of, sliced, vector
from workers.converters.tensorflow.shapes import fill, ones_like
from workers.graph.builder import GraphBuilder, Value

REDUCTIONS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}
# What a segment's sum is divided by, from the number of its rows.
DIVISORS: dict[str, Callable[[GraphBuilder, Value], Value] | None] = {
    "Sum": None,
    "Mean": lambda g, count: count,
    "SqrtN": lambda g, count: g.Sqrt(count),
}


def by_segment(reduction: str, g: GraphBuilder, x: Value, segments: Value, count: Value) -> Value:
    """A negative segment is dropped: it goes to one more row."""
    limits = np.finfo(str(x.dtype)) if is_float(x) else np.iinfo(str(x.dtype))
    neutral = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
    count, segments = scalar(g, g.cast(count, "int64")), g.cast(segments, "int64")
    rows = g.Unsqueeze(g.Where(g.Less(segments, 0), count, segments), [-1])
    start = fill(g, vector(g, [count + 1, g.Shape(x, start=segments.rank)]), g.constant(neutral, x.dtype))
    return sliced(g, scatter(reduction, g, start, rows, x), [0], [-1], [0])


def _count_for(g: GraphBuilder, numbers: Value) -> Value:
    return g.ReduceMax(vector(g, [-1, numbers]), keepdims=0) + 1


def segment_totals(kind: str, g: GraphBuilder, x: Value, segments: Value) -> Value:
    count = _count_for(g, segments)
    totals = by_segment("add", g, x, segments, count)
    if divisor := DIVISORS[kind]:
        sizes = by_segment("add", g, g.cast(ones_like(g, segments), x.dtype), segments, count)
        return totals / along(g, divisor(g, g.Max(sizes, 1)), 0, x.rank)
    return totals


def sorted_segments(reduction: str, g: GraphBuilder, x: Value, segments: Value) -> Value:
    """The largest or least of an empty segment is 0."""
    count = _count_for(g, segments)
    sizes = along(g, by_segment("add", g, ones_like(g, segments), segments, count), 0, x.rank)
    return g.Where(g.Equal(sizes, 0), int(reduction == "mul"), by_segment(reduction, g, x, segments, count))


def gathered_totals(kind: str, g: GraphBuilder, x: Value, indices: Value, segments: Value) -> Value:
    return segment_totals(kind, g, gather(g, x, indices), segments)


for kind, reduction in REDUCTIONS.items():
    maps(f"UnsortedSegment{kind}", ignores=["Tnumsegments"])(partial(by_segment, reduction))
for kind in ("Sum", "Mean"):
    maps(f"Segment{kind}")(partial(segment_totals, kind))
for kind in ("Prod", "Max", "Min"):
    maps(f"Segment{kind}")(partial(sorted_segments, REDUCTIONS[kind]))
for kind in DIVISORS:
    maps(f"SparseSegment{kind}", ignores=["Tsegmentids", "sparse_gradient"])(partial(gathered_totals, kind))


@maps("DenseBincount")
def count_values(g: GraphBuilder, x: Value, size: Value, weights: Value, *, binary_output: bool = False) -> Value:
    """Of each row, for a matrix. No weights means that each is 1, and a value of `size` or more is dropped."""
    size, x = scalar(g, g.cast(size, "int64")), g.cast(x, "int64")
    rows = size_of(g, x, 0) if x.rank == 2 else g.constant([1])
    bins = x + along(g, positions(g, rows) * size, 0, 2) if x.rank == 2 else x
    if binary_output or 0 in weights.dims:
        weights = g.cast(ones_like(g, x), weights.dtype)
    totals = by_segment("add", g, weights, g.Where(g.Less(x, size), bins, -1), rows * size)
    totals = g.Min(totals, 1) if binary_output else totals
    return reshaped(g, totals, [rows, size]) if x.rank == 2 else totals


def _as_rows(g: GraphBuilder, x: Value, numbers: Value) -> Value:
    """With one row for each of the numbers."""
    return x if numbers.rank == 1 else reshaped(g, x, [g.Size(numbers), g.Shape(x, start=numbers.rank)])


@maps("DynamicPartition")
def partition(g: GraphBuilder, x: Value, parts: Value, *, num_partitions: int) -> list[Value]:
    rows, parts = _as_rows(g, x, parts), g.Reshape(parts, [-1])
    return [g.Gather(rows, g.Squeeze(g.NonZero(g.Equal(parts, part)), [0])) for part in range(num_partitions)]


@maps("DynamicStitch", "ParallelDynamicStitch")
def stitch(g: GraphBuilder, *operands: Value) -> Value:
    """Where two rows go to one place, the later one stays."""
    indices, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    places = vector(g, [g.Reshape(each, [-1]) for each in indices])
    rows = g.Concat(*(_as_rows(g, part, each) for part, each in zip(parts, indices, strict=True)), axis=0)
    numbers = g.Range(np.int64(0), g.Size(places), np.int64(1))
    count = _count_for(g, places)
    # A native build needs a largest size. Places that need more leave rows undefined, and fail the run.
    count = g.Min(count, g.Size(places)) if count.value is None else count
    unfilled = fill(g, vector(g, [count]), g.constant(0, "int64"))
    return g.Gather(rows, scatter("max", g, unfilled, g.Unsqueeze(places, [1]), numbers))


maps("Bincount")(lambda g, x, size, weights: count_values(g, g.Reshape(x, [-1]), size, g.Reshape(weights, [-1])))
