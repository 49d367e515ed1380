"""Generators and comprehensions. A reduction runs one over an axis where it can, and unrolls it where it must."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

from ops.dsl.arithmetic import apply
from ops.dsl.builder import Builder
from ops.dsl.conditions import truth
from ops.dsl.folds import Reduction
from ops.dsl.indices import in_range, reach
from ops.dsl.refusals import NotStatic, Refusal
from ops.dsl.scopes import Scope
from ops.dsl.sequences import items, series
from ops.dsl.sizes import largest
from ops.dsl.traced import position
from ops.dsl.values import Array, Series
from ops.ir import dimensions
from ops.ir.dimensions import Dim, is_static, maximum
from ops.ir.expressions import Expr
from ops.ir.indices import Axis

if TYPE_CHECKING:
    from ops.dsl.expressions import Expressions

# This many terms that read no data are unrolled, so that their result can still be a size or a proved index.
MAX_STATIC_TERMS = 64
MAX_TERMS = 2**31


class Comprehension:
    def __init__(self, interpreter: Expressions, node: ast.GeneratorExp | ast.ListComp, scope: Scope) -> None:
        self.interpreter, self.node, self.scope = interpreter, node, scope
        # As in Python, the first range is evaluated at once.
        self.first = interpreter.value(node.generators[0].iter, scope)

    def _iterable(self, clause: int, scope: Scope) -> Any:
        return self.interpreter.value(self.node.generators[clause].iter, scope) if clause else self.first

    def unrolled(self) -> Iterator[Any]:
        return self._from_clause(0, Scope(self.scope))

    def _from_clause(self, clause: int, scope: Scope) -> Iterator[Any]:
        if clause == len(self.node.generators):
            yield self.interpreter.value(self.node.elt, scope)
            return
        for item in items(self.interpreter.b, self._iterable(clause, scope)):
            self.interpreter.assign(self.node.generators[clause].target, item, scope)
            if all(self._passes(test, scope) for test in self.node.generators[clause].ifs):
                yield from self._from_clause(clause + 1, scope)

    def _passes(self, test: ast.expr, scope: Scope) -> bool:
        if not isinstance(holds := self.interpreter.condition(test, scope), bool):
            raise NotStatic("this filter varies, so the items cannot be listed; use it in sum, max, min or prod", test)
        return holds

    def reduced(self, reduction: Reduction) -> Any:
        return self._fold(reduction, 0, Scope(self.scope))

    def _fold(self, reduction: Reduction, clause: int, scope: Scope) -> Any:
        if clause == len(self.node.generators):
            return reduction.term_of(self.interpreter.value(self.node.elt, scope))
        loop = self.node.generators[clause]

        def filtered(tests: Sequence[ast.expr]) -> Any:
            if not tests:
                return self._fold(reduction, clause + 1, scope)
            return _masked(reduction, self.interpreter.condition(tests[0], scope), lambda: filtered(tests[1:]))

        def term(item: Any) -> Any:
            self.interpreter.assign(loop.target, item, scope)
            return filtered(loop.ifs)

        iterable, b = self._iterable(clause, scope), reduction.b
        if not isinstance(iterable, Series | Array):
            return reduction.joined(map(term, items(b, iterable)))
        try:
            return over_axis(reduction, series(b, iterable), getattr(loop.target, "id", ""), term)
        except NotStatic:
            turns = each_turn(b, series(b, iterable))
            return reduction.joined(_masked(reduction, holds, lambda: term(item())) for holds, item in turns)  # noqa: B023


def _masked(reduction: Reduction, holds: bool | Expr, term: Callable[[], Any]) -> Any:
    if isinstance(holds, bool):
        return term() if holds else None
    with reduction.b.assuming(holds):
        found = term()
    return reduction.masked(found, holds)


def _lengths(b: Builder, count: int | Array) -> list[tuple[Dim, int | Array]]:
    """The most turns to try, each with the count to use. Data may say anything, so it is checked against a size."""
    if isinstance(count, Array) and count.body.has_sizes and not count.body.reads_data:
        longest = maximum(b.bounds().symbolic(count.body)[1], 0)
        if largest(longest) <= MAX_TERMS:
            return [(longest, count)]
    if isinstance(count, Array) and count.body.reads_data and not is_static(*b.input_sizes):
        wanted = apply(b, "maximum", count, 0).body
        longest = reduce(maximum, sorted(b.input_sizes, key=repr))
        return [(longest, Array((), in_range(b, wanted, longest + 1, 0), weak=True))]
    most = count if isinstance(count, int) else max(reach(b, count.body).high, 0)
    if isinstance(count, Array) and count.body.reads_data and most > max(*b.input_sizes, MAX_STATIC_TERMS):
        wanted = apply(b, "maximum", count, 0).body
        sizes = sorted(b.input_sizes, reverse=True)[:8]
        return [(size, Array((), in_range(b, wanted, size + 1, 0), weak=True)) for size in sizes]
    if most > MAX_TERMS:
        raise Refusal(f"this range has {most} items, and the limit is {MAX_TERMS}; use a shorter one")
    return [(most, count)]


def _is_before(b: Builder, at: Any, count: int | Array) -> bool | Expr:
    return isinstance(count, int) or truth(b, apply(b, "less", at, count))


def each_turn(b: Builder, values: Series) -> Iterator[tuple[bool | Expr, Callable[[], Any]]]:
    """The condition on which each turn of a loop happens, and how to get its item."""
    most, count = _lengths(b, values.count)[0]
    for number in range(_unrolled_count(most)):
        b.spend(1)
        yield _is_before(b, number, count), lambda: values.item(number)  # noqa: B023


def _unrolled_count(most: Dim) -> int:
    if not is_static(most) and dimensions.most(most) > MAX_STATIC_TERMS:
        fix = "use whole tensors, compute, or sum(... for r in range(n)), or give that dimension one size"
        raise Refusal(f"this loops in Python over a dynamic size; {fix}", code="dynamic_size")
    return dimensions.most(most)


def over_axis(reduction: Reduction, values: Series, name: str, term: Callable[[Any], Any]) -> Any:
    b, lengths = reduction.b, _lengths(reduction.b, values.count)
    for most, count in lengths:
        if not most:
            return None
        # The item of a plain range is the axis itself, which a refusal can then name.
        axis = Axis(most, name if values.counts_up else "")
        at = Array((), position(axis), weak=True)
        try:
            found = _masked(reduction, _is_before(b, at, count), lambda: term(values.item(at)))  # noqa: B023
        except Refusal as refusal:
            if refusal.code == "bad_index" and most != lengths[-1][0]:
                continue
            raise
        if is_static(most) and most <= MAX_STATIC_TERMS and not (isinstance(found, Array) and found.body.reads_data):
            raise NotStatic("these terms are better unrolled")
        return reduction.over(found, axis)
    return None
