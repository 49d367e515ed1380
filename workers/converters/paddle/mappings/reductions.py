"""Reductions, scans and sorting."""

import math
from functools import partial
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.common.attributes import forwards_to
from workers.converters.paddle.operands import Integers, axis_of, checked_dtype, integer, integers, promoted, vector
from workers.converters.paddle.spellings import maps
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value

AXES = "AxisTensor|AxisTensorList*|dim"
REDUCTIONS = {
    ("sum", "reduce_sum"): "ReduceSum",
    ("mean mean_all", "reduce_mean mean"): "ReduceMean",
    ("max amax", "reduce_max reduce_amax"): "ReduceMax",
    ("min amin", "reduce_min reduce_amin"): "ReduceMin",
    ("prod", "reduce_prod"): "ReduceProd",
    ("any", "reduce_any"): "ReduceMax",
    ("all", "reduce_all"): "ReduceMin",
    ("logsumexp", "logsumexp"): "ReduceLogSumExp",
    ("frobenius_norm", "frobenius_norm"): "ReduceL2",
}


def _axes(g: GraphBuilder, x: Value, axis: Integers, reduce_all: bool = False) -> list[int] | None:
    """None is every axis."""
    return None if reduce_all or not x.rank else [axis_of(x, each) for each in integers(g, axis, "axis")] or None


def _reduction(
    op_type: str,
    is_logical: bool,
    g: GraphBuilder,
    x: Value,
    axis: Integers = (),
    *,
    keepdim: bool = False,
    reduce_all: bool = False,
    dtype: str | None = None,
) -> Value:
    widens = op_type == "ReduceSum" and x.dtype in ("bool", "int32")
    dtype = "bool" if is_logical else checked_dtype(dtype) or ("int64" if widens else x.dtype)
    x = g.cast(x, dtype)
    numbers = g.cast(x, "int32") if dtype == "bool" else x
    return g.cast(g.op(op_type, numbers, _axes(g, x, axis, reduce_all), keepdims=keepdim), dtype)


for names, op_type in REDUCTIONS.items():
    register = maps(*names, inputs=f"X {AXES}", renames={"out_dtype": "dtype"}, ignores=["in_dtype"])
    register(partial(_reduction, op_type, names[0] in ("any", "all")))


@maps("var", "", ignores=["unbiased"])
def variance(g: GraphBuilder, x: Value, axis: Integers = (), *, keepdim: bool = False, correction: float = 1) -> Value:
    axes = _axes(g, x, axis)
    centred = x - g.ReduceMean(x, axes)
    count = g.ReduceProd(g.Gather(g.Shape(x), axes or list(range(x.rank))), keepdims=0)
    return g.ReduceSum(centred * centred, axes, keepdims=keepdim) / (g.cast(count, x.dtype) - correction)


@maps("std", "", ignores=["unbiased"])
@forwards_to(variance)
def deviation(g: GraphBuilder, x: Value, axis: Integers = (), **attrs: Any) -> Value:
    return g.Sqrt(variance(g, x, axis, **attrs))


@maps("p_norm", ignores=["epsilon"])
def p_norm(
    g: GraphBuilder, x: Value, *, porder: float = 2, axis: int = -1, keepdim: bool = False, asvector: bool = False
) -> Value:
    def reduced(op_type: str, terms: Value) -> Value:
        return g.op(op_type, terms, _axes(g, x, axis, asvector), keepdims=keepdim)

    if math.isinf(porder):
        return reduced("ReduceMax" if porder > 0 else "ReduceMin", g.Abs(x))
    if porder == 0:
        return reduced("ReduceSum", g.cast(g.cast(x, "bool"), x.dtype))
    if porder in (1, 2):
        return reduced(f"ReduceL{porder:.0f}", x)
    return g.Pow(reduced("ReduceSum", g.Pow(g.Abs(x), g.constant(porder, x.dtype))), g.constant(1 / porder, x.dtype))


def _position_of(
    op_type: str,
    g: GraphBuilder,
    x: Value,
    axis: Integers = -1,
    *,
    keepdim: bool = False,
    flatten: bool = False,
    dtype: str | None = None,
) -> Value:
    if flatten or not x.rank:
        place = g.Reshape(g.op(op_type, g.Reshape(x, [-1])), [1] * x.rank if keepdim else [])
    else:
        place = g.op(op_type, x, axis=integer(g, axis, "axis"), keepdims=keepdim)
    return g.cast(place, checked_dtype(dtype) or "int64")


maps("argmax", "arg_max")(partial(_position_of, "ArgMax"))
maps("argmin", "arg_min")(partial(_position_of, "ArgMin"))


@maps("cumsum")
def cumulative_sum(
    g: GraphBuilder,
    x: Value,
    axis: Integers = -1,
    *,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    x, at = (g.Reshape(x, [-1]), 0) if flatten else (x, integer(g, axis, "axis"))
    return g.CumSum(x, at, exclusive=exclusive, reverse=reverse)


@maps("searchsorted", inputs="SortedSequence Values")
def search_sorted(
    g: GraphBuilder, bounds: Value, values: Value, *, out_int32: bool = False, right: bool = False
) -> Value:
    bounds, values = promoted(g, g.Unsqueeze(bounds, [-2]) if bounds.rank > 1 else bounds, g.Unsqueeze(values, [-1]))
    is_before = g.Not(g.op("Greater" if right else "GreaterOrEqual", bounds, values))
    return g.ReduceSum(g.cast(is_before, "int32" if out_int32 else "int64"), [-1], keepdims=0)


@maps("topk", "top_k top_k_v2", inputs="X K", outputs="Out Indices", ignores=["sorted"])
def top_k(g: GraphBuilder, x: Value, k: Integers = 1, *, axis: int = -1, largest: bool = True) -> list[Value]:
    return g.ops("TopK", 2, x, vector(g, k), axis=axis, largest=largest)


@maps("argsort", outputs="Out Indices", ignores=["stable"])
def argsort(g: GraphBuilder, x: Value, *, axis: int = -1, descending: bool = False) -> list[Value]:
    return top_k(g, x, g.Gather(g.Shape(x), [axis_of(x, axis)]), axis=axis, largest=descending)


@maps("unique", outputs="Out Indices Index Counts", ignores=("return_index", "return_inverse", "return_counts"))
def unique(
    g: GraphBuilder, x: Value, *, axis: Integers = (), dtype: str = "int64", is_sorted: bool = True
) -> list[Value]:
    if not is_sorted:
        raise unsupported("an unsorted result")
    found, *places = g.ops("Unique", 4, x, axis=next(iter(integers(g, axis, "axis")), None))
    return [found, *(g.cast(each, checked_dtype(dtype)) for each in places)]


maps("dist", inputs="X Y")(lambda g, x, y, *, p=2: p_norm(g, x - y, porder=p, asvector=True))
maps("squared_l2_norm")(lambda g, x: g.Reshape(g.ReduceSumSquare(x), [1]))
maps("cumprod")(lambda g, x, *, dim, exclusive=False, reverse=False: composites.cumprod(g, x, dim, exclusive, reverse))
