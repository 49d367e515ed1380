"""ONNX's reductions, scans, softmaxes and normalisations."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import te, tirx

from ops import tensors
from ops.definitions.onnx import Operand, listed, onnx_op, unsupported
from ops.expr import (
    Expr,
    compute,
    constant,
    dtype_of,
    elementwise,
    normalize_axis,
    notes_of,
    number,
    primitive,
    shape_of,
    widen,
)


def _count(x: te.Tensor, axes: Sequence[int]) -> int:
    return math.prod(shape_of(x)[axis] for axis in axes)


def _mean(x: te.Tensor, axes: Sequence[int], term: Callable[[Expr], Expr] = lambda v: v) -> te.Tensor:
    return elementwise(lambda total: primitive("divide", total, _count(x, axes)), tensors.reduce(x, "add", axes, term))


def _of_float(name: str, x: te.Tensor) -> te.Tensor:
    work = dtype_of(x) if dtype_of(x).startswith("float") else "float64"
    return elementwise(lambda value: primitive(name, value.astype(work)), x)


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
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: tensors.reduce(x, "minimum", axes),
    "ReduceProd": lambda x, axes: tensors.reduce(x, "multiply", axes),
    "ReduceSum": lambda x, axes: tensors.reduce(x, "add", axes),
    "ReduceSumSquare": lambda x, axes: tensors.reduce(x, "add", axes, lambda v: v * v),
}


def _finished(result: te.Tensor, dtype: str, axes: Sequence[int], keepdims: int) -> te.Tensor:
    result = elementwise(lambda value: value.astype(dtype), result)
    return (
        result if keepdims else tensors.reshape(result, [n for at, n in enumerate(shape_of(result)) if at not in axes])
    )


def _reduce_op(function: Callable[[te.Tensor, Sequence[int]], te.Tensor]) -> Callable[..., te.Tensor]:
    def op(x: te.Tensor, axes: Operand = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> te.Tensor:
        chosen = sorted({normalize_axis(axis, x.ndim, "axes") for axis in listed(axes, "axes")})
        chosen = chosen if chosen or noop_with_empty_axes else list(range(x.ndim))
        return _finished(function(x, chosen), dtype_of(x), chosen, keepdims)

    return op


def _global_pool(function: Callable[[te.Tensor, Sequence[int]], te.Tensor]) -> Callable[..., te.Tensor]:
    return lambda x: _finished(function(x, range(2, x.ndim)), dtype_of(x), (), 1)


def _arg_op(combine: str) -> Callable[..., te.Tensor]:
    def op(x: te.Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> te.Tensor:
        axis = normalize_axis(axis, x.ndim)
        best = tensors.reduce(x, combine, [axis])
        # As in NumPy, NaN counts as the extreme.
        hits = elementwise(lambda v, b: tirx.any(widen(v) == b, primitive("isnan", v, dtype="bool")), x, best)
        never = number(-1 if select_last_index else shape_of(x)[axis], "int64")
        positions = compute(shape_of(x), lambda i: tirx.Select(hits(*i), i[axis], never))
        return _finished(
            tensors.reduce(positions, "maximum" if select_last_index else "minimum", [axis]), "int64", [axis], keepdims
        )

    return op


def _scan_op(combine: str) -> Callable[..., te.Tensor]:
    def op(x: te.Tensor, axis: Operand, *, exclusive: int = 0, reverse: int = 0) -> te.Tensor:
        return tensors.scan(x, combine, listed(axis, "axis")[0], bool(exclusive), bool(reverse))

    return op


def _log_softmax(x: te.Tensor, peak: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    """The peak's own term, 1, stays out of the sum, where it would round the small ones away."""
    below = elementwise(lambda v, p: widen(v) - p, x, peak)
    zero = number(0, dtype_of(below))
    small = tensors.reduce(below, "add", axes, lambda d: tirx.Select(d >= 0, zero, primitive("exp", d)))
    peaks = tensors.reduce(below, "add", axes, lambda d: (d >= 0).astype(dtype_of(d)))
    logarithm = elementwise(lambda s, n: primitive("log1p", s + (n - 1)), small, peaks)
    return elementwise(lambda d, total: (d - total).astype(dtype_of(x)), below, logarithm)


def _softmax_op(logarithm: bool) -> Callable[..., te.Tensor]:
    def op(x: te.Tensor, *, axis: int | None = None, opset: int) -> te.Tensor:
        first = normalize_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
        axes = [first] if opset >= 13 else range(first, x.ndim)
        peak = tensors.reduce(x, "maximum", axes)
        if logarithm:
            return _log_softmax(x, peak, axes)
        weights = elementwise(lambda v, p: primitive("exp", widen(v) - p), x, peak)
        return elementwise(lambda w, t: (w / t).astype(dtype_of(x)), weights, tensors.reduce(weights, "add", axes))

    return op


for op_type, function in REDUCTIONS.items():
    onnx_op(op_type)(_reduce_op(function))
onnx_op("GlobalAveragePool")(_global_pool(_mean))
onnx_op("GlobalMaxPool")(_global_pool(REDUCTIONS["ReduceMax"]))
onnx_op("ArgMax")(_arg_op("maximum"))
onnx_op("ArgMin")(_arg_op("minimum"))
onnx_op("CumSum")(_scan_op("add"))
onnx_op("CumProd")(_scan_op("multiply"))
onnx_op("Softmax")(_softmax_op(logarithm=False))
onnx_op("LogSoftmax")(_softmax_op(logarithm=True))


def _normalized(
    x: te.Tensor, scale: te.Tensor, bias: te.Tensor | None, axes: Sequence[int], epsilon: float
) -> list[te.Tensor]:
    mean = _mean(x, axes)
    variance = _mean(elementwise(lambda v, m: widen(v) - m, x, mean), axes, lambda v: v * v)
    inverse = elementwise(lambda v: 1 / primitive("sqrt", primitive("add", v, epsilon)), variance)
    scaled = elementwise(lambda v, m, i, s: (widen(v) - m) * i * s, x, mean, inverse, scale)
    shifted = scaled if bias is None else elementwise(lambda v, b: v + b, scaled, bias)
    return [
        _finished(shifted, dtype_of(x), (), 1),
        _finished(mean, "float32", (), 1),
        _finished(inverse, "float32", (), 1),
    ]


@onnx_op("LayerNormalization")
def layer_normalization(
    x: te.Tensor,
    scale: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[te.Tensor]:
    if stash_type != 1:
        raise unsupported("a stash_type other than float")
    return _normalized(x, scale, bias, range(normalize_axis(axis, x.ndim), x.ndim), epsilon)


def per_channel(values: te.Tensor, like: te.Tensor) -> te.Tensor:
    return tensors.reshape(values, (*shape_of(values), *[1] * (like.ndim - 1 - values.ndim)))


@onnx_op("InstanceNormalization")
def instance_normalization(x: te.Tensor, scale: te.Tensor, bias: te.Tensor, *, epsilon: float = 1e-5) -> te.Tensor:
    return _normalized(x, per_channel(scale, x), per_channel(bias, x), range(2, x.ndim), epsilon)[0]


# `momentum` concerns only training, and the parameters' shapes already say whether they are `spatial`.
@onnx_op("BatchNormalization")
def batch_normalization(
    x: te.Tensor,
    scale: te.Tensor,
    bias: te.Tensor,
    mean: te.Tensor,
    variance: te.Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> te.Tensor:
    if training_mode:
        raise unsupported("training mode")
    known_scale, known_variance = notes_of(scale).value, notes_of(variance).value
    if known_scale is None or known_variance is None:
        factor = elementwise(
            lambda s, v: widen(s) / primitive("sqrt", primitive("add", widen(v), epsilon)), scale, variance
        )
    else:
        work = np.result_type(dtype_of(x), "float32")
        factor = constant((known_scale / np.sqrt(known_variance.astype("float64") + epsilon)).astype(work))
    parameters = (per_channel(each, x) for each in (mean, factor, bias))
    return elementwise(lambda v, m, f, b: ((widen(v) - m) * f + b).astype(dtype_of(x)), x, *parameters)
