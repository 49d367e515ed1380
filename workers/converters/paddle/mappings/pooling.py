"""Pools. Paddle rounds sizes up by a rule of its own, so the ONNX nodes round down and pad the overhang."""

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.common.attributes import Ints
from workers.converters.paddle.operands import Integers, chosen, integers, is_constant, positions, size_of, vector
from workers.converters.paddle.spellings import maps
from workers.converters.paddle.windows import Pads, in_any_format, is_same_on_open_sizes, window_pads
from workers.graph.builder import GraphBuilder, Value

OP_TYPES = {"max": "MaxPool", "avg": "AveragePool"}


def _overhang(size: int | None, padding: int, extent: int, stride: int) -> int:
    """The padding that makes rounding down give as many windows as rounding up."""
    return stride - 1 if size is None else -(size + padding - extent) % stride


def _padded(g: GraphBuilder, x: Value, pads: Pads, value: float) -> Value:
    return g.Pad(x, [0, 0, *pads[0], 0, 0, *pads[1]], value)


def _reaches_outside(kernel: Ints, pads: Pads) -> bool:
    """ONNX has no window that is all padding."""
    return any(max(sides) >= extent for extent, *sides in zip(kernel, *pads, strict=True))


def _maximum(g: GraphBuilder, x: Value, kernel: Ints, strides: Ints, pads: Pads) -> Value:
    if _reaches_outside(kernel, pads):
        return g.MaxPool(_padded(g, x, pads, float(np.finfo(str(x.dtype)).min)), kernel_shape=kernel, strides=strides)
    return g.MaxPool(x, kernel_shape=kernel, strides=strides, pads=pads[0] + pads[1])


def _average(g: GraphBuilder, x: Value, kernel: Ints, strides: Ints, pads: Pads, exclusive: bool) -> Value:
    """A divisor that counts padding counts as much after the input as there is before it, and no more."""
    before, after = pads
    counted = list(map(min, before, after))
    if not exclusive and counted != after:
        x = _padded(g, x, (before, counted), 0) if any(before) else x
        before, after, exclusive = [0] * len(kernel), np.subtract(after, counted).tolist(), True
    if _reaches_outside(kernel, (before, after)):
        for axis in range(2, x.rank):
            x.dim(axis)  # A dynamic size may be all that is wrong.
        raise unsupported("an average whose window lies wholly in the padding")
    return g.AveragePool(x, kernel_shape=kernel, strides=strides, pads=before + after, count_include_pad=not exclusive)


def _adaptive_axis(g: GraphBuilder, x: Value, axis: int, count: int, op_type: str) -> Value:
    size, bins = size_of(g, x, axis), positions(g, count)
    starts, ends = bins * size / count, ((bins + 1) * size + (count - 1)) / count
    if op_type == "MaxPool":
        # A short window repeats its last place.
        steps = positions(g, g.ReduceMax(ends - starts, keepdims=0))
        places = g.Min(g.Unsqueeze(starts, [1]) + steps, g.Unsqueeze(ends - 1, [1]))
        return g.ReduceMax(g.Gather(x, places, axis=axis), [axis + 1], keepdims=0)
    places = g.Unsqueeze(positions(g, size), [1])
    shares = g.cast(g.And(g.GreaterOrEqual(places, starts), g.Less(places, ends)), x.dtype)
    swap = [x.rank - 1 if at == axis else axis if at == x.rank - 1 else at for at in range(x.rank)]
    return g.Transpose(g.MatMul(g.Transpose(x, perm=swap), shares / g.cast(ends - starts, x.dtype)), perm=swap)


def _adaptive(g: GraphBuilder, x: Value, counts: Ints, op_type: str) -> Value:
    if set(counts) == {1}:
        return g.op(f"Global{op_type}", x)
    sizes = x.dims[2:]
    if all(size and size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        kernel = [x.dim(axis) // count for axis, count in enumerate(counts, 2)]
        return g.op(op_type, x, kernel_shape=kernel, strides=kernel)
    for axis, count in enumerate(counts, 2):
        x = x if x.dims[axis] == count else _adaptive_axis(g, x, axis, count, op_type)
    return x


@maps("pool2d pool3d", inputs="X ksize")
@in_any_format
def pool(
    g: GraphBuilder,
    x: Value,
    kernel_size: Integers,
    *,
    pooling_type: str,
    strides: Ints = (),
    paddings: Ints = (),
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
) -> Value:
    op_type = chosen(OP_TYPES, "pooling_type", pooling_type)
    kernel = [1] if global_pooling else integers(g, kernel_size, "kernel_size")
    if adaptive or global_pooling:
        return _adaptive(g, x, kernel, op_type)
    strides = strides or [1] * len(kernel)
    is_plain = (exclusive or op_type == "MaxPool") and not ceil_mode
    if is_plain and is_same_on_open_sizes(x, strides, padding_algorithm):
        return g.op(op_type, x, kernel_shape=kernel, strides=strides, auto_pad="SAME_UPPER")
    before, after = window_pads(x, kernel, strides, paddings, padding_algorithm)
    for at, (size, extent, stride) in enumerate(zip(x.dims[2:], kernel, strides, strict=True)):
        padding = before[at] + after[at]
        # The size is rounded towards zero, which leaves one window on an input that is a little too small.
        if ceil_mode or (size and 0 < extent - size - padding < stride):
            after[at] += _overhang(size, padding, extent, stride)
    if op_type == "MaxPool":
        return _maximum(g, x, kernel, strides, (before, after))
    return _average(g, x, kernel, strides, (before, after), exclusive)


@maps("max_pool2d_with_index max_pool3d_with_index", inputs="X ksize", outputs="Out Mask")
def max_pool_with_index(
    g: GraphBuilder,
    x: Value,
    kernel_size: Integers,
    *,
    strides: Ints = (),
    paddings: Ints = (),
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> list[Value]:
    """Adaptive max pools are saved as this op. Only a plain pool gives its indices."""
    window = {"strides": strides, "paddings": paddings, "global_pooling": global_pooling, "adaptive": adaptive}
    result = pool(g, x, kernel_size, pooling_type="max", ceil_mode=ceil_mode, **window)
    if adaptive or global_pooling or ceil_mode:
        return [result]
    kernel = integers(g, kernel_size, "kernel_size")
    _, places = g.ops("MaxPool", 2, x, kernel_shape=kernel, strides=strides or None, pads=[*paddings] * 2 or None)
    # ONNX counts places through the whole tensor, and Paddle within each plane.
    return [result, g.cast(g.Mod(places, g.ReduceProd(g.Shape(x, start=2), keepdims=0)), "int32")]


@maps("unpool", inputs="X Indices", renames={"padding": "paddings"}, ignores=["unpooling_type"])
def unpool(
    g: GraphBuilder,
    x: Value,
    indices: Value,
    output_size: Integers = (),
    *,
    ksize: Ints,
    strides: Ints,
    paddings: Ints,
    data_format: str = "NCHW",
) -> Value:
    chosen({"NCHW": True}, "data_format", data_format)
    sizes = vector(g, output_size)
    if not sizes.dim(0) or is_constant(sizes, 0):
        sizes = (g.Shape(x, start=2) - 1) * strides + (np.array(ksize) - 2 * np.array(paddings))
    planes = g.Shape(x, end=2)
    empty = g.Expand(g.constant(0, x.dtype), g.Concat(planes, g.ReduceProd(sizes), axis=0))
    filled = g.ScatterElements(empty, g.Reshape(indices, [0, 0, -1]), g.Reshape(x, [0, 0, -1]), axis=2)
    return g.Reshape(filled, g.Concat(planes, sizes, axis=0))
