"""ONNX ops whose inputs say where to read. The device checks each such index, and fails the run on a wrong one."""

from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import Dim, is_static, least
from ops.library import computes
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, number, primitive, replaced, shape_of
from ops.library.onnx import Operand, dtype_named, listed_sizes, one_of, onnx_op, scalar


def _from_either_end(position: PrimExpr, extent: Dim) -> PrimExpr:
    position = position.astype("int64")
    return tirx.Select(position < 0, position + extent, position)


def _equal(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    return primitive("equal", a, b, dtype="bool")


def _progression(known: np.ndarray | None, extent: Any) -> tuple[Dim, int] | None:
    """The first index and the step, where constant indices make a gather a mere view."""
    if not is_static(extent):
        first = int(known.flat[0]) if known is not None and known.size == 1 else None
        return (
            None if first is None or not -least(extent) <= first < least(extent) else (first + extent * (first < 0), 0)
        )
    if known is None or known.ndim > 1 or not known.size or known.min() < -extent or known.max() >= extent:
        return None
    places = np.ravel(known).astype("int64") % extent
    steps = np.unique(np.diff(places))
    return None if len(steps) > 1 else (int(places[0]), int(steps.sum()))


@onnx_op("Gather", fails_on={0: "empty_axis", 1: "bad_index"})
def gather(x: te.Tensor, indices: te.Tensor, *, axis: int = 0) -> te.Tensor:
    shape, axis = shape_of(x), computes.normalize_axis(axis, x.ndim)
    end, progression = axis + indices.ndim, _progression(computes.notes_of(indices).value, shape[axis])

    def position(i: Indices) -> PrimExpr:
        if progression:
            first, step = progression
            return first + step * i[axis] if step else first
        return _from_either_end(indices(*i[axis:end]), shape[axis])

    gathered = (*shape[:axis], *shape_of(indices), *shape[axis + 1 :])
    return compute(gathered, lambda i: x(*i[:axis], position(i), *i[end:]))


@onnx_op("GatherElements", fails_on={0: "empty_axis", 1: "bad_index"})
def gather_elements(x: te.Tensor, indices: te.Tensor, *, axis: int = 0) -> te.Tensor:
    axis = computes.normalize_axis(axis, x.ndim)
    return compute(shape_of(indices), lambda i: x(*replaced(i, axis, _from_either_end(indices(*i), shape_of(x)[axis]))))


@onnx_op("GatherND", fails_on={0: "empty_axis", 1: "bad_index"})
def gather_nd(x: te.Tensor, indices: te.Tensor, *, batch_dims: int = 0) -> te.Tensor:
    shape, (*outer, depth) = shape_of(x), shape_of(indices)
    if not computes.fits(shape[:batch_dims], outer[:batch_dims]) or batch_dims + depth > x.ndim:
        problem = f"the indices {list(shape_of(indices))} do not fit {list(shape)}"
        raise invalid("bad_shape", "inputs", f"{problem}; check batch_dims and the size of their last axis")

    def element(i: Indices) -> PrimExpr:
        row, within = i[: len(outer)], i[len(outer) :]
        chosen = (_from_either_end(indices(*row, n), shape[batch_dims + n]) for n in range(depth))
        return x(*row[:batch_dims], *chosen, *within)

    return compute((*outer, *shape[batch_dims + depth :]), element)


@onnx_op("OneHot", sizing=(1,))
def one_hot(indices: te.Tensor, depth: Operand, values: te.Tensor, *, axis: int = -1, opset: int) -> te.Tensor:
    shape, axis = shape_of(indices), computes.normalize_axis(axis, indices.ndim + 1)
    classes = listed_sizes(depth, "depth")[0]
    classes = int(classes) if is_static(classes) else classes

    def element(i: Indices) -> PrimExpr:
        index = indices(*i[:axis], *i[axis + 1 :]).astype("int64")
        hot = _from_either_end(index, classes) if opset >= 11 else index
        return tirx.Select(_equal(hot, i[axis]), values(1), values(0))

    return compute((*shape[:axis], classes, *shape[axis:]), element)


@onnx_op("ReverseSequence", fails_on={1: "bad_index"})
def reverse_sequence(x: te.Tensor, lengths: te.Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> te.Tensor:
    if {batch_axis, time_axis} != {0, 1} or not computes.fits(shape_of(lengths), [shape_of(x)[batch_axis]]):
        raise invalid("bad_shape", "inputs", "batch_axis and time_axis must be 0 and 1, with one length a sequence")

    def element(i: Indices) -> PrimExpr:
        step, length = i[time_axis], lengths(i[batch_axis])
        return x(*replaced(i, time_axis, tirx.Select(step < length, length - 1 - step, step)))

    return compute(shape_of(x), element)


@onnx_op("TensorScatter", fails_on={2: "bad_index"})
def tensor_scatter(
    cache: te.Tensor, update: te.Tensor, starts: te.Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> te.Tensor:
    wraps = one_of("mode", mode, "linear", "circular") == "circular"
    axis = computes.normalize_axis(axis, cache.ndim)

    def element(i: Indices) -> PrimExpr:
        step = i[axis] if starts is None else i[axis] - starts(i[0])
        step = primitive("mod", step, shape_of(cache)[axis]) if wraps else step
        is_written = tirx.all(step >= 0, step < shape_of(update)[axis])
        return tirx.if_then_else(is_written, update(*replaced(i, axis, step)), cache(*i))

    return compute(shape_of(cache), element)


@onnx_op("Trilu")
def trilu(x: te.Tensor, k: te.Tensor | None = None, *, upper: int = 1) -> te.Tensor:
    def element(i: Indices) -> PrimExpr:
        diagonal, limit = i[-1] - i[-2], 0 if k is None else scalar(k)
        return tirx.Select(diagonal >= limit if upper else diagonal <= limit, x(*i), number(0, dtype_of(x)))

    return compute(shape_of(x), element)


@onnx_op("EyeLike")
def eye_like(x: te.Tensor, *, dtype: int = 0, k: int = 0) -> te.Tensor:
    result_dtype = dtype_named(dtype) if dtype else dtype_of(x)
    return compute(shape_of(x), lambda i: _equal(i[1] - i[0], k).astype(result_dtype))
