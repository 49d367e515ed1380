"""Calls that move elements and compute nothing."""

import itertools
from collections.abc import Sequence

from tvm import te, tirx, topi

from workers.tvm_code.huawei.dsl.calls import call
from workers.tvm_code.huawei.dsl.precision import (
    Scalar,
    cast,
    constant,
    dtype_of,
    dtypes_for,
    number,
    rounded,
    shape_of,
    unrounded,
)
from workers.tvm_code.huawei.util import axis_check, shape_to_list


@call()
def broadcast(var: te.Tensor | Scalar, shape: Sequence[int], output_dtype: str | None = None) -> te.Tensor:
    """As Huawei's does, this ignores `output_dtype` for a tensor."""
    shape = shape_to_list(shape)
    if not isinstance(var, te.Tensor):
        default = "float16" if isinstance(number(var), float) else "int32"
        value = constant(var, output_dtype or (dtype_of(var) if isinstance(var, tirx.Expr) else default))
        return te.compute(shape, lambda *index: value)
    own, behind = shape_of(var), unrounded(var)
    if own == shape:
        return var
    if len(own) > len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(own[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"the shape {own} does not broadcast to {shape}; each size must be equal or 1")
    return rounded(topi.broadcast_to(behind.tensor, shape), behind.dtype)


@call()
def concat(raw_tensors: Sequence[te.Tensor], axis: int) -> te.Tensor:
    if not raw_tensors:
        raise ValueError("concat was given no tensors; give at least one")
    shapes = [shape_of(each) for each in raw_tensors]
    axis = axis_check(len(shapes[0]), axis)
    if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the shapes {shapes} do not join; they may differ only along axis {axis}")
    parts = [unrounded(each) for each in raw_tensors]
    if len({(dtype_of(each.tensor), each.dtype) for each in parts}) == 1:
        dtype, working = parts[0].dtype, dtype_of(parts[0].tensor)
    else:
        dtype, working = dtypes_for(*raw_tensors)
    return rounded(topi.concatenate([cast(each.tensor, working) for each in parts], axis), dtype)


@call()
def split(data: te.Tensor, split_dim: int, size_splits: Sequence[int]) -> tuple[list[list[int]], list[te.Tensor]]:
    """The parts' shapes, and the parts."""
    shape, behind = shape_of(data), unrounded(data)
    axis = axis_check(len(shape), split_dim)
    if sum(size_splits) != shape[axis] or min(size_splits) < 1:
        raise ValueError(f"size_splits is {list(size_splits)}; give positive sizes that add up to {shape[axis]}")

    def part(start: int, size: int) -> te.Tensor:
        def element(*index: tirx.Expr) -> tirx.Expr:
            return behind.tensor(*index[:axis], index[axis] + start, *index[axis + 1 :])

        return rounded(te.compute([*shape[:axis], size, *shape[axis + 1 :]], element), behind.dtype)

    parts = list(map(part, itertools.accumulate(size_splits, initial=0), size_splits))
    return [shape_of(each) for each in parts], parts
