"""Sizes that may be symbolic, axes, and PyTorch's rules for promoting types."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from opforge.plugin import FLOATS
from ops.library.onnx import unsupported
from workers.graph.builder import GraphBuilder, Value

# A symbolic number is a scalar of int64 or float64.
Int = int | Value
Number = float | Value
Ints = Sequence[int]
Axes = int | Ints | None
Choice = TypeVar("Choice")

HALVES = ("float16", "bfloat16")
# Past the end of any axis, and small enough for runtimes that index with 32 bits.
END = 2**31 - 1


def chosen(table: Mapping[Any, Choice], argument: str, value: Any) -> Choice:
    if value not in table:
        raise unsupported(f'the {argument} "{value}"')
    return table[value]


def known(value: Any, role: str) -> Any:
    """An argument that must be a constant, or a list of them."""
    if isinstance(value, list | tuple):
        return [known(each, role) for each in value]
    return value.known(role).tolist() if isinstance(value, Value) else value


def per_axis(values: Any, count: int, role: str) -> list[int]:
    """One number stands for all the axes."""
    numbers = known(values if isinstance(values, list | tuple) else [values], role)
    return numbers * count if len(numbers) == 1 else numbers


def is_number(x: Any, number: float) -> bool:
    return not isinstance(x, Value) and x == number


def axis_of(x: Value, dim: int, added: int = 0) -> int:
    """Counted from the front. A scalar counts as having one axis."""
    return range(max(x.rank + added, 1))[dim]


def axes_of(x: Value, dims: Axes) -> list[int]:
    """None and no axes both mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(axis_of(x, dim) for dim in listed) if x.rank else []


def size_of(g: GraphBuilder, x: Value, dim: int) -> Int:
    size = x.dims[dim] if x.rank else 1
    return g.Gather(g.Shape(x), axis_of(x, dim)) if size is None else size


def sizes_of(g: GraphBuilder, x: Value) -> list[Int]:
    return [size_of(g, x, axis) for axis in range(x.rank)]


def product(sizes: Sequence[Int]) -> Int:
    factors: list[Any] = [each for each in sizes if isinstance(each, Value)]
    static = math.prod(each for each in sizes if isinstance(each, int))
    return reduce(Value.__mul__, factors + [static] * (static != 1)) if factors else static


def count_of(g: GraphBuilder, x: Value, axes: Ints) -> Int:
    return product([size_of(g, x, axis) for axis in axes])


def quotient(a: Int, b: Int) -> Int:
    """Of sizes, rounded down."""
    return a // b if isinstance(a, int) and isinstance(b, int) else a / b  # type: ignore[return-value]


def vector(g: GraphBuilder, sizes: Sequence[Int]) -> Value:
    if not any(isinstance(each, Value) for each in sizes):
        return g.constant(sizes, "int64")
    return g.Concat(*(g.Unsqueeze(tensor(g, each, "int64"), [0]) for each in sizes), axis=0)


def tensor(g: GraphBuilder, x: Any, dtype: str | None) -> Value:
    """A number wraps around, as in a cast."""
    with np.errstate(all="ignore"):
        return g.cast(x, dtype) if isinstance(x, Value) else g.constant(np.asarray(x).astype(dtype))


def reshaped(g: GraphBuilder, x: Value, sizes: Sequence[Int]) -> Value:
    if list(x.dims) == list(sizes):
        return x
    may_be_empty = any(isinstance(each, Value) or each == 0 for each in sizes)
    y = g.Reshape(x, vector(g, sizes), allowzero=1 if may_be_empty else None)
    if y.shape is None:
        y.shape = tuple(each if isinstance(each, int) and each >= 0 else None for each in sizes)
    return y


def expanded(g: GraphBuilder, x: Value, sizes: Sequence[Int]) -> Value:
    if list(x.dims) == list(sizes):
        return x
    y = g.Expand(x, vector(g, sizes))
    if y.shape is None:
        y.shape = (None,) * max(x.rank, len(sizes))
    return y


def broadcast(g: GraphBuilder, operands: Sequence[Value]) -> list[Value]:
    rank = max(x.rank for x in operands)
    sizes = list[Int]()
    for axis in range(-rank, 0):
        others = [size_of(g, x, axis) for x in operands if x.rank >= -axis and x.dims[axis] != 1]
        sizes.append(next((each for each in others if isinstance(each, int)), others[0] if others else 1))
    return [expanded(g, x, sizes) for x in operands]


def filled(g: GraphBuilder, sizes: Sequence[Int], value: Any, dtype: str | None) -> Value:
    return expanded(g, tensor(g, value, dtype), sizes)


def transposed(g: GraphBuilder, x: Value, order: Ints) -> Value:
    return x if list(order) == list(range(x.rank)) else g.Transpose(x, perm=order)


def swapped(g: GraphBuilder, x: Value, first: int = -2, second: int = -1) -> Value:
    pair = axis_of(x, first), axis_of(x, second)
    return transposed(g, x, [sum(pair) - axis if axis in pair else axis for axis in range(x.rank)])


def sliced(g: GraphBuilder, x: Value, dim: int, start: Int, end: Int = END, step: Int = 1) -> Value:
    axis = axis_of(x, dim)
    bounds = ([max(min(n, END), -END) if isinstance(n, int) else n] for n in (start, end))
    y = g.Slice(x, *(vector(g, each) for each in bounds), [axis], vector(g, [step]))
    y.shape = (*x.dims[:axis], y.shape[axis] if y.shape else None, *x.dims[axis + 1 :])
    return y


def positions(g: GraphBuilder, count: Int) -> Value:
    return g.Range(0, count, 1)


def along(g: GraphBuilder, values: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return g.Unsqueeze(values, list(range(1, rank - axis))) if rank - axis > 1 else values


def widened(dtype: str | None) -> str | None:
    """What PyTorch computes in."""
    return "float32" if dtype in HALVES else dtype


def _category(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype != "bool")


def _promote(first: str, second: str) -> str:
    if _category(first) != _category(second) or first == second:
        return max(first, second, key=_category)
    return np.promote_types(widened(first) or "", widened(second) or "").name


def result_type(*operands: Any) -> str:
    """A scalar tensor counts only if it is of a higher category than those with axes, and so does a number after it."""
    tensors = [x for x in operands if isinstance(x, Value)]
    numbers = [{bool: "bool", int: "int64", float: "float32"}[type(x)] for x in operands if isinstance(x, int | float)]
    tiers = [str(x.dtype) for x in tensors if x.rank], [str(x.dtype) for x in tensors if not x.rank], numbers
    return max((reduce(_promote, tier) for tier in tiers if tier), key=_category)


def promoted(g: GraphBuilder, *operands: Any) -> list[Value]:
    dtype = result_type(*operands)
    return [tensor(g, x, dtype) for x in operands]


def numeric(g: GraphBuilder, x: Value) -> Value:
    """In a dtype that every runtime has arithmetic and reductions for. The cast back wraps around as PyTorch does."""
    return g.cast(x, "int32") if x.dtype in ("bool", "int8", "uint8", "int16", "uint16") else x
