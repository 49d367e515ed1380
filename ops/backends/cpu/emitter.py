"""Emit an expression's value for a vector of points."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from opforge.errors import InputError
from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.maths.conversions import cast, from_storage, to_storage
from ops.backends.cpu.maths.primitives import PRIMITIVES
from ops.backends.cpu.maths.tables import look_up, table_index
from ops.ir.dimensions import Dim, SymbolicDim, is_static, least, maximum, never_exceeds, typical
from ops.ir.expressions import Access, Expr
from ops.ir.indices import Axis, Clamped, Index, Quotient
from ops.ir.size_scope import OUT_OF_RANGE

# Up to this many elements for each one wanted, loading them all and shuffling beats loading one by one.
MAX_SHUFFLED_SPAN = 4
PREFETCH_BYTES = 1024


@dataclass(frozen=True)
class Place:
    """Where each lane is: `base` is known at run time, and `offsets`, one or one a lane, when compiling."""

    base: Value | None = None
    offsets: np.ndarray = field(default_factory=lambda: np.zeros(1, "int64"))

    def shifted(self, by: int | np.ndarray) -> Place:
        return Place(self.base, self.offsets + by)


Places = dict[Axis, Place]


class Emitter:
    """An axis that has no place is at 0."""

    def __init__(self, code: Code, places: Places, reduced: Value | None = None) -> None:
        self.code, self.places, self.reduced = code, places, reduced
        self._values: dict[Expr, Value] = {}

    def value(self, node: Expr) -> Value:
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def store(self, output: Access, node: Expr) -> None:
        if node.op == "to_float16" and node.args[0].dtype == "float32":
            node = node.args[0]  # Storing rounds it.
        self.store_value(output, self.value(node))

    def store_value(self, output: Access, value: Value) -> None:
        if runs := self._runs_of_lanes(output.address):
            for lanes, emitter in runs:
                emitter.store_value(output, value.pick(lanes))
            return
        memory, place = self.code.memory(output.buffer), self.place(output.address)
        stored = to_storage(value, output.buffer.dtype).spread(len(place.offsets))
        gaps = np.flatnonzero(np.diff(place.offsets) != 1) + 1
        for run in np.split(np.arange(stored.lanes), gaps):
            memory.store(self._at(place, place.offsets[run[0]]), stored.pick(run.tolist()))

    def prefetch(self, access: Access, bytes_ahead: int = PREFETCH_BYTES, level: int = 1) -> None:
        """For adjacent lanes of a large buffer. Intel's own prefetchers fall behind on wide vectors."""
        if typical(access.buffer.nbytes) > self.code.target.l1_bytes:
            memory, place = self.code.memory(access.buffer), self.place(access.address)
            ahead = bytes_ahead // memory.dtype.itemsize
            memory.prefetch(self._at(place, place.offsets[0] + ahead), len(place.offsets), level)

    def address(self, access: Access) -> Value:
        """Of its first lane."""
        place = self.place(access.address)
        return self._at(place, place.offsets[0])

    def place(self, index: Index) -> Place:
        base, offsets, shift = None, np.zeros(1, "int64"), index.offset
        for atom, factor in index.parts:
            if isinstance(atom, Axis):
                part = self.places.get(atom) or Place(self.code.block_origin.get(atom))
            else:
                part = Place(self._atom(atom))
            if is_static(factor):
                offsets = offsets + part.offsets * factor
            elif np.ptp(part.offsets):
                offsets, part = offsets + part.offsets * 0, Place(self._numbers(part))
            else:
                offsets, shift = offsets + part.offsets * 0, shift + factor * int(part.offsets[0])
            if part.base is not None:
                scaled = part.base if factor == 1 else part.base * factor
                base = scaled if base is None else base + scaled
        if isinstance(shift, SymbolicDim):
            symbolic, shift = self.code.as_value(shift - shift.offset, "int64"), shift.offset
            base = symbolic if base is None else base + symbolic
        return Place(base, offsets + shift)

    def _runs_of_lanes(self, address: Index) -> list[tuple[list[int], Emitter]]:
        """Where a symbolic stride lies between lanes: each run that it does not part, with an emitter for it alone."""
        parted = [self.places[a].offsets for a, stride in address.parts if not is_static(stride) and a in self.places]
        steps = [np.diff(offsets) != 0 for offsets in parted if np.ptp(offsets)]
        if not steps or not address.is_affine:
            return []

        def only(lanes: np.ndarray) -> Emitter:
            own = {a: Place(p.base, p.offsets[lanes]) for a, p in self.places.items() if len(p.offsets) > 1}
            return Emitter(self.code, self.places | own)

        runs = np.split(np.arange(len(steps[0]) + 1), np.flatnonzero(np.any(steps, 0)) + 1)
        return [(lanes.tolist(), only(lanes)) for lanes in runs]

    def _compute(self, node: Expr) -> Value:
        if node.op == "constant":
            return self.code.as_value(node.data, node.dtype)
        if node.op == "index":
            return self._numbers(self.place(node.data)).cast(node.dtype)
        if node.op == "load":
            return from_storage(self._load(node.data), node.data.buffer.dtype)
        if node.op == "reduced":
            assert self.reduced is not None
            return self.reduced
        operands = [self.value(argument) for argument in node.args]
        if node.op == "cast":
            return cast(operands[0], node.dtype)
        if node.op == "checked_index":
            return self._held(operands[0], _size(node.args[1]), checked=True)
        if node.op == "fail_unless":
            self.code.fail_when(operands[0].equals(0), node.args[1].data)
            return operands[0]
        if node.op not in PRIMITIVES:
            raise InputError("unsupported_ops", f'the CPU device has no primitive "{node.op}"')
        return PRIMITIVES[node.op](*operands)

    def _at(self, place: Place, offset: int) -> Value:
        shift = self.code.as_value(offset, "int64")
        return shift if place.base is None else place.base + shift if offset else place.base

    def _numbers(self, place: Place) -> Value:
        if np.ptp(place.offsets) == 0:
            return self._at(place, place.offsets[0])
        offsets = self.code.vector(place.offsets.tolist(), "int64")
        return offsets if place.base is None else place.base + offsets

    def _atom(self, atom: Quotient | Clamped) -> Value:
        if isinstance(atom, Quotient):
            # Lifted above 0, the cheaper unsigned division rounds down.
            lift = max(0, -(least(atom.dividend.low) // max(least(atom.divisor), 1)))
            place, largest = self.place(atom.dividend), atom.dividend.high + lift * atom.divisor
            if isinstance(atom.divisor, int):
                dividend = self._numbers(place.shifted(lift * atom.divisor))
            else:
                dividend = self._numbers(place) + lift * atom.divisor
            unsigned = self.code.unsigned(dividend, maximum(largest, atom.divisor))
            return (unsigned / maximum(atom.divisor, 1)).cast("int64") - lift
        if atom.expr.op == "checked_index" and never_exceeds(_size(atom.expr.args[1]), atom.extent):
            return self.value(atom.expr)
        return self._held(self.value(atom.expr).cast("int64"), atom.extent, atom.checked)

    def _held(self, wanted: Value, extent: Dim, checked: bool) -> Value:
        clamped = wanted.at_least(0).at_most(maximum(extent - 1, 0))
        if checked:
            is_wrong = ~clamped.equals(wanted) if least(extent) else (wanted < 0) | (wanted >= extent)
            self.code.fail_when(is_wrong.any(), OUT_OF_RANGE)
        return clamped

    def _load(self, access: Access) -> Value:
        code, memory = self.code, self.code.memory(access.buffer)
        if access.buffer.value is not None and access.address.is_number:
            return code.at_entry(access, lambda: memory.load(access.address.offset))
        if (byte := table_index(access)) and (index := self.value(byte)).lanes > 1:
            return look_up(memory, code.as_value(access.address.offset, "int64"), index)
        if parted := self._runs_of_lanes(access.address):
            return code.join([emitter._load(access).spread(len(lanes)) for lanes, emitter in parted])
        place = self.place(access.address)
        if place.base is not None and place.base.lanes > 1:
            return memory.load(self._numbers(place))

        def adjacent(first: int, count: int) -> Value:
            # No kernel writes what it reads this way, so a load can be reused.
            return code.once((memory, place.base, first, count), lambda: memory.load(self._at(place, first), count))

        distinct, lanes = np.unique(place.offsets, return_inverse=True)
        span = int(distinct[-1] - distinct[0]) + 1
        if span == 1:
            return adjacent(distinct[0], 1)
        if span == len(distinct):
            return adjacent(distinct[0], span).pick(lanes.tolist())
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) != 1) + 1)
        if span <= MAX_SHUFFLED_SPAN * len(distinct) and len(runs[0]) < code.lanes("float32"):
            # Whole registers, the last one moved back to end at the last element wanted.
            width = min(code.lanes(memory.dtype), span)
            starts = np.minimum(np.arange(0, span, width), span - width)
            wanted = place.offsets - distinct[0]
            parts = [adjacent(distinct[0] + start, width) for start in starts]
            return code.shuffle(parts, (wanted // width * width + wanted - starts[wanted // width]).tolist())
        return code.shuffle([adjacent(run[0], len(run)) for run in runs], lanes.tolist())


def _size(node: Expr) -> Dim:
    return node.data.offset if node.op == "index" else node.data
