"""ONNX ops that read an image between its pixels, at places that the data decides."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import Dim, maximum
from ops.library import computes, tensors
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, elementwise, number, primitive, shape_of, widen
from ops.library.onnx import Operand, listed_sizes, one_of, onnx_op
from ops.library.onnx.convolutions import check_filters, conv
from ops.library.onnx.elementwise import clamp
from ops.library.onnx.windows import Ints, slides_over

CUBIC_A = -0.75


@dataclass(frozen=True)
class Taps:
    """The pixels that each point takes along one axis, and their weights. The first axis of both counts the taps."""

    positions: te.Tensor
    weights: te.Tensor


def blend(
    x: te.Tensor,
    shape: Sequence[Dim],
    taps: Sequence[Taps],
    locate: Callable[[Indices], tuple[Indices, Sequence[Indices]]],
    combine: str = "add",
) -> te.Tensor:
    """Weighted pixels, where those outside `x` are 0. `locate` gives an element's image and channel, and its point in
    the taps of each axis."""
    axes = computes.reduce_axes([shape_of(each.weights)[0] for each in taps])

    def element(index: Indices) -> PrimExpr:
        plane, points = locate(index)
        chosen = [(each, (axis.var, *point)) for each, axis, point in zip(taps, axes, points, strict=True)]
        pixel = tensors.read_padded(x, (*plane, *(each.positions(*at) for each, at in chosen)), 0, range(2, x.ndim))
        weighted = math.prod((each.weights(*at) for each, at in chosen), start=widen(pixel))
        return tensors.REDUCERS[combine](weighted, axis=axes)

    return tensors.cast(compute(shape, element), dtype_of(x))


def linear_weight(distance: PrimExpr) -> PrimExpr:
    return primitive("maximum", 1 - primitive("abs", distance), 0)


def cubic_weight(distance: PrimExpr, a: float = CUBIC_A) -> PrimExpr:
    d = primitive("abs", distance)
    near = (d * (a + 2) - (a + 3)) * d * d + 1
    return tirx.Select(d <= 1, near, (((d - 5) * d + 8) * d - 4) * a)


def _taps_around(at: te.Tensor, mode: str) -> Taps:
    shape, dtype = shape_of(at), dtype_of(at)
    if mode == "nearest":
        nearest = compute((1, *shape), lambda i: primitive("rint", at(*i[1:])).astype("int64"))
        return Taps(nearest, compute((1, *shape), lambda _: tirx.const(1, dtype)))
    radius, weight = (2, cubic_weight) if mode == "cubic" else (1, linear_weight)

    def pixel(i: Indices) -> PrimExpr:
        return primitive("floor", at(*i[1:])) + (i[0] + 1 - radius).astype(dtype)

    pixels = compute((2 * radius, *shape), lambda i: pixel(i).astype("int64"))
    return Taps(pixels, compute((2 * radius, *shape), lambda i: weight(at(*i[1:]) - pixel(i))))


def _reflected(position: PrimExpr, extent: Dim, align_corners: int) -> PrimExpr:
    """The mirrors stand on the outer pixels' centres, or else on their edges."""
    period = maximum(2 * (extent - 1), 1) if align_corners else 2 * extent
    phase = primitive("mod", position, period)
    return tirx.Select(phase < extent, phase, period - (0 if align_corners else 1) - phase)


@onnx_op("GridSample")
def grid_sample(
    x: te.Tensor, grid: te.Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> te.Tensor:
    mode = one_of("mode", mode, "nearest", "linear", "bilinear", "cubic", "bicubic").removeprefix("bi")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    (batch, channels, *extents), (*points, rank) = shape_of(x), shape_of(grid)
    if not computes.fits((points[0], rank), (batch, len(extents))):
        problem = f"the grid {list(shape_of(grid))} does not fit {list(shape_of(x))}"
        raise invalid("bad_shape", "inputs", f"{problem}; give it that batch, and a coordinate for each spatial axis")

    def taps_along(axis: int) -> Taps:
        extent = extents[axis]

        def coordinate(i: Indices) -> PrimExpr:
            moved = grid(*i, rank - 1 - axis).astype(np.result_type(dtype_of(x), "float32").name) + 1
            return moved * 0.5 * (extent - 1) if align_corners else (moved * extent - 1) * 0.5

        def padded(position: PrimExpr) -> PrimExpr:
            if padding_mode == "reflection":
                return _reflected(position, extent, align_corners)
            return clamp(position, 0, extent - 1) if padding_mode == "border" else position

        taps = _taps_around(compute(points, coordinate), mode)
        return Taps(elementwise(padded, taps.positions), taps.weights)

    taps = [taps_along(axis) for axis in range(rank)]
    return blend(x, (batch, channels, *points[1:]), taps, lambda i: (i[:2], [(i[0], *i[2:])] * rank))


@onnx_op("AffineGrid", sizing=(1,))
def affine_grid(theta: te.Tensor, size: Operand, *, align_corners: int = 0) -> te.Tensor:
    batch, _, *extents = listed_sizes(size, "size")
    rank, dtype = len(extents), dtype_of(theta)
    if not computes.fits(shape_of(theta), (batch, rank, rank + 1)):
        problem = f"theta is {list(shape_of(theta))}; for this size it must be {[batch, rank, rank + 1]}"
        raise invalid("bad_shape", "inputs[0].shape", problem)

    def element(i: Indices) -> PrimExpr:
        total = widen(theta(i[0], i[-1], rank))
        for axis, extent in enumerate(extents):
            doubled = 2 * i[1 + axis] + (0 if align_corners else 1)
            place = (
                doubled.astype(dtype_of(total))
                / number(maximum(extent - 1, 1) if align_corners else extent, dtype_of(total))
                - 1
            )
            total += place * widen(theta(i[0], i[-1], rank - 1 - axis))
        return total.astype(dtype)

    return compute((batch, *extents, rank), element)


@onnx_op("DeformConv")
def deform_conv(
    x: te.Tensor,
    w: te.Tensor,
    offset: te.Tensor,
    b: te.Tensor | None = None,
    mask: te.Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints = None,
    **window: Any,
) -> te.Tensor:
    """A pointwise convolution of the samples that each window takes"""
    (batch, channels, *_), (filters, per_group, *sizes) = shape_of(x), shape_of(w)
    check_filters(x, w, per_group * group, group, kernel_shape)
    slides = slides_over(shape_of(x), sizes, **window)
    rank, area, steps = len(sizes), math.prod(sizes), [slide.steps for slide in slides]
    points = (batch, offset_group, area, *steps)
    if (
        offset_group < 1
        or channels % offset_group
        or not computes.fits(shape_of(offset), (batch, offset_group * area * rank, *steps))
    ):
        problem = f"the offsets {list(shape_of(offset))} do not fit {steps} windows of {sizes}"
        raise invalid("bad_shape", "inputs[2].shape", f"{problem}; check offset_group, strides and pads")
    shifts = tensors.reshape(offset, (batch, offset_group, area, rank, *steps))

    def taps_along(axis: int) -> Taps:
        def coordinate(i: Indices) -> PrimExpr:
            tap, shift = tensors.unravel(i[2], sizes)[axis], widen(shifts(*i[:3], axis, *i[3:]))
            return slides[axis].position(i[3 + axis], tap).astype(dtype_of(shift)) + shift

        return _taps_around(compute(points, coordinate), "linear")

    def locate(i: Indices) -> tuple[Indices, list[Indices]]:
        return i[:2], [(i[0], i[1] // (channels // offset_group), *i[2:])] * rank

    taps = [taps_along(axis) for axis in range(rank)]
    if mask is not None:
        masked = elementwise(lambda weight, m: weight * widen(m), taps[0].weights, tensors.reshape(mask, points))
        taps[0] = Taps(taps[0].positions, masked)
    samples = tensors.reshape(blend(x, (batch, channels, area, *steps), taps, locate), (batch, channels * area, *steps))
    return conv(samples, tensors.reshape(w, (filters, per_group * area, *[1] * rank)), b, group=group)
