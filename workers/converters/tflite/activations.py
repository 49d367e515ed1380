"""Activations, as ops and fused into other ops, and normalisations."""

from functools import partial

from ops.library.onnx import unsupported
from workers.converters.tensorflow.normalization import local_response_norm
from workers.converters.tensorflow.operands import is_float
from workers.converters.tflite import maps
from workers.graph.builder import GraphBuilder, Value

CLAMPS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
SMALLEST_NORM = 1e-6


def clamp(name: str, g: GraphBuilder, x: Value) -> Value:
    return g.Relu(x) if name == "RELU" and is_float(x) else g.Clip(x, *CLAMPS[name])


for clamp_name in CLAMPS:
    maps(clamp_name)(partial(clamp, clamp_name))


def fused(g: GraphBuilder, x: Value, activation: str) -> Value:
    """The schema also names TANH and SIGN_BIT here, but LiteRT's kernels skip them, so their meaning is in doubt."""
    if activation == "NONE":
        return x
    if activation not in CLAMPS:
        raise unsupported(f"the fused activation {activation}")
    return clamp(activation, g, x)


def activate(g: GraphBuilder, x: Value, activation: str) -> Value:
    """In a recurrent cell."""
    return g.Tanh(x) if activation == "TANH" else fused(g, x, activation)


@maps("PRELU")
def prelu(g: GraphBuilder, x: Value, slopes: Value) -> Value:
    # Given a vector, OpenVINO lays it along axis 1 wherever it fits there.
    return g.PRelu(x, g.Unsqueeze(slopes, list(range(x.rank - slopes.rank))) if x.rank > slopes.rank else slopes)


@maps("L2_NORMALIZATION")
def l2_normalization(g: GraphBuilder, x: Value, *, fused_activation_function: str = "NONE") -> Value:
    return fused(g, x / g.Max(g.ReduceL2(x, [-1]), SMALLEST_NORM), fused_activation_function)


@maps("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    g: GraphBuilder, x: Value, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    return local_response_norm(g, x, depth_radius=radius, bias=bias, alpha=alpha, beta=beta)


maps("LEAKY_RELU")(lambda g, x, *, alpha: g.LeakyRelu(x, alpha=alpha))
maps("GELU")(lambda g, x, *, approximate=False: g.Gelu(x, approximate="tanh" if approximate else "none"))
maps("SOFTMAX")(lambda g, x, *, beta: g.Softmax(x if beta == 1 else x * beta, axis=-1))
maps("HARD_SWISH")(lambda g, x: g.HardSwish(x))
