"""Reductions, running totals and rankings."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps, operands
from workers.converters.tensorflow.operands import axis_of, ints, is_float, size_of, vector
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value

# Called with the tensor, its axes and whether to keep them.
Reducer = Callable[[GraphBuilder, Value, Sequence[int], bool], Value]


def _reduced(op_type: str, g: GraphBuilder, x: Value, axes: Sequence[int], keep_dims: bool) -> Value:
    # To ONNX, no axes would mean all of them.
    return g.op(op_type, x, axes, keepdims=keep_dims) if axes else x


_sum = partial(_reduced, "ReduceSum")


def _mean(g: GraphBuilder, x: Value, axes: Sequence[int], keep_dims: bool) -> Value:
    """The mean of nothing is NaN, which ONNX does not promise."""
    if is_float(x) and all(x.dims[axis] for axis in axes):
        return _reduced("ReduceMean", g, x, axes, keep_dims)
    wide = "float32" if x.dtype == "float16" else x.dtype if is_float(x) else "int64"
    count = reduce(Value.__mul__, (operands.scalar(g, size_of(g, x, axis)) for axis in axes), g.constant(1, "int64"))
    return g.cast(_sum(g, g.cast(x, wide), axes, keep_dims) / g.cast(count, wide), x.dtype)


def _norm(g: GraphBuilder, x: Value, axes: Sequence[int], keep_dims: bool) -> Value:
    if not is_float(x):
        raise unsupported("the norm of integers")
    return g.Sqrt(_sum(g, x * x, axes, keep_dims))


REDUCERS: dict[str, Reducer] = {
    "All": lambda g, x, *how: g.Equal(_sum(g, g.cast(g.Not(x), "int32"), *how), 0),
    "Any": lambda g, x, *how: g.Greater(_sum(g, g.cast(x, "int32"), *how), 0),
    "EuclideanNorm": _norm,
    "Mean": _mean,
    **{name: partial(_reduced, f"Reduce{name}") for name in ("Max", "Min", "Prod", "Sum")},
}


def reduction(reducer: Reducer, g: GraphBuilder, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return reducer(g, x, sorted({axis_of(axis, x.rank) for axis in ints(axes, "reduction_indices")}), keep_dims)


for node_type, reducer in REDUCERS.items():
    maps(node_type)(partial(reduction, reducer))


def arg_extremum(op_type: str, g: GraphBuilder, x: Value, axis: Value, *, output_type: str = "int64") -> Value:
    numbers = g.cast(x, "int32") if x.dtype == "bool" else x
    return g.cast(g.op(op_type, numbers, axis=axis_of(axis, x.rank), keepdims=0), output_type)


for node_type in ("ArgMax", "ArgMin"):
    maps(node_type)(partial(arg_extremum, node_type))


@maps("L2Loss")
def l2_loss(g: GraphBuilder, x: Value) -> Value:
    wide = g.cast(x, "float32") if x.dtype == "float16" else x
    return g.same_as(g.cast(g.ReduceSum(wide * wide, keepdims=0) / 2, x.dtype), "l2_loss", x)


@maps("Cumsum")
def cumsum(g: GraphBuilder, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return g.CumSum(x, axis, exclusive=exclusive, reverse=reverse)


@maps("Cumprod")
def cumprod(g: GraphBuilder, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    along = axis_of(axis, x.rank)
    products = composites.cumprod(g, x, along, exclusive, reverse)
    return g.same_as(products, "cumprod", x, axis=along, exclusive=exclusive, reverse=reverse)


@maps("TopKV2", ignores=["sorted", "Tk"])
def top_k(g: GraphBuilder, x: Value, k: Value, *, index_type: str = "int32") -> list[Value]:
    """Sorted is one of the orders that `sorted=False` allows."""
    if k.value == 0:
        none = operands.sliced(g, x, [0], [0], [x.rank - 1])
        return [none, g.cast(none, index_type)]
    values, indices = g.ops("TopK", 2, x, vector(g, [k]), axis=-1)
    values, indices = (operands.keeping_sizes(each, x, [len(x.shape or ()) - 1]) for each in (values, indices))
    return [values, g.cast(indices, index_type)]


@maps("InTopKV2")
def in_top_k(g: GraphBuilder, scores: Value, targets: Value, k: Value) -> Value:
    """All the classes that tie for the last place are in."""
    own = g.GatherElements(scores, g.Unsqueeze(targets, [1]), axis=1)
    return g.Less(g.ReduceSum(g.cast(g.Greater(scores, own), k.dtype), [1], keepdims=0), k)


maps("TopK", ignores=["sorted"])(lambda g, x, *, k: top_k(g, x, g.constant(k)))
