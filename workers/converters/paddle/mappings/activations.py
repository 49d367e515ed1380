"""Activations that have attributes."""

from ops.library.onnx import unsupported
from workers.converters.paddle.operands import Number, along, axis_of, chosen, scalar
from workers.converters.paddle.spellings import Version, maps
from workers.graph.builder import GraphBuilder, Value


@maps("leaky_relu", renames={"alpha": "negative_slope"})
def leaky_relu(g: GraphBuilder, x: Value, *, negative_slope: float = 0.02) -> Value:
    return g.LeakyRelu(x, alpha=negative_slope)


@maps("prelu", inputs="X Alpha")
def prelu(g: GraphBuilder, x: Value, alpha: Value, *, mode: str = "all", data_format: str = "NCHW") -> Value:
    channel_axis = x.rank - 1 if data_format.endswith("C") else 1
    slopes = {
        "all": lambda: g.Reshape(alpha, [1] * min(x.rank, 1)),
        "channel": lambda: along(g, alpha, channel_axis, x.rank),
        "element": lambda: g.Reshape(alpha, g.Shape(x, start=1)),
    }
    slope = chosen(slopes, "mode", mode)()
    # OpenVINO lays a slope of rank 1 along the channels, wherever ONNX's broadcasting would put it.
    return g.PRelu(x, g.Unsqueeze(slope, [0]) if slope.rank == 1 < x.rank else slope)


@maps("swish")
def swish(g: GraphBuilder, x: Value, *, beta: float = 1) -> Value:
    return x * g.Sigmoid(x if beta == 1 else x * beta)


@maps("swiglu", "")
def swiglu(g: GraphBuilder, x: Value, y: Value | None = None) -> Value:
    gate, linear = g.ops("Split", 2, x, axis=-1, num_outputs=2) if y is None else (x, y)
    return swish(g, gate) * linear


@maps("hardswish", "hard_swish")
def hard_swish(g: GraphBuilder, x: Value, *, threshold: float = 6, scale: float = 6, offset: float = 3) -> Value:
    if (threshold, scale, offset) == (6, 6, 3):
        return g.HardSwish(x)
    return x * g.Clip(x + offset, 0, threshold) / scale


@maps("softplus")
def softplus(g: GraphBuilder, x: Value, *, beta: float = 1, threshold: float = 20) -> Value:
    steeper = x if beta == 1 else x * beta
    soft = g.Softplus(steeper)
    return g.Where(g.Greater(steeper, threshold), x, soft if beta == 1 else soft / beta)


@maps("mish", renames={"lambda": "threshold"})
def mish(g: GraphBuilder, x: Value, *, threshold: float = 20) -> Value:
    # From here on the tanh of either is 1.
    return g.Mish(x) if threshold >= 20 else x * g.Tanh(softplus(g, x, threshold=threshold))


@maps("hardshrink", "hard_shrink")
def hard_shrink(g: GraphBuilder, x: Value, *, threshold: float = 0.5, saved_by: Version) -> Value:
    if saved_by >= (3, 1):
        return g.Where(g.Less(g.Abs(x), threshold), 0, x)
    return g.Where(g.Greater(g.Abs(x), threshold), x, 0)


@maps("logit")
def logit(g: GraphBuilder, x: Value, *, eps: float = 1e-6) -> Value:
    x = g.Clip(x, eps, 1 - eps) if eps else x
    return g.Log(x / (1 - x))


@maps("log_softmax")
def log_softmax(g: GraphBuilder, x: Value, *, axis: int = -1) -> Value:
    """Paddle's CPU kernel raises what lies over 64 below the largest."""
    return g.LogSoftmax(g.Max(x - g.ReduceMax(x, [axis]), -64), axis=axis)


@maps("maxout")
def maxout(g: GraphBuilder, x: Value, *, groups: int, axis: int = 1) -> Value:
    axis = axis_of(x, axis)
    grouped = g.Reshape(x, g.Concat(g.Shape(x, end=axis), [-1, groups], g.Shape(x, start=axis + 1), axis=0))
    return g.ReduceMax(grouped, [axis + 1], keepdims=0)


@maps("dropout", inputs="X Seed dropout_prob", renames={"dropout_implementation": "mode"}, ignores=("seed", "fix_seed"))
def dropout(
    g: GraphBuilder,
    x: Value,
    seed_tensor: Value | None = None,
    p: Number = 0.5,
    *,
    mode: str = "downgrade_in_infer",
    is_test: bool = True,
) -> Value:
    rate = scalar(g, p, x.dtype)
    if not is_test and rate.known("p"):
        raise unsupported("dropout in training mode (call eval() on the model before you export it)")
    return x if mode == "upscale_in_train" else x * (1 - rate)


maps("relu6")(lambda g, x, *, threshold=6: g.Clip(x, 0, threshold))
maps("hardtanh", "brelu")(lambda g, x, *, t_min=0, t_max=24: g.Clip(x, t_min, t_max))
maps("elu")(lambda g, x, *, alpha=1: g.Elu(x, alpha=alpha))
maps("celu")(lambda g, x, *, alpha=1: g.Where(g.Greater(x, 0), x, (g.Exp(x / alpha) - 1) * alpha))
maps("gelu")(lambda g, x, *, approximate=False: g.Gelu(x, approximate="tanh" if approximate else "none"))
maps("hardsigmoid", "hard_sigmoid")(lambda g, x, *, slope=0.2, offset=0.5: g.HardSigmoid(x, alpha=slope, beta=offset))
maps("softshrink", renames={"lambda": "threshold"})(lambda g, x, *, threshold=0.5: x - g.Clip(x, -threshold, threshold))
maps("thresholded_relu")(lambda g, x, *, threshold=1, value=0: g.Where(g.Greater(x, threshold), x, value))
maps("stanh")(lambda g, x, *, scale_a=0.67, scale_b=1.7159: g.Tanh(x * scale_a) * scale_b)
maps("softmax", ignores=["data_format"])(lambda g, x, *, axis=-1: g.Softmax(x, axis=axis))
maps("selu")(lambda g, x, *, scale=1.0507009873554805, alpha=1.6732632423543772: g.Selu(x, alpha=alpha, gamma=scale))
