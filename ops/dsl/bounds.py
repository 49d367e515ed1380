"""The least and greatest value of an integer expression, where some conditions hold."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ops.dsl import sizes
from ops.dsl.traced import COMPARISONS, negated
from ops.ir import dimensions
from ops.ir.affine import Affine, Interval, interval
from ops.ir.dimensions import Dim, is_static, maximum, minimum
from ops.ir.expressions import Expr

Linear = Affine[Expr]
# How many conditions one proof may combine.
MAX_FACTS_USED = 2
OPPOSITES = {"less": "greater_equal", "less_equal": "greater", "equal": "not_equal"}
OPPOSITES |= {second: first for first, second in OPPOSITES.items()}


def linear(node: Expr) -> Linear:
    if node.op in ("constant", "size"):
        return Affine((), node.data if node.op == "size" else int(node.data))
    if node.op == "cast" and node.args[0].dtype.is_integer and np.can_cast(node.args[0].dtype, node.dtype):
        return linear(node.args[0])
    if node.dtype == "int64" and node.op in ("add", "subtract", "negative", "multiply"):
        a, b = [Linear((), 0), *map(linear, node.args)][-2:]
        if node.op != "multiply":
            return a.plus(b, 1 if node.op == "add" else -1)
        for form, factor in ((a, b), (b, a)):
            if not factor.parts and (is_static(factor.offset) or not form.parts):
                return form.times(factor.offset)
    return Affine(((node, 1),), 0)


def limits_of(dtype: str) -> Interval:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def numeric(ends: tuple[Dim, Dim]) -> Interval:
    return dimensions.least(ends[0]), dimensions.most(ends[1])


def conjuncts(condition: Expr, holds: bool = True) -> Iterator[tuple[Expr, bool]]:
    """Simpler conditions, each with the value that it must then have."""
    if condition.op == "logical_not":
        yield from conjuncts(condition.args[0], not holds)
    elif condition.op == ("logical_and" if holds else "logical_or"):
        for part in condition.args:
            yield from conjuncts(part, holds)
    else:
        yield condition, holds


def _is_of_integers(condition: Expr) -> bool:
    return condition.op in COMPARISONS and condition.args[0].dtype.is_integer


def _at_least_zero(op: str, difference: Linear) -> list[Linear]:
    """The forms that are never negative, where `difference op 0`."""
    above, below = difference, difference.times(-1)
    strict = {"greater": [above.shifted(-1)], "less": [below.shifted(-1)]}
    return (strict | {"greater_equal": [above], "less_equal": [below], "equal": [above, below]}).get(op, [])


class Bounds:
    """`spend` is told of the work done."""

    def __init__(self, conditions: Sequence[Expr], spend: Callable[[float], None]) -> None:
        self._conditions, self._spend = conditions, spend
        self._atoms: dict[Expr, tuple[Any, Any]] = {}
        self._facts: list[Linear] = []
        for part, holds in (each for condition in conditions for each in conjuncts(condition)):
            spend(part.size / 10)
            if _is_of_integers(part):
                self._learn(part.op if holds else OPPOSITES[part.op], _difference(part))

    def _learn(self, op: str, difference: Linear) -> None:
        if op == "not_equal":
            low, high = self._of_form(difference)
            op = "greater" if low == 0 else "less" if high == 0 else op
        self._facts += _at_least_zero(op, difference)
        self._atoms.clear()

    def unwrapped(self, node: Expr) -> Interval:
        """As if the last operations could not overflow."""
        self._spend(node.size / 20)
        return self._of_form(linear(node))

    def of(self, node: Expr) -> Interval:
        (low, high), (least, most) = self.unwrapped(node), limits_of(node.dtype)
        return (low, high) if least <= low and high <= most else (least, most)

    def is_within(self, index: Expr, first: Dim, end: Dim) -> bool:
        """Whether it is proved to be from `first` up to `end`, which may be symbolic."""
        form = linear(index)
        return all(
            self._least(each, MAX_FACTS_USED) >= 0 for each in (form.shifted(-first), form.times(-1).shifted(end - 1))
        )

    def symbolic(self, node: Expr) -> tuple[Dim, Dim]:
        """Ends that may be symbolic, and that take no account of the conditions."""
        form = linear(node)
        return (
            (form.least(self._atom), form.most(self._atom))
            if node.has_sizes and node.dtype == "int64"
            else self.of(node)
        )

    def decide(self, condition: Expr) -> bool | None:
        """Its value, if that is always the same."""
        if condition.op == "constant":
            return bool(condition.data)
        if condition.op in ("logical_not", "logical_and", "logical_or"):
            parts, decisive = [self.decide(part) for part in condition.args], condition.op == "logical_or"
            if condition.op == "logical_not":
                return None if parts[0] is None else not parts[0]
            return decisive if decisive in parts else None if None in parts else not decisive
        if not _is_of_integers(condition) or condition.reads_data:
            return None
        low, high = self._of_form(_difference(condition))
        signs = {sign for sign, can in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if can}
        outcomes = {bool(getattr(np, condition.op)(sign, 0)) for sign in signs}
        return outcomes.pop() if len(outcomes) == 1 else None

    def _of_form(self, form: Linear) -> Interval:
        return self._least(form, MAX_FACTS_USED), -self._least(form.times(-1), MAX_FACTS_USED)

    def _least(self, form: Linear, facts_left: int) -> int:
        """Taking away a multiple of a form that is never negative can only lower it."""
        self._spend(0.1 + len(self._facts) * facts_left / 20)
        best = dimensions.least(form.least(self._atom))
        for fact in self._facts if facts_left else ():
            for atom in (atom for atom, factor in fact.parts if factor * form.factor(atom) > 0):
                mine, theirs = abs(form.factor(atom)), abs(fact.factor(atom))
                best = max(best, -(-self._least(form.times(theirs).plus(fact, -mine), facts_left - 1) // theirs))
        return best

    def _atom(self, node: Expr) -> tuple[Any, Any]:
        if node not in self._atoms:
            # A fact may mention the atom that it is helping to bound.
            self._atoms[node] = least, most = limits_of(node.dtype)
            low, high = numeric(ends := self.before_wrapping(node) or (least, most))
            is_open = any(map(sizes.is_open, ends))
            self._atoms[node] = ends if is_open or (least <= low and high <= most) else (least, most)
        return self._atoms[node]

    def before_wrapping(self, node: Expr) -> tuple[Dim, Dim] | None:
        """Of an atom."""
        if node.op == "axis":
            return 0, node.data.extent - 1
        if node.op in ("clamp", "checked"):
            return 0, node.data - 1
        if node.op == "read" or any(arg.dtype.is_float for arg in node.args):
            return None
        if node.op == "where":
            condition, chosen, other = node.args
            sides = [(chosen, condition), (other, negated(condition))]
            ends = [Bounds([*self._conditions, holds], self._spend).of(side) for side, holds in sides]
            return min(low for low, _ in ends), max(high for _, high in ends)
        is_on_sizes = node.has_sizes and len(node.args) == 2
        if is_on_sizes and (found := _symbolic_interval(node.op, *map(self.symbolic, node.args))):
            return found
        return interval(node.op, *map(self.of, node.args)) if node.args else None


def _difference(comparison: Expr) -> Linear:
    return linear(comparison.args[0]).plus(linear(comparison.args[1]), -1)


def _symbolic_interval(op: str, a: tuple[Dim, Dim], b: tuple[Dim, Dim]) -> tuple[Dim, Dim] | None:
    """Only where there is a point to compute, so a size that divides is not 0."""
    if op in ("maximum", "minimum"):
        extreme = maximum if op == "maximum" else minimum
        return extreme(a[0], b[0]), extreme(a[1], b[1])
    if dimensions.least(b[0]) < 0:
        return None
    if op == "multiply" and dimensions.least(a[0]) >= 0:
        return a[0] * b[0], a[1] * b[1]
    if b[0] != b[1] or b[0] == 0:
        return None
    return (0, b[1] - 1) if op == "mod" else (a[0] // b[0], a[1] // b[0]) if op == "floor_divide" else None
