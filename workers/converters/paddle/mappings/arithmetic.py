"""Elementwise ops of two operands."""

from collections.abc import Callable
from functools import partial

from opforge.plugin import FLOATS
from ops.library.onnx import unsupported
from workers.converters.paddle.operands import Number, is_constant, promoted, scalar
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where
from workers.graph.composites import atan2, floor_mod

Binary = Callable[[GraphBuilder, Value, Value], Value]


def _floor_divide(g: GraphBuilder, x: Value, y: Value) -> Value:
    quotient = (x - floor_mod(g, x, y)) / y
    return g.Round(quotient) if x.dtype in FLOATS else quotient


def _truncating_divide(g: GraphBuilder, x: Value, y: Value) -> Value:
    quotient = x / y
    return g.Sign(quotient) * g.Floor(g.Abs(quotient)) if x.dtype in FLOATS else quotient


def _arithmetic(op_type: str, for_booleans: str | None = None) -> Binary:
    return lambda g, x, y: g.op(for_booleans if for_booleans and x.dtype == "bool" else op_type, x, y)


def _logical(op_type: str) -> Binary:
    return lambda g, x, y: g.op(op_type, g.cast(x, "bool"), g.cast(y, "bool"))


def _ignoring_nan(op_type: str, g: GraphBuilder, x: Value, y: Value) -> Value:
    result = g.op(op_type, x, y)
    return g.Where(g.IsNaN(x), y, g.Where(g.IsNaN(y), x, result)) if x.dtype in FLOATS else result


# By the names in Paddle 3 and in a .pdmodel.
BINARY: dict[tuple[str, str | None], Binary] = {
    ("add", "elementwise_add"): _arithmetic("Add", "Or"),
    ("subtract", "elementwise_sub"): _arithmetic("Sub"),
    ("multiply", "elementwise_mul"): _arithmetic("Mul", "And"),
    ("divide", "elementwise_div"): _arithmetic("Div"),
    ("maximum", "elementwise_max"): _arithmetic("Max"),
    ("minimum", "elementwise_min"): _arithmetic("Min"),
    ("fmax", "elementwise_fmax"): partial(_ignoring_nan, "Max"),
    ("fmin", "elementwise_fmin"): partial(_ignoring_nan, "Min"),
    ("elementwise_pow", None): _arithmetic("Pow"),
    ("remainder", "elementwise_mod"): floor_mod,
    ("floor_divide", "elementwise_floordiv"): _floor_divide,
    ("trunc_divide", ""): _truncating_divide,
    ("equal", None): _arithmetic("Equal"),
    ("not_equal", None): lambda g, x, y: g.Not(g.Equal(x, y)),
    ("less_than", None): _arithmetic("Less"),
    ("less_equal", None): _arithmetic("LessOrEqual"),
    ("greater_than", None): _arithmetic("Greater"),
    ("greater_equal", None): _arithmetic("GreaterOrEqual"),
    ("logical_and", None): _logical("And"),
    ("logical_or", None): _logical("Or"),
    ("logical_xor", None): _logical("Xor"),
    ("bitwise_and", None): _arithmetic("BitwiseAnd", "And"),
    ("bitwise_or", None): _arithmetic("BitwiseOr", "Or"),
    ("bitwise_xor", None): _arithmetic("BitwiseXor", "Xor"),
}


def _aligned(g: GraphBuilder, x: Value, other: Value, axis: int) -> Value:
    """The operand of lower rank starts at `axis` of the other."""
    spare = other.rank - x.rank
    missing = spare - axis if axis >= 0 else -1 - axis
    return g.Unsqueeze(x, list(range(x.rank, x.rank + missing))) if spare > 0 and missing > 0 else x


def _broadcasting(binary: Binary, g: GraphBuilder, x: Value, y: Value, *, axis: int = -1) -> Value:
    if axis != -1:
        x, y = _aligned(g, x, y, axis), _aligned(g, y, x, axis)
    return binary(g, *promoted(g, x, y))


for names, function in BINARY.items():
    register = maps(*names, inputs="X Y", ignores=("x_data_format", "y_data_format"), promotes=True)
    register(partial(_broadcasting, function))


@maps("scale", inputs="X ScaleTensor")
def scaled(g: GraphBuilder, x: Value, scale: Number = 1, bias: Number = 0, *, bias_after_scale: bool = True) -> Value:
    factor, shift = scalar(g, scale, x.dtype), scalar(g, bias, x.dtype)

    def shifted(value: Value) -> Value:
        return value if is_constant(shift, 0) else value + shift

    x = x if bias_after_scale else shifted(x)
    x = x if is_constant(factor, 1) else x * factor
    return shifted(x) if bias_after_scale else x


@maps("pow", inputs="X FactorTensor|factor")
def power(g: GraphBuilder, x: Value, y: Number = 1) -> Value:
    exponent = scalar(g, y, x.dtype)
    return x * x if is_constant(exponent, 2) else g.Pow(x, exponent)


@maps("clip", inputs="X Min Max")
def clip(g: GraphBuilder, x: Value, min: Number, max: Number) -> Value:
    if x.dtype in FLOATS:
        return g.Clip(x, scalar(g, min, x.dtype), scalar(g, max, x.dtype))
    # A bound that is left out arrives as a float, which may lie outside the integer's range.
    limit = {"int32": 2.0**31 - 1}.get(str(x.dtype), 2.0**62)
    low, high = (g.cast(g.Clip(scalar(g, each, "float64"), -limit, limit), x.dtype) for each in (min, max))
    return g.Min(g.Max(x, low), high)


@maps("where", inputs="Condition X Y", promotes=True)
def where_(g: GraphBuilder, condition: Value, x: Value, y: Value) -> Value:
    return where(g, g.cast(condition, "bool"), *promoted(g, x, y))


@maps("atan2", inputs="X1 X2")
def atan2_(g: GraphBuilder, y: Value, x: Value) -> Value:
    if x.dtype not in FLOATS:
        raise unsupported("an angle of integers")
    return atan2(g, y, x)


@maps("isclose", inputs="Input Other Rtol Atol")
def is_close(
    g: GraphBuilder, x: Value, y: Value, rtol: Number = 1e-5, atol: Number = 1e-8, *, equal_nan: bool = False
) -> Value:
    bound = scalar(g, atol, x.dtype) + scalar(g, rtol, x.dtype) * g.Abs(y)
    close = g.Or(g.Equal(x, y), g.And(g.LessOrEqual(g.Abs(x - y), bound), g.Not(g.IsInf(y))))
    return g.Or(close, g.And(g.IsNaN(x), g.IsNaN(y))) if equal_nan else close


maps("increment", inputs="X", renames={"step": "value"})(lambda g, x, *, value=1: x + value)
maps("add_n", "sum", inputs="X*")(lambda g, terms: sum(terms[1:], terms[0]))
maps("masked_fill", "")(lambda g, x, mask, value: where(g, g.cast(mask, "bool"), g.cast(value, x.dtype), x))
maps("lerp", inputs="X Y Weight")(lambda g, x, y, weight: x + weight * (y - x))
