"""Ascend's ops that we have."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from opforge.errors import invalid
from opforge.singleop.entries import TensorDesc
from opforge.singleop.rules import RULES, Spec, call, dtype_of, integers, one, rule, written

# Ops with no attrs, as one of ours or as a source. Ascend's Mod is TensorFlow's, which truncates.
UNARY = {name: name.lower() for name in ("Abs", "Ceil", "Expm1", "Floor", "Log1p", "Rint", "Sign", "Sqrt", "Square")}
UNARY |= {"L2Loss": "l2_loss", "LogicalNot": "logical_not", "Neg": "negative"}
UNARY |= {name: f"onnx.{name}" for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Erf")}
UNARY |= {name: f"onnx.{name}" for name in ("HardSwish", "Identity", "Mish", "Reciprocal", "Relu", "Sigmoid", "Sin")}
UNARY |= {name: f"onnx.{name}" for name in ("Sinh", "Softplus", "Softsign", "Tan", "Tanh")} | {"IsNan": "onnx.IsNaN"}
UNARY |= {"Rsqrt": "def rsqrt(x): return 1 / sqrt(x)", "Relu6": "def relu6(x): return minimum(maximum(x, 0), 6)"}
BINARY = {name: name.lower() for name in ("Equal", "Maximum", "Minimum", "Pow", "TruncateMod")}
BINARY |= {"FloorMod": "mod", "Mod": "truncatemod", "GreaterEqual": "greater_equal", "LogicalAnd": "logical_and"}
BINARY |= {"SquaredDifference": "squared_difference", "Sub": "subtract", "AddV2": "onnx.Add", "RealDiv": "onnx.Div"}
BINARY |= {"LessEqual": "onnx.LessOrEqual", "LogicalOr": "onnx.Or"}
BINARY |= {name: f"onnx.{name}" for name in ("Add", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Greater", "Less")}
BINARY |= {"Mul": "onnx.Mul", "FloorDiv": "def floor_div(x1, x2): return x1 // x2"}
BINARY |= {"NotEqual": "def unequal(x1, x2): return x1 != x2"}
# By their numbers in ONNX's `TensorProto`.
ONNX_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9}
ONNX_TYPES |= {"float16": 10, "float64": 11, "uint32": 12, "uint64": 13}
# A result that was rounded away from zero is moved back by one step.
TRUNCATED_CAST = """
def cast(x, *, dtype: str, largest, least, half_step):
    x = where(abs(x) < largest / (1 - half_step), clip(x, -largest, largest), x)
    nearest = x.astype(dtype).astype(x.dtype)
    back = sign(x) * (abs(nearest) - maximum(abs(nearest) * half_step, least))
    return where((abs(nearest) > abs(x)) & isfinite(nearest), back, nearest).astype(dtype)
"""


def _unary(op: str) -> Callable[..., Spec]:
    def unary(x: TensorDesc) -> Spec:
        return written(op, x) if op.startswith("def ") else call(op, x)

    return unary


def _binary(op: str) -> Callable[..., Spec]:
    def binary(x1: TensorDesc, x2: TensorDesc) -> Spec:
        return written(op, x1, x2) if op.startswith("def ") else call(op, x1, x2)

    return binary


RULES |= {name: _unary(op) for name, op in UNARY.items()} | {name: _binary(op) for name, op in BINARY.items()}


def _of_affine(op: str) -> Callable[..., Spec]:
    def of_affine(x: TensorDesc, *, base: float = -1, scale: float = 1, shift: float = 0) -> Spec:
        is_plain = (base, scale, shift) == (-1, 1, 0)
        return call(op, x) if is_plain else call(f"caffe.{op}", x, base=base, scale=scale, shift=shift)

    return of_affine


RULES |= {"Exp": _of_affine("exp"), "Log": _of_affine("log")}


@rule("Power")
def power(x: TensorDesc, *, power: float = 1, scale: float = 1, shift: float = 0) -> Spec:
    return call("caffe.power", x, power=power, scale=scale, shift=shift)


@rule("Round")
def round_(x: TensorDesc, *, decimals: Literal[0] = 0) -> Spec:
    return call("round", x)


@rule("LeakyRelu")
def leaky_relu(x: TensorDesc, *, negative_slope: float = 0) -> Spec:
    return call("onnx.LeakyRelu", x, alpha=negative_slope)


@rule("Elu")
def elu(x: TensorDesc, *, alpha: float = 1, scale: Literal[1] = 1, input_scale: Literal[1] = 1) -> Spec:
    return call("onnx.Elu", x, alpha=alpha)


@rule("AddN")
def add_n(*x: TensorDesc, N: int = 0) -> Spec:
    return call("onnx.Sum", *x)


@rule("SelectV2")
def select(condition: TensorDesc, x1: TensorDesc, x2: TensorDesc) -> Spec:
    return call("onnx.Where", condition, x1, x2)


@rule("Cast")
def cast(x: TensorDesc, *, dst_type: int | str, truncate: bool = False) -> Spec:
    """As in TensorFlow, `truncate` changes only how a float becomes a narrower one."""
    dtype = dtype_of("dst_type", dst_type)
    if truncate and dtype.startswith("float") and x.type.startswith("float") and dtype < x.type:
        limits = np.finfo(dtype)
        numbers = {"largest": limits.max, "least": limits.smallest_subnormal, "half_step": limits.eps / 2}
        return written(TRUNCATED_CAST, x, dtype=dtype, **{name: float(number) for name, number in numbers.items()})
    return call("onnx.Cast", x, to=ONNX_TYPES[dtype])


def _softmax(op: str) -> Callable[..., Spec]:
    def softmax(x: TensorDesc, *, axes: tuple[int, ...] = (-1,), half_to_float: Literal[False] = False) -> Spec:
        return call(op, x, axis=one(list(axes), "axes"))

    return softmax


RULES |= {"SoftmaxV2": _softmax("onnx.Softmax"), "LogSoftmaxV2": _softmax("onnx.LogSoftmax")}


def _add_reduction(name: str) -> None:
    """Ops that end in D take as an attr what the others take as a constant input."""

    @rule(f"{name}D")
    def by_attr(x: TensorDesc, *, axes: list[int], keep_dims: bool = False, noop_with_empty_axes: bool = False) -> Spec:
        return call(f"onnx.{name}", x, axes, keepdims=int(keep_dims), noop_with_empty_axes=int(noop_with_empty_axes))

    @rule(name)
    def by_input(
        x: TensorDesc, axes: TensorDesc, *, keep_dims: bool = False, noop_with_empty_axes: bool = True
    ) -> Spec:
        return by_attr(x, axes=integers(axes, "axes"), keep_dims=keep_dims, noop_with_empty_axes=noop_with_empty_axes)


for reduction_name in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"):
    _add_reduction(reduction_name)


@rule("Reduction")
def reduction(x: TensorDesc, *, operation: Literal[1, 2, 3, 4] = 1, axis: int = 0, coeff: float = 1) -> Spec:
    return call("caffe.reduction", x, operation=("SUM", "ASUM", "SUMSQ", "MEAN")[operation - 1], axis=axis, coeff=coeff)


@rule("CumprodD")
def cumprod_by_attr(x: TensorDesc, *, axis: int, exclusive: bool = False, reverse: bool = False) -> Spec:
    return call("cumprod", x, axis=axis, exclusive=exclusive, reverse=reverse)


@rule("Cumprod")
def cumprod(x: TensorDesc, axis: TensorDesc, *, exclusive: bool = False, reverse: bool = False) -> Spec:
    return cumprod_by_attr(x, axis=one(integers(axis, "axis"), "axis"), exclusive=exclusive, reverse=reverse)


@rule("CumsumD")
def cumsum_by_attr(x: TensorDesc, *, axis: int, exclusive: bool = False, reverse: bool = False) -> Spec:
    return call("onnx.CumSum", x, axis, exclusive=int(exclusive), reverse=int(reverse))


@rule("Cumsum")
def cumsum(x: TensorDesc, axis: TensorDesc, *, exclusive: bool = False, reverse: bool = False) -> Spec:
    return cumsum_by_attr(x, axis=one(integers(axis, "axis"), "axis"), exclusive=exclusive, reverse=reverse)


@rule("TileD")
def tile_by_attr(x: TensorDesc, *, multiples: list[int]) -> Spec:
    return call("tile", x, multiples=multiples)


@rule("Tile")
def tile(x: TensorDesc, multiples: TensorDesc) -> Spec:
    return tile_by_attr(x, multiples=integers(multiples, "multiples"))


@rule("TileWithAxis")
def tile_with_axis(x: TensorDesc, *, tiles: int, axis: int = 1) -> Spec:
    return call("caffe.tile", x, axis=axis, tiles=tiles)


@rule("ConcatD", "ConcatV2D")
def concat_by_attr(*x: TensorDesc, concat_dim: int, N: int = 1) -> Spec:
    return call("caffe.concat", *x, axis=concat_dim)


@rule("Concat", "ConcatV2")
def concat(first: TensorDesc, *rest: TensorDesc, N: int = 1) -> Spec:
    """The axis is the constant at either end: Concat has had it first and last."""
    inputs = [first, *rest]
    concat_dim = inputs.pop(0 if first.is_const and not inputs[-1].is_const else -1)
    return concat_by_attr(*inputs, concat_dim=one(integers(concat_dim, "concat_dim"), "concat_dim"))


@rule("TransposeD")
def transpose_by_attr(x: TensorDesc, *, perm: list[int]) -> Spec:
    return call("onnx.Transpose", x, perm=[axis + len(x.shape) if axis < 0 else axis for axis in perm])


@rule("Transpose")
def transpose(x: TensorDesc, perm: TensorDesc) -> Spec:
    return transpose_by_attr(x, perm=integers(perm, "perm"))


@rule("Upsample")
def upsample(x: TensorDesc, *, scale: Literal[1] = 1, stride_h: int = 2, stride_w: int = 2) -> Spec:
    """Ascend's `scale` multiplies the values."""
    if stride_h != stride_w:
        raise invalid("bad_attr", "attr.stride_w", f"is {stride_w}, but stride_h is {stride_h}; make them equal")
    data_format = "channels_last" if x.layout == "NHWC" else "channels_first"
    return call("caffe.upsample", x, scale=stride_h, data_format=data_format)
