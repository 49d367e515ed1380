"""Sorts, and what follows from an order. Among equal values, the first comes first."""

import math
from typing import Any

from opforge.plugin import FLOATS
from workers.converters.pytorch.mappings.arithmetic import compare
from workers.converters.pytorch.mappings.reductions import extreme_and_place, summed
from workers.converters.pytorch.mappings.shapes import flatten, squeeze
from workers.converters.pytorch.operands import (
    Int,
    chosen,
    numeric,
    quotient,
    result_type,
    size_of,
    sliced,
    tensor,
    vector,
)
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value


@maps("topk")
def top_k(g: GraphBuilder, x: Value, k: Int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    if not x.rank:
        return [x, g.constant(0)]
    # A NaN counts as the largest, which ONNX leaves open.
    keys = g.Where(g.IsNaN(x), math.inf, x) if x.dtype in FLOATS else numeric(g, x)
    _, places = g.ops("TopK", 2, keys, vector(g, [k]), axis=dim, largest=largest)
    return [g.GatherElements(x, places, axis=dim), places]


@maps("sort")
def sort(g: GraphBuilder, x: Value, dim: int = -1, descending: bool = False) -> list[Value]:
    return top_k(g, x, size_of(g, x, dim), dim, descending)


maps("sort.stable")(lambda g, x, *, stable, dim=-1, descending=False: sort(g, x, dim, descending))
maps("argsort argsort.stable")(lambda g, x, dim=-1, descending=False, *, stable=True: sort(g, x, dim, descending)[1])
maps("msort")(lambda g, x: sort(g, x, 0)[0])


@maps("kthvalue")
def kth_value(g: GraphBuilder, x: Value, k: Int, dim: int = -1, keepdim: bool = False) -> list[Value]:
    results = top_k(g, x, k, dim, largest=False)
    return [squeeze(g, sliced(g, y, dim, -1), [] if keepdim else [dim]) for y in results] if x.rank else results


@maps("median.dim")
def median(g: GraphBuilder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    """The lower of the middle two, or a NaN if there is one."""
    results = kth_value(g, x, quotient(size_of(g, x, dim) + 1, 2), dim, keepdim)
    if x.dtype not in FLOATS:
        return results
    largest = extreme_and_place("Max", g, x, dim, keepdim)
    return [g.Where(g.IsNaN(largest[0]), *pair) for pair in zip(largest, results, strict=True)]


maps("median")(lambda g, x: median(g, flatten(g, x), 0)[0])


@maps("searchsorted.Tensor searchsorted.Scalar")
def search(
    g: GraphBuilder,
    edges: Value,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """It counts the edges that lie before, so their order, which `sorter` gives, does not matter."""
    is_right = chosen({None: right, "left": False, "right": True}, "side", side)
    x = g.Unsqueeze(x if isinstance(x, Value) else tensor(g, x, result_type(edges, x)), [-1])
    is_after = compare(
        "Greater" if is_right else "GreaterOrEqual", g, g.Unsqueeze(edges, [-2]) if edges.rank > 1 else edges, x
    )
    return summed(g, g.Not(is_after), -1)


@maps("bucketize.Tensor bucketize.Scalar")
def bucketize(g: GraphBuilder, x: Any, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    return search(g, boundaries, x, right=right)
