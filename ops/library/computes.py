"""Helpers for writing TE computes.

TVM's operators fold `x * 0` and `x + 0` as if floats were reals. `primitive` names an operation that TVM leaves
alone, and that each device implements to IEEE rules. Within one stage, float16 arithmetic is carried in float32.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.dtypes import DType
from opforge.errors import InputError, invalid
from ops.ir import dimensions
from ops.ir.dimensions import Dim, SymbolicDim, equal, least, less, most
from ops.ir.size_scope import OUT_OF_RANGE, current_scope
from ops.ir.sizes import SizeTensor
from ops.ir.stages import ExternKernel, Scan

PrimExpr = Any
Indices = tuple[PrimExpr, ...]

PRIMITIVE_PREFIX = "opforge."
NUMBERS = int | float | SymbolicDim
# Far above any size limit, and low enough that index arithmetic stays within int64.
MAX_ELEMENTS = 2**48
# The primitive of each of TVM's operators.
OPERATORS = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Mod": "fmod",
    "FloorDiv": "floor_divide",
    "FloorMod": "mod",
    "Min": "minimum",
    "Max": "maximum",
    "EQ": "equal",
    "NE": "not_equal",
    "LT": "less",
    "LE": "less_equal",
    "GT": "greater",
    "GE": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}
COMBINERS = ("add", "multiply", "maximum", "minimum")
# TVM's other intrinsics have the names of our primitives.
INTRINSICS = {"if_then_else": "where", "fabs": "abs", "pow": "power", "nearbyint": "rint", "round": "rint"}
SIZE_OPERATORS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Max": dimensions.maximum,
    "Min": dimensions.minimum,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


@dataclass(frozen=True, eq=False)
class Notes:
    """What a stage says beyond its body. A `stored` stage is never fused into its readers, and a `recomputed` one is
    fused into all, as its source is far smaller.

    `pieces` are the tensors that it holds whole, each with the index of its first element. `order` asks for a layout.
    A copy that asks for one is stored only if its source has another densest axis.
    """

    value: np.ndarray | None = None
    sizes: SizeTensor | None = None
    scan: Scan | None = None
    extern: ExternKernel | None = None
    operands: tuple[te.Tensor, ...] = ()
    stored: bool = False
    recomputed: bool = False
    pieces: tuple[tuple[te.Tensor, tuple[Dim, ...]], ...] = ()
    order: tuple[int, ...] | None = None


def shape_of(tensor: te.Tensor) -> tuple[Any, ...]:
    """Ints, and symbolic sizes."""
    return tuple(map(size_of, tensor.shape))


def size_of(extent: PrimExpr) -> Dim:
    """A plugin's compute may do TVM's arithmetic on a shape."""
    kind = type(extent).__name__
    if kind == "IntImm":
        return int(extent)
    if kind in SIZE_OPERATORS:
        return SIZE_OPERATORS[kind](size_of(extent.a), size_of(extent.b))
    return size_of(extent.value) if kind == "Cast" else current_scope.get().size(extent)


def as_expr(size: Dim) -> PrimExpr:
    return size.__tvm_ffi_object__() if isinstance(size, SymbolicDim) else tirx.IntImm("int64", int(size))


def holds(*truths: Dim, code: int = OUT_OF_RANGE) -> bool:
    """Whether they can. If only a run can tell, it fails unless they do."""
    for truth in (each for each in truths if isinstance(each, SymbolicDim)):
        current_scope.get().requirements.setdefault(truth, code)
    return all(truths)


def fits(shape: Sequence[Dim], wanted: Sequence[Dim]) -> bool:
    """As `holds`, of two shapes being equal."""
    return len(shape) == len(wanted) and holds(*map(equal, shape, wanted))


def agreed(*sizes: Dim) -> Dim:
    """Of sizes that must be equal, the one that tells the most."""
    return min(sizes, key=lambda size: (len(dimensions.symbols_of(size)), most(size)))


def in_range(index: PrimExpr, size: Dim) -> PrimExpr:
    """For an index that a requirement keeps within this size, so that no read need check it."""
    return primitive("in_range", *(as_expr(x) if isinstance(x, int | SymbolicDim) else x for x in (index, size)))


def dtype_of(value: te.Tensor | PrimExpr) -> DType:
    return DType(str((value.dtype if isinstance(value, te.Tensor) else value.ty).dtype))


def notes_of(tensor: te.Tensor) -> Notes:
    return tensor.op.attrs.get("opforge") or Notes()


def _extents(shape: Sequence[Dim]) -> list[PrimExpr]:
    sizes = [extent if isinstance(extent, SymbolicDim) else int(extent) for extent in shape]
    if not holds(*(less(-1, size) for size in sizes)):
        raise InputError("bad_shape", f"the result would have the shape {sizes}; check the shapes and attrs")
    if math.prod(max(least(size), 1) for size in sizes) > MAX_ELEMENTS:
        raise InputError("tensor_too_large", f"a tensor of shape {sizes} is too large; use a smaller one")
    return [as_expr(dimensions.maximum(size, 0)) for size in sizes]


def placeholder(shape: Sequence[Dim], dtype: str) -> te.Tensor:
    return te.placeholder(_extents(shape), dtype)


def compute(shape: Sequence[Dim], element: Callable[[Indices], PrimExpr], **notes: Any) -> te.Tensor:
    return te.compute(_extents(shape), lambda *index: element(index), attrs={"opforge": Notes(**notes)})


def constant(value: np.ndarray) -> te.Tensor:
    return compute(value.shape, lambda _: tirx.const(0, value.dtype.name), value=value)


def extern(name: str, shape: Sequence[Dim], dtype: str, *operands: te.Tensor, **settings: Any) -> te.Tensor:
    return compute(shape, lambda _: tirx.const(0, dtype), extern=ExternKernel(name, settings), operands=operands)


def value_of(tensor: te.Tensor, role: str) -> np.ndarray:
    """The value of an input that decides shapes, and so must be known when compiling."""
    value = notes_of(tensor).value
    if value is None:
        raise InputError("not_constant", f'"{role}" must be a constant in a native build; give it a value')
    return value


def reduce_axes(extents: Sequence[Dim]) -> list[tirx.IterVar]:
    return [te.reduce_axis((tirx.IntImm("int64", 0), extent)) for extent in _extents(extents)]


def primitive(name: str, *operands: PrimExpr, dtype: str | None = None) -> PrimExpr:
    """An operation under its NumPy name. Python numbers take the dtype of the other operands."""
    known = next(dtype_of(operand) for operand in operands if not isinstance(operand, NUMBERS))
    arguments = [number(each, known) if isinstance(each, NUMBERS) else each for each in operands]
    return tirx.call_pure_extern(dtype or known, PRIMITIVE_PREFIX + name, *arguments)


def number(value: float | Dim, dtype: str) -> PrimExpr:
    """A literal. One past the dtype's range becomes infinite, where TVM would refuse it."""
    if isinstance(value, SymbolicDim):
        return as_expr(value).astype(dtype)
    with np.errstate(over="ignore"):
        return tirx.const(np.array(value).astype(dtype).item(), dtype)


def widen(value: PrimExpr) -> PrimExpr:
    """float16 as float32, so that the literals beside it keep their digits."""
    return value.astype("float32") if dtype_of(value) == "float16" else value


def broadcast_shape(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    rank = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        size = reduce(_broadcast_size, extents)
        if not holds(*(dimensions.maximum(equal(extent, size), equal(extent, 1)) for extent in extents)):
            listed = " and ".join(str(list(shape)) for shape in shapes)
            problem = f"the shapes {listed} do not broadcast; counted from the right, sizes must be equal or 1"
            raise invalid("bad_shape", "inputs", problem)
        result.append(size)
    return tuple(result)


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    never_one = [size for size in (a, b) if equal(size, 1) == 0]
    if never_one:
        return agreed(*never_one)
    return dimensions.maximum(a, b) if min(least(a), least(b)) > 0 else dimensions.select(equal(a, 1), b, a)


def broadcast_index(shape: Sequence[Dim], index: Indices, space: Sequence[Dim]) -> Indices:
    """The index into a tensor of this shape, when it is broadcast to the shape `space`, which `index` lies in."""

    def position(extent: Dim, i: PrimExpr, size: Dim) -> PrimExpr:
        return 0 if extent == 1 else i if extent == size else in_range(i * (1 - equal(extent, 1)), extent)

    first = len(index) - len(shape)
    return tuple(map(position, shape, index[first:], space[first:]))


def elementwise(function: Callable[..., PrimExpr], *tensors: te.Tensor, **notes: Any) -> te.Tensor:
    shape = broadcast_shape(*map(shape_of, tensors))
    return compute(shape, lambda i: function(*(x(*broadcast_index(shape_of(x), i, shape)) for x in tensors)), **notes)


def normalize_axis(axis: int, rank: int, field: str = "attrs.axis") -> int:
    if not -rank <= axis < rank:
        fix = f"use {-rank} to {rank - 1}" if rank else "give an input with at least one dimension"
        raise invalid("bad_attr", field, f"axis {axis} is outside a tensor of rank {rank}; {fix}")
    return axis % rank


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def choose(position: PrimExpr, starts: Sequence[Dim], option: Callable[[int], PrimExpr]) -> PrimExpr:
    """`option(n)` for the last n whose start is at or before `position`, as a balanced tree of conditions."""

    def among(first: int, end: int) -> PrimExpr:
        middle = (first + end) // 2
        if middle == first:
            return option(first)
        return tirx.if_then_else(position < starts[middle], among(first, middle), among(middle, end))

    return among(0, len(starts))
