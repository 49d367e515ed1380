"""`topi.cce.util`: checks of an operator's arguments, and arithmetic on shapes."""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import tirx

__all__ = [
    "SHAPE_SIZE_LIMIT",
    "axis_check",
    "check_dtype_rule",
    "check_input_type",
    "check_kernel_name",
    "check_reduce_shape_rule",
    "check_shape_rule",
    "check_shape_size",
    "check_tensor_shape_size",
    "get_shape_size",
    "is_scalar",
    "produce_shapes",
    "refine_axis",
    "scalar2tensor_one",
    "shape_refine",
    "shape_to_list",
    "simplify_axis_shape",
]

# Huawei's limits. They raise RuntimeError, as there, since a file may catch it.
SHAPE_SIZE_LIMIT = 2**31
MAX_RANK = 8
MAX_EXTENT = 200_000_000
MAX_NAME_LENGTH = 200

Shape = Sequence[int]


def check_input_type(*types: type | tuple[type, ...]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that checks the arguments that are given against a type for each parameter."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs)
            for name, wanted in zip(signature.parameters, types, strict=False):
                if name in given.arguments:
                    given.arguments[name] = _as_type(name, given.arguments[name], wanted)
            return function(*given.args, **given.kwargs)

        return checked

    return decorate


def _as_type(name: str, value: Any, wanted: type | tuple[type, ...]) -> Any:
    if isinstance(value, wanted):
        return value
    # JSON cannot tell a list from a tuple, and some of its writers turn 1.0 into 1.
    choices = wanted if isinstance(wanted, tuple) else (wanted,)
    if type(value) is tuple and list in choices:
        return list(value)
    if type(value) is int and float in choices:
        return float(value)
    raise RuntimeError(f"{name} is {value!r}; it must be of type {' or '.join(each.__name__ for each in choices)}")


def check_kernel_name(kernel_name: str) -> None:
    if len(kernel_name) > MAX_NAME_LENGTH or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", kernel_name):
        raise RuntimeError(f"kernel_name is {kernel_name!r}; give a C identifier of up to {MAX_NAME_LENGTH} characters")


def check_dtype_rule(dtype: str, check_list: Sequence[str]) -> None:
    if str(dtype).lower() not in check_list:
        raise RuntimeError(f"the dtype is {dtype}; it must be one of {', '.join(check_list)}")


def check_shape_rule(
    shape: Shape, min_dim: int | None = None, max_dim: int | None = None, max_shape_num: int | None = None
) -> None:
    least, most = 1 if min_dim is None else min_dim, MAX_RANK if max_dim is None else max_dim
    largest = max_shape_num or MAX_EXTENT
    if not isinstance(shape, list | tuple):
        raise RuntimeError(f"the shape is {shape!r}; give a list of sizes")
    if not least <= len(shape) <= most:
        raise RuntimeError(f"the shape {list(shape)} has {len(shape)} dimensions; it must have {least} to {most}")
    if not all(type(size) is int and 0 < size <= largest for size in shape):
        raise RuntimeError(f"the shape is {list(shape)}; each size must be an integer from 1 to {largest}")


def check_shape_size(shape: Shape, limit: int = SHAPE_SIZE_LIMIT) -> int:
    size = math.prod(shape)
    if size > limit:
        raise RuntimeError(f"the shape {list(shape)} has {size} elements; this operator takes up to {limit}")
    return size


check_tensor_shape_size = get_shape_size = check_shape_size


def check_reduce_shape_rule(shape: Shape) -> None:
    check_shape_size(shape, MAX_EXTENT)


def shape_to_list(shape: Iterable[Any]) -> list[int]:
    sizes = [size.value if isinstance(size, tirx.IntImm) else size for size in shape]
    if not all(isinstance(size, int) for size in sizes):
        raise TypeError(f"the shape is {sizes}; an operator file takes only fixed, integer sizes")
    return sizes


def is_scalar(shape: Shape) -> bool:
    return list(shape) == [1]


def scalar2tensor_one(shape: Shape) -> Shape:
    return shape or [1]


def axis_check(shape_len: int, axis: Any) -> Any:
    """An axis counted from the front, or for several, a sorted list of the distinct ones."""
    if isinstance(axis, Iterable) and not isinstance(axis, str):
        return sorted({axis_check(shape_len, each) for each in axis})
    if type(axis) is not int or not -shape_len <= axis < shape_len:
        raise RuntimeError(f"the axis is {axis!r}; it must be an integer from {-shape_len} to {shape_len - 1}")
    return axis % shape_len


def axis_list(rank: int, axis: int | Iterable[int]) -> list[int]:
    return axis_check(rank, axis if isinstance(axis, Iterable) else [axis])


def refine_axis(axis: int | Iterable[int], shape: Shape) -> list[int]:
    """The axes whose size is not 1."""
    return [each for each in axis_list(len(shape), axis) if shape[each] > 1]


def shape_refine(shape: Shape, reduce_axis: int | Sequence[int] | None = None) -> Any:
    """The shape without its sizes of 1, and if axes are given, also where they are in it."""
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    refined = [shape[axis] for axis in kept] or [1]
    if reduce_axis is None:
        return refined
    axes = axis_list(len(shape), reduce_axis)
    if not set(axes) <= set(kept):  # A reduced axis would be lost.
        return shape, [reduce_axis] if isinstance(reduce_axis, int) else reduce_axis
    return refined, [kept.index(axis) for axis in axes]


def simplify_axis_shape(shape: Shape, axis: Iterable[int]) -> tuple[list[int], list[int]]:
    """The shape with each run of reduced axes merged, and each run of the others, and the reduced axes in it."""
    axes = axis_list(len(shape), axis)
    if not axes:
        return [1, math.prod(shape)], [0]
    runs = [(reduced, list(run)) for reduced, run in itertools.groupby(range(len(shape)), axes.__contains__)]
    merged = [math.prod(shape[each] for each in run) for _, run in runs]
    return merged, [position for position, (reduced, _) in enumerate(runs) if reduced]


def produce_shapes(shape1: Shape, shape2: Shape) -> tuple[list[int], list[int], list[int]]:
    """Both shapes at one rank, and the shape that they broadcast to."""
    rank = max(len(shape1), len(shape2))
    first, second = ([1] * (rank - len(shape)) + list(shape) for shape in (shape1, shape2))
    if any(a != b and 1 not in (a, b) for a, b in zip(first, second, strict=True)):
        raise RuntimeError(f"the shapes {list(shape1)} and {list(shape2)} do not broadcast; sizes must be equal or 1")
    return first, second, list(map(max, first, second))
