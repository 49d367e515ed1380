"""Scalar expressions. Equal expressions are one object, so a value that is used twice is computed once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any
from weakref import WeakValueDictionary

from opforge.dtypes import DType
from opforge.graph import Tensor
from ops.ir.dimensions import Dim, SymbolicDim
from ops.ir.indices import Axis, Clamped, Index, Quotient


@dataclass(frozen=True, eq=False)
class Expr:
    """One element: a primitive on `args`, with NumPy's name and meaning, or a leaf. The leaves depend on the form:

    | in                | `axis` is  | and the others are                                                         |
    | a traced function | an `Axis`  | `read`: the `Tensor` in `data`, at the indices in `args`                   |
    | a stage           | its number | `read`: the same of a `Stage`                                              |
    | a nest            |            | `index`: an `Index`; `load`: an `Access`; `reduced`: the nest's reduction  |

    A `constant` is the Python number in `data`. `where` takes its second argument if the first holds, else the third.
    Before nests, a `size` is the symbolic one in `data`, and `in_range` is an index that is known to be within a size.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...] = field(repr=False)
    data: Any
    depth: int

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """What it varies with."""
        return frozenset([self.data] if self.op == "axis" else ()).union(*(arg.axes for arg in self.args))

    @cached_property
    def reads_data(self) -> bool:
        """Whether it reads a tensor that is no constant."""
        return (self.op == "read" and self.data.value is None) or any(arg.reads_data for arg in self.args)

    @cached_property
    def has_sizes(self) -> bool:
        """Whether it, or the extent of an axis that it varies with, is symbolic."""
        own = self.data.extent if isinstance(self.data, Axis) else self.data
        return isinstance(own, SymbolicDim) or any(arg.has_sizes for arg in self.args)

    @property
    def is_known(self) -> bool:
        """Whether its value at every point can be computed when compiling."""
        return not (self.reads_data or self.has_sizes)

    @cached_property
    def size(self) -> int:
        """Its nodes, if it were written out as a tree."""
        return 1 + sum(arg.size for arg in self.args)


@dataclass(frozen=True)
class Access:
    buffer: Tensor
    address: Index


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def expr(op: str, dtype: str, *args: Expr, data: Any = None) -> Expr:
    # The repr tells -0.0 from 0.0, and finds NaN again.
    key = (op, dtype, args, repr(data) if op == "constant" else data)
    if (known := _interned.get(key)) is None:
        known = _interned[key] = Expr(op, DType(dtype), args, data, 1 + max((arg.depth for arg in args), default=0))
    return known


def literal(value: float, dtype: str) -> Expr:
    return expr("constant", dtype, data=value)


def of_size(size: Dim) -> Expr:
    return expr("size" if isinstance(size, SymbolicDim) else "constant", "int64", data=size)


def operation(op: str, dtype: str, *operands: Expr | float) -> Expr:
    """Plain numbers take its dtype."""
    number = float if DType(dtype).is_float else int
    return expr(op, dtype, *(x if isinstance(x, Expr) else literal(number(x), dtype) for x in operands))


def own_index(node: Expr) -> Index | None:
    return node.data if node.op == "index" else node.data.address if node.op == "load" else None


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    """Each expression under the roots once, those inside addresses too."""
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += node.args
            if index := own_index(node):
                pending += (atom.expr for atom in index.atoms() if isinstance(atom, Clamped))


def rewritten(root: Expr, replacement: Callable[[Expr], Expr | None], addresses: bool = False) -> Expr:
    """With each expression that has a replacement swapped for it, leaves first.

    With `addresses`, so are those that give a load its index. Their values must stay the same.
    """

    @cache
    def visit(node: Expr) -> Expr:
        data = node.data
        if addresses and node.op == "load" and not data.address.is_affine:
            parts = tuple(
                (replace(a, expr=visit(a.expr)) if isinstance(a, Clamped) else a, n) for a, n in data.address.parts
            )
            data = Access(data.buffer, replace(data.address, parts=parts))
        rebuilt = expr(node.op, node.dtype, *map(visit, node.args), data=data)
        return replacement(rebuilt) or rebuilt

    return visit(root)


def loads(*roots: Expr) -> list[Access]:
    return [node.data for node in subexpressions(*roots) if node.op == "load"]


def indices(*roots: Expr) -> list[Index]:
    """Every linear form that the expressions evaluate."""
    outer = [index for node in subexpressions(*roots) if (index := own_index(node))]
    return outer + [atom.dividend for index in outer for atom in index.atoms() if isinstance(atom, Quotient)]


def varies_with(root: Expr, axis: Axis) -> bool:
    return any(index.stride(axis) for index in indices(root))
