"""ONNX's activations. float16 is computed in float32, and rounded once."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import te, tirx

from ops.library.computes import PrimExpr, dtype_of, elementwise, number, primitive, widen
from ops.library.onnx import one_of, onnx_op
from ops.library.onnx.elementwise import clamp


def _activation(x: te.Tensor, function: Callable[[PrimExpr], PrimExpr]) -> te.Tensor:
    return elementwise(lambda value: function(widen(value)).astype(dtype_of(x)), x)


def _softplus(value: PrimExpr) -> PrimExpr:
    tail = primitive("log1p", primitive("exp", primitive("negative", primitive("abs", value))))
    return primitive("maximum", value, 0) + tail


def _elu(value: PrimExpr, exponent: PrimExpr, alpha: float) -> PrimExpr:
    return tirx.Select(value < 0, primitive("multiply", primitive("expm1", exponent), alpha), value)


def _define(op_type: str, function: Callable[..., PrimExpr]) -> None:
    """`function` takes an element, and then the attrs."""
    onnx_op(op_type, elementwise=True)(lambda x, **attrs: _activation(x, partial(function, **attrs)))


_define("Celu", lambda v, alpha=1.0: _elu(v, primitive("divide", v, alpha), alpha))
_define("HardSwish", lambda v: v * clamp(primitive("multiply", v, 1 / 6) + 0.5, 0, 1))
_define("Mish", lambda v: v * primitive("tanh", _softplus(v)))
_define("Relu", lambda v: primitive("maximum", v, 0))
_define("Softplus", _softplus)
_define("Softsign", lambda v: v / (primitive("abs", v) + 1))
_define("Swish", lambda v, alpha=1.0: v * primitive("sigmoid", primitive("multiply", v, alpha)))
_define("ThresholdedRelu", lambda v, alpha=1.0: tirx.Select(v > number(alpha, dtype_of(v)), v, number(0, dtype_of(v))))


@onnx_op("LeakyRelu", elementwise=True)
def leaky_relu(x: te.Tensor, *, alpha: float = 0.01) -> te.Tensor:
    return _activation(x, lambda v: tirx.Select(v < 0, primitive("multiply", v, alpha), v))


@onnx_op("Shrink", elementwise=True)
def shrink(x: te.Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> te.Tensor:
    work = np.result_type(dtype_of(x), "float32").name

    def shrunk(value: PrimExpr) -> PrimExpr:
        v, step = value.astype(work), number(bias, work)
        lowered = tirx.Select(v > number(lambd, work), v - step, number(0, work))
        return tirx.Select(v < number(-lambd, work), v + step, lowered)

    return _activation(x, shrunk)


@onnx_op("Selu", elementwise=True)
def selu(x: te.Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> te.Tensor:
    return _activation(x, lambda v: primitive("multiply", _elu(v, v, alpha), gamma))


@onnx_op("HardSigmoid", elementwise=True)
def hard_sigmoid(x: te.Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> te.Tensor:
    return _activation(x, lambda v: clamp(primitive("add", primitive("multiply", v, alpha), beta), 0, 1))


@onnx_op("Gelu", elementwise=True)
def gelu(x: te.Tensor, *, approximate: str = "none") -> te.Tensor:
    one_of("approximate", approximate, "none", "tanh")

    def step(v: PrimExpr) -> PrimExpr:
        if approximate == "tanh":
            cubic = v + v * v * v * number(0.044715, dtype_of(v))
            return primitive("tanh", primitive("multiply", cubic, math.sqrt(2 / math.pi)))
        return primitive("erf", primitive("multiply", v, math.sqrt(0.5)))

    return _activation(x, lambda v: v * 0.5 * (step(v) + 1))


onnx_op("PRelu", elementwise=True)(lambda x, slope: elementwise(lambda v, s: tirx.Select(v < 0, v * s, v), x, slope))
onnx_op("Elu", elementwise=True)(lambda x, *, alpha=1.0: selu(x, alpha=alpha, gamma=1))
