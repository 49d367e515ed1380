"""Operands that a file may give as an attribute, a tensor or a list of tensors, and the layouts of images."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from opforge.plugin import DTYPES, FLOATS
from ops.library.onnx import unsupported
from workers.graph.builder import GraphBuilder, Value

Number = Value | float
Integers = Value | Sequence[Value] | Sequence[int] | int
Choice = TypeVar("Choice")

# Past the end of any axis, and small enough for runtimes that index with 32 bits.
END = 2**31 - 1


def vector(g: GraphBuilder, operand: Integers) -> Value:
    """As int64 of rank 1."""
    if isinstance(operand, Value):
        return g.cast(operand if operand.rank == 1 else g.Reshape(operand, [-1]), "int64")
    if isinstance(operand, int):
        return g.constant([operand], "int64")
    if any(isinstance(each, Value) for each in operand):
        return g.Concat(*(vector(g, each) for each in operand), axis=0)
    return g.constant(operand, "int64")


def integers(g: GraphBuilder, operand: Integers, role: str) -> list[int]:
    return vector(g, operand).known(role).tolist()


def integer(g: GraphBuilder, operand: Integers, role: str) -> int:
    (only,) = integers(g, operand, role)
    return only


def scalar(g: GraphBuilder, operand: Number, dtype: str | None) -> Value:
    if isinstance(operand, Value):
        return g.cast(operand if operand.rank == 0 else g.Reshape(operand, []), dtype)
    return g.constant(operand, dtype)


def is_constant(operand: Value, number: float) -> bool:
    return operand.value is not None and bool((operand.value == number).all())


def checked_dtype(dtype: str | None) -> str | None:
    if dtype is not None and dtype not in DTYPES:
        raise unsupported(f"the dtype {dtype}")
    return dtype


def chosen(table: Mapping[str, Choice], attribute: str, value: str) -> Choice:
    if value not in table:
        raise unsupported(f'the {attribute} "{value}"')
    return table[value]


def axis_of(x: Value, axis: int) -> int:
    """Counted from the front. A scalar counts as having one axis."""
    return range(max(x.rank, 1))[axis]


def size_of(g: GraphBuilder, x: Value, axis: int) -> Value:
    return g.Gather(g.Shape(x), axis)


def positions(g: GraphBuilder, count: Value | int, dtype: str | None = "int64") -> Value:
    return g.cast(g.Range(0, count, 1), dtype)


def owners(g: GraphBuilder, counts: Value, total: Value) -> Value:
    """The group of each of `total` rows, where the groups have these counts of rows, one after another."""
    ends = g.Unsqueeze(g.CumSum(g.cast(counts, "int64"), 0), [1])
    return g.ReduceSum(g.cast(g.GreaterOrEqual(positions(g, total), ends), "int64"), [0], keepdims=0)


def along(g: GraphBuilder, values: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return g.Reshape(values, [-1] + [1] * (rank - axis - 1))


def promoted(g: GraphBuilder, *operands: Value) -> list[Value]:
    """In one dtype: the widest float among them, or else the widest integer."""
    dtypes = [str(each.dtype) for each in operands]
    dtype = np.result_type(*([each for each in dtypes if each in FLOATS] or dtypes)).name
    return [g.cast(each, dtype) for each in operands]


def sliced(g: GraphBuilder, x: Value, axis: int, start: Integers, end: Integers = END, step: int = 1) -> Value:
    return g.Slice(x, vector(g, start), vector(g, end), [axis], [step])
