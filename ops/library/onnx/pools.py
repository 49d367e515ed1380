"""ONNX's pools, in any number of dimensions."""

import math
from functools import reduce
from typing import Any

import numpy as np
from tvm import te, tirx

from ops.ir.dimensions import Dim, is_static, never_exceeds
from ops.library import tensors
from ops.library.computes import (
    Indices,
    PrimExpr,
    as_expr,
    compute,
    constant,
    dtype_of,
    elementwise,
    number,
    primitive,
    reduce_axes,
    shape_of,
    widen,
)
from ops.library.onnx import onnx_op, unsupported
from ops.library.onnx.reductions import magnitude, root
from ops.library.onnx.windows import Slide, slides_over, window_element


def _pool(x: te.Tensor, slides: list[Slide], combine: str, fill: float) -> te.Tensor:
    taps = reduce_axes([slide.size for slide in slides])
    return compute(
        (*shape_of(x)[:2], *(slide.steps for slide in slides)),
        lambda i: tensors.REDUCERS[combine](widen(window_element(x, slides, i[:2], i[2:], taps, fill)), axis=taps),
    )


def _peak_positions(x: te.Tensor, slides: list[Slide], peaks: te.Tensor, column_major: bool) -> te.Tensor:
    """Where in the flattened input each window first reaches its peak."""
    shape, taps = shape_of(x), reduce_axes([slide.size for slide in slides])
    extents, area = shape[2:], math.prod(shape[2:])

    def first_in_plane(i: Indices) -> PrimExpr:
        at = [slide.position(step, tap.var) for slide, step, tap in zip(slides, i[2:], taps, strict=True)]
        inside = (tirx.all(position >= 0, position < extent) for position, extent in zip(at, extents, strict=True))
        value = widen(window_element(x, slides, i[:2], i[2:], taps, 0))
        is_peak = tirx.any(value >= peaks(*i), primitive("isnan", value, dtype="bool"))
        return te.min(tirx.Select(tirx.all(*inside, is_peak), tensors.ravel(at, extents), number(area, "int64")), taps)

    firsts = compute(shape_of(peaks), first_in_plane)

    def position(i: Indices) -> PrimExpr:
        first = firsts(*i)
        within = tensors.ravel(tensors.unravel(first, extents)[::-1], extents[::-1]) if column_major else first
        return tensors.ravel(i[:2], shape[:2]) * area + within

    return compute(shape_of(peaks), position)


@onnx_op("MaxPool")
def max_pool(x: te.Tensor, *, kernel_shape: list[int], storage_order: int = 0, **window: Any) -> list[te.Tensor]:
    lowest = -math.inf if dtype_of(x).is_float else np.iinfo(dtype_of(x)).min
    slides = slides_over(shape_of(x), kernel_shape, **window)
    peaks = _pool(x, slides, "maximum", lowest)
    return [tensors.cast(peaks, dtype_of(x)), _peak_positions(x, slides, peaks, bool(storage_order))]


@onnx_op("LpPool")
def lp_pool(x: te.Tensor, *, kernel_shape: list[int], p: int = 2, **window: Any) -> te.Tensor:
    terms = elementwise(lambda value: magnitude(widen(value), p), x)
    totals = _pool(terms, slides_over(shape_of(x), kernel_shape, **window), "add", 0)
    return elementwise(lambda total: root(total, p).astype(dtype_of(x)), totals)


@onnx_op("AveragePool")
def average_pool(x: te.Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **window: Any) -> te.Tensor:
    slides = slides_over(shape_of(x), kernel_shape, **window)
    if count_include_pad and any(s.dilation > 1 and not never_exceeds(s.last + 1, s.extent + s.after) for s in slides):
        # ONNX's own test counts the taps past the padding, and ONNX Runtime does not. Undilated, PyTorch settles it.
        raise unsupported("count_include_pad with a dilated window that ceil_mode takes past the padding")
    total = _pool(x, slides, "add", 0)
    ranges = [(-s.before, s.extent + s.after) if count_include_pad else (0, s.extent) for s in slides]
    if not is_static(*shape_of(x)[2:]):
        return _divided_by_counts(total, slides, ranges, dtype_of(x))
    taps = (slide.taps_within(*ends) for slide, ends in zip(slides, ranges, strict=True))
    counts = reduce(np.multiply.outer, taps).astype(dtype_of(total))
    divisor = constant(np.array(counts.max()) if np.ptp(counts) == 0 else counts)
    return elementwise(lambda value, count: (value / count).astype(dtype_of(x)), total, divisor)


def _divided_by_counts(total: te.Tensor, slides: list[Slide], ranges: list[tuple[Dim, Dim]], dtype: str) -> te.Tensor:
    def element(i: Indices) -> PrimExpr:
        count = as_expr(1)
        for slide, step, (first, end) in zip(slides, i[2:], ranges, strict=True):
            is_whole = never_exceeds(first, -slide.before) and never_exceeds(slide.last + 1, end)
            count *= slide.size if is_whole else slide.count_within(step, first, end)
        return (total(*i) / count.astype(dtype_of(total))).astype(dtype)

    return compute(shape_of(total), element)
