"""Convolutions. `convolve` and `deconvolve` work on channels-first tensors and ONNX's weights, for any format."""

from functools import partial
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.common.attributes import forwards_to
from workers.converters.tensorflow import maps, windows
from workers.converters.tensorflow.operands import Size, entry, malformed, reshaped, size_of, sliced, vector
from workers.converters.tensorflow.windows import Window, channels_first, in_format, window_of
from workers.graph.builder import GraphBuilder, Value


def _kernel(weights: Value) -> list[int]:
    return [weights.dim(axis) for axis in range(2, weights.rank)]


def _groups(channels: int | None, per_group: int) -> int:
    if channels is not None and channels % per_group:
        raise malformed(f"its filter is for {per_group} channels, and the tensor has {channels}")
    return 1 if channels is None else channels // per_group


def convolve(
    g: GraphBuilder, x: Value, weights: Value, bias: Value | None, window: Window, groups: int | None
) -> Value:
    """The weights are [out, in / groups, *kernel]. With no `groups`, they follow from the shapes."""
    kernel, steps = _kernel(weights), {"strides": window.strides, "dilations": window.dilations}
    pads, groups = windows.padding_attrs(x, kernel, window), groups or _groups(x.dims[1], weights.dim(1))
    return g.Conv(x, weights, bias, kernel_shape=kernel, **steps, group=groups, **pads)


def deconvolve(
    g: GraphBuilder, x: Value, weights: Value, bias: Value | None, window: Window, sizes: list[Size], groups: int = 1
) -> Value:
    """The weights are [in, out / groups, *kernel], and `sizes` are the result's spatial ones."""
    kernel, (strides, dilations, padding, explicit_pads) = _kernel(weights), window
    axes, spans = range(2, weights.rank), windows.spans_of(kernel, dilations)
    attrs = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "group": groups}
    spread, wanted = partial(g.ConvTranspose, x, weights, bias, **attrs), vector(g, sizes)
    whole = (vector(g, [size_of(g, x, axis) for axis in axes]) - 1) * list(strides) + spans
    if padding == "SAME":
        starts = g.Max(whole - wanted, 0) / 2
    else:
        starts = vector(g, explicit_pads[: len(axes)] if padding == "EXPLICIT" else [0] * len(axes))
    excess = whole - starts - wanted
    if excess.value is None:
        part = sliced(g, spread(output_padding=[stride - 1 for stride in strides]), [starts], [starts + wanted], axes)
        # This fails a run whose input is too small for the sizes.
        return reshaped(g, part, [size_of(g, part, 0), size_of(g, part, 1), *sizes])
    if (-excess.value >= strides).any():
        raise malformed("its output's shape does not fit its input's")
    pads = [*starts.known("padding"), *excess.value.clip(min=0)]
    return spread(pads=pads, output_padding=(-excess.value).clip(min=0))


def _onnx_weights(g: GraphBuilder, filters: Value) -> Value:
    """From [*kernel, in, out]."""
    return g.Transpose(filters, perm=[filters.rank - 1, filters.rank - 2, *range(filters.rank - 2)])


@maps("Conv2D", "Conv3D", ignores=["use_cudnn_on_gpu"])
@forwards_to(window_of)
def convolution(
    g: GraphBuilder, x: Value, filters: Value, *, data_format: str = "NHWC", groups: int | None = None, **attrs: Any
) -> Value:
    planes, weights = channels_first(g, x, data_format), _onnx_weights(g, filters)
    result = convolve(g, planes, weights, None, window_of(data_format=data_format, **attrs), groups)
    return in_format(g, result, data_format)


@maps("Conv", ignores=["groups"])
def any_convolution(
    g: GraphBuilder, x: Value, filters: Value, *, data_format: str = "CHANNELS_LAST", batch_dims: int = 1, **attrs: Any
) -> Value:
    """The groups follow from the shapes."""
    if batch_dims != 1:
        raise unsupported(f"a convolution with {batch_dims} batch dimensions")
    return convolution(g, x, filters, data_format="NHWC" if data_format == "CHANNELS_LAST" else "NCHW", **attrs)


@maps("DepthwiseConv2dNative")
@forwards_to(window_of)
def depthwise_convolution(g: GraphBuilder, x: Value, filters: Value, **attrs: Any) -> Value:
    grouped = g.Reshape(filters, [filters.dim(0), filters.dim(1), 1, -1])
    return convolution(g, x, grouped, groups=filters.dim(2), **attrs)


@maps("Conv2DBackpropInput", "Conv3DBackpropInputV2", ignores=["use_cudnn_on_gpu"])
@forwards_to(window_of)
def transposed_convolution(
    g: GraphBuilder, shape: Value, filters: Value, x: Value, *, data_format: str = "NHWC", **attrs: Any
) -> Value:
    sizes, groups = [entry(g, shape, position) for position in range(shape.dim(0))], 1
    # The shape may leave out the batch and the channels.
    if len(sizes) == filters.rank:
        channels = sizes[-1 if data_format.endswith("C") else 1]
        groups = _groups(channels if isinstance(channels, int) else None, filters.dim(-2))
        sizes = windows.spatial(sizes, data_format)
    planes, weights = channels_first(g, x, data_format), _onnx_weights(g, filters)
    result = deconvolve(g, planes, weights, None, window_of(data_format=data_format, **attrs), sizes, groups)
    return in_format(g, result, data_format)


@maps("DepthwiseConv2dNativeBackpropInput")
def transposed_depthwise_convolution(g: GraphBuilder, shape: Value, filters: Value, x: Value, **attrs: Any) -> Value:
    return transposed_convolution(g, shape, g.Reshape(filters, [filters.dim(0), filters.dim(1), 1, -1]), x, **attrs)
