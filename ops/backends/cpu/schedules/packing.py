"""Rearrange an operand so that a loop reads it in order: with NumPy if it is a constant, else at run time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opforge.dtypes import DType
from opforge.graph import Tensor
from ops.backends.cpu.code import Value
from ops.ir.expressions import Access, Expr, expr, rewritten
from ops.ir.indices import Index, flat_address
from ops.ir.nests import Loop, Nest
from ops.paging import spilled

Arrange = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class Packed(Tensor):
    """A constant made of another. Code that reads it serves every source of that shape."""

    source: Tensor
    arrange: Arrange

    def made_of(self, source: Tensor) -> Tensor:
        assert source.value is not None
        return self if source is self.source else Tensor.constant(source.name, self.arrange(source.value))


def is_packable(node: Expr) -> bool:
    return node.op == "load" and node.data.buffer.value is not None and node.data.address.is_static


def packed(load: Expr, loops: Sequence[Loop], arrange: Arrange) -> Packed:
    """`arrange` gets the values of the load over these loops, which include all that it varies with."""
    source, address = load.data.buffer, load.data.address

    def arranged(value: np.ndarray) -> np.ndarray:
        flat = np.ravel(value)[address.offset :]
        strides = [int(address.stride(loop.axis)) * flat.itemsize for loop in loops]
        return spilled(arrange(np.lib.stride_tricks.as_strided(flat, [int(loop.extent) for loop in loops], strides)))

    value = arranged(source.value)
    return Packed(source.name, value.shape, DType(value.dtype.name), value, source=source, arrange=arranged)


def with_dense_constants(nest: Nest, row: Loop) -> Nest:
    """Transpose each constant operand of the reduction that is not dense along the row."""
    assert nest.source is not None

    def dense(node: Expr) -> Expr:
        if not is_packable(node) or node.data.address.stride(row.axis) in (0, 1):
            return node
        others = (loop for loop in nest.loops + nest.reduce_loops if loop is not row)
        loops = [*(loop for loop in others if node.data.address.stride(loop.axis)), row]
        shape = tuple(loop.extent for loop in loops)
        if math.prod(shape) > node.data.buffer.size:
            return node
        address = flat_address([Index.of(loop.axis) for loop in loops], shape, tuple(range(len(loops))))
        return expr("load", node.dtype, data=Access(packed(node, loops, partial(np.array, order="C")), address))

    return replace(nest, source=rewritten(nest.source, dense))


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping ever smaller corner blocks."""
    rows, size = list(rows), len(rows)
    code, lane = rows[0].code, np.arange(size)
    for block in (size >> level for level in range(1, size.bit_length())):
        low = np.where(lane & block, lane - block + size, lane)
        for top in (n for n in range(size) if not n & block):
            pair = [rows[top], rows[top + block]]
            rows[top], rows[top + block] = code.shuffle(pair, low.tolist()), code.shuffle(pair, (low + block).tolist())
    return rows
