"""Convolutions and pools, all with their channels last."""

import struct
from collections.abc import Sequence
from functools import partial

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.tensorflow.convolution import convolve, deconvolve
from workers.converters.tensorflow.operands import Size, entry, malformed, size_of
from workers.converters.tensorflow.pooling import pool
from workers.converters.tensorflow.windows import channels_first, in_format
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


def convolution(
    order: Sequence[int],
    g: GraphBuilder,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    padding: str,
    fused_activation_function: str,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    stride_d: int | None = None,
    dilation_d_factor: int | None = None,
    scales: Scales = UNSCALED,
) -> Value:
    result = convolve(
        g,
        channels_first(g, x),
        scales.weights(g, filters, order),
        scales.bias(g, bias),
        strides=_steps(stride_d, stride_h, stride_w),
        dilations=_steps(dilation_d_factor, dilation_h_factor, dilation_w_factor),
        padding=padding,
        groups=x.dim(-1) if order == DEPTHWISE else None,
    )
    return in_format(g, fused(g, result, fused_activation_function))


maps("CONV_2D")(partial(convolution, FILTER_2D))
maps("DEPTHWISE_CONV_2D")(partial(convolution, DEPTHWISE))
maps("CONV_3D")(partial(convolution, FILTER_3D))


@maps("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transposed_convolution(
    g: GraphBuilder,
    shape: Value,
    filters: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: str,
    fused_activation_function: str,
    stride_h: int,
    stride_w: int,
    stride_d: int | None = None,
    dilation_d_factor: int | None = None,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    scales: Scales = UNSCALED,
) -> Value:
    sizes = [entry(g, shape, axis) for axis in range(1, filters.rank - 1)]
    strides = _steps(stride_d, stride_h, stride_w)
    if padding == "SAME" and not all(map(_is_same, x.dims[1:-1], sizes, strides)):
        raise malformed("its output's shape does not fit its input's")
    result = deconvolve(
        g,
        channels_first(g, x),
        scales.weights(g, filters, TRANSPOSED if stride_d is None else FILTER_3D),
        scales.bias(g, bias),
        sizes=sizes,
        strides=strides,
        dilations=_steps(dilation_d_factor, dilation_h_factor, dilation_w_factor),
        padding=padding,
    )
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
    result = deconvolve(
        g,
        channels_first(g, x),
        g.Transpose(filters, perm=TRANSPOSED),
        bias,
        sizes=[size_of(g, x, axis) * step for axis, step in enumerate(strides, 1)],
        strides=strides,
        dilations=[1, 1],
        padding="SAME",
    )
    return in_format(g, result)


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
    window = [1, filter_height, filter_width, 1], [1, stride_h, stride_w, 1], padding
    result = g.Sqrt(pool(g, "AveragePool", x * x, *window)) if kind == "L2" else pool(g, kind, x, *window)
    return fused(g, result, fused_activation_function)


maps("AVERAGE_POOL_2D")(partial(pooling, "AveragePool"))
maps("MAX_POOL_2D")(partial(pooling, "MaxPool"))
maps("L2_POOL_2D")(partial(pooling, "L2"))
