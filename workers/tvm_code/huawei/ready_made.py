"""The whole operators of `topi.cce` that the samples call."""

from collections.abc import Sequence

from tvm import te, topi

from workers.tvm_code.huawei import builds, util
from workers.tvm_code.huawei.dsl.precision import elementwise


def tf_round_cce(
    shape: Sequence[int], dtype: str, kernel_name: str = "round", need_build: bool = False, need_print: bool = False
) -> None:
    util.check_dtype_rule(dtype, ("float16", "float32", "int32"))
    data = _input(shape, dtype, kernel_name)
    rounded = elementwise(lambda x: x if dtype.lower() == "int32" else te.nearbyint(x), data)
    _build(data, rounded, need_build, need_print)


def tf_tile_cce(
    shape: Sequence[int],
    dtype: str,
    multiples: Sequence[int],
    kernel_name: str = "tile",
    need_build: bool = False,
    need_print: bool = False,
) -> None:
    if len(multiples) != len(shape) or min(multiples) < 1:
        raise ValueError(f"the multiples are {list(multiples)}; give a positive one for each axis of {list(shape)}")
    data = _input(shape, dtype, kernel_name)
    _build(data, topi.tile(data, list(multiples)), need_build, need_print)


def _input(shape: Sequence[int], dtype: str, kernel_name: str) -> te.Tensor:
    util.check_kernel_name(kernel_name)
    util.check_shape_rule(shape)
    return te.placeholder(shape, dtype.lower(), "data")


def _build(data: te.Tensor, result: te.Tensor, need_build: bool, need_print: bool) -> None:
    config = {"tensor_list": [data, result], "need_build": need_build, "print_ir": need_print}
    builds.cce_build_code(builds.auto_schedule(result), config)
