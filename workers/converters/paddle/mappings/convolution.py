"""Convolutions."""

from opforge.errors import InputError
from workers.converters.common.attributes import Ints
from workers.converters.paddle.operands import Integers, integers, size_of
from workers.converters.paddle.spellings import maps
from workers.converters.paddle.windows import explicit_pads, in_any_format, is_same_on_open_sizes, window_pads
from workers.graph.builder import GraphBuilder, Value


def _kernel(weights: Value) -> list[int]:
    return [weights.dim(axis) for axis in range(2, weights.rank)]


@maps("conv2d depthwise_conv2d conv3d", inputs="Input Filter", outputs="Output")
@in_any_format
def convolution(
    g: GraphBuilder,
    x: Value,
    weights: Value,
    *,
    strides: Ints = (),
    paddings: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
) -> Value:
    kernel = _kernel(weights)
    strides = strides or [1] * len(kernel)
    if is_same_on_open_sizes(x, strides, padding_algorithm):
        return g.Conv(x, weights, strides=strides, group=groups, auto_pad="SAME_UPPER")
    before, after = window_pads(x, kernel, strides, paddings, padding_algorithm)
    # With SAME, Paddle drops the dilation.
    spacing = dilations if dilations and padding_algorithm != "SAME" else None
    return g.Conv(x, weights, strides=strides, pads=before + after, dilations=spacing, group=groups)


@maps("conv2d_transpose depthwise_conv2d_transpose conv3d_transpose", inputs="Input Filter", outputs="Output")
@in_any_format
def transposed_convolution(
    g: GraphBuilder,
    x: Value,
    weights: Value,
    output_size: Integers = (),
    *,
    strides: Ints = (),
    paddings: Ints = (),
    output_padding: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
) -> Value:
    kernel = _kernel(weights)
    ones = [1] * len(kernel)
    strides, dilations = strides or ones, dilations if dilations and padding_algorithm != "SAME" else ones
    before, after = window_pads(x, kernel, strides, paddings, padding_algorithm)
    extra = list(output_padding) or [0] * len(kernel)
    for at, size in enumerate(integers(g, output_size, "output_size")):
        natural = (x.dim(at + 2) - 1) * strides[at] + dilations[at] * (kernel[at] - 1) + 1 - before[at] - after[at]
        extra[at] = size - natural
    if min(extra) < 0:
        raise InputError("bad_shape", f"its output_size is too small for the input {list(x.dims)}")
    window = {"strides": strides, "pads": before + after, "dilations": dilations}
    return g.ConvTranspose(x, weights, **window, group=groups, output_padding=extra)


@maps(
    "deformable_conv",
    "deformable_conv deformable_conv_v1",
    inputs="Input Offset Filter Mask",
    outputs="Output",
    ignores=["im2col_step"],
)
def deformable_convolution(
    g: GraphBuilder,
    x: Value,
    offset: Value,
    weights: Value,
    mask: Value | None = None,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (),
    dilations: Ints = (1, 1),
    deformable_groups: int = 1,
    groups: int = 1,
) -> Value:
    before, after = explicit_pads(paddings, 2)
    window = {"strides": strides, "pads": before + after, "dilations": dilations, "kernel_shape": _kernel(weights)}
    return g.DeformConv(x, weights, offset, None, mask, group=groups, offset_group=deformable_groups, **window)


def _windows(g: GraphBuilder, size: Value, extent: int, stride: int, dilation: int = 1) -> Value:
    """The places that windows read: [taps, windows]."""
    return g.Range(0, size - (extent - 1) * dilation, stride) + [[tap * dilation] for tap in range(extent)]


@maps("frame")
def frame(g: GraphBuilder, x: Value, *, frame_length: int, hop_length: int, axis: int = -1) -> Value:
    places = _windows(g, size_of(g, x, axis), frame_length, hop_length)
    return g.Gather(x, places if axis else g.Transpose(places, perm=[1, 0]), axis=axis)


@maps("unfold", outputs="Y")
def unfold(g: GraphBuilder, x: Value, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Value:
    """[N, C x kernel, windows]. The paddings are top, left, bottom and right."""
    x = g.Pad(x, paddings, None, [2, 3]) if any(paddings) else x
    for axis, extent, stride, dilation in zip((2, 4), kernel_sizes, strides, dilations, strict=True):
        x = g.Gather(x, _windows(g, size_of(g, x, axis), extent, stride, dilation), axis=axis)
    patches = g.Transpose(x, perm=[0, 1, 2, 4, 3, 5])
    return g.Reshape(patches, [0, x.dim(1) * kernel_sizes[0] * kernel_sizes[1], -1])
