"""Symbolic dimensions: integers that are known only at run time, as polynomials of bounded symbols.

Equal expressions compare equal, and one that can have only one value is a plain int. So `n + (100 - n)` is a static
size, and `==` asks whether two sizes are always the same. An ordering that the bounds do not decide raises.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count, product
from numbers import Integral, Real
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.affine import Affine, Interval
from ops.ir.size_scope import current_scope

ELEMENT = "element"
# How many symbols in a row a proof may replace by what they are made of. A minimum or a maximum doubles its work.
PROOF_STEPS, BRANCHING_STEPS = 8, 2
# The layers of a network repeat the same few sums and proofs.
REMEMBERED = 2**14


class NotStatic(InputError):
    def __init__(self, size: Dim) -> None:
        problem = f"it needs a fixed size where there is {size!r}"
        super().__init__("dynamic_size", f'{problem}; fix that dimension, cut the model before it, or use "to": "onnx"')


@dataclass(frozen=True, eq=False)
class Symbol:
    """One of `OPERATIONS` on sizes, or the `ELEMENT` of a tensor at a flat position, held within its bounds."""

    op: str
    operands: tuple[Any, ...]
    low: int
    high: int
    # The value that schedules are chosen for.
    typical: int
    name: str = field(default="", compare=False)
    serial: int = field(default_factory=count().__next__, compare=False)

    @cached_property
    def below(self) -> frozenset[Symbol]:
        return symbols_of(*self.operands)

    @cached_property
    def rank(self) -> tuple[int, str, int]:
        """It comes after its operands, and builds of one request agree on the order."""
        return len(self.below), repr(self), self.serial

    @cached_property
    def _text(self) -> str:
        if self.op == ELEMENT:
            return self.name or f"{self.operands[0].name}[{self.operands[1]}]"
        first, *others = (repr(each)[:200] for each in self.operands)
        if self.op == "floor_divide":
            return "({} // {})".format(*(f"({each})" if " " in each else each for each in (first, *others)))
        return f"{self.op}({', '.join([first, *others])})"

    def __repr__(self) -> str:
        return self._text


# A product of symbols, by rank.
Monomial = tuple[Symbol, ...]


def _arithmetic(operation: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[..., Any]:
    """Beside one of TVM's expressions, a size is a variable."""

    def method(self: SymbolicDim, other: Any) -> Any:
        if isinstance(other, Integral | SymbolicDim):
            other = other if isinstance(other, SymbolicDim) else int(other)
            return _ON_SIZES[operation](*((other, self) if swapped else (self, other)))
        if isinstance(other, Real | np.ndarray):
            raise NotStatic(self)
        if not hasattr(other, "__chandle__"):
            return NotImplemented
        return operation(*((other, self.__tvm_ffi_object__()) if swapped else (self.__tvm_ffi_object__(), other)))

    return method


class SymbolicDim(Affine[Monomial]):
    # NumPy's numbers then leave their arithmetic with a size to it.
    __array_ufunc__ = None

    @classmethod
    def linear(cls, factors: Mapping[Monomial, int], offset: int = 0) -> Dim:
        parts = sorted((part for part in factors.items() if part[1]), key=lambda part: _order(part[0]), reverse=True)
        return cls(tuple(parts), offset) if parts else offset

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, swapped=True)
    __lt__, __gt__ = _arithmetic(operator.lt), _arithmetic(operator.lt, swapped=True)
    __le__, __ge__ = _arithmetic(operator.le), _arithmetic(operator.le, swapped=True)

    def __neg__(self) -> Dim:
        return self.times(-1)

    def __abs__(self) -> Dim:
        return maximum(self, -self)

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __index__(self) -> NoReturn:
        raise NotStatic(self)

    def __tvm_ffi_object__(self) -> Any:
        return current_scope.get().variable(self)

    def __repr__(self) -> str:
        terms = ["*".join([str(n)] * (n != 1) + list(map(repr, monomial))) for monomial, n in self.parts]
        return " + ".join(terms + [str(self.offset)] * bool(self.offset)).replace("-1*", "-").replace("+ -", "- ")

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        own = frozenset(symbol for monomial, _ in self.parts for symbol in monomial)
        return own.union(*(symbol.below for symbol in own))

    @cached_property
    def bounds(self) -> Interval:
        return _lower_bound(self, PROOF_STEPS), -_lower_bound(-self, PROOF_STEPS)

    @cached_property
    def typical(self) -> int:
        return self.offset + sum(n * math.prod(each.typical for each in monomial) for monomial, n in self.parts)


Dim = int | SymbolicDim
_interned: WeakValueDictionary[tuple[Any, ...], Symbol] = WeakValueDictionary()


def _order(monomial: Monomial) -> tuple[Any, ...]:
    return len(monomial), *(symbol.rank for symbol in monomial)


def _terms(size: Dim) -> list[tuple[Monomial, int]]:
    """The leading one first."""
    parts, offset = (size.parts, size.offset) if isinstance(size, SymbolicDim) else ((), size)
    return [*parts, ((), offset)] if offset else list(parts)


def _polynomial(terms: Iterable[tuple[Iterable[Symbol], int]]) -> Dim:
    factors = Counter[Monomial]()
    for symbols, factor in terms:
        factors[tuple(sorted(symbols, key=lambda symbol: symbol.rank, reverse=True))] += factor
    offset = factors.pop((), 0)
    return SymbolicDim.linear(factors, offset)


@lru_cache(REMEMBERED)
def _sum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, SymbolicDim) and isinstance(b, int):
        return SymbolicDim(a.parts, a.offset + b)
    return _polynomial([*_terms(a), *_terms(b)])


@lru_cache(REMEMBERED)
def _product(a: Dim, b: Dim) -> Dim:
    return _polynomial((left + right, m * n) for (left, m), (right, n) in product(_terms(a), _terms(b)))


def _is_below(a: Dim, b: Dim) -> bool:
    if isinstance(truth := less(a, b), SymbolicDim):
        raise NotStatic(a if isinstance(a, SymbolicDim) else b)
    return bool(truth)


def is_static(*sizes: Any) -> bool:
    return not any(isinstance(size, SymbolicDim) for size in sizes)


def symbols_of(*sizes: Any) -> frozenset[Symbol]:
    return frozenset[Symbol]().union(*(size.symbols for size in sizes if isinstance(size, SymbolicDim)))


def elements_of(*sizes: Any) -> list[Symbol]:
    """What these sizes are computed from."""
    return sorted((each for each in symbols_of(*sizes) if each.op == ELEMENT), key=lambda symbol: symbol.rank)


def tensors_of(*sizes: Any) -> list[Tensor]:
    return list(dict.fromkeys(symbol.operands[0] for symbol in elements_of(*sizes)))


def bounds(size: Dim) -> Interval:
    return size.bounds if isinstance(size, SymbolicDim) else (size, size)


def least(size: Dim) -> int:
    return bounds(size)[0]


def most(size: Dim) -> int:
    return bounds(size)[1]


def typical(size: Dim) -> int:
    """Of a size, for a choice that only speed depends on."""
    return max(size.typical, 1) if isinstance(size, SymbolicDim) else size


@lru_cache(REMEMBERED)
def _lower_bound(size: Dim, steps: int) -> int:
    """Intervals alone miss that `n - 2 * (n // 2)` is not negative, so a symbol may give way to its operands."""
    if not isinstance(size, SymbolicDim):
        return size
    plain = _by_intervals(size)
    alone = [(own[0], factor) for own, factor in size.parts if len(own) == 1 and own[0].op in RELATED]
    if steps <= 0 or not alone or len(size.parts) == 1:
        return plain
    symbol, factor = alone[0]
    rest = size - _polynomial([((symbol,), factor)])
    if symbol.op == "floor_divide":
        dividend, divisor = symbol.operands
        if not isinstance(divisor, int):
            return plain
        scaled = rest * divisor + dividend * factor - max(factor, 0) * (divisor - 1)
        return max(plain, -(-_lower_bound(scaled, steps - 1) // divisor))
    options = [_lower_bound(rest + each * factor, steps - BRANCHING_STEPS) for each in symbol.operands[-2:]]
    holds_of_each = symbol.op == ("maximum" if factor > 0 else "minimum")
    return max(plain, max(options) if holds_of_each else min(options))


def _by_intervals(size: SymbolicDim) -> int:
    """Each symbol is counted from its least value, so that `(h - 2) * (w - 2)` is seen not to be negative."""
    shifted = Counter[Monomial]()
    for monomial, factor in _terms(size):
        for kept in product((True, False), repeat=len(monomial)):
            lows = math.prod(symbol.low for symbol, keeps in zip(monomial, kept, strict=True) if not keeps)
            shifted[tuple(symbol for symbol, keeps in zip(monomial, kept, strict=True) if keeps)] += factor * lows
    return sum(n * math.prod(s.high - s.low for s in own) for own, n in shifted.items() if n < 0 or not own)


def _symbol(op: str, operands: tuple[Any, ...], low: int, high: int, usual: int | None = None, name: str = "") -> Dim:
    if low == high:
        return low
    if usual is None:
        usual = OPERATIONS[op](*(each.typical if isinstance(each, SymbolicDim) else each for each in operands))
    fields = (op, operands, low, high, min(max(usual, low), high), name)
    return _polynomial([((_interned.setdefault(fields, Symbol(*fields)),), 1)])


def element(tensor: Tensor, position: int, low: int, high: int, usual: int | None = None, name: str = "") -> Dim:
    return _symbol(ELEMENT, (tensor, position), low, high, high if usual is None else usual, name)


def one_of(tensor: Tensor, position: int, sizes: Sequence[Dim]) -> Dim:
    """An element that is one of these."""
    return element(tensor, position, min(map(least, sizes)), max(map(most, sizes)), max(map(typical, sizes)))


def never_exceeds(a: Dim, b: Dim) -> bool:
    difference = b - a
    return difference >= 0 if isinstance(difference, int) else _lower_bound(difference, PROOF_STEPS) >= 0


def _in_order(a: Dim, b: Dim) -> tuple[Dim, ...]:
    return tuple(sorted((a, b), key=repr, reverse=True))


def minimum(a: Dim, b: Dim) -> Dim:
    if never_exceeds(a, b):
        return a
    low, high = min(least(a), least(b)), min(most(a), most(b))
    return b if never_exceeds(b, a) else _symbol("minimum", _in_order(a, b), low, high)


def maximum(a: Dim, b: Dim) -> Dim:
    if never_exceeds(a, b):
        return b
    low, high = max(least(a), least(b)), max(most(a), most(b))
    return a if never_exceeds(b, a) else _symbol("maximum", _in_order(a, b), low, high)


def clamped(size: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(size, low), high)


def less(a: Dim, b: Dim) -> Dim:
    """1 or 0, as every truth here is."""
    return 0 if never_exceeds(b, a) else _symbol("less", (a, b), int(never_exceeds(a + 1, b)), 1)


def at_most(a: Dim, b: Dim) -> Dim:
    return 1 - less(b, a)


def equal(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return _symbol("equal", _in_order(a, b), int(low == high == 0), int(low <= 0 <= high))


def select(condition: Dim, chosen: Dim, other: Dim) -> Dim:
    if not isinstance(condition, SymbolicDim) or chosen == other:
        return chosen if condition else other
    low, high = min(least(chosen), least(other)), max(most(chosen), most(other))
    return _symbol("where", (condition, chosen, other), low, high)


def _long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`whole` and `rest`, such that `a` is `whole * b + rest`."""
    (leading, factor), whole = _terms(b)[0], list[tuple[Iterable[Symbol], int]]()
    while term := next((t for t in _terms(a) if t[1] % factor == 0 and Counter(leading) <= Counter(t[0])), None):
        whole.append((list((Counter(term[0]) - Counter(leading)).elements()), term[1] // factor))
        a -= _polynomial(whole[-1:]) * b
    return _polynomial(whole), a


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """If `b` divides `a`, whatever the symbols are."""
    whole, rest = divmod(a, b) if isinstance(a, int) and isinstance(b, int) else _long_division(a, b)
    return whole if rest == 0 else None


def floor_divide(a: Dim, b: Dim) -> Dim:
    """A zero divisor gives 0, unless it cancels."""
    if isinstance(b, int):
        return _floor(a, b) if isinstance(a, int) else b and _by_number(a, b)
    whole, rest = _long_division(a, b)
    if rest == 0 or (least(b) >= 0 and (rest == -1 or (least(rest) >= 0 and never_exceeds(rest + 1, b)))):
        return whole - (rest == -1)
    low, high = bounds(b)
    divisors = {low, high} | {each for each in (-1, 0, 1) if low <= each <= high}
    corners = [_floor(dividend, divisor) for dividend, divisor in product(bounds(a), divisors)]
    return _symbol("floor_divide", (a, b), min(corners), max(corners))


def _by_number(a: SymbolicDim, divisor: int) -> Dim:
    """In one spelling, so that equal quotients cancel."""
    if divisor < 0:
        return floor_divide(-a, -divisor)
    whole, rest = a.divided(divisor)
    if isinstance(rest, int):
        return whole
    if rest.parts[0][1] < 0:
        return whole - floor_divide(divisor - 1 - rest, divisor)
    if (common := math.gcd(divisor, *(factor for _, factor in rest.parts))) > 1:
        return whole + floor_divide(rest.divided(common)[0], divisor // common)
    for (symbol, *others), factor in rest.parts:
        if symbol.op == "floor_divide" and factor == 1 and not others and isinstance(inner := symbol.operands[1], int):
            unnested = symbol.operands[0] + (rest - _polynomial([((symbol,), 1)])) * inner
            return whole + floor_divide(unnested, inner * divisor)
    return whole + _symbol("floor_divide", (rest, divisor), least(rest) // divisor, most(rest) // divisor)


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return -floor_divide(-a, b)


def divided(a: Dim, b: Dim) -> Dim:
    """Truncated."""
    if least(a) >= 0 and least(b) >= 0:
        return floor_divide(a, b)
    return select(equal(less(a, 0), less(b, 0)), floor_divide(a, b), ceil_divide(a, b))


def scaled(size: Dim, factor: float) -> Dim:
    """The floor of their product in float32."""
    numerator, denominator = float(factor).as_integer_ratio()
    if max(map(abs, bounds(size * numerator))) <= 2**24:
        return floor_divide(size * numerator, denominator)
    low, high = sorted(_scaled(each, factor) for each in bounds(size))
    return _symbol("scaled", (size, float(factor)), low, high)


def _floor(a: int, b: int) -> int:
    return b and a // b


def _scaled(size: int, factor: float) -> int:
    return math.floor(np.float32(size) * np.float32(factor))


RELATED = ("floor_divide", "maximum", "minimum", "where")
OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "equal": lambda a, b: int(a == b),
    "floor_divide": _floor,
    "less": lambda a, b: int(a < b),
    "maximum": max,
    "minimum": min,
    "multiply": operator.mul,
    "scaled": _scaled,
    "where": lambda condition, chosen, other: chosen if condition else other,
}
_ON_SIZES: Mapping[Callable[[Any, Any], Any], Callable[[Dim, Dim], Any]] = {
    operator.add: _sum,
    operator.floordiv: floor_divide,
    operator.le: lambda a, b: not _is_below(b, a),
    operator.lt: _is_below,
    operator.mod: lambda a, b: a - floor_divide(a, b) * b,
    operator.mul: _product,
    operator.sub: lambda a, b: _sum(a, -b),
    operator.truediv: lambda a, b: int(a) / int(b),
}
