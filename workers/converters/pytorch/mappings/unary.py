"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable
from functools import partial

from ml_dtypes import finfo

from opforge.plugin import FLOATS
from workers.converters.pytorch.operands import numeric
from workers.converters.pytorch.operators import maps
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import TensorType

# These give floats for integers too.
SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Reciprocal Sigmoid Sin Sinh Sqrt Tan Tanh"
FLOATING: dict[str, Callable[..., Value]] = {
    "rsqrt": lambda g, x: g.Reciprocal(g.Sqrt(x)),
    "erfc special_erfc": lambda g, x: 1 - g.Erf(x),
    "exp2 special_exp2": lambda g, x: g.Pow(g.constant(2, x.dtype), x),
    "expm1 special_expm1": lambda g, x: g.same_as(composites.expm1(g, x), "expm1", x),
    "log1p special_log1p": lambda g, x: g.same_as(composites.log1p(g, x), "log1p", x),
    "log2": lambda g, x: g.Log(x) / math.log(2),
    "log10": lambda g, x: g.Log(x) / math.log(10),
    "deg2rad": lambda g, x: x * (math.pi / 180),
    "rad2deg": lambda g, x: x * (180 / math.pi),
    "sinc special_sinc": lambda g, x: g.Where(g.Equal(x, 0), 1, g.Sin(x * math.pi) / (x * math.pi)),
    "special_expit": lambda g, x: g.Sigmoid(x),
    "special_erf": lambda g, x: g.Erf(x),
    "special_ndtr": lambda g, x: (g.Erf(x * math.sqrt(0.5)) + 1) * 0.5,
    "angle": lambda g, x: g.Where(g.IsNaN(x), x, g.cast(g.Less(x, 0), x.dtype) * math.pi),
}


def truncated(g: GraphBuilder, x: Value) -> Value:
    return g.Where(g.Less(x, 0), g.Ceil(x), g.Floor(x)) if x.dtype in FLOATS else x


def _never(g: GraphBuilder, x: Value) -> Value:
    return g.Expand(g.constant(False), g.Shape(x))


def is_nan(g: GraphBuilder, x: Value) -> Value:
    return g.IsNaN(x) if x.dtype in FLOATS else _never(g, x)


def is_infinite(g: GraphBuilder, x: Value, **sides: int) -> Value:
    return g.IsInf(x, **sides) if x.dtype in FLOATS else _never(g, x)


def is_finite(g: GraphBuilder, x: Value) -> Value:
    return g.Not(g.Or(is_nan(g, x), is_infinite(g, x)))


def is_negative(g: GraphBuilder, x: Value) -> Value:
    """The reciprocal tells -0 from 0."""
    return g.Less(x + g.Reciprocal(x) if x.dtype in FLOATS else numeric(g, x), 0)


def _sign(g: GraphBuilder, x: Value) -> Value:
    """That of NaN is 0."""
    x = numeric(g, x)
    return g.cast(g.Greater(x, 0), x.dtype) - g.cast(g.Less(x, 0), x.dtype)


FORMULAS: dict[str, Callable[..., Value]] = {
    "abs absolute": lambda g, x: g.Abs(numeric(g, x)),
    "neg negative": lambda g, x: -numeric(g, x),
    "square": lambda g, x: numeric(g, x) * numeric(g, x),
    "sign sgn": _sign,
    "signbit": is_negative,
    "floor": lambda g, x: g.Floor(x) if x.dtype in FLOATS else x,
    "ceil": lambda g, x: g.Ceil(x) if x.dtype in FLOATS else x,
    "trunc fix": truncated,
    "frac": lambda g, x: x - truncated(g, x),
    "isnan": is_nan,
    "isinf": lambda g, x: is_infinite(g, x),
    "isposinf": lambda g, x: is_infinite(g, x, detect_negative=0),
    "isneginf": lambda g, x: is_infinite(g, x, detect_positive=0),
    "isfinite": is_finite,
    "isreal": lambda g, x: g.Not(_never(g, x)),
    "logical_not": lambda g, x: g.Not(g.cast(x, "bool")),
    "bitwise_not": lambda g, x: g.Not(x) if x.dtype == "bool" else g.BitwiseNot(x),
}


def _same(op_type: str, g: GraphBuilder, x: Value) -> Value:
    return g.op(op_type, x)


for op_type in SAME_NAME.split():
    other_name = f" arc{op_type[1:]}" * op_type.startswith("A")
    maps(op_type.lower() + other_name, widens=True)(partial(_same, op_type))
for names, formula in FLOATING.items():
    maps(names, widens=True)(formula)
for names, formula in FORMULAS.items():
    maps(names)(formula)


@maps("round round.decimals")
def round_(g: GraphBuilder, x: Value, *, decimals: int = 0) -> Value:
    if not decimals:
        return g.Round(x) if x.dtype in FLOATS else x
    scale = 10.0 ** abs(decimals)
    return g.Round(x * scale) / scale if decimals > 0 else g.Round(x / scale) * scale


@maps("logit special_logit", widens=True)
def logit(g: GraphBuilder, x: Value, eps: float | None = None) -> Value:
    if eps is not None and eps >= 0:
        x = g.Where(g.Less(x, eps), eps, g.Where(g.Greater(x, 1 - eps), 1 - eps, x))
    return g.Log(x / (1 - x))


@maps("nan_to_num")
def nan_to_num(
    g: GraphBuilder,
    x: Value,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    result: TensorType,
) -> Value:
    if x.dtype not in FLOATS:
        return x
    largest = float(finfo(result.dtype).max)
    y = g.Where(g.IsNaN(x), nan or 0, x)
    y = g.Where(g.IsInf(x, detect_negative=0), largest if posinf is None else posinf, y)
    return g.Where(g.IsInf(x, detect_positive=0), -largest if neginf is None else neginf, y)
