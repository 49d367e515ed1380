"""Ops that reshape, join, split, repeat or pad tensors."""

import math
from collections.abc import Sequence

from workers.converters.common.translation import Translator
from workers.converters.paddle import operands
from workers.converters.paddle.operands import Integers, Number, positions, scalar, size_of, vector
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "edge": "edge"}


@maps("flatten", "flatten_contiguous_range")
def flatten(g: GraphBuilder, x: Value, *, start_axis: int = 1, stop_axis: int = 1) -> Value:
    if not x.rank:
        return g.Reshape(x, [1])
    start, end = operands.axis_of(x, start_axis), operands.axis_of(x, stop_axis) + 1
    merged = -1 if None in x.dims[start:end] else math.prod(map(x.dim, range(start, end)))
    return g.Reshape(x, g.Concat([0] * start + [merged], g.Shape(x, start=end), axis=0))


@maps("squeeze", "squeeze squeeze2", inputs="X axes")
def squeeze(g: Translator, x: Value, axis: Integers = ()) -> Value:
    """Paddle passes over an axis whose size is not 1."""
    named = {operands.axis_of(x, each) for each in operands.integers(g, axis, "axis")}
    sizes = g.largest(x)
    axes = [at for at in range(x.rank) if (sizes[at] in (1, None) and at in named if named else x.dim(at) == 1)]
    return g.Squeeze(x, axes) if axes else x


@maps("unsqueeze", "unsqueeze unsqueeze2", inputs="X AxesTensorList*|AxesTensor|axes")
def unsqueeze(g: GraphBuilder, x: Value, axis: Integers = ()) -> Value:
    """Each axis counts in the result of those before it."""
    for each in operands.integers(g, axis, "axis"):
        x = g.Unsqueeze(x, [each])
    return x


@maps("transpose", "transpose transpose2", renames={"axis": "perm"}, ignores=["data_format"])
def transpose(g: GraphBuilder, x: Value, *, perm: Sequence[int]) -> Value:
    return g.Transpose(x, perm=[operands.axis_of(x, each) for each in perm]) if perm else x


@maps("concat", inputs="X* AxisTensor", moves=True)
def concat(g: GraphBuilder, parts: list[Value], axis: Integers = 0) -> Value:
    filled = [each for each in parts if each.shape != (0,)] or parts
    return g.Concat(*operands.promoted(g, *filled), axis=operands.integer(g, axis, "axis"))


@maps("stack", inputs="X*", outputs="Y", moves=True)
def stack(g: GraphBuilder, parts: list[Value], *, axis: int = 0) -> Value:
    return g.Concat(*(g.Unsqueeze(each, [axis]) for each in operands.promoted(g, *parts)), axis=axis)


@maps("split", inputs="X SectionsTensorList* AxisTensor")
def split(
    g: GraphBuilder, x: Value, sections: Integers = (), axis: Integers = 0, *, num: int = 0, output_count: int
) -> list[Value]:
    at = operands.axis_of(x, operands.integer(g, axis, "axis"))
    if num > 0:
        return g.ops("Split", output_count, x, axis=at, num_outputs=num)
    sizes = vector(g, sections)
    if sizes.value is None or -1 in sizes.value:
        sizes = g.Where(g.Equal(sizes, -1), size_of(g, x, at) - g.ReduceSum(sizes) - 1, sizes)
    return g.ops("Split", output_count, x, sizes, axis=at)


@maps("split_with_num", "")
def split_evenly(g: GraphBuilder, x: Value, axis: Integers, *, num: int, output_count: int) -> list[Value]:
    return split(g, x, axis=axis, num=num, output_count=output_count)


@maps("unstack", outputs="Y", ignores=["num"])
@maps("unbind")
def unstack(g: GraphBuilder, x: Value, *, axis: int = 0, output_count: int) -> list[Value]:
    return [g.Gather(x, at, axis=axis) for at in range(output_count)]


@maps("expand", "expand_v2", inputs="X Shape|expand_shapes_tensor*")
def expand(g: GraphBuilder, x: Value, shape: Integers) -> Value:
    """-1 keeps a size, as 1 does in ONNX."""
    sizes = vector(g, shape)
    if not sizes.dim(0):
        return x
    return g.Expand(x, g.Concat(*(g.Abs(g.Gather(sizes, [at])) for at in range(sizes.dim(0))), axis=0))


@maps("expand_as", "expand_as_v2", inputs="X Y|target_tensor")
def expand_as(g: GraphBuilder, x: Value, y: Value | None = None, *, target_shape: Sequence[int] = ()) -> Value:
    return g.Expand(x, g.Shape(y)) if y else expand(g, x, target_shape)


@maps("broadcast_tensors", inputs="X*")
def broadcast_all(g: GraphBuilder, tensors: list[Value]) -> list[Value]:
    widest = tensors[0]
    for each in tensors[1:]:
        widest = g.Expand(widest, g.Shape(each))
    return [g.Expand(each, g.Shape(widest)) for each in tensors]


@maps("tile", "tile expand", inputs="X RepeatTimes|repeat_times_tensor*|ExpandTimes|expand_times_tensor*|expand_times")
def tile(g: GraphBuilder, x: Value, repeat_times: Integers) -> Value:
    repeats = vector(g, repeat_times)
    spare = x.rank - repeats.dim(0)
    x = g.Unsqueeze(x, list(range(-spare))) if spare < 0 else x
    repeats = g.Concat([1] * spare, repeats, axis=0) if spare > 0 else repeats
    return g.Tile(x, repeats) if x.rank else x


@maps(
    "repeat_interleave repeat_interleave_with_tensor_index",
    "repeat_interleave",
    inputs="X RepeatsTensor|Repeats",
    renames={"dim": "axis"},
    ignores=["output_size"],
)
def repeat_interleave(g: GraphBuilder, x: Value, repeats: Value | int, *, axis: int = 0) -> Value:
    if isinstance(repeats, int):
        return g.Gather(x, positions(g, size_of(g, x, operands.axis_of(x, axis)) * repeats) / repeats, axis=axis)
    counts = vector(g, repeats)
    return g.Gather(x, operands.owners(g, counts, g.ReduceSum(counts, keepdims=0)), axis=axis)


@maps("flip reverse")
def flip(g: GraphBuilder, x: Value, axis: Integers) -> Value:
    for each in operands.integers(g, axis, "axis"):
        x = operands.sliced(g, x, each, -1, -operands.END, -1)
    return x


@maps("roll", inputs="X ShiftsTensor")
def roll(g: GraphBuilder, x: Value, shifts: Integers, *, axis: Sequence[int] = ()) -> Value:
    if not axis:
        return g.Reshape(roll(g, g.Reshape(x, [-1]), shifts, axis=[0]), g.Shape(x))
    rolled = x
    for number, at in enumerate(axis):
        cut = g.Mod(-g.Gather(vector(g, shifts), number), size_of(g, x, operands.axis_of(x, at)))
        rolled = g.Concat(operands.sliced(g, rolled, at, cut), operands.sliced(g, rolled, at, 0, cut), axis=at)
    rolled.shape = x.shape
    return rolled


def _padded(g: GraphBuilder, x: Value, pads: Value, axes: Sequence[int], mode: str, value: Number) -> Value:
    """`pads` has a pair for each of the axes."""
    if mode == "circular":  # OpenVINO has no such Pad.
        for number, axis in enumerate(axes):
            before, after = (g.Gather(pads, 2 * number + side) for side in (0, 1))
            size = size_of(g, x, axis)
            x = g.Gather(x, g.Mod(g.Range(-before, size + after, 1), size), axis=axis)
        return x
    zero = 2 * len(axes)
    order = [2 * axes.index(axis) + side if axis in axes else zero for side in (0, 1) for axis in range(x.rank)]
    amounts = g.Gather(g.Concat(pads, [0], axis=0), order)
    result = g.Pad(x, amounts, scalar(g, value, x.dtype), mode=operands.chosen(PAD_MODES, "mode", mode))
    if amounts.value is None:
        result.shape = tuple(None if axis in axes else size for axis, size in enumerate(x.dims))
    return result


@maps("pad")
def pad(g: GraphBuilder, x: Value, pad_value: Number = 0, *, paddings: Sequence[int]) -> Value:
    return _padded(g, x, vector(g, paddings), range(x.rank), "constant", pad_value)


@maps("pad3d", "pad3d pad2d", inputs="X Paddings", renames={"value": "pad_value"})
def pad_image(
    g: GraphBuilder,
    x: Value,
    paddings: Integers,
    *,
    mode: str = "constant",
    pad_value: float = 0,
    data_format: str = "NCHW",
) -> Value:
    """pad3d lists the last axis first, and pad2d lists it last."""
    axes = range(1, x.rank - 1) if data_format.endswith("C") else range(2, x.rank)
    return _padded(g, x, vector(g, paddings), axes[::-1] if x.rank == 5 else axes, mode, pad_value)


maps("reshape", "reshape reshape2", inputs="X ShapeTensor*|Shape")(lambda g, x, shape: g.Reshape(x, vector(g, shape)))
maps("", "flatten flatten2")(lambda g, x, *, axis=1: g.Flatten(x, axis=axis))
maps("tril", "tril_triu")(lambda g, x, *, diagonal=0, lower=True: g.Trilu(x, diagonal, upper=not lower))
maps("triu", "")(lambda g, x, *, diagonal=0: g.Trilu(x, diagonal, upper=True))
