"""Integers that are known only at run time, as formulas with bounds.

Equal formulas compare equal, and one that can have only one value is a plain int. So `n + (100 - n)` is a static size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any
from weakref import WeakValueDictionary

from opforge.graph import Tensor

ELEMENT = "Element"


@dataclass(frozen=True, eq=False)
class Unknown:
    """An ONNX op on sizes, or the `ELEMENT` of a tensor at a flat position."""

    op: str
    operands: tuple[Any, ...]
    low: int
    high: int


@dataclass(frozen=True)
class Formula:
    """`offset + sum(factor * unknown)`."""

    terms: Mapping[Unknown, int]
    offset: int

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.offset))

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, Formula):
            return Formula(self.terms, self.offset + other)
        terms = {each: self.terms.get(each, 0) + other.terms.get(each, 0) for each in (*self.terms, *other.terms)}
        return _linear(terms, self.offset + other.offset)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Formula):
            return _linear({each: factor * other for each, factor in self.terms.items()}, self.offset * other)
        corners = [a * b for a, b in product(bounds(self), bounds(other))]
        return _unknown("Mul", (self, other), min(corners), max(corners))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other


Size = int | Formula

_interned: WeakValueDictionary[tuple[Any, ...], Unknown] = WeakValueDictionary()


def _linear(terms: Mapping[Unknown, int], offset: int) -> Size:
    kept = {each: factor for each, factor in terms.items() if factor}
    return Formula(kept, offset) if kept else offset


def _unknown(op: str, operands: tuple[Any, ...], low: int, high: int) -> Size:
    if low == high:
        return low
    return Formula({_interned.setdefault((op, operands, low, high), Unknown(op, operands, low, high)): 1}, 0)


def element(tensor: Tensor, position: int, low: int, high: int) -> Size:
    return _unknown(ELEMENT, (tensor, position), low, high)


def bounds(size: Size) -> tuple[int, int]:
    if not isinstance(size, Formula):
        return size, size
    ends = [sorted((factor * each.low, factor * each.high)) for each, factor in size.terms.items()]
    return size.offset + sum(low for low, _ in ends), size.offset + sum(high for _, high in ends)


def least(size: Size) -> int:
    return bounds(size)[0]


def most(size: Size) -> int:
    return bounds(size)[1]


def total(sizes: Iterable[Size]) -> Size:
    """Their product. The ints come last, so that they stay a factor that can cancel."""
    return math.prod(sorted(sizes, key=lambda size: isinstance(size, int)))


def _is_minimum_with(size: Size, other: Size) -> bool:
    if not isinstance(size, Formula):
        return False
    first = next(iter(size.terms))
    return size == Formula({first: 1}, 0) and first.op == "Min" and other in first.operands


def _never_exceeds(a: Size, b: Size) -> bool:
    return most(a - b) <= 0 or _is_minimum_with(a, b)


def minimum(a: Size, b: Size) -> Size:
    if _never_exceeds(a, b):
        return a
    return b if _never_exceeds(b, a) else _unknown("Min", (a, b), min(least(a), least(b)), min(most(a), most(b)))


def maximum(a: Size, b: Size) -> Size:
    if _never_exceeds(a, b):
        return b
    return a if _never_exceeds(b, a) else _unknown("Max", (a, b), max(least(a), least(b)), max(most(a), most(b)))


def clamped(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def less(a: Size, b: Size) -> Size:
    """1 or 0, as every truth here is."""
    return 0 if _never_exceeds(b, a) else _unknown("Less", (a, b), int(most(a - b) < 0), 1)


def at_most(a: Size, b: Size) -> Size:
    return 1 - less(b, a)


def equal(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    return _unknown("Equal", (a, b), int(low == high == 0), int(low <= 0 <= high))


def select(condition: Size, chosen: Size, other: Size) -> Size:
    if not isinstance(condition, Formula) or chosen == other:
        return chosen if condition else other
    low, high = min(least(chosen), least(other)), max(most(chosen), most(other))
    return _unknown("Where", (condition, chosen, other), low, high)


def divided(a: Size, b: Size) -> Size:
    """Truncated. A zero divisor gives 0."""
    if isinstance(a, Formula) and isinstance(b, int) and b and not any(n % b for n in (a.offset, *a.terms.values())):
        return _linear({each: factor // b for each, factor in a.terms.items()}, a.offset // b)
    low, high = bounds(b)
    divisors = {low, high} | {each for each in (-1, 0, 1) if low <= each <= high}
    corners = [_truncated(dividend, divisor) for dividend, divisor in product(bounds(a), divisors)]
    return _unknown("Div", (a, b), min(corners), max(corners))


def _truncated(a: int, b: int) -> int:
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def steps_within(distance: Size, step: int) -> Size:
    """How many values a range has, given its end less its start."""
    forward = maximum(distance if step > 0 else -distance, 0)
    return divided(forward + abs(step) - 1, abs(step))
