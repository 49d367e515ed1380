"""Reductions over axes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import te, tirx

from workers.tvm_code.huawei.dsl.calls import CALLS, call
from workers.tvm_code.huawei.dsl.precision import apply, dtypes_for, rounded, shape_of, unrounded
from workers.tvm_code.huawei.util import axis_list

Axes = int | Iterable[int]
Reducer = Callable[..., tirx.Expr]

product = te.comm_reducer(lambda x, y: x * y, lambda dtype: tirx.const(1, dtype), name="prod")


def _reduce(reducer: Reducer, tensor: te.Tensor, axis: Axes, keepdims: bool) -> te.Tensor:
    shape, source = shape_of(tensor), unrounded(tensor).tensor
    dtype, working = dtypes_for(tensor)
    inner = {each: te.reduce_axis((0, shape[each]), f"k{each}") for each in axis_list(len(shape), axis)}
    if not inner:
        return apply(lambda x: x, tensor)
    kept = [each for each in range(len(shape)) if keepdims or each not in inner]

    def element(*index: tirx.Expr) -> tirx.Expr:
        places = dict(zip(kept, index, strict=False)) | inner
        return reducer(source(*(places[each] for each in range(len(shape)))).astype(working), axis=list(inner.values()))

    # Ascend has no tensor of rank 0.
    return rounded(te.compute([1 if each in inner else shape[each] for each in kept] or [1], element), dtype)


def _reduction(reducer: Reducer) -> Callable[..., te.Tensor]:
    def reduction(
        raw_tensor: te.Tensor, axis: Axes, keepdims: bool = False, priority_flag: Any = None, impl_mode: Any = None
    ) -> te.Tensor:
        return _reduce(reducer, raw_tensor, axis, keepdims)

    return reduction


CALLS.update(
    sum=_reduction(te.sum),
    reduce_sum=_reduction(te.sum),
    reduce_min=_reduction(te.min),
    reduce_max=_reduction(te.max),
    reduce_prod=_reduction(product),
)


@call()
def tuple_sum(input_tensor_list: Sequence[te.Tensor], axis: Axes, keepdims: bool = False) -> list[te.Tensor]:
    return [_reduce(te.sum, each, axis, keepdims) for each in input_tensor_list]
