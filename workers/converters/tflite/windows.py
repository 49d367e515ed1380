"""Convolutions and pools, all with their channels last."""

import struct
from functools import partial
from typing import Any

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.common.attributes import Ints, forwards_to
from workers.converters.tensorflow.convolution import convolve, deconvolve
from workers.converters.tensorflow.operands import Size, entry, malformed, size_of
from workers.converters.tensorflow.pooling import pool
from workers.converters.tensorflow.windows import Window, channels_first, in_format
from workers.converters.tflite import maps
from workers.converters.tflite.activations import fused
from workers.converters.tflite.quantization import UNSCALED, Scales
from workers.graph.builder import GraphBuilder, Value

# The axes of the filters, in ONNX's order.
FILTER_2D, DEPTHWISE, TRANSPOSED, FILTER_3D = (0, 3, 1, 2), (3, 0, 1, 2), (3, 0, 1, 2), (4, 3, 0, 1, 2)


def _steps(*steps: int | None) -> list[int]:
    """Strides or dilations, of which only a 3-D op has the first."""
    given = [step for step in steps if step is not None]
    if min(given) < 1:
        raise malformed("it has a stride or a dilation below 1")
    return given


def _window(
    *,
    padding: str,
    stride_h: int,
    stride_w: int,
    stride_d: int | None = None,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    dilation_d_factor: int | None = None,
) -> Window:
    dilations = _steps(dilation_d_factor, dilation_h_factor, dilation_w_factor)
    return Window(_steps(stride_d, stride_h, stride_w), dilations, padding)


@forwards_to(_window)
def convolution(
    order: Ints,
    g: GraphBuilder,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: str,
    scales: Scales = UNSCALED,
    **attrs: Any,
) -> Value:
    operands = channels_first(g, x), scales.weights(g, filters, order), scales.bias(g, bias)
    result = convolve(g, *operands, _window(**attrs), x.dim(-1) if order == DEPTHWISE else None)
    return in_format(g, fused(g, result, fused_activation_function))


maps("CONV_2D")(partial(convolution, FILTER_2D))
maps("DEPTHWISE_CONV_2D")(partial(convolution, DEPTHWISE))
maps("CONV_3D")(partial(convolution, FILTER_3D))


@maps("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
@forwards_to(_window)
def transposed_convolution(
    g: GraphBuilder,
    shape: Value,
    filters: Value,
    x: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: str,
    scales: Scales = UNSCALED,
    **attrs: Any,
) -> Value:
    sizes, window = [entry(g, shape, axis) for axis in range(1, filters.rank - 1)], _window(**attrs)
    if window.padding == "SAME" and not all(map(_is_same, x.dims[1:-1], sizes, window.strides)):
        raise malformed("its output's shape does not fit its input's")
    order = TRANSPOSED if len(window.strides) == 2 else FILTER_3D
    result = deconvolve(g, channels_first(g, x), scales.weights(g, filters, order), scales.bias(g, bias), window, sizes)
    return in_format(g, fused(g, result, fused_activation_function))


def _is_same(coarse: int | None, fine: Size, stride: int) -> bool:
    return coarse is None or isinstance(fine, Value) or coarse == -(-fine // stride)


@maps("Convolution2DTransposeBias")
def mediapipe_upsampling(
    g: GraphBuilder, x: Value, filters: Value, bias: Value, *, custom_options: np.ndarray
) -> Value:
    """MediaPipe's own op. Its options are a C struct, in which 1 is SAME."""
    padding, stride_w, stride_h = struct.unpack_from("<3i", custom_options.tobytes())
    strides = _steps(stride_h, stride_w)
    # On other sizes MediaPipe's kernels disagree with each other.
    fits = all(x.dim(axis) % step == 0 and filters.dim(axis) >= step for axis, step in enumerate(strides, 1))
    if padding != 1 or not fits:
        raise unsupported("anything but SAME padding of sizes that the strides divide")
    planes, weights = channels_first(g, x), g.Transpose(filters, perm=TRANSPOSED)
    sizes: list[Size] = [size_of(g, x, axis) * step for axis, step in enumerate(strides, 1)]
    return in_format(g, deconvolve(g, planes, weights, bias, Window(strides, [1, 1], "SAME"), sizes))


def pooling(
    kind: str,
    g: GraphBuilder,
    x: Value,
    *,
    padding: str,
    fused_activation_function: str,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
) -> Value:
    ksize, strides = [1, filter_height, filter_width, 1], [1, stride_h, stride_w, 1]
    pooled = partial(pool, ksize=ksize, strides=strides, padding=padding)
    result = g.Sqrt(pooled("AveragePool", g, x * x)) if kind == "L2" else pooled(kind, g, x)
    return fused(g, result, fused_activation_function)


maps("AVERAGE_POOL_2D")(partial(pooling, "AveragePool"))
maps("MAX_POOL_2D")(partial(pooling, "MaxPool"))
maps("L2_POOL_2D")(partial(pooling, "L2"))
