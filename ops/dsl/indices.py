"""Prove that an index is in range, or have it checked when the op runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.dsl.bounds import conjuncts
from ops.dsl.builder import Builder
from ops.dsl.primitives import Grid, grid_over, values_of
from ops.dsl.refusals import Refusal
from ops.dsl.sizes import as_size
from ops.dsl.traced import constant, in_order, points
from ops.ir.dimensions import Dim, is_static, less
from ops.ir.expressions import Expr, expr, subexpressions
from ops.library import computes

# What intervals cannot prove is tried at every point, if there are no more than this.
MAX_POINTS_TRIED = 2**21
VALUES_A_STEP = 3000


@dataclass(frozen=True)
class Reach:
    """With the indices at which each end is reached, if every point was tried. No point at all gives 0 to -1."""

    low: int
    high: int
    at_low: str | None = None
    at_high: str | None = None


def tried(b: Builder, value: Expr, grid: Grid) -> np.ndarray:
    b.spend(sum(1 + points(node.axes) / VALUES_A_STEP for node in subexpressions(value)))
    return values_of(value, grid)


def reach(b: Builder, value: Expr) -> Reach:
    """As tight as can be found, under the conditions that hold here."""
    axes, guards = value.axes, []
    parts = [(part, holds) for guard in b.guards for part, holds in conjuncts(guard) if part.is_known]
    for part, holds in sorted(parts, key=lambda each: not each[0].axes <= value.axes):
        if not value.has_sizes and part.axes & axes and points(axes | part.axes) <= MAX_POINTS_TRIED:
            axes |= part.axes
            guards.append((part, holds))
    if not value.is_known or points(axes) > MAX_POINTS_TRIED:
        return Reach(*b.bounds().of(value))
    order = in_order(axes)
    grid, allowed = grid_over(order), np.ones([axis.extent for axis in order], bool)
    for part, holds in guards:
        allowed &= tried(b, part, grid) == holds
    if not allowed.any():
        return Reach(0, -1)
    values = np.broadcast_to(tried(b, value, grid), allowed.shape)
    low, high = int(values[allowed].min()), int(values[allowed].max())

    def where(end: int) -> str:
        point = zip(order, np.unravel_index(((values == end) & allowed).argmax(), allowed.shape), strict=True)
        named = ", ".join(f"{axis.name} = {at}" for axis, at in point if axis.name)
        return named and f" at {named}"

    return Reach(low, high, where(low), where(high))


def in_range(b: Builder, index: Expr, extent: Any, dimension: int, wraps: bool = True) -> Expr:
    """An int64 index from 0. If it `wraps`, one that is negative counts from the end."""
    if index.has_sizes or not is_static(extent) or any(guard.has_sizes for guard in b.guards):
        return _in_symbolic_range(b, index, extent, dimension, wraps)

    def fits(low: int, high: int) -> bool:
        return low > high or (low >= 0 and high < extent)

    if fits(*b.bounds(guarded=False).of(index)):
        return index
    low, high = b.bounds().of(index)
    if not fits(low, high) and not index.reads_data:
        found = reach(b, index)
        low, high = found.low, found.high
    if fits(low, high):
        return expr("clamp", "int64", index, data=extent)
    from_end = expr("add", "int64", index, constant(extent))
    if wraps and high < 0 and low >= -extent:
        return in_range(b, from_end, extent, dimension, wraps=False)
    either = expr("where", "int64", expr("less", "bool", index, constant(0)), from_end, index)
    if index.reads_data and extent:
        wanted = either if wraps and low < 0 else index
        if b.guards:
            wanted = expr("where", "int64", b.all_of(b.guards), wanted, constant(0))
        return b.bounded(expr("checked", "int64", wanted, data=extent))
    if wraps and low >= -extent and high < extent and any(node.op == "read" for node in subexpressions(index)):
        return expr("clamp", "int64", either, data=extent)
    raise Refusal(_problem(Reach(low, high) if index.reads_data else found, index, extent, dimension), code="bad_index")


def _in_symbolic_range(b: Builder, index: Expr, extent: Dim, dimension: int, wraps: bool) -> Expr:
    """What is not proved for all sizes is checked in each run."""
    if b.bounds(guarded=False).is_within(index, 0, extent):
        return index
    if b.bounds().is_within(index, 0, extent):
        return expr("clamp", "int64", index, data=extent)
    (low, high), from_end = b.bounds().of(index), expr("add", "int64", index, constant(extent))
    if wraps and high < 0:
        return _in_symbolic_range(b, from_end, extent, dimension, wraps=False)
    if not b.guards and (size := as_size(index)) is not None and low >= 0:
        if not computes.holds(less(size, extent)):
            raise Refusal(f"the index {size} is out of bounds for axis {dimension}, of size {extent}", code="bad_index")
        return index
    if wraps and low < 0 and any(node.op == "read" for node in subexpressions(index)):
        index = expr("where", "int64", expr("less", "bool", index, constant(0)), from_end, index)
    wanted = expr("where", "int64", b.all_of(b.guards), index, constant(0)) if b.guards else index
    return b.bounded(expr("checked", "int64", wanted, data=extent))


def _problem(found: Reach, index: Expr, extent: int, dimension: int) -> str:
    value, point = (found.high, found.at_high) if found.high >= extent else (found.low, found.at_low)
    what = f"axis {dimension}, of size {extent}"
    if not extent:
        return f"this index is out of bounds, as axis {dimension} is empty; test the size first"
    if not index.axes:
        return f"the index {value} is out of bounds for {what}; use {-extent} to {extent - 1}"
    claim = f"may reach {value}, so it is not proved in bounds"
    if point is not None:
        claim = f"reaches {value}{point}, out of bounds"
    fix = f'narrow its range, guard it as in "x[i] if 0 <= i < {extent} else 0", or clamp it with min and max'
    return f"this index {claim} for {what}; {fix}" + (f"; to wrap around, add % {extent}" if value < 0 else "")
