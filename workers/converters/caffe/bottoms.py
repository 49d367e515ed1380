"""The axes and sizes of a layer's bottoms, and the refusal of those that do not fit it."""

import math
from collections.abc import Sequence
from typing import Any

from opforge.errors import InputError
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import Dims

MAX_MADE_SIZE = 2**25


def misshapen(problem: str) -> InputError:
    return InputError("bad_shape", f"{problem}; check the input shapes and the layer in the prototxt")


def axis_of(x: Value, axis: int) -> int:
    if not -x.rank <= axis < x.rank:
        raise misshapen(f"its bottom {list(x.dims)} has no axis {axis}")
    return axis % x.rank


def sizes_of(x: Value, start: int, end: int | None = None) -> list[int]:
    """Sizes that the mapping cannot do without."""
    return [x.dim(axis) for axis in range(x.rank)[start:end]]


def check_images(x: Value) -> None:
    if x.rank != 4:
        raise misshapen(f"its bottom {list(x.dims)} is no batch of images, which has four axes")


def check_made_size(shape: Sequence[int]) -> None:
    """For a constant that a few numbers in the prototxt would have us allocate."""
    if math.prod(shape) > MAX_MADE_SIZE:
        problem = f"it needs a table of {list(shape)}, over {MAX_MADE_SIZE} numbers; use smaller shapes"
        raise InputError("tensor_too_large", problem)


def same_shape(first: Dims, second: Dims) -> bool:
    """As far as the dynamic dimensions let us tell."""
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))


def along(g: GraphBuilder, operand: Any, x: Value, axis: int) -> Value:
    """A Value or an array, shaped to broadcast over `x` from `axis` on."""
    value = operand if isinstance(operand, Value) else g.constant(operand)
    missing = x.rank - axis - value.rank
    return g.Unsqueeze(value, list(range(-missing, 0))) if missing and value.rank else value
