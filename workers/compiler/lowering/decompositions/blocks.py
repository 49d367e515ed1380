"""Small pieces that several expansions are made of."""

from collections.abc import Sequence

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from workers.compiler.lowering.nodes import Walk
from workers.graph.model import element_type


def like(x: Tensor, number: float) -> np.ndarray:
    """A scalar operand of the tensor's dtype."""
    return np.asarray(number, x.dtype)


def cast(walk: Walk, x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else walk.op("Cast", x, to=element_type(dtype))


def reshape(walk: Walk, x: Tensor, *shape: int) -> Tensor:
    return x if x.shape == shape else walk.op("Reshape", x, np.array(shape, "int64"), allowzero=1)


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


def extent(walk: Walk, x: Tensor, axis: int) -> Tensor:
    """A size as a scalar, which an export may leave open."""
    return walk.op("Gather", walk.op("Shape", x), np.int64(axis))


def places(walk: Walk, x: Tensor, axis: int) -> Tensor:
    return walk.op("Range", np.int64(0), extent(walk, x, axis), np.int64(1))


def plus(walk: Walk, x: Tensor, *others: Tensor | None) -> Tensor:
    """The sum of those that are present."""
    for other in filter(None, others):
        x = walk.op("Add", x, other)
    return x


def scaled(walk: Walk, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else walk.op("Mul", x, like(x, factor))


def split(walk: Walk, x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    if len(sizes) <= 1:
        return [x] * len(sizes)
    return walk.ops("Split", len(sizes), x, list(sizes), axis=axis)


def unstack(walk: Walk, x: Tensor, axis: int = 0) -> list[Tensor]:
    return [walk.op("Squeeze", part, [axis]) for part in split(walk, x, [1] * size(x, axis), axis)]


def stack(walk: Walk, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return walk.op("Concat", *(walk.op("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def expect_shape(x: Tensor | None, role: str, *shape: int) -> None:
    if x is not None and x.shape != shape:
        raise InputError("bad_shape", f'"{role}" has the shape {list(x.shape)}, and should have {list(shape)}')
