"""Small pieces that several decompositions are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import Dim, equal
from workers.compiler.lowering.nodes import Lowering
from workers.graph.model import element_type


def like(x: Tensor, number: float) -> np.ndarray:
    """A scalar operand of the tensor's dtype."""
    return np.asarray(number, x.dtype)


def cast(g: Lowering, x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else g.op("Cast", x, to=element_type(dtype))


def reshape(g: Lowering, x: Tensor, *shape: Dim) -> Tensor:
    return x if x.shape == shape else g.op("Reshape", x, list(shape), allowzero=1)


def dims(x: Tensor) -> tuple[int, ...]:
    """In an export a size may be open, and is then None here."""
    if x.shape is None:
        raise InputError("open_shape", 'the rank of its input is unknown; give the model\'s shapes in "inputs"')
    return x.shape


def size(x: Tensor, axis: int) -> int:
    """A size that even an export cannot do without."""
    if dims(x)[axis] is None:
        raise InputError("open_shape", f'dimension {axis} of its input is open; give the model\'s shapes in "inputs"')
    return x.shape[axis]


def extent(g: Lowering, x: Tensor, axis: int) -> Tensor:
    """A size as a scalar, which an export may leave open."""
    return g.op("Gather", g.op("Shape", x), np.int64(axis))


def places(g: Lowering, x: Tensor, axis: int) -> Tensor:
    return g.op("Range", np.int64(0), extent(g, x, axis), np.int64(1))


def plus(g: Lowering, x: Tensor, *others: Tensor | None) -> Tensor:
    """The sum of those that are present."""
    for other in filter(None, others):
        x = g.op("Add", x, other)
    return x


def scaled(g: Lowering, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else g.op("Mul", x, like(x, factor))


def split(g: Lowering, x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    if len(sizes) <= 1:
        return [x] * len(sizes)
    return g.ops("Split", len(sizes), x, list(sizes), axis=axis)


def unstack(g: Lowering, x: Tensor, axis: int = 0) -> list[Tensor]:
    return [g.op("Squeeze", part, [axis]) for part in split(g, x, [1] * size(x, axis), axis)]


def stack(g: Lowering, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return g.op("Concat", *(g.op("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def in_shape(g: Lowering, x: Tensor | None, role: str, *shape: Dim) -> Any:
    """The same tensor. A run fails unless its symbolic sizes are these."""
    if x is not None and (len(x.shape) != len(shape) or not all(map(g.require, map(equal, x.shape, shape)))):
        raise InputError("bad_shape", f'"{role}" has the shape {list(x.shape)}, and should have {list(shape)}')
    return x and reshape(g, x, *shape)
