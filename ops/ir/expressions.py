"""Scalar expressions. Equal expressions are one object, so a value that is used twice is computed once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from opforge.dtypes import DType
from opforge.graph import Tensor
from ops.ir.indices import Axis, Clamped, Index, Quotient


@dataclass(frozen=True, eq=False)
class Expr:
    """A primitive on `args`, or a leaf.

    In a stage's body the leaves are `axis` (its number), `read` (a stage, at the indices in `args`) and `constant`.
    In a nest they are `index` (an Index), `load` (an Access), `reduced` (the nest's reduction) and `constant`.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    data: Any


@dataclass(frozen=True)
class Access:
    buffer: Tensor
    address: Index


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def expr(op: str, dtype: str, *args: Expr, data: Any = None) -> Expr:
    # The repr tells -0.0 from 0.0, and finds NaN again.
    key = (op, dtype, args, repr(data) if op == "constant" else data)
    return _interned.setdefault(key, Expr(op, DType(dtype), args, data))


def literal(value: float, dtype: str) -> Expr:
    return expr("constant", dtype, data=value)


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


def rewritten(root: Expr, replacement: Callable[[Expr], Expr | None]) -> Expr:
    """With each expression that has a replacement swapped for it, leaves first. Addresses stay as they are."""

    @cache
    def visit(node: Expr) -> Expr:
        rebuilt = expr(node.op, node.dtype, *map(visit, node.args), data=node.data)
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
