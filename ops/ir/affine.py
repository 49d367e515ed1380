"""Affine forms and intervals of integers: the one algebra behind indices, symbolic dimensions and proofs of bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Generic, TypeVar

Atom = TypeVar("Atom", bound=Hashable)
Interval = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Affine(Generic[Atom]):
    """`offset + sum(factor * atom)`, where an atom is a variable or anything else that is not affine."""

    # In an index, the factors and the offset may be symbolic.
    parts: tuple[tuple[Atom, Any], ...]
    offset: Any

    @classmethod
    def linear(cls, factors: Mapping[Atom, int], offset: int = 0) -> Any:
        """Every result is made here, so a subclass can give it its own normal form."""
        return cls(tuple(part for part in factors.items() if part[1]), offset)

    @cached_property
    def _key(self) -> tuple[frozenset[tuple[Atom, int]], int]:
        return frozenset(self.parts), self.offset

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def factor(self, atom: Atom) -> Any:
        return dict(self.parts).get(atom, 0)

    def plus(self, other: Affine[Atom], times: int = 1) -> Any:
        factors = dict(self.parts)
        for atom, factor in other.parts:
            factors[atom] = factors.get(atom, 0) + factor * times
        return self.linear(factors, self.offset + other.offset * times)

    def times(self, scale: Any) -> Any:
        return self.linear({atom: factor * scale for atom, factor in self.parts}, self.offset * scale)

    def shifted(self, by: Any) -> Any:
        return self.linear(dict(self.parts), self.offset + by)

    def divided(self, divisor: int) -> tuple[Any, Any]:
        """`whole` and `rest`, such that this is `whole * divisor + rest`."""
        whole = self.linear({a: f // divisor for a, f in self.parts if f % divisor == 0}, self.offset // divisor)
        return whole, self.linear({a: f for a, f in self.parts if f % divisor}, self.offset % divisor)

    def least(self, interval_of: Callable[[Atom], Interval]) -> int:
        return self.offset + sum(factor * interval_of(atom)[factor < 0] for atom, factor in self.parts)

    def most(self, interval_of: Callable[[Atom], Interval]) -> int:
        return self.offset + sum(factor * interval_of(atom)[factor > 0] for atom, factor in self.parts)


# These take their extremes at the corners, where the second operand is at least this.
MONOTONIC: dict[str, tuple[Callable[[int, int], int], float]] = {
    "add": (lambda a, b: a + b, -math.inf),
    "subtract": (lambda a, b: a - b, -math.inf),
    "multiply": (lambda a, b: a * b, -math.inf),
    "maximum": (max, -math.inf),
    "minimum": (min, -math.inf),
    "floor_divide": (lambda a, b: a // b, 1),
    "left_shift": (lambda a, b: a << min(b, 64), 0),
    "right_shift": (lambda a, b: a >> b, 0),
}


def interval(op: str, a: Interval, b: Interval = (0, 0)) -> Interval | None:
    """The values that a primitive can give on these, if they are known."""
    size = max(map(abs, a))
    if op in MONOTONIC and b[0] >= MONOTONIC[op][1]:
        corners = [MONOTONIC[op][0](*corner) for corner in product(a, b)]
        return min(corners), max(corners)
    if op == "mod" and b[0] > 0:
        return (a[0] % b[0], a[1] % b[0]) if b[0] == b[1] and a[0] // b[0] == a[1] // b[0] else (0, b[1] - 1)
    if op == "power" and b[0] >= 0:
        most = max(size ** min(b[1], 64), 1)
        return (0 if a[0] >= 0 or b == (2, 2) else -most), most
    if op == "bitwise_and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if op in ("bitwise_or", "bitwise_xor") and min(a[0], b[0]) >= 0:
        return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    divisor = max(map(abs, b))
    others = {"cast": a, "abs": (max(a[0], -a[1], 0), size), "sign": (-1, 1), "floor_divide": (-size, size)}
    return (others | {"mod": (-divisor, divisor), "fmod": (-divisor, divisor)}).get(op)
