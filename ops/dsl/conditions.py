"""Choices that depend on an index or on data."""

from collections.abc import Callable
from typing import Any

from ops.dsl.arithmetic import result
from ops.dsl.builder import Builder
from ops.dsl.operands import broadcast_axes, common_dtype, element, is_weak, operand, strengthened
from ops.dsl.primitives import values_of
from ops.dsl.refusals import NotStatic, Refusal
from ops.dsl.sizes import as_size
from ops.dsl.traced import constant, negated
from ops.dsl.values import Array, Series, describe
from ops.ir.expressions import Expr, expr


def where(b: Builder, condition: Any, chosen: Any, other: Any) -> Any:
    b.spend(8)
    test, *sides = (operand(b, value) for value in (condition, chosen, other))
    axes, weak = broadcast_axes([test, *sides]), all(map(is_weak, sides))
    dtype = strengthened(b, common_dtype(sides), weak and bool(axes))
    body = expr("where", dtype, element(b, test, "bool", axes), *(element(b, side, dtype, axes) for side in sides))
    return result(b, axes, body, weak and not axes)


def truth(b: Builder, value: Any) -> bool | Expr:
    """Whether a value counts as true: a bool, or a condition if that varies."""
    if isinstance(value, Series):
        value = value.count
    if not isinstance(value, Array):
        return bool(value)
    if value.size != 1:
        fix = "use where(condition, a, b), the operators &, | and ~, or any() or all()"
        raise Refusal(f"{describe(value)} is neither true nor false; {fix}")
    body = value.at([constant(0)] * value.ndim)
    condition = body if body.dtype == "bool" else expr("not_equal", "bool", body, constant(0, body.dtype))
    if not condition.axes and condition.is_known:
        return bool(values_of(condition, {}))
    if isinstance(always := as_size(condition), int):
        return bool(always)
    decided = b.bounds().decide(condition)
    return condition if decided is None else decided


def select(b: Builder, condition: Expr, chosen: Any, other: Any) -> Any:
    """`chosen if condition else other`, item by item in tuples."""
    b.spend(1)
    if chosen is other:
        return chosen
    if isinstance(chosen, tuple | list) and isinstance(other, tuple | list) and len(chosen) == len(other):
        return type(chosen)(select(b, condition, *pair) for pair in zip(chosen, other, strict=True))
    shapes = {side.shape for side in (chosen, other) if isinstance(side, Array)}
    if len(shapes) < 2 and all(isinstance(side, Array | int | float) for side in (chosen, other)):
        return where(b, Array((), condition), chosen, other)
    problem = f"a condition that varies cannot choose between {describe(chosen)} and {describe(other)}"
    raise NotStatic(f"{problem}; give numbers or tensors of one shape on both sides")


def branches(b: Builder, condition: bool | Expr, chosen: Callable[[], Any], other: Callable[[], Any]) -> Any:
    """Each side is traced where its condition holds, so that the condition guards its indices."""
    if isinstance(condition, bool):
        return chosen() if condition else other()
    with b.assuming(condition):
        first = chosen()
    with b.assuming(negated(condition)):
        return select(b, condition, first, other())
