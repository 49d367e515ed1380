"""The bounded tensor, and the few things to do with one that every rule is made of.

Padding may hold any value. Whatever could see it, such as a sum or an index, masks it first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import Formula, Size, equal, minimum, most, total

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Walk


@dataclass(frozen=True, eq=False)
class Bounded:
    """The first `sizes` of each axis of a tensor that has room for the most that they can be."""

    padded: Tensor
    sizes: tuple[Size, ...]
    value = None

    @property
    def dtype(self) -> str:
        return self.padded.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(None if isinstance(size, Formula) else size for size in self.sizes)


Value = Tensor | Bounded


def padded(x: Value) -> Tensor:
    return x.padded if isinstance(x, Bounded) else x


def sizes_of(x: Value) -> tuple[Size, ...]:
    return x.sizes if isinstance(x, Bounded) else x.shape


def room_for(sizes: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(most, sizes))


def is_static(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, Formula) for size in sizes)


def bounded(walk: Walk, x: Tensor, sizes: Iterable[Size]) -> Value:
    sizes = tuple(sizes)
    x = fitted(walk, x, room_for(sizes))
    return x if is_static(sizes) else Bounded(x, sizes)


def fitted(walk: Walk, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or padded at the end of each axis."""
    if any(have > wanted for have, wanted in zip(x.shape, shape, strict=True)):
        x = walk.op("Slice", x, [0] * len(shape), list(shape))
    if x.shape != tuple(shape):
        x = walk.op("Pad", x, [0] * len(shape) + [wanted - have for have, wanted in zip(x.shape, shape, strict=True)])
    return x


def with_shape(walk: Walk, x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else walk.op("Reshape", x, np.array(shape, "int64"), allowzero=1)


def counting(size: Size, later_axes: int = 0) -> np.ndarray:
    """0, 1, 2 and so on, along an axis with room for this size."""
    return np.arange(most(size)).reshape(most(size), *[1] * later_axes)


def guarded(walk: Walk, x: Tensor, *conditions: Size) -> Tensor:
    """The same tensor, but that reading it fails the run unless the conditions hold."""
    operands: list[Size] = [1, *conditions]
    holds = reduce(minimum, operands)
    if isinstance(holds, Formula):
        return walk.op("Gather", walk.op("Unsqueeze", x, [0]), 1 - holds)
    if not holds:
        raise InputError("bad_shape", "the sizes do not fit each other, whatever the data; check the model's shapes")
    return x


def conformed(walk: Walk, x: Value, sizes: Sequence[Size]) -> Tensor:
    """With room for these sizes, which the run fails unless it has."""
    matches = (equal(own, wanted) for own, wanted in zip(sizes_of(x), sizes, strict=True))
    return guarded(walk, fitted(walk, padded(x), room_for(sizes)), *matches)


def agreed(sizes: Iterable[Size]) -> Size:
    """Of sizes that must be equal, the one that tells the most."""
    return min(sizes, key=lambda size: (isinstance(size, Formula), most(size)))


def masked(walk: Walk, x: Value, fill: Any, axes: Iterable[int] | None = None) -> Tensor:
    """With `fill` as the padding of these axes, or of all."""
    tensor, sizes = padded(x), sizes_of(x)
    for axis in range(len(sizes)) if axes is None else axes:
        if isinstance(sizes[axis], Formula):
            is_real = walk.op("Less", counting(sizes[axis], len(sizes) - 1 - axis), sizes[axis])
            tensor = walk.op("Where", is_real, tensor, np.asarray(fill, x.dtype))
    return tensor


def extremes(dtype: str) -> tuple[Any, Any]:
    if dtype == "bool":
        return False, True
    return (-math.inf, math.inf) if dtype.startswith("float") else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def window(walk: Walk, x: Tensor, axis: int, start: Size, step: Size, size: Size) -> Tensor:
    """The elements at `start + n * step`, with room for `size`. Those outside the axis are padding."""
    shape = (*x.shape[:axis], most(size), *x.shape[axis + 1 :])
    if (start, step) == (0, 1) or not x.shape[axis]:
        return fitted(walk, x, shape)
    positions = walk.op("Add", walk.op("Mul", counting(size), step), start)
    return walk.op("Gather", x, walk.op("Clip", positions, 0, x.shape[axis] - 1), axis=axis)


def reshaped(walk: Walk, x: Value, sizes: Sequence[Size]) -> Value:
    """The same elements in the same order, which is another order of the padded ones."""
    own, room = sizes_of(x), room_for(sizes)
    source = padded(x)
    if not source.size or not math.prod(room):
        return bounded(walk, walk.constant(np.zeros(room, x.dtype)), sizes)
    if source.size == math.prod(room) and _pads_alike(own, sizes):
        return bounded(walk, with_shape(walk, source, room), sizes)
    number = walk.constant(0)
    for size in sizes:
        number = walk.op("Add", walk.op("Mul", walk.op("Unsqueeze", number, [-1]), size), counting(size))
    address, stride = walk.constant(0), 1
    for size in reversed(own):
        address = walk.op("Add", address, walk.op("Mul", walk.op("Mod", number, size), stride))
        number, stride = walk.op("Div", number, size), stride * most(size)
    return bounded(walk, walk.op("Gather", with_shape(walk, source, [source.size]), address), sizes)


def _pads_alike(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether, but for the axes that they share at either end, both have all their padding after their elements."""
    left, right = ([size for size in each if size != 1] for each in (a, b))
    for end in (0, -1):
        while left and right and left[end] == right[end]:
            del left[end], right[end]
    return is_static(left[1:]) and is_static(right[1:])


def dense(walk: Walk, x: Bounded) -> Tensor:
    """A tensor of the largest shape, with the real elements at its start."""
    flat = padded(reshaped(walk, x, [total(x.sizes)]))
    return with_shape(walk, flat, x.padded.shape)
