"""Layers that reduce their bottom, or normalise it by a reduction."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import PositiveInt

from workers.converters.caffe.bottoms import along, axis_of, check_images, misshapen
from workers.converters.caffe.caffemodel import Blobs
from workers.converters.caffe.net import Phase
from workers.converters.caffe.parameters import layer, malformed, numbered
from workers.graph.builder import GraphBuilder, Value

Region = Annotated[Literal["ACROSS_CHANNELS", "WITHIN_CHANNEL"], numbered("ACROSS_CHANNELS", "WITHIN_CHANNEL")]
Operation = Annotated[Literal["SUM", "ASUM", "SUMSQ", "MEAN"], numbered("SUM", "ASUM", "SUMSQ", "MEAN", first=1)]
REDUCTIONS = {"SUM": "ReduceSum", "ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}


@layer("Softmax")
def softmax(g: GraphBuilder, x: Value, *, axis: int = 1) -> Value:
    return g.Softmax(x, axis=axis_of(x, axis))


def _mean(g: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    return g.ReduceMean(x, list(axes)) if axes else x


@layer("BatchNorm", ignores=["moving_average_fraction"])
def batch_norm(
    g: GraphBuilder,
    x: Value,
    *,
    blobs: Blobs,
    use_global_stats: bool | None = None,
    eps: float = 1e-5,
    phase: Phase = "TEST",
) -> Value:
    if use_global_stats is None:
        use_global_stats = phase == "TEST"
    if not use_global_stats:
        axes = [0, *range(2, x.rank)]
        centred = x - _mean(g, x, axes)
        return centred / g.Sqrt(_mean(g, centred * centred, axes) + eps)
    channels = x.dim(1) if x.rank > 1 else 1
    # The blobs are running sums, and how many batches' worth they hold.
    means, variances, (batches,) = blobs.shaped([channels], [channels], [1])
    factor = 1 / batches if batches else np.float32(0)
    if x.rank == 1:
        return (x - means * factor) / g.Sqrt(variances * factor + eps)
    ones, zeros = np.ones_like(means), np.zeros_like(means)
    return g.BatchNormalization(x, ones, zeros, means * factor, variances * factor, epsilon=eps)


@layer("MVN")
def mean_variance(
    g: GraphBuilder, x: Value, *, normalize_variance: bool = True, across_channels: bool = False, eps: float = 1e-9
) -> Value:
    axes = range(1 if across_channels else 2, x.rank)
    centred = x - _mean(g, x, axes)
    return centred / (g.Sqrt(_mean(g, centred * centred, axes)) + eps) if normalize_variance else centred


@layer("LRN")
def local_response(
    g: GraphBuilder,
    x: Value,
    *,
    local_size: PositiveInt = 5,
    alpha: float = 1,
    beta: float = 0.75,
    k: float = 1,
    norm_region: Region = "ACROSS_CHANNELS",
) -> Value:
    if local_size % 2 == 0:
        raise malformed(f'its "local_size" {local_size} is not odd')
    check_images(x)
    if norm_region == "ACROSS_CHANNELS":
        return g.LRN(x, size=local_size, alpha=alpha, beta=beta, bias=k)
    energy = g.AveragePool(x * x, kernel_shape=[local_size] * 2, pads=[local_size // 2] * 4, count_include_pad=1)
    # Caffe has 1 here, whatever k is.
    return x * g.Pow(energy * alpha + 1, np.float32(-beta))


@layer("Normalize")
def normalize(
    g: GraphBuilder,
    x: Value,
    *,
    blobs: Blobs,
    across_spatial: bool = True,
    channel_shared: bool = True,
    eps: float = 1e-10,
) -> Value:
    channels = axis_of(x, 1)
    (factors,) = blobs.shaped([1 if channel_shared else x.dim(channels)])
    axes = list(range(channels, x.rank)) if across_spatial else [channels]
    return x / g.Sqrt(g.ReduceSumSquare(x, axes) + eps) * along(g, factors, x, channels)


@layer("Reduction", "custom_Reduction")
def reduction(g: GraphBuilder, x: Value, *, operation: Operation = "SUM", axis: int = 0, coeff: float = 1) -> Value:
    total = g.op(REDUCTIONS[operation], x, list(range(axis_of(x, axis), x.rank)), keepdims=0)
    result = total if coeff == 1 else total * coeff
    return g.same_as(result, "caffe.reduction", x, operation=operation, axis=axis, coeff=coeff)


def _largest(g: GraphBuilder, x: Value, axis: int, count: int) -> tuple[Value, Value]:
    """The values and their places. Of equal values Caffe takes the last first, and ONNX the first."""
    if (size := x.dims[axis]) is not None and count > size:
        raise misshapen(f'its "top_k" {count} is more than the {size} values that it chooses from')
    backwards = g.Slice(x, [-1], [np.iinfo("int64").min if size is None else -size - 1], [axis], [-1])
    values, places = g.ops("TopK", 2, backwards, [count], axis=axis)
    return values, g.cast((g.Shape(x, start=axis, end=axis + 1) if size is None else size) - 1 - places, "float32")


@layer("ArgMax")
def arg_max(
    g: GraphBuilder, x: Value, *, out_max_val: bool = False, top_k: PositiveInt = 1, axis: int | None = None
) -> Value:
    if axis is not None:
        values, places = _largest(g, x, axis_of(x, axis), top_k)
        return values if out_max_val else places
    values, places = _largest(g, g.Flatten(x), 1, top_k)
    pairs = g.Concat(places, values, axis=1) if out_max_val else places
    return g.Reshape(pairs, [0, 1 + out_max_val, top_k] + [1] * (x.rank - 3))
