"""Ops that scale a tensor by its statistics."""

from workers.converters.paddle.operands import along, axis_of
from workers.converters.paddle.spellings import maps
from workers.converters.paddle.windows import in_any_format
from workers.graph.builder import GraphBuilder, Value

# A scale or a bias, which a norm may lack.
Affine = Value | None


def _or_filled(g: GraphBuilder, operand: Value | None, number: float, x: Value, shape: Value) -> Value:
    if operand is None:
        return g.Expand(g.constant(number, x.dtype), shape)
    return g.Reshape(g.cast(operand, x.dtype), shape)


def _per_channel(g: GraphBuilder, x: Value, scale: Value | None, bias: Value | None) -> tuple[Value, Value]:
    channels = g.Shape(scale) if scale else g.Shape(x, start=1, end=2)
    return _or_filled(g, scale, 1, x, channels), _or_filled(g, bias, 0, x, channels)


@maps(
    "batch_norm sync_batch_norm",
    inputs="X Mean Variance Scale Bias",
    outputs="Y",
    ignores=["momentum", "MomentumTensor"],
)
@in_any_format
def batch_norm(
    g: GraphBuilder,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    is_test: bool = True,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Value:
    if not use_global_stats and (trainable_statistics or not is_test):
        others = [0, *range(2, x.rank)]
        centred = x - g.ReduceMean(x, others)
        mean, variance = (g.ReduceMean(each, others, keepdims=0) for each in (x, centred * centred))
    statistics = (g.cast(each, x.dtype) for each in (mean, variance))
    return g.BatchNormalization(x, *_per_channel(g, x, scale, bias), *statistics, epsilon=epsilon)


@maps("layer_norm", inputs="X Scale Bias", outputs="Y")
def layer_norm(
    g: GraphBuilder,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Value:
    axis = axis_of(x, begin_norm_axis)
    shape = g.Shape(scale) if scale and axis == x.rank - 1 and scale.rank == 1 else g.Shape(x, start=axis)
    affine = _or_filled(g, scale, 1, x, shape), _or_filled(g, bias, 0, x, shape)
    return g.LayerNormalization(x, *affine, axis=axis, epsilon=epsilon)


@maps("instance_norm", inputs="X Scale Bias", outputs="Y", ignores=["momentum"])
def instance_norm(
    g: GraphBuilder, x: Value, scale: Affine = None, bias: Affine = None, *, epsilon: float = 1e-5
) -> Value:
    return g.InstanceNormalization(x, *_per_channel(g, x, scale, bias), epsilon=epsilon)


@maps("group_norm", inputs="X Scale Bias", outputs="Y")
@in_any_format
def group_norm(
    g: GraphBuilder, x: Value, scale: Affine = None, bias: Affine = None, *, groups: int, epsilon: float = 1e-5
) -> Value:
    normal = g.Reshape(instance_norm(g, g.Reshape(x, [0, groups, -1]), epsilon=epsilon), g.Shape(x))
    return affine_channel(g, normal, scale, bias)


@maps("affine_channel", inputs="X Scale Bias")
def affine_channel(g: GraphBuilder, x: Value, scale: Affine, bias: Affine, *, data_format: str = "") -> Value:
    axis = x.rank - 1 if data_format == "NHWC" else 1
    x = x * along(g, scale, axis, x.rank) if scale else x
    return x + along(g, bias, axis, x.rank) if bias else x


@maps("rms_norm", "")
def rms_norm(
    g: GraphBuilder, x: Value, scale: Value | None = None, *, normalized_shape: list[int], epsilon: float = 1e-5
) -> Value:
    normal = x / g.Sqrt(g.ReduceMean(x * x, list(range(x.rank - len(normalized_shape), x.rank))) + epsilon)
    return normal * scale if scale else normal


@maps("norm", outputs="Out Norm")
def l2_normalise(g: GraphBuilder, x: Value, *, axis: int = 1, epsilon: float = 1e-10) -> list[Value]:
    length = g.Sqrt(g.ReduceSum(x * x, [axis]) + epsilon)
    return [x / length, length]


@maps("lrn")
@in_any_format
def local_response_norm(
    g: GraphBuilder, x: Value, *, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Value:
    """ONNX divides alpha by the window's size, and Paddle does not."""
    return g.LRN(x, size=n, bias=k, alpha=alpha * n, beta=beta)
