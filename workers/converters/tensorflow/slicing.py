"""Parts of a tensor, and borders around it."""

from dataclasses import dataclass

from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps, operands
from workers.converters.tensorflow.complex_numbers import partwise
from workers.converters.tensorflow.operands import FAR, Size, axis_of, entry, ints, malformed, size_of, vector
from workers.graph.builder import GraphBuilder, Value


@dataclass(frozen=True)
class Span:
    axis: int
    start: Size
    end: Size
    step: int


def _span(x: Value, axis: int, start: Size | None, end: Size | None, step: int) -> Span | None:
    """Python's `start:end:step` in ONNX's terms, or None for a whole axis."""
    size = x.dims[axis]
    if size is not None and not isinstance(start, Value) and not isinstance(end, Value):
        taken = range(size)[start:end:step]
        if taken == range(size):
            return None
        return Span(axis, taken.start, taken.stop if taken.stop >= 0 else -FAR, step) if taken else Span(axis, 0, 0, 1)
    if start is None and end is None and step == 1:
        return None
    first, last = (0, FAR) if step > 0 else (-1, -FAR)
    return Span(axis, first if start is None else start, last if end is None else end, step)


def _cut(g: GraphBuilder, x: Value, spans: list[Span | None]) -> Value:
    cuts = [span for span in spans if span]
    starts, ends = [span.start for span in cuts], [span.end for span in cuts]
    return operands.sliced(g, x, starts, ends, [span.axis for span in cuts], [span.step for span in cuts])


@maps("StridedSlice")
@partwise
def strided_slice(
    g: GraphBuilder,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    steps = ints(strides, "strides")
    indexed_axes = sum(not (ellipsis_mask | new_axis_mask) >> position & 1 for position in range(len(steps)))
    if indexed_axes > x.rank or ellipsis_mask.bit_count() > 1 or 0 in steps:
        raise malformed(f"its slices do not fit a tensor of {x.rank} dimensions")
    spans: list[Span | None] = []
    picks: dict[int, Size] = {}
    new_axes: list[int] = []
    axis = 0
    for position, step in enumerate(steps):
        bit = 1 << position
        if ellipsis_mask & bit:
            axis += x.rank - indexed_axes
        elif new_axis_mask & bit:
            new_axes.append(axis - len(picks) + len(new_axes))
        elif shrink_axis_mask & bit:
            picks[axis] = entry(g, begin, position)
            axis += 1
        else:
            start = None if begin_mask & bit else entry(g, begin, position)
            stop = None if end_mask & bit else entry(g, end, position)
            spans.append(_span(x, axis, start, stop, step))
            axis += 1
    x = _cut(g, x, spans)
    for axis, index in reversed(picks.items()):
        x = g.Gather(x, operands.scalar(g, index) if isinstance(index, Value) else index, axis=axis)
    return g.Unsqueeze(x, new_axes) if new_axes else x


@maps("TensorStridedSliceUpdate")
def update_slice(
    g: GraphBuilder, x: Value, begin: Value, end: Value, strides: Value, value: Value, **masks: int
) -> Value:
    numbers = operands.reshaped(g, operands.positions(g, g.Size(x)), [g.Shape(x)])
    places = strided_slice(g, numbers, begin, end, strides, **masks)
    updates = g.Reshape(g.Expand(value, g.Shape(places)), [-1])
    return operands.reshaped(g, g.ScatterND(g.Reshape(x, [-1]), g.Reshape(places, [-1, 1]), updates), [g.Shape(x)])


@maps("Slice")
@partwise
def slice_(g: GraphBuilder, x: Value, begin: Value, size: Value) -> Value:
    spans = []
    for axis in range(x.rank):
        start, count = entry(g, begin, axis), entry(g, size, axis)
        if isinstance(count, Value):
            end: Size | None = g.Where(g.Less(count, 0), size_of(g, x, axis), start + count)
        else:
            end = None if count == -1 else start + count
        spans.append(_span(x, axis, start or None, end, 1))
    return _cut(g, x, spans)


@maps("Split")
@partwise
def split(g: GraphBuilder, axis: Value, x: Value, *, num_split: int) -> list[Value]:
    position = axis_of(axis, x.rank)
    if (x.dims[position] or 0) % num_split:
        raise malformed(f"it splits {x.dims[position]} entries into {num_split} equal parts")
    return g.ops("Split", num_split, x, axis=position, num_outputs=num_split) if num_split > 1 else [x]


@maps("SplitV")
@partwise
def split_by_sizes(g: GraphBuilder, x: Value, sizes: Value, axis: Value, *, num_split: int) -> list[Value]:
    position, sizes = axis_of(axis, x.rank), g.cast(sizes, "int64")
    if sizes.value is None or -1 in sizes.value:
        rest = size_of(g, x, position) - g.ReduceSum(g.Max(sizes, 0))
        sizes = g.Where(g.Less(sizes, 0), rest, sizes)
    return [operands.keeping_sizes(part, x, [position]) for part in g.ops("Split", num_split, x, sizes, axis=position)]


@maps("Unpack")
@partwise
def unpack(g: GraphBuilder, x: Value, *, num: int, axis: int = 0) -> list[Value]:
    if x.dims[axis] not in (None, num):
        raise malformed(f"it unpacks {x.dims[axis]} entries into {num}")
    return [g.Gather(x, index, axis=axis) for index in range(num)]


@maps("ReverseV2")
@partwise
def reverse(g: GraphBuilder, x: Value, axis: Value) -> Value:
    return _cut(g, x, [_span(x, axis_of(each, x.rank), None, None, -1) for each in ints(axis, "axis")])


@maps("Roll")
@partwise
def roll(g: GraphBuilder, x: Value, shift: Value, axis: Value) -> Value:
    for position, each in enumerate(ints(axis, "axis")):
        rolled = axis_of(each, x.rank)
        seam = g.Mod(-vector(g, [entry(g, vector(g, [shift]), position)]), size_of(g, x, rolled))
        parts = operands.sliced(g, x, [seam], [FAR], [rolled]), operands.sliced(g, x, [0], [seam], [rolled])
        x = operands.keeping_sizes(g.Concat(*parts, axis=rolled), x, [])
    return x


@maps("Pad", "PadV2")
@partwise
def pad(g: GraphBuilder, x: Value, paddings: Value, fill: Value | None = None, *, mode: str = "constant") -> Value:
    if x.shape == () or (paddings.value is not None and not paddings.value.any()):
        return x
    starts, ends = (g.Gather(paddings, side, axis=1) for side in (0, 1))
    pairs = zip(operands.known_sizes(starts), operands.known_sizes(ends), strict=True)
    padded_axes = [axis for axis, pair in enumerate(pairs) if pair != (0, 0)]
    return operands.keeping_sizes(g.Pad(x, vector(g, [starts, ends]), fill, mode=mode), x, padded_axes)


@maps("MirrorPad")
def mirror_pad(g: GraphBuilder, x: Value, paddings: Value, *, mode: str) -> Value:
    if mode == "REFLECT":
        return pad(g, x, paddings, mode="reflect")
    if mode != "SYMMETRIC":
        raise unsupported(f'the mode "{mode}"')
    for axis, (before, after) in enumerate(paddings.known("paddings").tolist()):
        head = [operands.sliced(g, x, [before - 1], [-FAR], [axis], [-1])] if before else []
        tail = [operands.sliced(g, x, [-1], [-after - 1], [axis], [-1])] if after else []
        if head or tail:
            x = g.Concat(*head, x, *tail, axis=axis)
    return x
