"""Calls that send each row of a tensor to the row of the result that a list of ids names."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tvm import te, tirx

from ops.library.computes import choose
from workers.tvm_code.huawei.dsl.calls import CALLS, call
from workers.tvm_code.huawei.dsl.precision import (
    Scalar,
    apply,
    constant,
    dtype_of,
    dtypes_for,
    is_float,
    rounded,
    shape_of,
    unrounded,
)
from workers.tvm_code.huawei.dsl.reductions import Reducer, product

Ids: TypeAlias = Sequence[int] | te.Tensor


def _table(numbers: Sequence[int]) -> te.Tensor:
    def element(position: tirx.Expr) -> tirx.Expr:
        return choose(position, range(len(numbers)), lambda each: constant(numbers[each], "int32"))

    return te.compute([len(numbers)], element)


def _as_tensor(ids: Ids, rows: int, segments: int) -> te.Tensor:
    shape = shape_of(ids) if isinstance(ids, te.Tensor) else [len(ids)]
    if shape != [rows]:
        raise ValueError(f"the ids have the shape {shape}; give one for each of the {rows} rows")
    if isinstance(ids, te.Tensor):
        return ids
    if max(ids) >= segments:
        raise ValueError(f"an id is {max(ids)}; the result has {segments} rows, so each must be below that")
    return _table(ids)


def _segment(reducer: Reducer, tensor: te.Tensor, ids: Ids, segments: int, empty: Scalar, mean: bool) -> te.Tensor:
    (rows, *rest), source = shape_of(tensor), unrounded(tensor).tensor
    dtype, working = dtypes_for(tensor, empty)
    owner = _as_tensor(ids, rows, segments)

    def over_rows(combine: Reducer, segment: tirx.Expr, term: Callable[[tirx.Expr], tirx.Expr]) -> tirx.Expr:
        row = te.reduce_axis((0, rows), "row")
        identity = combine(term(row), axis=row).combiner.identity_element[0]
        return combine(tirx.Select(owner(row) == segment, term(row), identity), axis=row)

    counts = te.compute([segments], lambda s: over_rows(te.sum, s, lambda row: constant(1, "int32")))
    totals = te.compute(
        [segments, *rest], lambda s, *index: over_rows(reducer, s, lambda row: source(row, *index).astype(working))
    )

    def element(segment: tirx.Expr, *index: tirx.Expr) -> tirx.Expr:
        total, count = totals(segment, *index), te.max(counts(segment), 1).astype(working)
        if mean:
            total = total / count if is_float(working) else total // count
        return tirx.Select(counts(segment) > 0, total, constant(empty, working))

    return rounded(te.compute([segments, *rest], element), dtype)


def _unsorted_segment(reducer: Reducer, mean: bool = False) -> Callable[..., te.Tensor]:
    def unsorted_segment(tensor: te.Tensor, segment_ids: Ids, num_segments: int, init_value: Scalar = 0) -> te.Tensor:
        # Huawei's product ignores `init_value` when the ids are a tensor.
        empty = 1 if reducer is product and isinstance(segment_ids, te.Tensor) else init_value
        return _segment(reducer, tensor, segment_ids, num_segments, empty, mean)

    return unsorted_segment


def _inplace(formula: Callable[..., tirx.Expr]) -> Callable[..., te.Tensor]:
    def inplace(lhs: te.Tensor, inplace_ids: Sequence[int], rhs: te.Tensor) -> te.Tensor:
        return apply(formula, lhs, _segment(te.sum, rhs, inplace_ids, shape_of(lhs)[0], 0, mean=False))

    return inplace


CALLS.update(
    unsorted_segment_sum=_unsorted_segment(te.sum),
    unsorted_segment_mean=_unsorted_segment(te.sum, mean=True),
    unsorted_segment_prod=_unsorted_segment(product),
    unsorted_segment_min=_unsorted_segment(te.min),
    unsorted_segment_max=_unsorted_segment(te.max),
    inplace_add=_inplace(operator.add),
    inplace_sub=_inplace(operator.sub),
)


@call()
def inplace_update(lhs: te.Tensor, inplace_ids: Sequence[int], rhs: te.Tensor) -> te.Tensor:
    (rows, *rest), (updates, *rest_of_update) = shape_of(lhs), shape_of(rhs)
    if rest != rest_of_update:
        raise ValueError(f"the rows of lhs have the shape {rest} and those of rhs {rest_of_update}; they must be equal")
    _as_tensor(inplace_ids, updates, rows)
    last = {row: update for update, row in enumerate(inplace_ids)}
    origin = _table([last.get(row, -1) for row in range(rows)])

    def element(row: tirx.Expr, *index: tirx.Expr) -> tirx.Expr:
        update = rhs(te.max(origin(row), 0), *index).astype(dtype_of(lhs))
        return tirx.Select(origin(row) < 0, lhs(row, *index), update)

    return te.compute([rows, *rest], element)
