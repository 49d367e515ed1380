"""Mathematical functions of one operand, casts and rounding."""

import math
from collections.abc import Callable
from functools import partial

from opforge.plugin import FLOATS
from workers.converters.paddle.operands import checked_dtype
from workers.converters.paddle.spellings import Version, maps
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value

IN_ONNX = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal Relu Sigmoid Sign Sin Sinh"
IN_ONNX += " Softsign Sqrt Tan Tanh"
# These give float32 for integers, or else leave them as they are.
KEEP_INTEGERS = ("Abs", "Relu", "Sign")
ROUNDING = ("Ceil", "Floor")


def _real(g: GraphBuilder, x: Value) -> Value:
    return x if x.dtype in FLOATS else g.cast(x, "float32")


def _plain(op_type: str, g: GraphBuilder, x: Value) -> Value:
    if op_type in ROUNDING and x.dtype not in FLOATS:
        return x
    return g.op(op_type, x if op_type in KEEP_INTEGERS else _real(g, x))


def _own(op: str, formula: Callable[[GraphBuilder, Value], Value], g: GraphBuilder, x: Value) -> Value:
    x = _real(g, x)
    return g.same_as(formula(g, x), op, x)


# By the names in Paddle 3 and in a .pdmodel.
UNARY: dict[tuple[str, str | None], Callable[[GraphBuilder, Value], Value]] = {
    **{(op_type.lower(), None): partial(_plain, op_type) for op_type in IN_ONNX.split()},
    ("rsqrt", None): lambda g, x: g.Reciprocal(g.Sqrt(x)),
    ("square", None): lambda g, x: x * x,
    ("log2", None): lambda g, x: g.Log(_real(g, x)) / math.log(2),
    ("log10", None): lambda g, x: g.Log(_real(g, x)) / math.log(10),
    ("log1p", None): partial(_own, "log1p", composites.log1p),
    ("expm1", None): partial(_own, "expm1", composites.expm1),
    ("trunc", None): lambda g, x: g.Sign(x) * g.Floor(g.Abs(x)) if x.dtype in FLOATS else x,
    ("silu", None): lambda g, x: x * g.Sigmoid(x),
    ("logsigmoid", None): lambda g, x: -g.Softplus(-x),
    ("tanh_shrink", None): lambda g, x: x - g.Tanh(x),
    ("logical_not", None): lambda g, x: g.Not(g.cast(x, "bool")),
    ("bitwise_not", None): lambda g, x: g.Not(x) if x.dtype == "bool" else g.BitwiseNot(x),
    ("isnan", "isnan_v2"): lambda g, x: g.IsNaN(_real(g, x)),
    ("isinf", "isinf_v2"): lambda g, x: g.IsInf(_real(g, x)),
    ("isfinite", "isfinite_v2"): lambda g, x: g.Not(g.Or(g.IsNaN(_real(g, x)), g.IsInf(_real(g, x)))),
}
for names, function in UNARY.items():
    maps(*names)(function)


@maps("cast", renames={"out_dtype": "dtype"}, ignores=["in_dtype"])
def cast(g: GraphBuilder, x: Value, *, dtype: str) -> Value:
    return g.cast(x, checked_dtype(dtype))


def round_away_from_zero(g: GraphBuilder, x: Value) -> Value:
    size = g.Abs(x)
    whole = g.Floor(size)
    return g.Sign(x) * g.Where(g.Less(size - whole, 0.5), whole, whole + 1)


@maps("round")
def round_(g: GraphBuilder, x: Value, *, decimals: int = 0, saved_by: Version) -> Value:
    if x.dtype not in FLOATS and decimals >= 0:
        return x
    scaled = x * 10.0**decimals if decimals else x
    result = g.Round(scaled) if saved_by >= (3, 1) else round_away_from_zero(g, scaled)
    return result / 10.0**decimals if decimals else result
