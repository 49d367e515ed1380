"""Ops that move elements, where their operands or options are not TensorFlow's."""

from collections.abc import Sequence

from ops.library.onnx import unsupported
from workers.converters.common.attributes import forwards_to
from workers.converters.tensorflow import indexing, shapes, slicing
from workers.converters.tensorflow.operands import along, axis_of, entry, positions, size_of, vector
from workers.converters.tflite import maps
from workers.converters.tflite.activations import fused
from workers.converters.tflite.quantization import Scales
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where


@maps("RESHAPE")
def reshape(g: GraphBuilder, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    if shape is None or shape.rank != 1:
        # Early converters wrote a scalar's shape as [0].
        shape = g.constant([] if list(new_shape) == [0] else new_shape, "int64")
    return shapes.reshape(g, x, shape)


@maps("DENSIFY")
def densify(g: GraphBuilder, x: Value) -> Value:
    """The reader has made it dense."""
    return x


@maps("CONCATENATION")
def concatenation(g: GraphBuilder, *parts: Value, axis: int = 0, fused_activation_function: str = "NONE") -> Value:
    return fused(g, g.Concat(*parts, axis=axis_of(axis, parts[0].rank)), fused_activation_function)


@maps("SPLIT_V")
def split_by_sizes(g: GraphBuilder, x: Value, sizes: Value, axis: Value, *, output_count: int) -> list[Value]:
    return slicing.split_by_sizes(g, x, sizes, axis, num_split=output_count)


@maps("STRIDED_SLICE")
@forwards_to(slicing.strided_slice)
def strided_slice(
    g: GraphBuilder, x: Value, begin: Value, end: Value, strides: Value, *, offset: bool = False, **masks: int
) -> Value:
    """With `offset`, the end counts from the beginning."""
    if offset and any(map(masks.get, ("begin_mask", "ellipsis_mask", "new_axis_mask"))):
        raise unsupported('"offset" with a mask that moves the beginning')
    if offset:
        sizes = g.cast(g.Shape(x, end=begin.dim(0)), begin.dtype)
        end = end + g.Where(g.Less(begin, 0), begin + sizes, begin)
    return slicing.strided_slice(g, x, begin, end, strides, **masks)


@maps("GATHER")
def gather(g: GraphBuilder, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    return indexing.gather(g, x, indices, g.constant(axis), batch_dims=batch_dims)


@maps("EMBEDDING_LOOKUP")
def embedding_lookup(g: GraphBuilder, ids: Value, table: Value, *, scales: Scales | None = None) -> Value:
    """A quantised table stays small: only the rows that are looked up become floats."""
    rows = g.Gather(table, ids)
    if scales is None or scales.of_weights is None:
        return rows
    if scales.of_weights.axis != 0:
        return scales.weights(g, rows)
    scale, zero_point = (
        g.Gather(g.constant(each.reshape(-1, *[1] * (table.rank - 1)), "float32"), ids)
        for each in (scales.of_weights.scale, scales.of_weights.zero_point)
    )
    return (g.cast(rows, "float32") - zero_point) * scale


@maps("DYNAMIC_UPDATE_SLICE")
def update_slice(g: GraphBuilder, x: Value, update: Value, starts: Value) -> Value:
    """A start is moved as far as it takes for the update to fit."""
    is_inside = g.constant(True)
    for axis in (axis for axis in range(x.rank) if x.dims[axis] is None or x.dims[axis] != update.dims[axis]):
        size, length = size_of(g, x, axis), size_of(g, update, axis)
        start = g.Max(g.Min(vector(g, [entry(g, starts, axis)]), size - length), 0)
        places = positions(g, size) - start
        nearest = g.Max(g.Min(places, length - 1), 0)
        update = g.Gather(update, nearest, axis=axis)
        is_inside = g.And(is_inside, along(g, g.Equal(places, nearest), axis, x.rank))
    return where(g, is_inside, update, x)


maps("SHAPE")(lambda g, x, *, output_dtype: shapes.shape(g, x, out_type=output_dtype))
maps("UNPACK")(lambda g, x, *, axis=0, output_count: slicing.unpack(g, x, num=output_count, axis=axis))
maps("SPLIT")(lambda g, axis, x, *, output_count: slicing.split(g, axis, x, num_split=output_count))
maps("UNIQUE")(lambda g, x, *, output_dtype: indexing.unique(g, x, out_idx=output_dtype))
