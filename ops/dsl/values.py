"""What a name can hold, besides Python's numbers, strings, tuples, lists, slices and None."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge import plugin
from opforge.dtypes import DType
from opforge.graph import Tensor
from ops.dsl.primitives import grid_over, values_of
from ops.dsl.refusals import NotStatic, Refusal
from ops.dsl.sizes import as_size
from ops.dsl.traced import position, read, shape_over, substitute
from ops.ir.dimensions import Dim, SymbolicDim
from ops.ir.expressions import Expr, of_size
from ops.ir.indices import Axis

# Those that a function computes in. Only its ports may be bfloat16.
DTYPES = tuple(each for each in plugin.DTYPES if each != "bfloat16")

MAX_STATIC_ITEMS = 4096


@dataclass(frozen=True, eq=False)
class Array:
    """A tensor, or with no `axes` one element. Inside a compute, its body may vary with the compute's axes too.

    A `weak` one is a Python number, such as an index: it takes the dtype of what it meets.
    """

    axes: tuple[Axis, ...]
    body: Expr
    weak: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> Array:
        axes = fresh_axes(tensor.shape)
        return cls(axes, read(tensor, *map(position, axes)))

    @property
    def shape(self) -> tuple[Any, ...]:
        return shape_over(self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self.body.dtype

    @property
    def is_whole(self) -> bool:
        """Whether it is the same at every index of the computes and generators around it."""
        return self.body.axes <= set(self.axes)

    def at(self, index: Sequence[Expr]) -> Expr:
        return substitute(self.body, dict(zip(self.axes, index, strict=True))) if self.axes else self.body

    def broadcast_at(self, axes: Sequence[Axis]) -> Expr:
        pairs = zip(self.axes, axes[len(axes) - self.ndim :], strict=True)
        return self.at([position(own if own.extent == 1 else axis) for own, axis in pairs])


@dataclass(frozen=True)
class Series:
    """A range, a zip or the like: `item` takes a position from 0, which may be an index. So may the `count` be."""

    count: int | Array
    item: Callable[[Any], Any]
    # Whether each item is its own position, and whether it is made only when it is asked for.
    counts_up: bool = False
    is_lazy: bool = True


class DTypeValue(str):
    """Calling one casts."""


@dataclass(frozen=True)
class Builtin:
    """`function` takes the builder, and then the arguments."""

    name: str
    function: Callable[..., Any]

    def called(self, builder: Any, values: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        try:
            return self.function(builder, *values, **keywords)
        except (TypeError, ValueError, IndexError, ArithmeticError):
            given = [*map(describe, values[:8]), *(f"{name[:40]}={describe(each)}" for name, each in keywords.items())]
            raise Refusal(f"{self.name} cannot take ({', '.join(given)}); call it as {self._usage()}") from None

    def _usage(self) -> str:
        taken = list(inspect.signature(self.function).parameters.values())[1:]
        spelled = (
            "*" * (p.kind == p.VAR_POSITIONAL) + p.name + (f"={p.default!r}" if p.default is not p.empty else "")
            for p in taken
            if p.kind != p.VAR_KEYWORD
        )
        return f"{self.name}({', '.join(spelled)})"


@dataclass(frozen=True)
class Namespace:
    """Such as `caffe`."""

    name: str
    member: Callable[[str], Any]


def fresh_axes(shape: Sequence[Dim]) -> tuple[Axis, ...]:
    return tuple(map(Axis, shape))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def describe(value: Any) -> str:
    match value:
        case Array(axes=()) if value.body.op == "size":
            return repr(value.body.data)
        case Array(axes=()):
            return f"a{'n' * value.dtype.startswith('i')} {value.dtype} element"
        case Array():
            return f"a tensor of {value.dtype}{list(value.shape)}"
        case int() | float() | None:
            return repr(value)
        case str():
            return f'the string "{value[:40]}"'
        case tuple() | list():
            return f"a {type(value).__name__} of {len(value)}"
        case Builtin() | Namespace():
            return f'the built-in "{value.name}"'
    return "a function" if callable(value) else "a range" if isinstance(value, Series) else f"a {type(value).__name__}"


def static(value: Any, role: str) -> Any:
    """As Python's own value. A tensor that is a constant gives nested lists."""
    if not isinstance(value, Array):
        return value
    if not value.body.reads_data and value.is_whole and (value.body.has_sizes or isinstance(value.size, SymbolicDim)):
        raise NotStatic(f"{role} must be known when compiling, but depends on a dynamic size; give that one size")
    if value.body.reads_data or not value.is_whole or value.size > MAX_STATIC_ITEMS:
        source = "the data" if value.body.reads_data else "an index" if not value.is_whole else "a large tensor"
        raise NotStatic(f"{role} must be known when compiling, but depends on {source}; make it from shapes and attrs")
    return np.broadcast_to(values_of(value.body, grid_over(value.axes)), value.shape).tolist()


def integer(value: Any, role: str) -> int:
    known = static(value, role)
    if not isinstance(known, int):
        fix = "divide with //, or use int()" if isinstance(known, float) else "give one"
        raise Refusal(f"{role} must be an integer, not {describe(known)}; {fix}")
    return int(known)


def integers(value: Any, role: str) -> tuple[int, ...]:
    """One integer stands for a tuple of one."""
    known = static(value, role)
    if isinstance(known, Series) and isinstance(known.count, int) and known.count <= MAX_STATIC_ITEMS:
        known = [known.item(number) for number in range(known.count)]
    return tuple(integer(each, role) for each in (known if isinstance(known, tuple | list) else [known]))


def as_value(size: Dim) -> Any:
    """As the source sees it."""
    return Array((), of_size(size), weak=True) if isinstance(size, SymbolicDim) else size


def size(value: Any, role: str) -> Any:
    """An integer that may be symbolic."""
    if isinstance(value, Array) and value.body.has_sizes and not value.ndim and not value.dtype.is_float:
        value = value if (found := as_size(value.body)) is None else found
    return value if isinstance(value, SymbolicDim) else integer(value, role)


def sizes(value: Any, role: str) -> tuple[Any, ...]:
    """As `integers`, of those."""
    if isinstance(value, tuple | list):
        return tuple(size(each, role) for each in value)
    is_one = isinstance(value, SymbolicDim) or (isinstance(value, Array) and not value.ndim)
    return (size(value, role),) if is_one else integers(value, role)


def axis_number(value: Any, rank: int) -> int:
    axis = integer(value, "an axis")
    if not -rank <= axis < rank:
        fix = f"use {-rank} to {rank - 1}" if rank else "leave the axis out"
        raise Refusal(f"axis {axis} is outside a tensor of rank {rank}; {fix}", code="bad_shape")
    return axis % rank


def axis_numbers(value: Any, rank: int) -> tuple[int, ...]:
    axes = tuple(axis_number(each, rank) for each in integers(value, "an axis"))
    if len(set(axes)) < len(axes):
        raise Refusal(f"the axes {list(axes)} repeat one; name each once", code="bad_shape")
    return axes


def dtype_named(value: Any) -> str:
    name = value.name if isinstance(value, Builtin) else value
    names = {"float": "float64", "double": "float64", "half": "float16", "single": "float32", "int": "int64"}
    if isinstance(name, str) and name == "bfloat16":
        fix = "use float32: such results are rounded to bfloat16 if the first float input is bfloat16"
        raise Refusal(f"only an op's inputs and outputs can be bfloat16; {fix}", code="bad_dtype")
    if not isinstance(name, str) or names.get(name, name) not in DTYPES:
        raise Refusal(f"{describe(value)} is no dtype; use x.dtype, or one of {', '.join(DTYPES)}", code="bad_dtype")
    return str(names.get(name, name))
