"""Rearrange an operand so that a loop reads it in order: with NumPy if it is a constant, else at run time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opforge.graph import Tensor
from ops.cpu.code import Value
from ops.cpu.indices import Index, flat_address
from ops.cpu.nests import Loop, Nest
from ops.cpu.terms import Access, Term, term


def constant_over(node: Term, loops: Sequence[Loop]) -> np.ndarray | None:
    """The values that a load of a constant takes over these loops, which include all that it varies with."""
    if node.op != "load" or node.data.buffer.value is None or not node.data.address.is_affine:
        return None
    address, flat = node.data.address, np.ravel(node.data.buffer.value)
    strides = [address.stride(loop.axis) * flat.itemsize for loop in loops]
    return np.lib.stride_tricks.as_strided(flat[address.offset :], [loop.extent for loop in loops], strides)


def with_dense_constants(nest: Nest, row: Loop) -> Nest:
    """Transpose each constant operand of the reduction that is not dense along the row."""
    assert nest.source is not None

    def rewritten(node: Term) -> Term:
        if node.op != "load":
            return term(node.op, node.dtype, *map(rewritten, node.args), data=node.data)
        others = (loop for loop in nest.loops + nest.reduce_loops if loop is not row)
        loops = [*(loop for loop in others if node.data.address.stride(loop.axis)), row]
        values = constant_over(node, loops)
        if values is None or node.data.address.stride(row.axis) in (0, 1) or values.size > node.data.buffer.size:
            return node
        address = flat_address([Index.of(loop.axis) for loop in loops], values.shape, tuple(range(len(loops))))
        return term("load", node.dtype, data=Access(Tensor.constant(node.data.buffer.name, values.copy()), address))

    return replace(nest, source=rewritten(nest.source))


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
