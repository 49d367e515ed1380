"""ONNX's normalisations."""

from collections.abc import Sequence

import numpy as np
from tvm import te, tirx

from ops.library import computes, tensors
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, elementwise, primitive, replaced, shape_of, widen
from ops.library.onnx import onnx_op, unsupported
from ops.library.onnx.reductions import lp_norm, mean_over


def _moments(x: te.Tensor, axes: Sequence[int]) -> tuple[te.Tensor, te.Tensor]:
    mean = mean_over(x, axes)
    return mean, mean_over(elementwise(lambda v, m: widen(v) - m, x, mean), axes, lambda v: v * v)


def _normalized(
    x: te.Tensor, scale: te.Tensor, bias: te.Tensor | None, axes: Sequence[int], epsilon: float
) -> list[te.Tensor]:
    mean, variance = _moments(x, axes)
    inverse = elementwise(lambda v: 1 / primitive("sqrt", primitive("add", v, epsilon)), variance)
    scaled = elementwise(lambda v, m, i, s: (widen(v) - m) * i * s, x, mean, inverse, scale)
    shifted = scaled if bias is None else elementwise(lambda v, b: v + b, scaled, bias)
    return [tensors.cast(shifted, dtype_of(x)), tensors.cast(mean, "float32"), tensors.cast(inverse, "float32")]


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
    return _normalized(x, scale, bias, range(computes.normalize_axis(axis, x.ndim), x.ndim), epsilon)


def per_channel(values: te.Tensor, like: te.Tensor) -> te.Tensor:
    return tensors.reshape(values, (*shape_of(values), *[1] * (like.ndim - 1 - values.ndim)))


@onnx_op("InstanceNormalization")
def instance_normalization(x: te.Tensor, scale: te.Tensor, bias: te.Tensor, *, epsilon: float = 1e-5) -> te.Tensor:
    return _normalized(x, per_channel(scale, x), per_channel(bias, x), range(2, x.ndim), epsilon)[0]


# The parameters' shapes already say whether they are `spatial`.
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
) -> list[te.Tensor]:
    def running(old: te.Tensor, new: te.Tensor) -> te.Tensor:
        def mixed(a: PrimExpr, b: PrimExpr) -> PrimExpr:
            return primitive("multiply", widen(a), momentum) + primitive("multiply", b, 1 - momentum)

        return tensors.cast(elementwise(mixed, old, new), dtype_of(old))

    if not training_mode:
        return [_with_statistics(x, scale, bias, mean, variance, epsilon)]
    batch_mean, batch_variance = (tensors.reshape(each, shape_of(mean)) for each in _moments(x, [0, *range(2, x.ndim)]))
    y = _with_statistics(x, scale, bias, batch_mean, batch_variance, epsilon)
    return [y, running(mean, batch_mean), running(variance, batch_variance)]


def _with_statistics(
    x: te.Tensor, scale: te.Tensor, bias: te.Tensor, mean: te.Tensor, variance: te.Tensor, epsilon: float
) -> te.Tensor:
    known_scale, known_variance = computes.notes_of(scale).value, computes.notes_of(variance).value
    if known_scale is None or known_variance is None:
        factor = elementwise(
            lambda s, v: widen(s) / primitive("sqrt", primitive("add", widen(v), epsilon)), scale, variance
        )
    else:
        work = np.result_type(dtype_of(x), "float32")
        factor = computes.constant((known_scale / np.sqrt(known_variance.astype("float64") + epsilon)).astype(work))
    parameters = (per_channel(each, x) for each in (mean, factor, bias))
    return elementwise(lambda v, m, f, b: ((widen(v) - m) * f + b).astype(dtype_of(x)), x, *parameters)


@onnx_op("LpNormalization")
def lp_normalization(x: te.Tensor, *, axis: int = -1, p: int = 2) -> te.Tensor:
    def scaled(value: PrimExpr, norm: PrimExpr) -> PrimExpr:
        return tirx.Select(norm <= 0, norm, widen(value) / norm).astype(dtype_of(x))

    return elementwise(scaled, x, lp_norm(x, [computes.normalize_axis(axis, x.ndim)], p))


@onnx_op("LRN")
def lrn(x: te.Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> te.Tensor:
    (tap,) = computes.reduce_axes([size])

    def energy(i: Indices) -> PrimExpr:
        neighbour = tensors.read_padded(x, replaced(i, 1, i[1] + tap.var - (size - 1) // 2), 0, [1])
        return te.sum(primitive("square", widen(neighbour)), axis=tap)

    def damped(value: PrimExpr, total: PrimExpr) -> PrimExpr:
        level = primitive("add", primitive("multiply", total, alpha / size), bias)
        return (value * primitive("power", level, -beta)).astype(dtype_of(x))

    return elementwise(damped, x, compute(shape_of(x), energy))
