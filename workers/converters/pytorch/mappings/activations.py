"""Activations, softmaxes and dropout."""

from collections.abc import Callable
from functools import partial

from opforge.plugin import FLOATS
from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.arithmetic import clamp, scaled
from workers.converters.pytorch.operands import along, chosen, numeric, reshaped, tensor
from workers.converters.pytorch.operators import always, maps
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value

IN_TRAINING = "in training mode, which model.eval() before the export turns off,"

FORMULAS: dict[str, Callable[..., Value]] = {
    "silu": lambda g, x: x * g.Sigmoid(x),
    "mish": lambda g, x: g.Mish(x),
    "selu": lambda g, x: g.Selu(x),
    "hardsigmoid": lambda g, x: g.HardSigmoid(x, alpha=1 / 6, beta=0.5),
    "hardswish": lambda g, x: g.HardSwish(x),
    "log_sigmoid": lambda g, x: g.Min(x, 0) - composites.log1p(g, g.Exp(-g.Abs(x))),
}
for names, formula in FORMULAS.items():
    maps(names, widens=True)(formula)
maps("leaky_relu", widens=True)(lambda g, x, negative_slope=0.01: g.LeakyRelu(x, alpha=negative_slope))
maps("hardshrink", widens=True)(lambda g, x, lambd=0.5: g.Where(g.LessOrEqual(g.Abs(x), lambd), 0, x))
maps("softshrink", widens=True)(lambda g, x, lambd=0.5: x - g.Clip(x, -lambd, lambd))
maps("relu")(lambda g, x: g.Relu(x) if x.dtype in FLOATS else g.Max(numeric(g, x), 0))
maps("relu6")(lambda g, x: clamp(g, x, 0, 6))
maps("hardtanh")(
    lambda g, x, min_val=-1, max_val=1: clamp(g, x, *(n if x.dtype in FLOATS else int(n) for n in (min_val, max_val)))
)


@maps("elu", widens=True)
def elu(g: GraphBuilder, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale == 1:
        return scaled(g, g.Elu(x, alpha=alpha), scale)
    return scaled(g, g.Where(g.Greater(x, 0), x, composites.expm1(g, x * input_scale) * alpha), scale)


maps("celu", widens=True)(lambda g, x, alpha=1.0: elu(g, x, alpha, 1, 1 / alpha))


@maps("gelu", widens=True)
def gelu(g: GraphBuilder, x: Value, *, approximate: str = "none") -> Value:
    return g.Gelu(x, approximate=chosen({"none": "none", "tanh": "tanh"}, "approximation", approximate))


@maps("softplus", widens=True)
def softplus(g: GraphBuilder, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    steep = scaled(g, x, beta)
    return g.Where(g.Greater(steep, threshold), x, scaled(g, g.Softplus(steep), 1 / beta))


@maps("threshold")
def threshold(g: GraphBuilder, x: Value, threshold: float, value: float) -> Value:
    x = numeric(g, x)
    return g.Where(g.LessOrEqual(x, tensor(g, threshold, x.dtype)), tensor(g, value, x.dtype), x)


@maps("prelu", casts=True)
def prelu(g: GraphBuilder, x: Value, weight: Value) -> Value:
    return g.PRelu(x, along(g, reshaped(g, weight, [-1]), 1, x.rank) if x.rank else reshaped(g, weight, []))


@maps("glu", widens=True)
def glu(g: GraphBuilder, x: Value, dim: int = -1) -> Value:
    values, gates = g.ops("Split", 2, x, axis=dim, num_outputs=2)
    return values * g.Sigmoid(gates)


def _softmax(op_type: str, g: GraphBuilder, x: Value, dim: int, dtype_or_half_to_float: object = None) -> Value:
    return g.op(op_type, x, axis=dim) if x.rank else reshaped(g, g.op(op_type, reshaped(g, x, [1])), [])


maps("softmax.int _softmax special_softmax", widens=True)(partial(_softmax, "Softmax"))
maps("log_softmax.int _log_softmax special_log_softmax", widens=True)(partial(_softmax, "LogSoftmax"))


@maps("dropout feature_dropout alpha_dropout feature_alpha_dropout", view=always)
def dropout(g: GraphBuilder, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise unsupported(f"dropout {IN_TRAINING}")
    return x


@maps("native_dropout")
def native_dropout(g: GraphBuilder, x: Value, p: float, train: bool | None) -> list[Value]:
    return [dropout(g, x, p, train is not False), g.Expand(g.constant(True), g.Shape(x))]


@maps("rrelu", widens=True)
def rrelu(g: GraphBuilder, x: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Value:
    if training:
        raise unsupported(f"a random slope {IN_TRAINING}")
    return g.LeakyRelu(x, alpha=(lower + upper) / 2)
