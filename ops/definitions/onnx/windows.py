"""ONNX's convolutions and pools, in any number of dimensions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops import tensors
from ops.definitions.onnx import onnx_op, unsupported
from ops.definitions.onnx.reductions import per_channel
from ops.expr import (
    Expr,
    Indices,
    compute,
    constant,
    dtype_of,
    elementwise,
    number,
    primitive,
    reduce_axes,
    replaced,
    shape_of,
    widen,
)

Ints = list[int] | None


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    extent: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int

    def position(self, step: Any, tap: Any) -> Any:
        return step * self.stride + tap * self.dilation - self.before

    def taps_within(self, first: int, end: int) -> np.ndarray:
        positions = self.position(np.arange(self.steps)[:, None], np.arange(self.size))
        return ((positions >= first) & (positions < end)).sum(1)

    @property
    def leaves_input(self) -> bool:
        return self.before > 0 or self.position(self.steps - 1, self.size - 1) >= self.extent


def _halves(total: int, larger_last: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if larger_last else (total - total // 2, total // 2)


def _slides(
    x: te.Tensor,
    sizes: Sequence[int],
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Slide]:
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise unsupported(f'auto_pad "{auto_pad}"')
    slides, rank = [], len(sizes)
    for axis, (extent, size) in enumerate(zip(shape_of(x)[2:], sizes, strict=True)):
        stride, dilation = (each[axis] if each else 1 for each in (strides, dilations))
        reach = (size - 1) * dilation + 1
        before, after = (pads[axis], pads[axis + rank]) if pads and auto_pad != "VALID" else (0, 0)
        if auto_pad.startswith("SAME"):
            before, after = _halves(
                max((-(-extent // stride) - 1) * stride + reach - extent, 0), auto_pad == "SAME_UPPER"
            )
        room = extent + before + after - reach
        steps = room // stride + 1
        # Rounding up adds a window, unless it would start in the padding.
        steps += bool(ceil_mode and room % stride and steps * stride < extent + before)
        if steps < 1:
            problem = f"a window of {reach} does not fit axis {axis + 2} of {list(shape_of(x))}; use a larger input"
            raise invalid("bad_shape", "inputs", problem)
        slides.append(Slide(extent, size, stride, dilation, before, after, steps))
    return slides


def _window_element(
    x: te.Tensor, slides: list[Slide], leading: Indices, steps: Indices, taps: Sequence[Any], fill: float
) -> Expr:
    positions = (slide.position(step, tap.var) for slide, step, tap in zip(slides, steps, taps, strict=True))
    return tensors.read_padded(
        x, (*leading, *positions), fill, [2 + at for at, slide in enumerate(slides) if slide.leaves_input]
    )


def _convolve(
    x: te.Tensor,
    slides: list[Slide],
    filters: int,
    group: int,
    weight: Callable[[Expr, Expr, list[Expr]], Expr],
    bias: te.Tensor | None,
) -> te.Tensor:
    batch, channels, *_ = shape_of(x)
    channel, *taps = reduce_axes([channels // group, *(slide.size for slide in slides)])

    def element(index: Indices) -> Expr:
        source = index[1] // (filters // group) * (channels // group) + channel.var
        value = _window_element(x, slides, (index[0], source), index[2:], taps, 0)
        return te.sum(value * weight(index[1], channel.var, [tap.var for tap in taps]), axis=[channel, *taps])

    total = compute((batch, filters, *(slide.steps for slide in slides)), element)
    if bias is None:
        return total
    if shape_of(bias) != (filters,):
        raise invalid("bad_shape", "inputs[2].shape", f"the bias is {list(shape_of(bias))}; it must be [{filters}]")
    return elementwise(lambda value, shift: value + shift, total, per_channel(bias, total))


def _check_filters(x: te.Tensor, w: te.Tensor, channels: int, group: int, kernel_shape: Ints) -> None:
    sizes = list(shape_of(w)[2:])
    if group < 1 or shape_of(x)[1] != channels or shape_of(w)[0] % group or (kernel_shape or sizes) != sizes:
        problem = f"the input {list(shape_of(x))} does not fit the weights {list(shape_of(w))} in {group} groups"
        raise invalid("bad_shape", "inputs", f"{problem}; check the channels and kernel_shape")


def _conv(
    copies_padding: bool,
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
    _check_filters(x, w, channels * group, group, kernel_shape)
    slides = _slides(x, sizes, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad)
    if copies_padding:
        x = tensors.pad(x, [0, 0, *(s.before for s in slides)], [0, 0, *(s.after for s in slides)])
        slides = _slides(x, sizes, strides=strides, dilations=dilations)
    return _convolve(x, slides, filters, group, lambda out, channel, taps: w(out, channel, *taps), b)


conv_without_padding_copy = partial(_conv, False)
onnx_op("Conv")(partial(_conv, True))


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
    _check_filters(x, w, channels, group, kernel_shape)
    rank = len(sizes)
    strides, shape, starts = strides or [1] * rank, list(shape_of(x)[:2]), []
    for axis, (extent, size, stride) in enumerate(zip(shape_of(x)[2:], sizes, strides, strict=True)):
        overhang = (size - 1) * (dilations[axis] if dilations else 1)
        full = (extent - 1) * stride + overhang + 1 + (output_padding[axis] if output_padding else 0)
        before, after = (pads[axis], pads[axis + rank]) if pads and auto_pad != "VALID" else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else extent * stride
            before = _halves(max(full - wanted, 0), auto_pad == "SAME_UPPER")[0]
            after = full - wanted - before
        shape.append(full - before - after + overhang)
        starts.append(overhang - before)

    def spread(index: Indices) -> Expr:
        moved = [i - start for i, start in zip(index[2:], starts, strict=True)]
        source = (*index[:2], *(i // stride for i, stride in zip(moved, strides, strict=True)))
        on_grid = tirx.all(*(i % stride < 1 for i, stride in zip(moved, strides, strict=True)))
        return tirx.if_then_else(on_grid, tensors.read_padded(x, source, 0, range(2, x.ndim)), number(0, dtype_of(x)))

    def weight(out: Expr, channel: Expr, taps: list[Expr]) -> Expr:
        flipped = (size - 1 - tap for size, tap in zip(sizes, taps, strict=True))
        return w(out // per_group * (channels // group) + channel, out % per_group, *flipped)

    sparse = compute(shape, spread)
    return _convolve(sparse, _slides(sparse, sizes, dilations=dilations), per_group * group, group, weight, b)


def _pool(x: te.Tensor, slides: list[Slide], combine: str, fill: float) -> te.Tensor:
    taps = reduce_axes([slide.size for slide in slides])
    return compute(
        (*shape_of(x)[:2], *(slide.steps for slide in slides)),
        lambda i: tensors.REDUCERS[combine](widen(_window_element(x, slides, i[:2], i[2:], taps, fill)), axis=taps),
    )


# `storage_order` concerns only the second output, the indices, which is refused.
@onnx_op("MaxPool")
def max_pool(x: te.Tensor, *, kernel_shape: list[int], storage_order: int = 0, **window: Any) -> te.Tensor:
    lowest = -math.inf if dtype_of(x).startswith("float") else np.iinfo(dtype_of(x)).min
    pooled = _pool(x, _slides(x, kernel_shape, **window), "maximum", lowest)
    return elementwise(lambda value: value.astype(dtype_of(x)), pooled)


@onnx_op("AveragePool")
def average_pool(x: te.Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **window: Any) -> te.Tensor:
    slides = _slides(x, kernel_shape, **window)
    total = _pool(x, slides, "add", 0)
    taps = (
        s.taps_within(-s.before, s.extent + s.after) if count_include_pad else s.taps_within(0, s.extent)
        for s in slides
    )
    counts = reduce(np.multiply.outer, taps).astype(dtype_of(total))
    divisor = constant(np.array(counts.max()) if np.ptp(counts) == 0 else counts)
    return elementwise(lambda value, count: (value / count).astype(dtype_of(x)), total, divisor)


@onnx_op("LRN")
def lrn(x: te.Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> te.Tensor:
    (tap,) = reduce_axes([size])

    def energy(i: Indices) -> Expr:
        neighbour = tensors.read_padded(x, replaced(i, 1, i[1] + tap.var - (size - 1) // 2), 0, [1])
        return te.sum(primitive("square", widen(neighbour)), axis=tap)

    def damped(value: Expr, total: Expr) -> Expr:
        level = primitive("add", primitive("multiply", total, alpha / size), bias)
        return (value * primitive("power", level, -beta)).astype(dtype_of(x))

    return elementwise(damped, x, compute(shape_of(x), energy))
