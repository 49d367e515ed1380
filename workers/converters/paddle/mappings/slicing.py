"""Reading and writing slices."""

from collections.abc import Sequence

import numpy as np

from workers.converters.common.attributes import Ints
from workers.converters.paddle.mappings.arrays import TensorArray, sliced_array
from workers.converters.paddle.mappings.creation import listed_values
from workers.converters.paddle.operands import END, Integers, axis_of, integers, positions, size_of, vector
from workers.converters.paddle.spellings import Version, maps
from workers.graph.builder import GraphBuilder, Value

BOUNDS = "StartsTensor|StartsTensorList* EndsTensor|EndsTensorList*"


def _slice(g: GraphBuilder, x: Value, axes: Ints, starts: Value, ends: Value, steps: Ints) -> Value:
    axes = [axis_of(x, axis) for axis in axes]
    result = g.Slice(x, starts, ends, axes, steps)
    if starts.value is None or ends.value is None:
        result.shape = tuple(None if axis in axes else size for axis, size in enumerate(x.dims))
    return result


def _ends(g: GraphBuilder, starts: Value, ends: Integers, axes: Ints, dropped: Ints) -> Value:
    """The index -1 is saved as the slice from -1 to 0."""
    ends = vector(g, ends)
    is_last = g.And(g.And(g.Equal(starts, -1), g.Equal(ends, 0)), [axis in dropped for axis in axes])
    return g.Where(is_last, END, ends) if dropped else ends


def _backward_bounds(
    g: GraphBuilder, x: Value, axes: Ints, starts: Value, ends: Value, steps: Ints, saved_by: Version
) -> tuple[Value, Value]:
    """Bounds within the axis, on which runtimes agree, or the end -END for a slice that takes in the first element.

    Paddle 3 slices as Python does. In Paddle 2 the end -1 takes in the first element, and a start is never too low.
    """
    if min(steps, default=1) > 0:
        return starts, ends
    is_backward, sizes = np.less(steps, 0), _backward_sizes(g, x, axes, steps)
    within = g.Where(g.Less(ends, -sizes), -END, g.Min(ends, sizes))
    if saved_by >= (3, 0):
        within = g.Where(g.Less(starts, -sizes), 0, within)
    else:
        within = g.Where(g.Equal(ends, -1), -END, within)
    return g.Where(is_backward, g.Min(g.Max(starts, -sizes), sizes), starts), g.Where(is_backward, within, ends)


def _backward_sizes(g: GraphBuilder, x: Value, axes: Ints, steps: Ints) -> Value:
    """The other axes count as endless, so that an open one does not make every bound unknown."""
    sizes = (g.Gather(g.Shape(x), [axis]) if step < 0 else [END] for axis, step in zip(axes, steps, strict=True))
    return g.Concat(*(vector(g, size) for size in sizes), axis=0)


@maps("slice", inputs=f"Input {BOUNDS}", ignores=["infer_flags"])
def plain_slice(
    g: GraphBuilder, x: Value | TensorArray, starts: Integers, ends: Integers, *, axes: Ints, decrease_axis: Ints = ()
) -> Value | TensorArray:
    if isinstance(x, TensorArray):
        part = sliced_array(g, x, starts, ends)
        return part.items[0] if decrease_axis else part
    return _read(g, x, axes, vector(g, starts), vector(g, ends), [1] * len(axes), decrease_axis)


def _read(g: GraphBuilder, x: Value, axes: Ints, starts: Value, ends: Value, steps: Ints, dropped: Ints) -> Value:
    part = _slice(g, x, axes, starts, _ends(g, starts, ends, axes, dropped), steps)
    return g.Squeeze(part, dropped) if dropped else part


@maps("strided_slice", inputs=f"Input {BOUNDS} StridesTensor|StridesTensorList*", ignores=["infer_flags"])
def strided_slice(
    g: GraphBuilder,
    x: Value,
    starts: Integers,
    ends: Integers,
    strides: Integers,
    *,
    axes: Ints,
    decrease_axis: Ints = (),
    saved_by: Version,
) -> Value:
    steps, ends = integers(g, strides, "strides"), vector(g, ends)
    if saved_by < (3, 0) and min(steps, default=1) < 0:
        # An end before the first element stops short of it.
        is_low = g.And(g.Less(ends, -_backward_sizes(g, x, axes, steps)), g.Less(ends, -1))
        ends = g.Where(is_low, 0, ends)
    starts, ends = _backward_bounds(g, x, axes, vector(g, starts), ends, steps, saved_by)
    return _read(g, x, axes, starts, ends, steps, decrease_axis)


@maps("crop", "crop_tensor", inputs="X Shape|ShapeTensor* Offsets|OffsetsTensor*")
def crop(g: GraphBuilder, x: Value, shape: Integers, offsets: Integers = ()) -> Value:
    starts, sizes = vector(g, offsets or [0] * x.rank), vector(g, shape)
    return _slice(g, x, range(x.rank), starts, g.Where(g.Less(sizes, 0), END, starts + sizes), [1] * x.rank)


@maps("set_value_with_tensor", "")
def set_slice(
    g: GraphBuilder,
    x: Value,
    source: Value,
    starts: Integers,
    ends: Integers,
    steps: Integers,
    *,
    axes: Ints,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    saved_by: Version,
) -> Value:
    """`x[slice] = source`, where the source is broadcast to the slice without its dropped axes."""
    strides = integers(g, steps, "steps") or [1] * len(axes)
    starts, ends = _backward_bounds(g, x, axes, vector(g, starts), vector(g, ends), strides, saved_by)
    axes, stated_ends, ends = [axis_of(x, axis) for axis in axes], ends, _ends(g, starts, ends, axes, decrease_axes)
    target = _slice(g, x, axes, starts, ends, strides) if axes else x
    if 0 in target.dims:
        return x
    view = g.Squeeze(target, decrease_axes) if decrease_axes else target
    source = g.cast(source, x.dtype)
    for axis in reversed(none_axes) if source.rank else ():
        view = g.Unsqueeze(view, [min(axis, x.rank) - sum(each < axis for each in decrease_axes)])
    updates = g.Reshape(g.Expand(source, g.Shape(view)), g.Shape(target))
    # Scatter along one axis at a time, from the innermost slice outwards.
    for number, axis in reversed(list(enumerate(axes))):
        outer_starts, outer_ends = (g.Slice(each, [0], [number]) for each in (starts, ends))
        outer = _slice(g, x, axes[:number], outer_starts, outer_ends, strides[:number]) if number else x
        bounds = (g.Gather(each, [number]) for each in (starts, ends))
        places = g.Slice(positions(g, size_of(g, x, axis)), *bounds, [0], [strides[number]])
        spread = g.Expand(g.Reshape(places, [-1] + [1] * (x.rank - axis - 1)), g.Shape(updates))
        updates = g.ScatterElements(outer, spread, updates, axis=axis)
    if saved_by < (3, 0) or not decrease_axes:
        return updates
    # Paddle 3 takes the slice from -1 to 0 at its word here, so an index of -1 in a tensor writes nothing.
    writes = g.Equal(g.ReduceMax(ends - stated_ends, keepdims=0), 0)
    if writes.value is not None:
        return updates if writes.value else x
    return g.Gather(g.Concat(g.Unsqueeze(x, [0]), g.Unsqueeze(updates, [0]), axis=0), g.cast(writes, "int64"))


@maps("set_value", inputs="Input StartsTensorList* EndsTensorList* StepsTensorList* ValueTensor", ignores=["dtype"])
def set_slice_to_numbers(
    g: GraphBuilder,
    x: Value,
    starts: Integers = (),
    ends: Integers = (),
    steps: Integers = (),
    source: Value | None = None,
    *,
    axes: Ints = (),
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    shape: Ints = (),
    saved_by: Version,
    **lists: Sequence[float],
) -> Value:
    source = source or g.constant(np.array(listed_values(lists), x.dtype).reshape(shape))
    dropped_and_added = {"decrease_axes": decrease_axes, "none_axes": none_axes}
    return set_slice(g, x, source, starts, ends, steps, axes=axes, saved_by=saved_by, **dropped_and_added)
