"""Layers that only make, move or drop elements."""

import math
from itertools import pairwise

import numpy as np
from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from ops.library.onnx import unsupported
from workers.converters.caffe.bottoms import axis_of, check_made_size, misshapen, sizes_of
from workers.converters.caffe.caffemodel import Blobs
from workers.converters.caffe.parameters import AxisCount, BlobShape, Fields, Repeated, layer, malformed
from workers.converters.caffe.windows import per_axis
from workers.graph.builder import GraphBuilder, Value


@layer("Input", "Silence")
def boundary(g: GraphBuilder, *bottoms: Value) -> list[Value]:
    """These compute nothing: they tell the reader which blobs are inputs, and which are no outputs."""
    return []


@layer("Split")
def split(g: GraphBuilder, x: Value, *, output_count: int) -> list[Value]:
    return [x] * output_count


def _either_axis(x: Value, axis: int | None, old_axis: int | None) -> int:
    if axis is not None and old_axis is not None:
        raise malformed('it has both "axis" and the older field for it')
    return axis_of(x, next(each for each in (axis, old_axis, 1) if each is not None))


@layer("Concat", "custom_Concat")
def concat(g: GraphBuilder, x: Value, *others: Value, axis: int | None = None, concat_dim: int | None = None) -> Value:
    return g.Concat(x, *others, axis=_either_axis(x, axis, concat_dim))


@layer("Slice")
def slice_(
    g: GraphBuilder,
    x: Value,
    *,
    output_count: int,
    axis: int | None = None,
    slice_dim: int | None = None,
    slice_point: Repeated[int] = (),
) -> list[Value]:
    axis = _either_axis(x, axis, slice_dim)
    size = x.dim(axis)
    lengths = [end - start for start, end in pairwise([0, *slice_point, size])]
    if not slice_point:
        lengths = [size // output_count] * output_count
    if len(lengths) != output_count or min(lengths) < 1 or sum(lengths) != size:
        how = f"at {list(slice_point)}" if slice_point else "evenly"
        raise misshapen(f"an axis of {size} cannot be sliced {how} into {output_count} tops")
    return g.ops("Split", output_count, x, lengths, axis=axis)


def _replace_axes(g: GraphBuilder, x: Value, start: int, end: int, sizes: list[int]) -> Value:
    """0 and -1 mean to ONNX what they mean to Caffe."""
    return g.Reshape(x, g.Concat([0] * start + sizes, g.Shape(x, start=end), axis=0))


@layer("Reshape")
def reshape(g: GraphBuilder, x: Value, *, shape: BlobShape, axis: int = 0, num_axes: AxisCount = -1) -> Value:
    # -1 is after the last axis here.
    start = axis if axis >= 0 else x.rank + axis + 1
    end = x.rank if num_axes == -1 else start + num_axes
    if not 0 <= start <= end <= x.rank:
        raise misshapen(f'its bottom {list(x.dims)} lacks the axes that "axis" and "num_axes" name')
    result = _replace_axes(g, x, start, end, list(shape.dim))
    if None not in x.dims and math.prod(sizes_of(result, 0)) != math.prod(sizes_of(x, 0)):
        raise misshapen(f"its bottom {list(x.dims)} cannot become {list(result.dims)}")
    return result


@layer("Flatten")
def flatten(g: GraphBuilder, x: Value, *, axis: int = 1, end_axis: int = -1) -> Value:
    start, end = axis_of(x, axis), axis_of(x, end_axis) + 1
    if end < start:
        raise malformed('its "end_axis" comes before its "axis"')
    return g.Flatten(x) if (start, end) == (1, x.rank) else _replace_axes(g, x, start, end, [-1])


@layer("Permute")
def permute(g: GraphBuilder, x: Value, *, order: Repeated[NonNegativeInt] = ()) -> Value:
    axes = [*order, *(axis for axis in range(x.rank) if axis not in order)]
    if len(axes) != x.rank:
        raise misshapen(f'its "order" {list(order)} is no order of the axes of {list(x.dims)}')
    return g.Transpose(x, perm=axes)


@layer("Crop")
def crop(g: GraphBuilder, x: Value, like: Value, *, axis: int = 2, offset: Repeated[NonNegativeInt] = ()) -> Value:
    axis = axis_of(x, axis)
    starts = per_axis("offset", offset, x.rank - axis, 0)
    if like.rank == x.rank and None in (*x.dims[axis:], *like.dims[axis:]):
        part = g.Slice(x, starts, g.Shape(like, start=axis) + starts, list(range(axis, x.rank)))
        # This fails a run in which the part does not fit.
        return g.Reshape(part, g.Concat(g.Shape(x, end=axis), g.Shape(like, start=axis), axis=0))
    ends = [start + size for start, size in zip(starts, sizes_of(like, axis), strict=False)]
    if like.rank != x.rank or any(end > size for end, size in zip(ends, sizes_of(x, axis), strict=True)):
        raise misshapen(f"{list(like.dims)} at the offsets {starts} does not fit in {list(x.dims)}")
    return g.Slice(x, starts, ends, list(range(axis, x.rank)))


@layer("Tile", "custom_Tile")
def tile(g: GraphBuilder, x: Value, *, tiles: PositiveInt, axis: int = 1) -> Value:
    repeats = [tiles if each == axis_of(x, axis) else 1 for each in range(x.rank)]
    return g.same_as(g.Tile(x, repeats), "caffe.tile", x, axis=axis, tiles=tiles)


@layer("ShuffleChannel")
def shuffle_channel(g: GraphBuilder, x: Value, *, group: PositiveInt = 1) -> Value:
    channels = x.dim(axis_of(x, 1))
    if channels % group:
        raise misshapen(f"its {channels} channels do not make {group} groups")
    grouped = g.Reshape(x, [0, group, channels // group, -1])
    return g.Reshape(g.Transpose(grouped, perm=[0, 2, 1, 3]), g.Shape(x))


@layer("Filter")
def filter_(g: GraphBuilder, x: Value, *others: Value) -> list[Value]:
    """The last bottom has a flag for each item of the batch."""
    *batches, selector = x, *others
    kept = g.Squeeze(g.NonZero(g.Reshape(selector, [-1])), [0])
    return [g.Gather(batch, kept) for batch in batches]


@layer("Parameter")
def parameter(g: GraphBuilder, *, blobs: Blobs, shape: BlobShape) -> Value:
    return g.constant(blobs.shaped(shape.dim)[0])


class Filler(Fields):
    """The other fields are those of random fillers."""

    model_config = ConfigDict(extra="ignore")

    type: str = "constant"
    value: float = 0


@layer("DummyData")
def dummy_data(
    g: GraphBuilder,
    *,
    output_count: int,
    data_filler: Repeated[Filler] = (),
    shape: Repeated[BlobShape] = (),
    num: Repeated[int] = (),
    channels: Repeated[int] = (),
    height: Repeated[int] = (),
    width: Repeated[int] = (),
) -> list[Value]:
    """Each field is given once, or once for each top."""
    if any(filler.type != "constant" for filler in data_filler):
        raise unsupported('a "data_filler" that is not constant')
    tops = []
    for top in range(output_count):
        dims = shape[top % len(shape)].dim if shape else [f[top % len(f)] for f in (num, channels, height, width)]
        check_made_size(dims)
        value = data_filler[top % len(data_filler)].value if data_filler else 0
        tops.append(g.constant(np.broadcast_to(np.float32(value), dims)))
    return tops


layer("BatchReindex")(lambda g, x, indices: g.Gather(x, g.cast(indices, "int64")))
