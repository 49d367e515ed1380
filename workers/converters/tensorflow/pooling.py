"""Pools, and the other ops that slide a window without summing over channels."""

from itertools import product
from typing import Any

import numpy as np

from workers.converters.common.attributes import Ints
from workers.converters.tensorflow import maps, windows
from workers.converters.tensorflow.operands import FAR, along, ints, is_float, positions, reshaped, sizes_of, sliced
from workers.converters.tensorflow.windows import channels_first, in_format, window_of
from workers.graph.builder import GraphBuilder, Value


def _planes(
    g: GraphBuilder, x: Value, ksize: Ints, data_format: str = "NHWC", **attrs: Any
) -> tuple[Value, dict[str, Any]]:
    """The input and the attributes of ONNX's pool."""
    kernel, window = windows.spatial_steps(ksize, data_format, "ksize"), window_of(data_format=data_format, **attrs)
    planes = channels_first(g, x if is_float(x) else g.cast(x, "float32"), data_format)
    return planes, {"kernel_shape": kernel, "strides": window.strides, **windows.padding_attrs(planes, kernel, window)}


def pool(op_type: str, g: GraphBuilder, x: Value, ksize: Ints, data_format: str = "NHWC", **attrs: Any) -> Value:
    """ONNX's MaxPool or AveragePool. Neither counts the padding, as in TensorFlow."""
    planes, window = _planes(g, x, ksize, data_format, **attrs)
    return g.cast(in_format(g, g.op(op_type, planes, **window), data_format), x.dtype)


@maps("MaxPool", "MaxPool3D")
def max_pool(
    g: GraphBuilder,
    x: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
) -> Value:
    if data_format == "NHWC" and ksize == strides and ksize[-1] > 1 and set(ksize[:-1]) == {1}:
        groups = reshaped(g, x, [*sizes_of(g, x)[:-1], x.dim(-1) // ksize[-1], ksize[-1]])
        return g.ReduceMax(groups, [-1], keepdims=0)
    window = {"strides": strides, "padding": padding, "explicit_paddings": explicit_paddings}
    return pool("MaxPool", g, x, ksize, data_format, **window)


@maps("MaxPoolV2")
def max_pool_v2(
    g: GraphBuilder, x: Value, ksize: Value, strides: Value, *, padding: str, data_format: str = "NHWC"
) -> Value:
    return pool("MaxPool", g, x, ints(ksize, "ksize"), data_format, strides=ints(strides, "strides"), padding=padding)


@maps("MaxPoolWithArgmax")
def max_pool_with_places(
    g: GraphBuilder,
    x: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    Targmax: str = "int64",
    include_batch_in_index: bool = False,
) -> list[Value]:
    """ONNX numbers the elements with their channels first."""
    planes, window = _planes(g, x, ksize, strides=strides, padding=padding)
    largest, places = (in_format(g, y) for y in g.ops("MaxPool", 2, planes, **window))
    batch, height, width, channels = sizes_of(g, x)
    pixels = g.Mod(places, height * width)
    if include_batch_in_index:
        pixels += along(g, positions(g, batch) * height * width, 0, 4)
    return [g.cast(largest, x.dtype), g.cast(pixels * channels + positions(g, channels), Targmax)]


@maps("AvgPool", "AvgPool3D")
def average_pool(
    g: GraphBuilder, x: Value, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NHWC"
) -> Value:
    return pool("AveragePool", g, x, ksize, data_format, strides=strides, padding=padding)


def _taps(
    g: GraphBuilder, x: Value, kernel: Ints, strides: Ints, rates: Ints, padding: str, fill: float
) -> list[Value]:
    """For each place in the window, row by row, what all the windows have there."""
    steps, dilations = windows.spatial_steps(strides, "NHWC", "strides"), windows.spatial_steps(rates, "NHWC", "rates")
    spans = windows.spans_of(kernel, dilations)
    top, left, bottom, right = windows.fixed_pads(channels_first(g, x), spans, steps, padding)
    padded = g.Pad(x, [0, top, left, 0, 0, bottom, right, 0], fill)
    taps = []
    for starts in product(range(0, spans[0], dilations[0]), range(0, spans[1], dilations[1])):
        ends = [start + 1 - span or FAR for start, span in zip(starts, spans, strict=True)]
        taps.append(sliced(g, padded, starts, ends, [1, 2], steps))
    return taps


@maps("ExtractImagePatches")
def image_patches(g: GraphBuilder, x: Value, *, ksizes: Ints, strides: Ints, rates: Ints, padding: str) -> Value:
    return g.Concat(*_taps(g, x, windows.spatial_steps(ksizes, "NHWC", "ksizes"), strides, rates, padding, 0), axis=3)


@maps("Dilation2D")
def dilation(g: GraphBuilder, x: Value, filters: Value, *, strides: Ints, rates: Ints, padding: str) -> Value:
    taps = _taps(g, x, [filters.dim(0), filters.dim(1)], strides, rates, padding, -np.inf)
    heights = g.Reshape(filters, [len(taps), -1])
    return g.Max(*(tap + g.Gather(heights, place) for place, tap in enumerate(taps)))
