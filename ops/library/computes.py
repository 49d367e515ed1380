"""Helpers for writing TE computes.

TVM's operators fold `x * 0` and `x + 0` as if floats were reals. `primitive` names an operation that TVM leaves
alone, and that each device implements to IEEE rules. Within one stage, float16 arithmetic is carried in float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.dtypes import DType
from opforge.errors import InputError, invalid
from ops.ir.stages import ExternKernel, Scan

PrimExpr = Any
Indices = tuple[PrimExpr, ...]

PRIMITIVE_PREFIX = "opforge."
# Far above any size limit, and low enough that index arithmetic stays within int64.
MAX_ELEMENTS = 2**48


@dataclass(frozen=True, eq=False)
class Notes:
    """What a stage says beyond its body. A `stored` stage is never fused into its readers, and a `recomputed` one is
    fused into all, as its source is far smaller.

    `pieces` are the tensors that it holds whole, each with the index of its first element. `order` asks for a layout.
    A copy that asks for one is stored only if its source has another densest axis.
    """

    value: np.ndarray | None = None
    scan: Scan | None = None
    extern: ExternKernel | None = None
    operands: tuple[te.Tensor, ...] = ()
    stored: bool = False
    recomputed: bool = False
    pieces: tuple[tuple[te.Tensor, tuple[int, ...]], ...] = ()
    order: tuple[int, ...] | None = None


def shape_of(tensor: te.Tensor) -> tuple[int, ...]:
    return tuple(int(extent) for extent in tensor.shape)


def dtype_of(value: te.Tensor | PrimExpr) -> DType:
    return DType(str((value.dtype if isinstance(value, te.Tensor) else value.ty).dtype))


def notes_of(tensor: te.Tensor) -> Notes:
    return tensor.op.attrs.get("opforge") or Notes()


def _extents(shape: Sequence[int]) -> list[PrimExpr]:
    if any(extent < 0 for extent in shape):
        raise InputError("bad_shape", f"the result would have the shape {list(shape)}; check the shapes and attrs")
    if math.prod(max(int(extent), 1) for extent in shape) > MAX_ELEMENTS:
        raise InputError("tensor_too_large", f"a tensor of shape {list(shape)} is too large; use a smaller one")
    return [tirx.IntImm("int64", int(extent)) for extent in shape]


def placeholder(shape: Sequence[int], dtype: str) -> te.Tensor:
    return te.placeholder(_extents(shape), dtype)


def compute(shape: Sequence[int], element: Callable[[Indices], PrimExpr], **notes: Any) -> te.Tensor:
    return te.compute(_extents(shape), lambda *index: element(index), attrs={"opforge": Notes(**notes)})


def constant(value: np.ndarray) -> te.Tensor:
    return compute(value.shape, lambda _: tirx.const(0, value.dtype.name), value=value)


def extern(name: str, shape: Sequence[int], dtype: str, *operands: te.Tensor, **settings: Any) -> te.Tensor:
    return compute(shape, lambda _: tirx.const(0, dtype), extern=ExternKernel(name, settings), operands=operands)


def value_of(tensor: te.Tensor, role: str) -> np.ndarray:
    """The value of an input that decides shapes, and so must be known when compiling."""
    value = notes_of(tensor).value
    if value is None:
        raise InputError("not_constant", f'"{role}" must be a constant, as native shapes are static; give it a value')
    return value


def reduce_axes(extents: Sequence[int]) -> list[tirx.IterVar]:
    return [te.reduce_axis((tirx.IntImm("int64", 0), extent)) for extent in _extents(extents)]


def primitive(name: str, *operands: PrimExpr, dtype: str | None = None) -> PrimExpr:
    """An operation under its NumPy name. Python numbers take the dtype of the other operands."""
    known = next(dtype_of(operand) for operand in operands if not isinstance(operand, int | float))
    arguments = [number(each, known) if isinstance(each, int | float) else each for each in operands]
    return tirx.call_pure_extern(dtype or known, PRIMITIVE_PREFIX + name, *arguments)


def number(value: float, dtype: str) -> PrimExpr:
    """A literal. One past the dtype's range becomes infinite, where TVM would refuse it."""
    with np.errstate(over="ignore"):
        return tirx.const(np.array(value).astype(dtype).item(), dtype)


def widen(value: PrimExpr) -> PrimExpr:
    """float16 as float32, so that the literals beside it keep their digits."""
    return value.astype("float32") if dtype_of(value) == "float16" else value


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        stretched = set(extents) - {1}
        if len(stretched) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            problem = f"the shapes {listed} do not broadcast; counted from the right, sizes must be equal or 1"
            raise invalid("bad_shape", "inputs", problem)
        result.append(stretched.pop() if stretched else 1)
    return tuple(result)


def broadcast_index(shape: Sequence[int], index: Indices) -> Indices:
    """The index into a tensor of this shape, when it is broadcast to the space of `index`."""
    return tuple(0 if extent == 1 else i for extent, i in zip(shape, index[len(index) - len(shape) :], strict=True))


def elementwise(function: Callable[..., PrimExpr], *tensors: te.Tensor, **notes: Any) -> te.Tensor:
    shape = broadcast_shape(*map(shape_of, tensors))
    return compute(shape, lambda i: function(*(x(*broadcast_index(shape_of(x), i)) for x in tensors)), **notes)


def normalize_axis(axis: int, rank: int, field: str = "attrs.axis") -> int:
    if not -rank <= axis < rank:
        fix = f"use {-rank} to {rank - 1}" if rank else "give an input with at least one dimension"
        raise invalid("bad_attr", field, f"axis {axis} is outside a tensor of rank {rank}; {fix}")
    return axis % rank


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def choose(position: PrimExpr, starts: Sequence[int], option: Callable[[int], PrimExpr]) -> PrimExpr:
    """`option(n)` for the last n whose start is at or before `position`, as a balanced tree of conditions."""

    def among(first: int, end: int) -> PrimExpr:
        middle = (first + end) // 2
        if middle == first:
            return option(first)
        return tirx.if_then_else(position < starts[middle], among(first, middle), among(middle, end))

    return among(0, len(starts))
