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

from opforge.dtypes import DType
from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import Dim, SymbolicDim, equal, minimum, most, total

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Lowering


@dataclass(frozen=True, eq=False)
class Bounded:
    """The first `sizes` of each axis of a tensor that has room for the most that they can be."""

    padded: Tensor
    sizes: tuple[Dim, ...]
    value = None

    @property
    def dtype(self) -> DType:
        return self.padded.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(None if isinstance(size, SymbolicDim) else size for size in self.sizes)


Value = Tensor | Bounded


def padded(x: Value) -> Tensor:
    return x.padded if isinstance(x, Bounded) else x


def sizes_of(x: Value) -> tuple[Dim, ...]:
    return x.sizes if isinstance(x, Bounded) else x.shape


def room_for(sizes: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(most, sizes))


def is_static(sizes: Iterable[Dim]) -> bool:
    return not any(isinstance(size, SymbolicDim) for size in sizes)


def bounded(g: Lowering, x: Tensor, sizes: Iterable[Dim]) -> Value:
    sizes = tuple(sizes)
    x = fitted(g, x, room_for(sizes))
    return x if is_static(sizes) else Bounded(x, sizes)


def fitted(g: Lowering, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or padded at the end of each axis."""
    if any(have > wanted for have, wanted in zip(x.shape, shape, strict=True)):
        x = g.Slice(x, [0] * len(shape), list(shape))
    if x.shape != tuple(shape):
        x = g.Pad(x, [0] * len(shape) + [wanted - have for have, wanted in zip(x.shape, shape, strict=True)])
    return x


def with_shape(g: Lowering, x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else g.Reshape(x, np.array(shape, "int64"), allowzero=1)


def counting(size: Dim, later_axes: int = 0) -> np.ndarray:
    """0, 1, 2 and so on, along an axis with room for this size."""
    return np.arange(most(size)).reshape(most(size), *[1] * later_axes)


def guarded(g: Lowering, x: Tensor, *conditions: Dim) -> Tensor:
    """The same tensor, but that reading it fails the run unless the conditions hold."""
    operands: list[Dim] = [1, *conditions]
    holds = reduce(minimum, operands)
    if isinstance(holds, SymbolicDim):
        return g.Gather(g.Unsqueeze(x, [0]), 1 - holds)
    if not holds:
        raise InputError("bad_shape", "the sizes do not fit each other, whatever the data; check the model's shapes")
    return x


def conformed(g: Lowering, x: Value, sizes: Sequence[Dim]) -> Tensor:
    """With room for these sizes, which the run fails unless it has."""
    matches = (equal(own, wanted) for own, wanted in zip(sizes_of(x), sizes, strict=True))
    return guarded(g, fitted(g, padded(x), room_for(sizes)), *matches)


def agreed(sizes: Iterable[Dim]) -> Dim:
    """Of sizes that must be equal, the one that tells the most."""
    return min(sizes, key=lambda size: (isinstance(size, SymbolicDim), most(size)))


def masked(g: Lowering, x: Value, fill: Any, axes: Iterable[int] | None = None) -> Tensor:
    """With `fill` as the padding of these axes, or of all."""
    tensor, sizes = padded(x), sizes_of(x)
    for axis in range(len(sizes)) if axes is None else axes:
        if isinstance(sizes[axis], SymbolicDim):
            is_real = g.Less(counting(sizes[axis], len(sizes) - 1 - axis), sizes[axis])
            tensor = g.Where(is_real, tensor, np.asarray(fill, x.dtype))
    return tensor


def extremes(dtype: str) -> tuple[Any, Any]:
    if dtype == "bool":
        return False, True
    return (-math.inf, math.inf) if DType(dtype).is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def window(g: Lowering, x: Tensor, axis: int, start: Dim, step: Dim, size: Dim) -> Tensor:
    """The elements at `start + n * step`, with room for `size`. Those outside the axis are padding."""
    shape = (*x.shape[:axis], most(size), *x.shape[axis + 1 :])
    if (start, step) == (0, 1) or not x.shape[axis]:
        return fitted(g, x, shape)
    positions = g.Add(g.Mul(counting(size), step), start)
    return g.Gather(x, g.Clip(positions, 0, x.shape[axis] - 1), axis=axis)


def reshaped(g: Lowering, x: Value, sizes: Sequence[Dim]) -> Value:
    """The same elements in the same order, which is another order of the padded ones."""
    own, room = sizes_of(x), room_for(sizes)
    source = padded(x)
    if not source.size or not math.prod(room):
        return bounded(g, g.constant(np.zeros(room, x.dtype)), sizes)
    if source.size == math.prod(room) and _pads_alike(own, sizes):
        return bounded(g, with_shape(g, source, room), sizes)
    number = g.constant(0)
    for size in sizes:
        number = g.Add(g.Mul(g.Unsqueeze(number, [-1]), size), counting(size))
    address, stride = g.constant(0), 1
    for size in reversed(own):
        address = g.Add(address, g.Mul(g.Mod(number, size), stride))
        number, stride = g.Div(number, size), stride * most(size)
    return bounded(g, g.Gather(with_shape(g, source, [source.size]), address), sizes)


def _pads_alike(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Whether, but for the axes that they share at either end, both have all their padding after their elements."""
    left, right = ([size for size in each if size != 1] for each in (a, b))
    for end in (0, -1):
        while left and right and left[end] == right[end]:
            del left[end], right[end]
    return is_static(left[1:]) and is_static(right[1:])


def dense(g: Lowering, x: Bounded) -> Tensor:
    """A tensor of the largest shape, with the real elements at its start."""
    flat = padded(reshaped(g, x, [total(x.sizes)]))
    return with_shape(g, flat, x.padded.shape)
