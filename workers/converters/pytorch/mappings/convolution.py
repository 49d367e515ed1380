"""Convolutions, and the windows that they read."""

from workers.converters.pytorch.mappings.joining import pad
from workers.converters.pytorch.operands import (
    Ints,
    along,
    chosen,
    per_axis,
    positions,
    product,
    quotient,
    reshaped,
    size_of,
    sizes_of,
    swapped,
    vector,
)
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value


@maps("convolution", casts=True)
def convolution(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    if x.rank < weight.rank:
        y = convolution(
            g, g.Unsqueeze(x, [0]), weight, bias, stride, padding, dilation, transposed, output_padding, groups
        )
        return g.Squeeze(y, [0])
    count = weight.rank - 2
    kernel, dilations = [weight.dim(axis + 2) for axis in range(count)], per_axis(dilation, count, "dilation")
    if isinstance(padding, str):
        is_same = chosen({"valid": False, "same": True}, "padding", padding)
        totals = [(size - 1) * step * is_same for size, step in zip(kernel, dilations, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(padding, count, "padding") * 2
    strides = per_axis(stride, count, "stride")
    window = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    if not transposed:
        return g.Conv(x, weight, bias, group=groups, pads=pads, **window)
    extra = per_axis(output_padding, count, "output_padding")
    if all(amount < step for amount, step in zip(extra, strides, strict=True)):
        return g.ConvTranspose(x, weight, bias, group=groups, output_padding=extra, pads=pads, **window)
    # A dilation lets it reach the stride, which ONNX does not.
    crops = [amount for axis in reversed(range(count)) for amount in (-pads[axis], extra[axis] - pads[axis])]
    y = pad(g, g.ConvTranspose(x, weight, group=groups, **window), crops)
    return y + along(g, bias, 1, y.rank) if bias else y


@maps("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding", casts=True)
def conv(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, False, (0,), groups)


@maps("conv_transpose1d conv_transpose2d.input conv_transpose3d.input", casts=True)
def conv_transpose(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@maps("im2col")
def image_to_columns(
    g: GraphBuilder, x: Value, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Value:
    kernel, dilations, pads, strides = (
        per_axis(each, 2, "window") for each in (kernel_size, dilation, padding, stride)
    )
    y = pad(g, x, [pads[1], pads[1], pads[0], pads[0]])
    for at, axis in ((1, x.rank - 1), (0, x.rank - 2)):
        count = quotient(size_of(g, y, axis) - (dilations[at] * (kernel[at] - 1) + 1), strides[at]) + 1
        taps = along(g, positions(g, kernel[at]) * dilations[at], 0, 2)
        y = g.Gather(y, taps + positions(g, count) * strides[at], axis=axis)
    *batch, channels, _, rows, _, columns = sizes_of(g, y)
    return reshaped(g, swapped(g, y, -3, -2), [*batch, product([channels, *kernel]), product([rows, columns])])


@maps("col2im")
def columns_to_image(
    g: GraphBuilder, x: Value, output_size: Ints, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Value:
    kernel, dilations, pads, strides = (
        per_axis(each, 2, "window") for each in (kernel_size, dilation, padding, stride)
    )
    batched = x if x.rank == 3 else g.Unsqueeze(x, [0])
    y = g.Col2Im(batched, vector(g, output_size), kernel, dilations=dilations, pads=pads * 2, strides=strides)
    return y if x.rank == 3 else g.Squeeze(y, [0])
