"""Reading and writing slices."""

from collections.abc import Sequence

import numpy as np

from workers.converters.emitter import Emitter, Value
from workers.converters.paddle.mappings.arrays import TensorArray, sliced_array
from workers.converters.paddle.mappings.creation import listed_values
from workers.converters.paddle.operands import END, Integers, axis_of, integers, positions, size_of, vector
from workers.converters.paddle.spellings import maps

BOUNDS = "StartsTensor|StartsTensorList* EndsTensor|EndsTensorList*"


def _slice(g: Emitter, x: Value, axes: Sequence[int], starts: Value, ends: Value, steps: Sequence[int]) -> Value:
    axes = [axis_of(x, axis) for axis in axes]
    result = g.Slice(x, starts, ends, axes, steps)
    if starts.value is None or ends.value is None:
        result.shape = tuple(None if axis in axes else size for axis, size in enumerate(x.dims))
    return result


def _ends(g: Emitter, starts: Value, ends: Integers, axes: Sequence[int], dropped: Sequence[int]) -> Value:
    """The index -1 is saved as the slice from -1 to 0."""
    ends = vector(g, ends)
    is_last = g.And(g.And(g.Equal(starts, -1), g.Equal(ends, 0)), [axis in dropped for axis in axes])
    return g.Where(is_last, END, ends) if dropped else ends


def _reaching_front(g: Emitter, ends: Integers, steps: Integers) -> Value:
    """Before Paddle 3, a backward slice that ends at -1 takes in the first element."""
    ends, is_backward = vector(g, ends), np.less(integers(g, steps, "steps"), 0)
    return g.Where(g.And(g.Equal(ends, -1), is_backward), -END, ends) if is_backward.any() else ends


@maps("slice", inputs=f"Input {BOUNDS}", ignores=["infer_flags"])
def plain_slice(
    g: Emitter,
    x: Value | TensorArray,
    starts: Integers,
    ends: Integers,
    *,
    axes: Sequence[int],
    decrease_axis: Sequence[int] = (),
) -> Value | TensorArray:
    if isinstance(x, TensorArray):
        part = sliced_array(g, x, starts, ends)
        return part.items[0] if decrease_axis else part
    return strided_slice(g, x, starts, ends, [1] * len(axes), axes=axes, decrease_axis=decrease_axis)


@maps("strided_slice", inputs=f"Input {BOUNDS} StridesTensor|StridesTensorList*", ignores=["infer_flags"])
def strided_slice(
    g: Emitter,
    x: Value,
    starts: Integers,
    ends: Integers,
    strides: Integers,
    *,
    axes: Sequence[int],
    decrease_axis: Sequence[int] = (),
    before_paddle_3: bool = False,
) -> Value:
    starts, ends = vector(g, starts), _reaching_front(g, ends, strides) if before_paddle_3 else ends
    part = _slice(g, x, axes, starts, _ends(g, starts, ends, axes, decrease_axis), integers(g, strides, "strides"))
    return g.Squeeze(part, decrease_axis) if decrease_axis else part


@maps("crop", "crop_tensor", inputs="X Shape|ShapeTensor* Offsets|OffsetsTensor*")
def crop(g: Emitter, x: Value, shape: Integers, offsets: Integers = ()) -> Value:
    starts, sizes = vector(g, offsets or [0] * x.rank), vector(g, shape)
    return _slice(g, x, range(x.rank), starts, g.Where(g.Less(sizes, 0), END, starts + sizes), [1] * x.rank)


@maps("set_value_with_tensor", "")
def set_slice(
    g: Emitter,
    x: Value,
    source: Value,
    starts: Integers,
    ends: Integers,
    steps: Integers,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Value:
    """`x[slice] = source`, where the source is broadcast to the slice without its dropped axes."""
    starts, strides = vector(g, starts), integers(g, steps, "steps") or [1] * len(axes)
    axes, ends = [axis_of(x, axis) for axis in axes], _ends(g, starts, ends, axes, decrease_axes)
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
    return updates


@maps(
    "set_value",
    inputs="Input StartsTensorList* EndsTensorList* StepsTensorList* ValueTensor",
    ignores=["dtype"],
)
def set_slice_to_numbers(
    g: Emitter,
    x: Value,
    starts: Integers = (),
    ends: Integers = (),
    steps: Integers = (),
    source: Value | None = None,
    *,
    axes: Sequence[int] = (),
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    before_paddle_3: bool = False,
    **lists: Sequence[float],
) -> Value:
    ends = _reaching_front(g, ends, steps) if before_paddle_3 else ends
    source = source or g.constant(np.array(listed_values(lists), x.dtype).reshape(shape))
    return set_slice(g, x, source, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes)
