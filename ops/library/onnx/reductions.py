"""ONNX's reductions, scans and softmaxes."""

import math
from collections.abc import Callable, Sequence

from tvm import te, tirx

from ops.ir.dimensions import Dim, less, maximum
from ops.library import computes, tensors
from ops.library.computes import PrimExpr, compute, dtype_of, elementwise, number, primitive, replaced, shape_of, widen
from ops.library.onnx import Operand, listed, onnx_op


def _count(x: te.Tensor, axes: Sequence[int]) -> Dim:
    return math.prod(shape_of(x)[axis] for axis in axes)


def mean_over(x: te.Tensor, axes: Sequence[int], term: Callable[[PrimExpr], PrimExpr] = lambda v: v) -> te.Tensor:
    return elementwise(lambda total: primitive("divide", total, _count(x, axes)), tensors.reduce(x, "add", axes, term))


def _of_float(name: str, x: te.Tensor) -> te.Tensor:
    work = dtype_of(x) if dtype_of(x).is_float else "float64"
    return elementwise(lambda value: primitive(name, value.astype(work)), x)


def root(total: PrimExpr, p: int) -> PrimExpr:
    return primitive("power", total, 1 / p)


def magnitude(value: PrimExpr, p: int) -> PrimExpr:
    """One term of an Lp norm."""
    return primitive("power", primitive("abs", value), p)


def lp_norm(x: te.Tensor, axes: Sequence[int], p: int) -> te.Tensor:
    return elementwise(lambda total: root(total, p), tensors.reduce(x, "add", axes, lambda v: magnitude(v, p)))


def _log_sum_exp(x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    peak = tensors.reduce(x, "maximum", axes)
    # An infinite peak would give inf - inf.
    shift = elementwise(
        lambda p: tirx.Select(primitive("abs", p) - primitive("abs", p) == 0, p, number(0, dtype_of(p))), peak
    )
    total = tensors.reduce(_of_float("exp", elementwise(lambda v, s: widen(v) - s, x, shift)), "add", axes)
    return elementwise(lambda t, s: primitive("log", t) + s, total, shift)


REDUCTIONS: dict[str, Callable[[te.Tensor, Sequence[int]], te.Tensor]] = {
    "ReduceL1": lambda x, axes: tensors.reduce(x, "add", axes, lambda v: primitive("abs", v)),
    "ReduceL2": lambda x, axes: _of_float("sqrt", tensors.reduce(x, "add", axes, lambda v: v * v)),
    "ReduceLogSum": lambda x, axes: _of_float("log", tensors.reduce(x, "add", axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: tensors.reduce(x, "maximum", axes),
    # The mean of nothing is 0, as in ONNX Runtime.
    "ReduceMean": lambda x, axes: elementwise(
        lambda total: primitive("divide", total, maximum(_count(x, axes), 1)), tensors.reduce(x, "add", axes)
    ),
    "ReduceMin": lambda x, axes: tensors.reduce(x, "minimum", axes),
    "ReduceProd": lambda x, axes: tensors.reduce(x, "multiply", axes),
    "ReduceSum": lambda x, axes: tensors.reduce(x, "add", axes),
    "ReduceSumSquare": lambda x, axes: tensors.reduce(x, "add", axes, lambda v: v * v),
}


def _finished(result: te.Tensor, dtype: str, axes: Sequence[int], keepdims: int) -> te.Tensor:
    result = tensors.cast(result, dtype)
    kept = [n for at, n in enumerate(shape_of(result)) if at not in axes]
    return result if keepdims else tensors.reshape(result, kept)


def _reduce_op(function: Callable[[te.Tensor, Sequence[int]], te.Tensor]) -> Callable[..., te.Tensor]:
    def op(x: te.Tensor, axes: Operand = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> te.Tensor:
        chosen = sorted({computes.normalize_axis(axis, x.ndim, "axes") for axis in listed(axes, "axes")})
        chosen = chosen if chosen or noop_with_empty_axes else list(range(x.ndim))
        return _finished(function(x, chosen), dtype_of(x), chosen, keepdims)

    return op


def _arg_op(combine: str) -> Callable[..., te.Tensor]:
    def op(x: te.Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> te.Tensor:
        axis = computes.normalize_axis(axis, x.ndim)
        computes.holds(maximum(less(0, shape_of(x)[axis]), less(_count(x, [n for n in range(x.ndim) if n != axis]), 1)))
        best = tensors.reduce(x, combine, [axis])
        # As in NumPy, NaN counts as the extreme.
        hits = elementwise(lambda v, b: tirx.any(widen(v) == b, primitive("isnan", v, dtype="bool")), x, best)
        never = number(-1 if select_last_index else shape_of(x)[axis], "int64")
        positions = compute(shape_of(x), lambda i: tirx.Select(hits(*i), i[axis], never))
        chosen = tensors.reduce(positions, "maximum" if select_last_index else "minimum", [axis])
        return _finished(chosen, "int64", [axis], keepdims)

    return op


def _scan_op(combine: str) -> Callable[..., te.Tensor]:
    def op(x: te.Tensor, axis: Operand, *, exclusive: int = 0, reverse: int = 0) -> te.Tensor:
        return tensors.scan(x, combine, listed(axis, "axis")[0], bool(exclusive), bool(reverse))

    return op


def _log_softmax(x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    """The peak's own term, 1, stays out of the sum, where it would round the small ones away."""
    below = elementwise(lambda v, p: widen(v) - p, x, tensors.reduce(x, "maximum", axes))
    zero = number(0, dtype_of(below))
    small = tensors.reduce(below, "add", axes, lambda d: tirx.Select(d >= 0, zero, primitive("exp", d)))
    peaks = tensors.reduce(below, "add", axes, lambda d: (d >= 0).astype(dtype_of(d)))
    logarithm = elementwise(lambda s, n: primitive("log1p", s + (n - 1)), small, peaks)
    return elementwise(lambda d, total: (d - total).astype(dtype_of(x)), below, logarithm)


def _softmax(x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    weights = elementwise(lambda v, p: primitive("exp", widen(v) - p), x, tensors.reduce(x, "maximum", axes))
    # A total is at least 1, so its inverse is in range.
    inverse = elementwise(lambda total: 1 / total, tensors.reduce(weights, "add", axes))
    return elementwise(lambda w, i: (w * i).astype(dtype_of(x)), weights, inverse)


def _hardmax(x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    shape = shape_of(x)
    rows = tensors.reshape(x, (*shape[: axes[0]], _count(x, axes), *shape[axes[-1] + 1 :]))
    first = arg_max(rows, axis=axes[0])
    is_first = compute(shape_of(rows), lambda i: tirx.EQ(i[axes[0]], first(*replaced(i, axes[0], 0))))
    return tensors.reshape(tensors.cast(is_first, dtype_of(x)), shape)


def softmax_axes(rank: int, *, axis: int | None = None, opset: int) -> list[int]:
    first = computes.normalize_axis((-1 if opset >= 13 else 1) if axis is None else axis, rank)
    return [first] if opset >= 13 else list(range(first, rank))


def _softmax_op(function: Callable[[te.Tensor, Sequence[int]], te.Tensor]) -> Callable[..., te.Tensor]:
    def op(x: te.Tensor, *, axis: int | None = None, opset: int) -> te.Tensor:
        return function(x, softmax_axes(x.ndim, axis=axis, opset=opset))

    return op


for op_type, function in REDUCTIONS.items():
    onnx_op(op_type)(_reduce_op(function))
onnx_op("GlobalAveragePool")(lambda x: tensors.cast(mean_over(x, range(2, x.ndim)), dtype_of(x)))
onnx_op("GlobalMaxPool")(lambda x: tensors.cast(tensors.reduce(x, "maximum", range(2, x.ndim)), dtype_of(x)))
arg_max = onnx_op("ArgMax", fails_on={0: "empty_axis"})(_arg_op("maximum"))
onnx_op("ArgMin", fails_on={0: "empty_axis"})(_arg_op("minimum"))
onnx_op("CumSum")(_scan_op("add"))
onnx_op("CumProd")(_scan_op("multiply"))
onnx_op("Softmax")(_softmax_op(_softmax))
onnx_op("LogSoftmax")(_softmax_op(_log_softmax))
onnx_op("Hardmax")(_softmax_op(_hardmax))
onnx_op("GlobalLpPool")(lambda x, *, p=2: tensors.cast(lp_norm(x, range(2, x.ndim), p), dtype_of(x)))
