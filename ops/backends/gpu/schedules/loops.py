"""What the schedules share: numbering points, walking constants in order, and sums in two passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opforge.graph import Tensor
from ops.backends.cpu.schedules.packing import is_packable, packed
from ops.backends.gpu.code import Code
from ops.backends.gpu.emitter import Emitter, Places
from ops.backends.gpu.primitives import Scalar
from ops.ir.expressions import Access, Expr, expr, loads, rewritten
from ops.ir.indices import Axis, Index, flat_address
from ops.ir.nests import Loop, Nest
from ops.passes.loop_nests import reach


@dataclass(frozen=True)
class Schedule:
    """What a kernel asks of its reductions. With one, a wide sum of products is tiled through local memory."""

    channels_last: bool = False
    keeps_axes = False


def size_of(loops: Sequence[Loop]) -> int:
    return math.prod(int(loop.extent) for loop in loops)


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def unravel(code: Code, number: str, loops: Sequence[Loop]) -> dict[Axis, str]:
    """The place of each loop at their point of this number."""
    places = {}
    for position, loop in enumerate(loops):
        inner = size_of(loops[position + 1 :])
        digit = f"(uint32)({number})" + f" / {inner}" * (inner > 1)
        places[loop.axis] = code.let("int", f"{digit} % {loop.extent}" if position else digit)
    return places


def reduced_of(nest: Nest) -> Expr:
    assert nest.source is not None
    return expr("reduced", nest.source.dtype)


def finish(code: Code, nest: Nest, places: Places, total: Scalar | None = None) -> None:
    emitter = Emitter(code, places, {reduced_of(nest): total.text} if total else None)
    emitter.store(nest.output, emitter.value(nest.value))


def stride_along(operand: Expr, loops: Sequence[Loop]) -> float:
    """How far a step of the last loop moves the operand's largest load. Infinite if it stays."""
    accesses = loads(operand)
    if not (accesses and loops):
        return math.inf
    largest = max(accesses, key=lambda access: (access.buffer.value is None, access.buffer.size))
    return reach(largest.address, loops[-1].axis) or math.inf


class Packer:
    """Lays constants out in the order that work-items read them. Equal layouts of one constant are one tensor."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Tensor] = {}

    def pack(self, operand: Expr, order: Sequence[Loop]) -> Expr:
        return rewritten(operand, lambda node: self._load(node, order) if is_packable(node) else None)

    def _load(self, node: Expr, order: Sequence[Loop]) -> Expr | None:
        buffer, address = node.data.buffer, node.data.address
        loops = [loop for loop in order if address.stride(loop.axis)]
        if not loops or address.stride(loops[-1].axis) == 1 or size_of(loops) > buffer.size:
            return None
        key = (buffer, address.offset, *((loop.extent, address.stride(loop.axis)) for loop in loops))
        if key not in self._made:
            self._made[key] = packed(node, loops, partial(np.array, order="C"))
        return expr("load", node.dtype, data=_dense(self._made[key], loops))


def _dense(buffer: Tensor, loops: Sequence[Loop]) -> Access:
    digits = [Index.of(loop.axis) for loop in loops]
    return Access(buffer, flat_address(digits, tuple(loop.extent for loop in loops), tuple(range(len(loops)))))


def in_two_passes(nest: Nest, share: Loop) -> tuple[Nest, Nest | None]:
    """A nest that stores the total of each share of the terms, and one that combines those. One share needs none."""
    if share.extent == 1:
        return nest, None
    dtype = reduced_of(nest).dtype
    totals = _dense(Tensor("totals", (share.extent, nest.points), dtype), [share, *nest.loops])
    first = replace(nest, output=totals, value=reduced_of(nest))
    return first, replace(nest, reduce_loops=[share], source=expr("load", dtype, data=totals))
