"""Index arithmetic as linear forms with bounds, which shows strides and proves reads to be in range."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING

from ops.ir.affine import Affine, Interval

if TYPE_CHECKING:
    from ops.ir.expressions import Expr


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable, from 0 up to its extent. One that is made later lies further inside."""

    extent: int
    name: str = field(default="", compare=False)
    serial: int = field(default_factory=count().__next__, repr=False, compare=False)


@dataclass(frozen=True)
class Quotient:
    dividend: Index
    divisor: int


@dataclass(frozen=True)
class Clamped:
    """A value held within `extent`. If `checked`, one outside it makes the run fail."""

    expr: Expr
    extent: int
    checked: bool


Atom = Axis | Quotient | Clamped


def _bounds(atom: Atom) -> Interval:
    if isinstance(atom, Quotient):
        return atom.dividend.low // atom.divisor, atom.dividend.high // atom.divisor
    last = atom.extent - 1
    if isinstance(atom, Clamped) and atom.expr.op == "index":
        return min(max(atom.expr.data.low, 0), last), min(max(atom.expr.data.high, 0), last)
    return 0, last


@dataclass(frozen=True, eq=False)
class Index(Affine[Atom]):
    """It is known to lie from `low` to `high`. An atom that has only one value is part of the offset."""

    low: int
    high: int

    @classmethod
    def linear(cls, factors: Mapping[Atom, int], offset: int = 0) -> Index:
        kept, low, high = [], 0, 0
        for atom, factor in factors.items():
            least, most = sorted(factor * bound for bound in _bounds(atom))
            if least == most and not (factor and isinstance(atom, Clamped)):
                offset += least
            else:
                kept.append((atom, factor))
                low, high = low + least, high + most
        return cls(tuple(kept), offset, offset + low, offset + high)

    @classmethod
    def of(cls, value: Atom | int) -> Index:
        return cls.linear({}, value) if isinstance(value, int) else cls.linear({value: 1})

    def within(self, low: int, high: int) -> Index:
        low, high = max(low, self.low), min(high, self.high)
        return self if (low, high) == (self.low, self.high) else replace(self, low=low, high=high)

    def __add__(self, other: Index) -> Index:
        return self.plus(other).within(self.low + other.low, self.high + other.high)

    def __mul__(self, scale: int) -> Index:
        return self.times(scale).within(*sorted((self.low * scale, self.high * scale)))

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __floordiv__(self, divisor: int) -> Index:
        low, high = self.low // divisor, self.high // divisor
        whole, rest = self.divided(divisor)
        for atom, factor in rest.parts:
            if isinstance(atom, Quotient) and factor == 1:
                # (x // a + y) // b is (x + a * y) // (a * b): one spelling, so that equal quotients cancel.
                unnested = atom.dividend + (rest - Index.of(atom)) * atom.divisor
                return (whole + unnested // (atom.divisor * divisor)).within(low, high)
        return (whole + Index.of(Quotient(rest, divisor))).within(low, high)

    def __mod__(self, divisor: int) -> Index:
        # Written with the quotient, the pieces of a reshaped index cancel when an address adds them up again.
        return (self - self // divisor * divisor).within(0, divisor - 1)

    def stride(self, axis: Axis) -> int:
        return self.factor(axis)

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom, _ in self.parts)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside quotients too."""
        for atom, _ in self.parts:
            yield atom
            if isinstance(atom, Quotient):
                yield from atom.dividend.atoms()


def linear_form(operation: str, a: Index, b: Index) -> Index | None:
    """The result of a primitive, where it is one."""
    if operation in ("add", "subtract"):
        return a + b if operation == "add" else a - b
    if operation == "multiply" and not (a.parts and b.parts):
        return a * b.offset if a.parts else b * a.offset
    if operation in ("floor_divide", "mod") and not b.parts and b.offset > 0:
        return a // b.offset if operation == "floor_divide" else a % b.offset
    return None


def flat_address(index: list[Index], shape: tuple[int, ...], order: tuple[int, ...]) -> Index:
    """Where an element lies, when the axes are stored in this order, the last one densest."""
    address = Index.of(0)
    for axis in order:
        address = address * shape[axis] + index[axis]
    return address
