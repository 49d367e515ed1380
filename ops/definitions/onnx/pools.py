"""ONNX's pools, in any number of dimensions."""

import math
from functools import reduce
from typing import Any

import numpy as np
from tvm import te

from ops import tensors
from ops.definitions.onnx import onnx_op
from ops.definitions.onnx.windows import Slide, slides_over, window_element
from ops.expr import (
    Expr,
    Indices,
    compute,
    constant,
    dtype_of,
    elementwise,
    primitive,
    reduce_axes,
    replaced,
    shape_of,
    widen,
)


def _pool(x: te.Tensor, slides: list[Slide], combine: str, fill: float) -> te.Tensor:
    taps = reduce_axes([slide.size for slide in slides])
    return compute(
        (*shape_of(x)[:2], *(slide.steps for slide in slides)),
        lambda i: tensors.REDUCERS[combine](widen(window_element(x, slides, i[:2], i[2:], taps, fill)), axis=taps),
    )


# `storage_order` concerns only the second output, the indices, which is refused.
@onnx_op("MaxPool")
def max_pool(x: te.Tensor, *, kernel_shape: list[int], storage_order: int = 0, **window: Any) -> te.Tensor:
    lowest = -math.inf if dtype_of(x).startswith("float") else np.iinfo(dtype_of(x)).min
    pooled = _pool(x, slides_over(shape_of(x), kernel_shape, **window), "maximum", lowest)
    return elementwise(lambda value: value.astype(dtype_of(x)), pooled)


@onnx_op("AveragePool")
def average_pool(x: te.Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **window: Any) -> te.Tensor:
    slides = slides_over(shape_of(x), kernel_shape, **window)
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
