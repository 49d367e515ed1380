"""Normalisations."""

from collections.abc import Sequence

from ml_dtypes import finfo

from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.activations import IN_TRAINING
from workers.converters.pytorch.mappings.reductions import moments, reduced, vector_norm
from workers.converters.pytorch.operands import (
    Int,
    along,
    axis_of,
    filled,
    product,
    quotient,
    reshaped,
    size_of,
    sizes_of,
)
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value


def _affine(g: GraphBuilder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    """By channel."""
    x = x * along(g, weight, 1, x.rank) if weight else x
    return x + along(g, bias, 1, x.rank) if bias else x


def _or_neutral(g: GraphBuilder, x: Value, weight: Value | None, bias: Value | None) -> list[Value]:
    return [each or filled(g, [size_of(g, x, 1)], neutral, x.dtype) for each, neutral in ((weight, 1), (bias, 0))]


@maps("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional", widens=True)
def batch_norm(
    g: GraphBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Value:
    if not training:
        return g.BatchNormalization(x, *_or_neutral(g, x, weight, bias), running_mean, running_var, epsilon=eps)
    if running_mean or running_var:
        raise unsupported(f"a normalisation that updates its statistics {IN_TRAINING}")
    variance, mean = moments(g, x, [0, *range(2, x.rank)], correction=0, keepdim=True)
    return _affine(g, (x - mean) / g.Sqrt(variance + eps), weight, bias)


@maps("_native_batch_norm_legit_no_training _batch_norm_no_update", widens=True)
def batch_norm_in_inference(
    g: GraphBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_var: Value,
    momentum: float,
    eps: float,
) -> Value:
    return batch_norm(g, x, weight, bias, running_mean, running_var, False, momentum, eps)


@maps("_native_batch_norm_legit.no_stats", widens=True)
def batch_norm_of_batch(
    g: GraphBuilder, x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> Value:
    return batch_norm(g, x, weight, bias, None, None, training, momentum, eps)


@maps("instance_norm", widens=True)
def instance_norm(
    g: GraphBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    if running_mean or running_var:
        return batch_norm(g, x, weight, bias, running_mean, running_var, use_input_stats, momentum, eps)
    return g.InstanceNormalization(x, *_or_neutral(g, x, weight, bias), epsilon=eps)


@maps("group_norm", widens=True)
def group_norm(
    g: GraphBuilder,
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    batch, channels, *rest = sizes = sizes_of(g, x)
    groups = reshaped(g, x, [batch, num_groups, product([quotient(channels, num_groups), *rest])])
    normalized = g.InstanceNormalization(groups, *_or_neutral(g, groups, None, None), epsilon=eps)
    return _affine(g, reshaped(g, normalized, sizes), weight, bias)


@maps("native_group_norm", widens=True)
def native_group_norm(
    g: GraphBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    N: Int,
    C: Int,
    HxW: Int,
    group: int,
    eps: float,
) -> Value:
    return group_norm(g, x, group, weight, bias, eps)


@maps("layer_norm native_layer_norm", widens=True)
def layer_norm(
    g: GraphBuilder,
    x: Value,
    normalized_shape: Sequence[Int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    axis = -len(normalized_shape)
    return g.LayerNormalization(x, weight or filled(g, normalized_shape, 1, x.dtype), bias, axis=axis, epsilon=eps)


@maps("rms_norm _fused_rms_norm", widens=True)
def rms_norm(
    g: GraphBuilder, x: Value, normalized_shape: Sequence[Int], weight: Value | None = None, eps: float | None = None
) -> Value:
    squares = reduced("ReduceMean", g, g.Pow(x, 2), range(-len(normalized_shape), 0), True)
    y = x * g.Reciprocal(g.Sqrt(squares + (float(finfo(x.dtype).eps) if eps is None else eps)))
    return y * weight if weight else y


@maps("_weight_norm _weight_norm_interface", widens=True)
def weight_norm(g: GraphBuilder, direction: Value, length: Value, dim: int = 0) -> Value:
    """A `dim` of -1 means the whole tensor."""
    axes = [axis for axis in range(direction.rank) if dim == -1 or axis != axis_of(direction, dim)]
    return direction * (length / (vector_norm(g, direction, 2, axes, True) if axes else g.Abs(direction)))
