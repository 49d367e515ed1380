"""ONNX's convolutions, in any number of dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import Dim, maximum
from ops.library import tensors
from ops.library.computes import (
    Indices,
    PrimExpr,
    compute,
    dtype_of,
    elementwise,
    fits,
    number,
    reduce_axes,
    replaced,
    shape_of,
)
from ops.library.onnx import Operand, listed, listed_sizes, onnx_op
from ops.library.onnx.normalization import per_channel
from ops.library.onnx.windows import Ints, Slide, halves, slides_over, window_element

# An image is not worth transposing for its first layer.
MAX_PLANAR_CHANNELS = 4


def convolve(
    x: te.Tensor,
    slides: list[Slide],
    filters: int,
    group: int,
    weight: Callable[[PrimExpr, PrimExpr, list[PrimExpr]], PrimExpr],
    bias: te.Tensor | None,
) -> te.Tensor:
    batch, channels, *_ = shape_of(x)
    channel, *taps = reduce_axes([channels // group, *(slide.size for slide in slides)])

    def element(index: Indices) -> PrimExpr:
        source = index[1] // (filters // group) * (channels // group) + channel.var
        value = window_element(x, slides, (index[0], source), index[2:], taps, 0)
        return te.sum(value * weight(index[1], channel.var, [tap.var for tap in taps]), axis=[channel, *taps])

    return with_bias(compute((batch, filters, *(slide.steps for slide in slides)), element), bias)


def with_bias(total: te.Tensor, bias: te.Tensor | None) -> te.Tensor:
    filters = shape_of(total)[1]
    if bias is None:
        return total
    if shape_of(bias) != (filters,):
        raise invalid("bad_shape", "inputs[2].shape", f"the bias is {list(shape_of(bias))}; it must be [{filters}]")
    return elementwise(lambda value, shift: value + shift, total, per_channel(bias, total))


def check_filters(x: te.Tensor, w: te.Tensor, channels: int, group: int, kernel_shape: Ints) -> None:
    sizes = list(shape_of(w)[2:])
    if (
        group < 1
        or not fits(shape_of(x)[1:2], [channels])
        or shape_of(w)[0] % group
        or (kernel_shape or sizes) != sizes
    ):
        problem = f"the input {list(shape_of(x))} does not fit the weights {list(shape_of(w))} in {group} groups"
        raise invalid("bad_shape", "inputs", f"{problem}; check the channels and kernel_shape")


@onnx_op("Conv")
def conv(
    x: te.Tensor,
    w: te.Tensor,
    b: te.Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> te.Tensor:
    filters, channels, *sizes = shape_of(w)
    check_filters(x, w, channels * group, group, kernel_shape)
    x = tensors.conformed(x, replaced(shape_of(x), 1, channels * group))
    slides = slides_over(shape_of(x), sizes, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad)
    if math.prod(sizes) > 1 or any(slide.leaves_input for slide in slides):
        x = padded_image(x, [slide.before for slide in slides], [slide.after for slide in slides])
        slides = slides_over(shape_of(x), sizes, strides=strides, dilations=dilations)
    return convolve(x, slides, filters, group, lambda out, channel, taps: w(out, channel, *taps), b)


def padded_image(x: te.Tensor, before: list[Dim], after: list[Dim]) -> te.Tensor:
    """Stored, so that the loops over the window need no conditions. What makes `x` can write straight into it."""
    channels_last = (0, *range(2, x.ndim), 1) if shape_of(x)[1] > MAX_PLANAR_CHANNELS else None
    return tensors.pad(x, [0, 0, *before], [0, 0, *after], stored=True, order=channels_last)


def _read_spread(x: te.Tensor, leading: Indices, positions: list[PrimExpr], strides: list[int]) -> PrimExpr:
    """An element of `x` as if its last axes were spread out by these strides, with zeros between and around."""
    source = (*leading, *(i // stride for i, stride in zip(positions, strides, strict=True)))
    on_grid = tirx.all(*(i % stride < 1 for i, stride in zip(positions, strides, strict=True)))
    value = tensors.read_padded(x, source, 0, range(len(leading), x.ndim))
    return tirx.if_then_else(on_grid, value, number(0, dtype_of(x)))


def transposed_cuts(extents: Sequence[Dim], sizes: Sequence[int], **attrs: Any) -> tuple[list[Any], list[Dim]]:
    """Along each axis of a transposed convolution: the outputs that are cut from the start, and those that remain."""
    rank, auto_pad, wanted = len(sizes), attrs.get("auto_pad", "NOTSET"), attrs.get("output_shape")
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (auto_pad != "VALID" and attrs.get("pads")) or [0] * 2 * rank
    extra, cuts, remaining = attrs.get("output_padding") or [0] * rank, [], []
    for axis, (extent, size) in enumerate(zip(extents, sizes, strict=True)):
        full = (extent - 1) * strides[axis] + (size - 1) * dilations[axis] + 1 + extra[axis]
        if wanted or auto_pad.startswith("SAME"):
            remaining.append(wanted[axis - rank] if wanted else extent * strides[axis])
            cuts.append(halves(maximum(full - remaining[-1], 0), auto_pad == "SAME_UPPER")[0])
        else:
            remaining.append(full - pads[axis] - pads[axis + rank])
            cuts.append(pads[axis])
    return cuts, remaining


@onnx_op("ConvTranspose")
def conv_transpose(
    x: te.Tensor,
    w: te.Tensor,
    b: te.Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> te.Tensor:
    """A convolution, with flipped filters, of the input spread out with zeros"""
    channels, per_group, *sizes = shape_of(w)
    check_filters(x, w, channels, group, kernel_shape)
    window = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    cuts, extents = transposed_cuts(
        shape_of(x)[2:], sizes, output_padding=output_padding, output_shape=output_shape, **window
    )
    strides = strides or [1] * len(sizes)
    overhangs = [(size - 1) * (dilations[axis] if dilations else 1) for axis, size in enumerate(sizes)]
    shape = [*shape_of(x)[:2], *map(sum, zip(extents, overhangs, strict=True))]
    starts = [overhang - cut for overhang, cut in zip(overhangs, cuts, strict=True)]

    def spread(index: Indices) -> PrimExpr:
        moved = [i - start for i, start in zip(index[2:], starts, strict=True)]
        return _read_spread(x, index[:2], moved, strides)

    def weight(out: PrimExpr, channel: PrimExpr, taps: list[PrimExpr]) -> PrimExpr:
        flipped = (size - 1 - tap for size, tap in zip(sizes, taps, strict=True))
        return w(out // per_group * (channels // group) + channel, out % per_group, *flipped)

    sparse = compute(shape, spread)
    return convolve(sparse, slides_over(shape, sizes, dilations=dilations), per_group * group, group, weight, b)


@onnx_op("Col2Im", sizing=(1,))
def col2im(x: te.Tensor, image_shape: Operand, block_shape: Operand, **window: Any) -> te.Tensor:
    """Each pixel as the sum of the windows' taps that lie on it"""
    extents, sizes = listed_sizes(image_shape, "image_shape"), listed(block_shape, "block_shape")
    planes = (shape_of(x)[0], shape_of(x)[1] // math.prod(sizes))
    slides = slides_over((*planes, *extents), sizes, **window)
    blocks = tensors.reshape(x, (*planes, *sizes, *(slide.steps for slide in slides)))
    taps = reduce_axes(sizes)

    def element(i: Indices) -> PrimExpr:
        moved = [at - slide.position(0, tap.var) for at, slide, tap in zip(i[2:], slides, taps, strict=True)]
        value = _read_spread(blocks, (*i[:2], *(tap.var for tap in taps)), moved, [slide.stride for slide in slides])
        return te.sum(value, axis=taps)

    return compute((*planes, *extents), element)
