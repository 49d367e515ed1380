"""The views that passes put between calls. Their sizes are attrs, so they may be symbolic."""

from tvm import te

from opforge.plugin import DTYPES, Definition
from ops.ir.dimensions import Dim
from ops.library import tensors
from ops.library.computes import broadcast_index, compute, replaced, shape_of


def _leading_part(x: te.Tensor, *, axis: int, length: Dim) -> te.Tensor:
    return compute(replaced(shape_of(x), axis % x.ndim, length), lambda index: x(*index))


def _reshape(x: te.Tensor, *, shape: tuple[Dim, ...]) -> te.Tensor:
    return x if shape_of(x) == shape else tensors.reshape(x, shape)


def _broadcast(x: te.Tensor, *, shape: tuple[Dim, ...]) -> te.Tensor:
    return x if shape_of(x) == shape else compute(shape, lambda index: x(*broadcast_index(shape_of(x), index, shape)))


BROADCAST = Definition("broadcast", _broadcast, dtypes=DTYPES)
LEADING_PART = Definition("leading_part", _leading_part, dtypes=DTYPES)
RESHAPE = Definition("reshape", _reshape, dtypes=DTYPES)
