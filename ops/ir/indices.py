"""Index arithmetic as linear forms with bounds, which shows strides and proves reads to be in range."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from ops.ir.affine import Affine
from ops.ir.dimensions import Dim, SymbolicDim, exact_quotient, is_static, least, maximum, minimum, most, never_exceeds

if TYPE_CHECKING:
    from ops.ir.expressions import Expr


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable, from 0 up to its extent. One that is made later lies further inside."""

    extent: Dim
    name: str = field(default="", compare=False)
    serial: int = field(default_factory=count().__next__, repr=False, compare=False)


@dataclass(frozen=True)
class Quotient:
    dividend: Index
    divisor: Dim


@dataclass(frozen=True)
class Clamped:
    """A value held within `extent`. If `checked`, one outside it makes the run fail."""

    expr: Expr
    extent: Dim
    checked: bool


Atom = Axis | Quotient | Clamped


def _bounds(atom: Atom) -> tuple[Dim, Dim]:
    if isinstance(atom, Quotient):
        return atom.dividend.low // atom.divisor, atom.dividend.high // atom.divisor
    last = atom.extent - 1
    if (
        isinstance(atom, Clamped)
        and atom.expr.op == "index"
        and is_static(last, atom.expr.data.low, atom.expr.data.high)
    ):
        return min(max(atom.expr.data.low, 0), last), min(max(atom.expr.data.high, 0), last)
    return 0, last


def _scaled_bounds(low: Dim, high: Dim, factor: Dim) -> tuple[Dim, Dim]:
    a, b = low * factor, high * factor
    return (a, b) if least(factor) >= 0 else (b, a) if most(factor) <= 0 else (minimum(a, b), maximum(a, b))


@dataclass(frozen=True, eq=False)
class Index(Affine[Atom]):
    """It is known to lie from `low` to `high`, wherever its loops make a pass. An atom that has only one value is part
    of the offset.
    """

    low: Dim
    high: Dim

    @classmethod
    def linear(cls, factors: Mapping[Atom, Dim], offset: Dim = 0) -> Index:
        kept, low, high = list[tuple[Atom, Dim]](), offset, offset
        for atom, factor in factors.items():
            first, last = _scaled_bounds(*_bounds(atom), factor)
            low, high = low + first, high + last
            if first == last and not (factor and isinstance(atom, Clamped)):
                offset += first
            else:
                kept.append((atom, factor))
        return cls(tuple(kept), offset, low, high)

    @classmethod
    def of(cls, value: Atom | Dim) -> Index:
        return cls.linear({}, value) if isinstance(value, int | SymbolicDim) else cls.linear({value: 1})

    def within(self, low: Dim, high: Dim) -> Index:
        low = self.low if never_exceeds(low, self.low) else low
        high = self.high if never_exceeds(self.high, high) else high
        return self if (low, high) == (self.low, self.high) else replace(self, low=low, high=high)

    def divided(self, divisor: Any) -> tuple[Index, Index]:
        wholes = {atom: exact_quotient(factor, divisor) for atom, factor in self.parts}
        offset = (
            self.offset // divisor if is_static(self.offset, divisor) else exact_quotient(self.offset, divisor) or 0
        )
        rest = {atom: factor for atom, factor in self.parts if not wholes[atom]}
        whole = self.linear({atom: factor for atom, factor in wholes.items() if factor}, offset)
        return whole, self.linear(rest, self.offset - offset * divisor)

    def __add__(self, other: Index) -> Index:
        total, low, high = self.plus(other), self.low + other.low, self.high + other.high
        # Where an axis cancels, these are looser, though that cannot be proved of one that may be empty.
        has_cancelled = total.is_affine and not all(total.factor(atom) for atom, _ in self.parts)
        return total if has_cancelled and not is_static(low, high) else total.within(low, high)

    def __mul__(self, scale: Dim) -> Index:
        return self.times(scale).within(*_scaled_bounds(self.low, self.high, scale))

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __floordiv__(self, divisor: Dim) -> Index:
        low, high = self.low // divisor, self.high // divisor
        whole, rest = self.divided(divisor)
        for atom, factor in rest.parts:
            if isinstance(atom, Quotient) and factor == 1:
                # (x // a + y) // b is (x + a * y) // (a * b): one spelling, so that equal quotients cancel.
                unnested = atom.dividend + (rest - Index.of(atom)) * atom.divisor
                return (whole + unnested // (atom.divisor * divisor)).within(low, high)
        return (whole + Index.of(Quotient(rest, divisor))).within(low, high)

    def __mod__(self, divisor: Dim) -> Index:
        # Written with the quotient, the pieces of a reshaped index cancel when an address adds them up again.
        return (self - self // divisor * divisor).within(0, divisor - 1)

    def stride(self, axis: Axis) -> Any:
        return self.factor(axis)

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom, _ in self.parts)

    @property
    def is_number(self) -> bool:
        return not self.parts and is_static(self.offset)

    @property
    def is_static(self) -> bool:
        """Whether it is affine, and neither it nor its axes have a symbolic size."""
        return is_static(self.offset) and all(isinstance(a, Axis) and is_static(a.extent, n) for a, n in self.parts)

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
    if operation in ("floor_divide", "mod") and not b.parts and b.offset and least(b.offset) >= 0:
        return a // b.offset if operation == "floor_divide" else a % b.offset
    if operation == "in_range":
        return a.within(0, b.high - 1)
    return None


def flat_address(index: list[Index], shape: tuple[Dim, ...], order: tuple[int, ...]) -> Index:
    """Where an element lies, when the axes are stored in this order, the last one densest."""
    address = Index.of(0)
    for axis in order:
        address = address * shape[axis] + index[axis]
    return address
