"""How far rounding may put a right result from the oracle's value.

The oracle works in the op's own dtypes, so correctly rounded arithmetic on exact values has no error at all. Error
starts at sums and at functions such as `exp`, and grows as a running error bound. It is infinite where nothing can be
said: at a tie, a pole or the edge of a domain. That of an integer or a bool is 0 or infinite.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import product

import numpy as np

from ops.dsl.primitives import FUNCTIONS, INEXACT
from ops.dsl.traced import COMPARISONS, ROUNDINGS
from ops.ir.expressions import Expr

FUNCTION_ULPS = 8
FLOAT32_TINY = 2.0**-126
NONE = np.zeros(())
# These move a result no further than their operands have moved.
GENTLE = {"add", "subtract", "negative", "abs", "maximum", "minimum", "sin", "cos", "tanh", "sigmoid", "atan", "cast"}


@dataclass(frozen=True)
class Estimate:
    """The `error_bound` broadcasts to the values."""

    values: np.ndarray
    error_bound: np.ndarray = field(default_factory=lambda: NONE)

    def __post_init__(self) -> None:
        if not np.any(self.error_bound):
            object.__setattr__(self, "error_bound", NONE)

    @property
    def is_exact(self) -> bool:
        return self.error_bound is NONE

    @property
    def wide(self) -> np.ndarray:
        return self.values.astype("float64", copy=False)

    def may_be_zero(self) -> np.ndarray:
        """Where its sign is in doubt."""
        return np.asarray((np.abs(self.wide) <= self.error_bound) & (self.error_bound > 0))

    def flushed(self) -> "Estimate":
        """On a CPU that may take a float32 denormal for zero."""
        if self.values.dtype != "float32":
            return self
        size = np.abs(self.wide)
        may_be_denormal = (size - self.error_bound < FLOAT32_TINY) & (size + self.error_bound > 0)
        return Estimate(self.values, self.error_bound + FLOAT32_TINY * may_be_denormal)

    def astype(self, dtype: str) -> "Estimate":
        """Of floats. Rounding keeps their order, so a right result lies between the rounded ends."""
        values = self.values.astype(dtype)
        if self.is_exact:
            return Estimate(values)
        low, high = (distance(values, np.asarray(end).astype(dtype).astype("float64")) for end in self.ends())
        return Estimate(values, np.maximum(low, high) + unknown_where(~(self.error_bound < np.inf)))

    def ends(self) -> list[np.ndarray]:
        return [self.wide] if self.is_exact else [self.wide - self.error_bound, self.wide + self.error_bound]


def unknown_where(doubt: np.ndarray) -> np.ndarray:
    return np.where(doubt, np.inf, 0)


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NaN is at 0 from NaN, and infinitely far from any number."""
    gap = np.abs(a.astype("float64", copy=False) - b)
    if (odd := np.isnan(gap)).any():
        return np.where(odd, unknown_where((a != b) & ~(np.isnan(a) & np.isnan(b))), gap)
    return np.asarray(gap)


def rounded(values: np.ndarray, spread: np.ndarray, ulps: float | np.ndarray) -> np.ndarray:
    """The error bound of floats that may be `spread` off before they are rounded, within this many steps."""
    info, size = np.finfo(values.dtype), np.abs(values, dtype="float64")
    error_bound = spread + ulps * (float(info.eps) * (size + spread) + float(info.smallest_subnormal))
    if (size + error_bound < float(info.max)).all():
        return np.asarray(error_bound)
    # A value that is not finite stays so, unless it is in doubt already. One near the limit may overflow.
    below_overflow = np.where(size + error_bound < float(info.max), error_bound, np.inf)
    return np.where(np.isfinite(size), below_overflow, unknown_where(~(spread < np.inf)))


def error_bound_of(node: Expr, operands: Sequence[Estimate], values: np.ndarray) -> np.ndarray:
    """Of a primitive, a cast or a `where`."""
    is_float = values.dtype.kind == "f"
    own = (1 if values.dtype == "float16" else FUNCTION_ULPS) * (is_float and node.op in INEXACT)
    if all(operand.is_exact for operand in operands):
        return rounded(values, NONE, own) if own else NONE
    if node.op == "where":
        return _of_choice(*operands, is_float=is_float)
    total = reduce(np.add, (operand.error_bound for operand in operands))
    if not is_float:
        return unknown_where(_may_differ(node, operands, total))
    spread = total
    if node.op not in GENTLE:
        spread = np.where(_may_jump(node.op, operands) | (total == np.inf), np.inf, _at_corners(node.op, operands))
    is_rounded = node.op not in ROUNDINGS | {"negative", "abs", "maximum", "minimum", "sign"}
    error_bound = rounded(values, spread, own + 2 * is_rounded * (total > 0))
    return np.where(_may_not_overflow(node, operands, values, spread), np.inf, error_bound)


def _may_not_overflow(node: Expr, operands: Sequence[Estimate], values: np.ndarray, spread: np.ndarray) -> np.ndarray:
    if not (infinite := np.isinf(values)).any():
        return np.zeros((), bool)
    exact = operands[0].wide if node.op == "cast" else FUNCTIONS[node.op](*(operand.wide for operand in operands))
    return np.asarray(infinite & (np.abs(exact) * 0.99 - spread <= float(np.finfo(values.dtype).max)))


def _of_choice(condition: Estimate, chosen: Estimate, other: Estimate, *, is_float: bool) -> np.ndarray:
    error_bound = np.where(condition.values, chosen.error_bound, other.error_bound)
    if condition.is_exact:
        return error_bound
    gap = distance(chosen.values, other.values) if is_float else unknown_where(chosen.values != other.values)
    return np.where(condition.error_bound > 0, gap + chosen.error_bound + other.error_bound, error_bound)


def _may_differ(node: Expr, operands: Sequence[Estimate], total: np.ndarray) -> np.ndarray:
    """Of an integer or a bool."""
    first, last = operands[0], operands[-1]
    if node.op in ("logical_and", "logical_or"):
        decides = [(each.values == (node.op == "logical_or")) & (each.error_bound == 0) for each in operands]
        return np.asarray((total > 0) & ~decides[0] & ~decides[1])
    if first.values.dtype.kind != "f":
        return total > 0
    if node.op in COMPARISONS:
        is_near = np.abs(first.wide - last.wide) <= total
    elif node.op == "cast" and node.dtype == "bool":
        is_near = np.abs(first.wide) <= total
    elif node.op == "cast":
        is_near = np.not_equal(*(np.trunc(end) for end in first.ends())) & np.isfinite(first.values)
    else:
        is_near = np.zeros((), bool)
    return np.asarray((is_near & (total > 0)) | (total == np.inf))


def _at_corners(op: str, operands: Sequence[Estimate]) -> np.ndarray:
    if op == "multiply":
        a, b = operands
        spread = np.abs(a.wide) * b.error_bound + (np.abs(b.wide) + b.error_bound) * a.error_bound
        if np.isfinite(spread).all():
            return np.asarray(spread)
        return np.where(np.isfinite(spread), spread, unknown_where(a.may_be_zero() | b.may_be_zero()))
    centre = FUNCTIONS[op](*(operand.wide for operand in operands))
    corners = product(*(operand.ends() for operand in operands))
    return reduce(np.maximum, (distance(np.asarray(FUNCTIONS[op](*corner)), centre) for corner in corners))


def _may_jump(op: str, operands: Sequence[Estimate]) -> np.ndarray:
    """Where the function may have a pole or a step between the corners."""
    first, last = operands[0], operands[-1]

    if op in ("mod", "fmod", "floor_divide"):
        quotients = [np.floor(a / b) for a, b in product(first.ends(), last.ends())]
        return last.may_be_zero() | (reduce(np.maximum, quotients) > reduce(np.minimum, quotients))
    if op == "tan":
        return np.asarray(np.abs(np.cos(first.wide)) <= first.error_bound)
    if op in ("power", "atan2"):
        # A negative base has only whole powers.
        at_zero = first.may_be_zero() & (last.wide <= last.error_bound)
        return at_zero | (op == "power") & (first.wide < 0) & (last.error_bound > 0)
    return last.may_be_zero() if op == "divide" else np.zeros((), bool)
