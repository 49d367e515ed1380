"""Pools, and the other ops that slide a window without summing over channels."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import FAR, along, ints, is_float, positions, reshaped, sizes_of, sliced
from workers.converters.tensorflow.windows import (
    channels_first,
    fixed_pads,
    in_format,
    padding_attrs,
    spans_of,
    spatial_pads,
    spatial_steps,
)
from workers.graph.builder import GraphBuilder, Value


def pool(
    g: GraphBuilder,
    op_type: str,
    x: Value,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str = "NHWC",
    explicit_paddings: Sequence[int] = (),
) -> Value:
    """ONNX's MaxPool or AveragePool. Neither counts the padding, as in TensorFlow."""
    kernel, steps = spatial_steps(ksize, data_format, "ksize"), spatial_steps(strides, data_format, "strides")
    planes = channels_first(g, x if is_float(x) else g.cast(x, "float32"), data_format)
    pads = padding_attrs(
        planes, kernel, steps, [1] * len(kernel), padding, spatial_pads(explicit_paddings, data_format)
    )
    return g.cast(in_format(g, g.op(op_type, planes, kernel_shape=kernel, strides=steps, **pads), data_format), x.dtype)


@maps("MaxPool", "MaxPool3D")
def max_pool(
    g: GraphBuilder,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value:
    if data_format == "NHWC" and ksize == strides and ksize[-1] > 1 and set(ksize[:-1]) == {1}:
        groups = reshaped(g, x, [*sizes_of(g, x)[:-1], x.dim(-1) // ksize[-1], ksize[-1]])
        return g.ReduceMax(groups, [-1], keepdims=0)
    return pool(g, "MaxPool", x, ksize, strides, padding, data_format, explicit_paddings)


@maps("MaxPoolV2")
def max_pool_v2(
    g: GraphBuilder, x: Value, ksize: Value, strides: Value, *, padding: str, data_format: str = "NHWC"
) -> Value:
    return pool(g, "MaxPool", x, ints(ksize, "ksize"), ints(strides, "strides"), padding, data_format)


@maps("MaxPoolWithArgmax")
def max_pool_with_places(
    g: GraphBuilder,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    Targmax: str = "int64",
    include_batch_in_index: bool = False,
) -> list[Value]:
    """ONNX numbers the elements with their channels first."""
    kernel, steps = spatial_steps(ksize, "NHWC", "ksize"), spatial_steps(strides, "NHWC", "strides")
    planes = channels_first(g, x if is_float(x) else g.cast(x, "float32"))
    pads = padding_attrs(planes, kernel, steps, [1, 1], padding)
    largest, places = (in_format(g, y) for y in g.ops("MaxPool", 2, planes, kernel_shape=kernel, strides=steps, **pads))
    batch, height, width, channels = sizes_of(g, x)
    pixels = g.Mod(places, height * width)
    if include_batch_in_index:
        pixels += along(g, positions(g, batch) * height * width, 0, 4)
    return [g.cast(largest, x.dtype), g.cast(pixels * channels + positions(g, channels), Targmax)]


@maps("AvgPool", "AvgPool3D")
def average_pool(
    g: GraphBuilder, x: Value, *, ksize: Sequence[int], strides: Sequence[int], padding: str, data_format: str = "NHWC"
) -> Value:
    return pool(g, "AveragePool", x, ksize, strides, padding, data_format)


def _taps(
    g: GraphBuilder,
    x: Value,
    kernel: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
    fill: float,
) -> list[Value]:
    """For each place in the window, row by row, what all the windows have there."""
    steps, dilations = spatial_steps(strides, "NHWC", "strides"), spatial_steps(rates, "NHWC", "rates")
    spans = spans_of(kernel, dilations)
    top, left, bottom, right = fixed_pads(channels_first(g, x), spans, steps, padding)
    padded = g.Pad(x, [0, top, left, 0, 0, bottom, right, 0], fill)
    taps = []
    for starts in product(range(0, spans[0], dilations[0]), range(0, spans[1], dilations[1])):
        ends = [start + 1 - span or FAR for start, span in zip(starts, spans, strict=True)]
        taps.append(sliced(g, padded, starts, ends, [1, 2], steps))
    return taps


@maps("ExtractImagePatches")
def image_patches(
    g: GraphBuilder, x: Value, *, ksizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str
) -> Value:
    return g.Concat(*_taps(g, x, spatial_steps(ksizes, "NHWC", "ksizes"), strides, rates, padding, 0), axis=3)


@maps("Dilation2D")
def dilation(
    g: GraphBuilder, x: Value, filters: Value, *, strides: Sequence[int], rates: Sequence[int], padding: str
) -> Value:
    taps = _taps(g, x, [filters.dim(0), filters.dim(1)], strides, rates, padding, -np.inf)
    heights = g.Reshape(filters, [len(taps), -1])
    return g.Max(*(tap + g.Gather(heights, place) for place, tap in enumerate(taps)))
