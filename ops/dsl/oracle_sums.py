"""The oracle's reductions. Floats are combined in float64, and their error bound allows for any order of the terms."""

import math

import numpy as np

from ops.dsl.error_bounds import Estimate, rounded, unknown_where
from ops.dsl.traced import Compute, points

# No kernel adds more float32 terms than these in a row, before it moves on to a second total.
LONGEST_RUN, LONGEST_RUN_OF_PRODUCTS = 256, 1024


def contract(left: Estimate, right: Estimate, shape: tuple[int, ...], rank: int) -> list[np.ndarray]:
    """The sums of the products over the axes from `rank` on; for floats also those of their sizes and their slacks."""
    if left.values.dtype.kind != "f":
        return [_product(left.values, right.values, shape, rank), *_carried(left, right, shape, rank)]
    sizes = _product(np.abs(left.wide), np.abs(right.wide), shape, rank)
    return [_product(left.wide, right.wide, shape, rank), *_carried(left, right, shape, rank), sizes]


def _carried(left: Estimate, right: Estimate, shape: tuple[int, ...], rank: int) -> list[np.ndarray]:
    total = np.zeros(())
    if not left.is_exact:
        total = total + _product(left.error_bound, np.abs(right.wide) + right.error_bound, shape, rank)
    if not right.is_exact:
        total = total + _product(np.abs(left.wide), right.error_bound, shape, rank)
    return [np.nan_to_num(total, nan=np.inf, posinf=np.inf)]


def _product(left: np.ndarray, right: np.ndarray, shape: tuple[int, ...], rank: int) -> np.ndarray:
    left, right = (each.reshape((1,) * (len(shape) - each.ndim) + each.shape) for each in (left, right))
    rows = [axis for axis in range(rank) if right.shape[axis] == 1]
    columns = [axis for axis in range(rank) if left.shape[axis] == 1 and axis not in rows]
    batch, depth = [axis for axis in range(rank) if axis not in rows + columns], list(range(rank, len(shape)))

    def matrices(x: np.ndarray, *groups: list[int]) -> np.ndarray:
        kept = [axis for group in groups for axis in group]
        spread = np.broadcast_to(x, [size if axis in kept else 1 for axis, size in enumerate(shape)])
        ordered = spread.transpose([*kept, *(axis for axis in range(len(shape)) if axis not in kept)])
        return np.ascontiguousarray(ordered).reshape([math.prod(shape[axis] for axis in group) for group in groups])

    found, order = matrices(left, batch, rows, depth) @ matrices(right, batch, depth, columns), batch + rows + columns
    return found.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


class Total:
    """One block of a reduction's result, taken in parts."""

    def __init__(self, operation: Compute, is_product: bool) -> None:
        self.combine, self.dtype = str(operation.combine), np.dtype(operation.output.dtype)
        self.terms = points(operation.reduced)
        self.run = LONGEST_RUN_OF_PRODUCTS if is_product or operation.body.op == "multiply" else LONGEST_RUN
        self.parts: list[np.ndarray] = []

    def take(self, terms: Estimate, shape: tuple[int, ...], rank: int) -> None:
        def reduced(how: str, x: np.ndarray) -> np.ndarray:
            axes = tuple(range(rank, len(shape)))
            return np.asarray(getattr(np, how).reduce(np.broadcast_to(x, shape), axes, x.dtype))

        if self.dtype.kind != "f" or self.combine in ("maximum", "minimum"):
            error_bound = terms.error_bound if terms.is_exact else reduced("maximum", terms.error_bound)
            found = [reduced(self.combine, terms.values), error_bound]
        elif self.combine == "add":
            carried = terms.error_bound if terms.is_exact else reduced("add", terms.error_bound)
            found = [reduced("add", wide := terms.wide), carried, reduced("add", np.abs(wide))]
        else:
            largest = np.abs(terms.wide) + terms.error_bound
            found = [reduced("multiply", each) for each in (terms.wide, largest, np.maximum(largest, 1))]
        self.take_sums(*found)

    def take_sums(self, *found: np.ndarray) -> None:
        """The values, their error bound, and a float sum's sizes or two bounds on a float product's size."""
        is_arithmetic = self.dtype.kind == "f" and self.combine in ("add", "multiply")
        ways = [self.combine, *[self.combine if is_arithmetic else "maximum"] * 2]
        joined = (getattr(np, how)(old, new) for how, old, new in zip(ways, self.parts, found, strict=False))
        self.parts = list(joined) or list(found)

    def result(self) -> Estimate:
        exact, carried, *rest = self.parts
        values = np.asarray(exact).astype(self.dtype)
        if self.dtype.kind != "f":
            return Estimate(values, unknown_where(carried > 0))
        if not rest:
            # Either zero may be the extreme.
            return Estimate(values, carried + (values == 0) * float(np.finfo(self.dtype).smallest_subnormal))
        working = np.finfo(np.result_type(self.dtype, "float32"))
        eps, least, most = float(working.eps), float(working.smallest_subnormal), float(working.max)
        if self.combine == "add":
            roundings = self.terms if self.dtype == "float64" else min(self.terms, self.run) + self.terms / 1024
            own = (roundings / 2 + 4) * eps * rest[0] + self.terms * least
            spread = carried + np.where(np.isfinite(rest[0]), np.where(rest[0] < most, own, np.inf), 0)
        else:
            # In some order, a part of the product may overflow or underflow.
            own = carried * (1 + (self.terms + 2) * eps) - np.abs(exact) + rest[0] * self.terms * least
            spread = np.where(rest[0] < most, own, np.inf)
        error_bound = rounded(values, spread, 1)
        may_be_finite = np.isinf(values) & (np.abs(exact) * 0.99 - spread < np.finfo(self.dtype).max)
        return Estimate(values, np.where(may_be_finite, np.inf, error_bound))
