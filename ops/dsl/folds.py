"""Combine values: over axes, or one after another."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from opforge.dtypes import DType
from ops.dsl.arithmetic import apply
from ops.dsl.bounds import limits_of
from ops.dsl.builder import Builder
from ops.dsl.operands import as_array, operand
from ops.dsl.traced import cast, constant, in_order, points
from ops.dsl.values import Array, is_number
from ops.ir.expressions import Expr, expr
from ops.ir.indices import Axis

MAX_FACTORS = 8


def identity(combine: str, dtype: str) -> Any:
    """What changes nothing when it is combined."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    ends = (-np.inf, np.inf) if DType(dtype).is_float else limits_of(dtype)
    return ends[combine == "minimum"]


def reduce_axes(b: Builder, combine: str, body: Expr, axes: tuple[Axis, ...]) -> Expr:
    if not points(axes):
        return constant(identity(combine, body.dtype), body.dtype)
    if not axes:
        return body
    if body.dtype == "bool":
        extreme = {"add": "maximum", "multiply": "minimum"}.get(combine, combine)
        return cast(b.hoist(cast(body, "uint8"), extreme, axes), "bool")
    # A loop's total starts as nothing.
    if body.op == combine and body.args[0] is constant(identity(combine, body.dtype), body.dtype):
        body = body.args[1]
    return b.hoist(_in_two_factors(body, axes) if combine == "add" else body, combine, axes)


def _factors(node: Expr) -> list[Expr]:
    return [factor for arg in node.args for factor in _factors(arg)] if node.op == "multiply" else [node]


def _in_two_factors(term: Expr, reduced: tuple[Axis, ...]) -> Expr:
    """A longer product as a row's part times a column's, if it splits that way. Then it is a contraction."""
    factors, outer = _factors(term), in_order(term.axes - set(reduced))
    if not 2 < len(factors) <= MAX_FACTORS or not outer or term.dtype == "float16":
        return term
    sides = [[each for each in factors if (outer[-1] in each.axes) == is_right] for is_right in (False, True)]
    products = [reduce(lambda x, y: expr("multiply", term.dtype, x, y), side) for side in sides if side]
    return expr("multiply", term.dtype, *products) if all(each.axes < term.axes for each in products) else term


@dataclass(frozen=True)
class Reduction:
    """As Python's `sum`, `max`, `min` and `math.prod` combine the `term` of each item. No items give None."""

    b: Builder
    combine: str
    term: Callable[[Any], Any] = lambda value: value

    def of_each(self, values: Iterable[Any]) -> Any:
        return self.joined(map(self.term_of, values))

    def term_of(self, value: Any) -> Any:
        value = operand(self.b, self.term(value))
        if self.combine in ("add", "multiply") and isinstance(value, bool):
            return int(value)
        if self.combine in ("add", "multiply") and isinstance(value, Array) and value.dtype == "bool":
            return Array(value.axes, cast(value.body, "int64"), value.weak)
        return value

    def joined(self, terms: Iterable[Any]) -> Any:
        total = None
        for term in (term for term in terms if term is not None):
            total = term if total is None else self._pair(total, term)
        return total

    def _pair(self, first: Any, second: Any) -> Any:
        if is_number(first) and is_number(second) and self.combine in ("maximum", "minimum"):
            return (max if self.combine == "maximum" else min)(first, second)
        return apply(self.b, self.combine, first, second)

    def start(self, like: Any) -> Any:
        """A total of nothing yet, which promotes as this one does."""
        array = self._array(like)
        nothing = identity(self.combine, array.dtype)
        return np.array(nothing, array.dtype).item() if array.weak else Array((), constant(nothing, array.dtype))

    def masked(self, term: Any, condition: Expr) -> Any:
        if term is None:
            return None
        array = self._array(term)
        nothing = constant(identity(self.combine, array.dtype), array.dtype)
        return self.b.array(array.axes, expr("where", array.dtype, condition, array.body, nothing), array.weak)

    def over(self, term: Any, axis: Axis) -> Any:
        if term is None:
            return None
        array = self._array(term)
        return self.b.array(array.axes, reduce_axes(self.b, self.combine, array.body, (axis,)), array.weak)

    def _array(self, term: Any) -> Array:
        if isinstance(term, Array):
            return term
        dtype = "float64" if isinstance(term, float) else "bool" if isinstance(term, bool) else "int64"
        return Array((), as_array(self.b, term, dtype).body, weak=True)
