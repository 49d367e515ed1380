"""Reductions, running totals and rankings."""

from collections.abc import Callable
from functools import partial

from workers.converters import formulas
from workers.converters.emitter import Emitter, Value
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import axis_of, ints, is_float, vector

# Called with the tensor, and a function that applies an ONNX reduction along the node's axes.
Reducer = Callable[[Emitter, Value, Callable[[str, Value], Value]], Value]


def _mean(g: Emitter, x: Value, over_axes: Callable[[str, Value], Value]) -> Value:
    if is_float(x):
        return over_axes("ReduceMean", x)
    total = over_axes("ReduceSum", g.cast(x, "int64"))
    return g.cast(total / (g.Size(x) / g.Size(total)), x.dtype)


REDUCERS: dict[str, Reducer] = {
    "All": lambda g, x, over_axes: g.Equal(over_axes("ReduceSum", g.cast(g.Not(x), "int32")), 0),
    "Any": lambda g, x, over_axes: g.Greater(over_axes("ReduceSum", g.cast(x, "int32")), 0),
    "EuclideanNorm": lambda g, x, over_axes: g.Sqrt(over_axes("ReduceSum", x * x)),
    "Max": lambda g, x, over_axes: over_axes("ReduceMax", x),
    "Mean": _mean,
    "Min": lambda g, x, over_axes: over_axes("ReduceMin", x),
    "Prod": lambda g, x, over_axes: over_axes("ReduceProd", x),
    "Sum": lambda g, x, over_axes: over_axes("ReduceSum", x),
}


def reduction(reducer: Reducer, g: Emitter, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    reduced = sorted({axis_of(axis, x.rank) for axis in ints(axes, "reduction_indices")})

    def over_axes(op_type: str, operand: Value) -> Value:
        # To ONNX, no axes would mean all of them.
        return g.op(op_type, operand, reduced, keepdims=keep_dims) if reduced else operand

    return reducer(g, x, over_axes)


for node_type, reducer in REDUCERS.items():
    maps(node_type)(partial(reduction, reducer))


def arg_extremum(op_type: str, g: Emitter, x: Value, axis: Value, *, output_type: str = "int64") -> Value:
    numbers = g.cast(x, "int32") if x.dtype == "bool" else x
    return g.cast(g.op(op_type, numbers, axis=axis_of(axis, x.rank), keepdims=0), output_type)


for node_type in ("ArgMax", "ArgMin"):
    maps(node_type)(partial(arg_extremum, node_type))


@maps("L2Loss")
def l2_loss(g: Emitter, x: Value) -> Value:
    wide = g.cast(x, "float32") if x.dtype == "float16" else x
    return g.same_as(g.cast(g.ReduceSum(wide * wide, keepdims=0) / 2, x.dtype), "l2_loss", x)


@maps("Cumsum")
def cumsum(g: Emitter, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return g.CumSum(x, axis, exclusive=exclusive, reverse=reverse)


@maps("Cumprod")
def cumprod(g: Emitter, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    along = axis_of(axis, x.rank)
    products = formulas.cumprod(g, x, along, exclusive, reverse)
    return g.same_as(products, "cumprod", x, axis=along, exclusive=exclusive, reverse=reverse)


@maps("TopKV2", ignores=["sorted", "Tk"])
def top_k(g: Emitter, x: Value, k: Value, *, index_type: str = "int32") -> list[Value]:
    """Sorted is one of the orders that `sorted=False` allows."""
    values, indices = g.ops("TopK", 2, x, vector(g, [k]), axis=-1)
    for result in (values, indices) if x.shape and k.value is None else ():
        result.shape = (*x.dims[:-1], None)
    return [values, g.cast(indices, index_type)]


@maps("TopK", ignores=["sorted"])
def top_k_fixed(g: Emitter, x: Value, *, k: int) -> list[Value]:
    return top_k(g, x, g.constant(k))


@maps("InTopKV2")
def in_top_k(g: Emitter, scores: Value, targets: Value, k: Value) -> Value:
    """All the classes that tie for the last place are in."""
    own = g.GatherElements(scores, g.Unsqueeze(targets, [1]), axis=1)
    return g.Less(g.ReduceSum(g.cast(g.Greater(scores, own), k.dtype), [1], keepdims=0), k)
