"""Integers that are known only at run time, as symbolic dimensions with bounds.

Equal expressions compare equal, and one that can have only one value is a plain int. So `n + (100 - n)` is a static
size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from weakref import WeakValueDictionary

from opforge.graph import Tensor
from ops.ir.affine import Affine, Interval, interval

ELEMENT = "Element"


@dataclass(frozen=True, eq=False)
class Symbol:
    """An ONNX op on sizes, or the `ELEMENT` of a tensor at a flat position."""

    op: str
    operands: tuple[Any, ...]
    low: int
    high: int

    def interval(self) -> Interval:
        return self.low, self.high


class SymbolicDim(Affine[Symbol]):
    @classmethod
    def linear(cls, factors: Mapping[Symbol, int], offset: int = 0) -> Dim:
        return super().linear(factors, offset) if any(factors.values()) else offset

    def __add__(self, other: Dim) -> Dim:
        return self.plus(other) if isinstance(other, SymbolicDim) else self.shifted(other)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, SymbolicDim):
            return self.times(other)
        return _symbol("Mul", (self, other), *interval("multiply", bounds(self), bounds(other)) or ())

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other


Dim = int | SymbolicDim

_interned: WeakValueDictionary[tuple[Any, ...], Symbol] = WeakValueDictionary()


def _symbol(op: str, operands: tuple[Any, ...], low: int, high: int) -> Dim:
    if low == high:
        return low
    return SymbolicDim.linear({_interned.setdefault((op, operands, low, high), Symbol(op, operands, low, high)): 1})


def element(tensor: Tensor, position: int, low: int, high: int) -> Dim:
    return _symbol(ELEMENT, (tensor, position), low, high)


def one_of(tensor: Tensor, position: int, sizes: Sequence[Dim]) -> Dim:
    """An element that is one of these."""
    return element(tensor, position, min(map(least, sizes)), max(map(most, sizes)))


def bounds(size: Dim) -> Interval:
    if not isinstance(size, SymbolicDim):
        return size, size
    return size.least(Symbol.interval), size.most(Symbol.interval)


def least(size: Dim) -> int:
    return bounds(size)[0]


def most(size: Dim) -> int:
    return bounds(size)[1]


def total(sizes: Iterable[Dim]) -> Dim:
    """Their product. The ints come last, so that they stay a factor that can cancel."""
    return math.prod(sorted(sizes, key=lambda size: isinstance(size, int)))


def _is_minimum_with(size: Dim, other: Dim) -> bool:
    if not isinstance(size, SymbolicDim):
        return False
    first = size.parts[0][0]
    return size == SymbolicDim.linear({first: 1}) and first.op == "Min" and other in first.operands


def _never_exceeds(a: Dim, b: Dim) -> bool:
    return most(a - b) <= 0 or _is_minimum_with(a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    if _never_exceeds(a, b):
        return a
    return b if _never_exceeds(b, a) else _symbol("Min", (a, b), min(least(a), least(b)), min(most(a), most(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if _never_exceeds(a, b):
        return b
    return a if _never_exceeds(b, a) else _symbol("Max", (a, b), max(least(a), least(b)), max(most(a), most(b)))


def clamped(size: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(size, low), high)


def less(a: Dim, b: Dim) -> Dim:
    """1 or 0, as every truth here is."""
    return 0 if _never_exceeds(b, a) else _symbol("Less", (a, b), int(most(a - b) < 0), 1)


def at_most(a: Dim, b: Dim) -> Dim:
    return 1 - less(b, a)


def equal(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return _symbol("Equal", (a, b), int(low == high == 0), int(low <= 0 <= high))


def select(condition: Dim, chosen: Dim, other: Dim) -> Dim:
    if not isinstance(condition, SymbolicDim) or chosen == other:
        return chosen if condition else other
    low, high = min(least(chosen), least(other)), max(most(chosen), most(other))
    return _symbol("Where", (condition, chosen, other), low, high)


def divided(a: Dim, b: Dim) -> Dim:
    """Truncated. A zero divisor gives 0."""
    if isinstance(a, SymbolicDim) and isinstance(b, int) and b and a.divided(b)[1] == 0:
        return a.divided(b)[0]
    low, high = bounds(b)
    divisors = {low, high} | {each for each in (-1, 0, 1) if low <= each <= high}
    corners = [_truncated(dividend, divisor) for dividend, divisor in product(bounds(a), divisors)]
    return _symbol("Div", (a, b), min(corners), max(corners))


def _truncated(a: int, b: int) -> int:
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def steps_within(distance: Dim, step: int) -> Dim:
    """How many values a range has, given its end less its start."""
    forward = maximum(distance if step > 0 else -distance, 0)
    return divided(forward + abs(step) - 1, abs(step))
