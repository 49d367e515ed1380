"""Kernel deduplication: layers, tiles and passes of a loop that differ only in their tensors share their code."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from opforge.graph import DIMS, Step, Tensor
from ops.backends.cpu.schedules.packing import Packed
from ops.ir.dimensions import ELEMENT, Symbol, SymbolicDim
from ops.ir.expressions import Access, Expr, loads
from ops.ir.indices import Axis
from ops.ir.nests import Nest


class Deduplicator:
    def __init__(self) -> None:
        self._firsts: dict[Hashable, tuple[_Form, list[Step]]] = {}
        self._by_content: dict[Hashable, Tensor] = {}
        self._shared: dict[Tensor, Tensor] = {}
        self._packings: dict[tuple[Packed, Tensor], Tensor] = {}

    def steps(self, nests: Sequence[Nest], schedule: Hashable, generate: Callable[[], list[Step]]) -> list[Step]:
        """The steps that run these nests. They are generated only for the first nests of a form."""
        form = _Form(nests)
        form = _Form(nests, form.size_sources) if any(form.origins[each] for each in form.size_sources) else form
        key = (schedule, form.key)
        if key not in self._firsts:
            self._firsts[key] = form, generate()
        first, steps = self._firsts[key]

        sources = dict(zip(first.origins, form.origins, strict=True))
        moves = {
            old: (self._share(new), (form.origins[new] - first.origins[old]) * new.dtype.itemsize)
            for old, new in sources.items()
        }
        for buffer in (buffer for step in steps for buffer in step.buffers if buffer not in moves):
            # The schedule's own: packed weights, or room for partial results.
            own = self._repacked(buffer, sources[buffer.source]) if isinstance(buffer, Packed) else replace(buffer)
            moves[buffer] = (own, 0)
        return [
            replace(
                step,
                buffers=tuple(moves[each][0] for each in step.buffers),
                shifts=tuple(moves[each][1] for each in step.buffers),
            )
            for step in steps
        ]

    def _repacked(self, first: Packed, source: Tensor) -> Tensor:
        key = (first, self._share(source))
        if key not in self._packings:
            self._packings[key] = self._first(first.made_of(source))
        return self._packings[key]

    def _share(self, tensor: Tensor) -> Tensor:
        if tensor not in self._shared:
            self._shared[tensor] = self._first(tensor)
        return self._shared[tensor]

    def _first(self, tensor: Tensor) -> Tensor:
        """The first constant that had these bytes."""
        if tensor.value is None:
            return tensor
        digest = hashlib.sha256(np.ravel(tensor.value).view("uint8").data).digest()
        return self._by_content.setdefault((tensor.dtype, digest), tensor)


class _Form:
    """Nests with their axes and buffers numbered, and each buffer's addresses counted from its first, its origin."""

    def __init__(self, nests: Sequence[Nest], fixed: Collection[Tensor] = ()) -> None:
        self.origins: dict[Tensor, int] = {}
        self.size_sources = set[Tensor]()
        # A schedule may repack what a reduction reads, from the very place where the first nests read it.
        reduced = loads(*(nest.source for nest in nests if nest.source))
        self._fixed = {*fixed, *(each.buffer for each in reduced if each.buffer.value is not None)}
        self._numbers: dict[Axis | Tensor | Expr | Symbol, int] = {}
        self._entries: list[Hashable] = []
        self.key = (self._of(nests), tuple(self._entries))

    def _of(self, item: Any) -> Hashable:
        if isinstance(item, Symbol) and item.op == ELEMENT:
            self.origins.setdefault(item.operands[0], 0)
            self.size_sources.add(item.operands[0])
        if isinstance(item, Axis | Tensor | Expr | Symbol):
            if item not in self._numbers:
                entry = self._of_tensor(item) if isinstance(item, Tensor) else self._of_fields(item)
                self._numbers[item] = len(self._entries)
                self._entries.append(entry)
            return self._numbers[item]
        if isinstance(item, Access):
            offset = item.address.offset
            number = offset.offset if isinstance(offset, SymbolicDim) else offset
            origin = self.origins.setdefault(item.buffer, 0 if item.buffer in self._fixed else number)
            return self._of(item.buffer), self._of(item.address.parts), self._of(offset - origin)
        if isinstance(item, list | tuple):
            return tuple(map(self._of, item))
        # The repr tells -0.0 from 0.0, and finds NaN again.
        return self._of_fields(item) if is_dataclass(item) else repr(item)

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        return self._of(tensor.shape), tensor.dtype, tensor.value is None, tensor is DIMS

    def _of_fields(self, item: Any) -> Hashable:
        return type(item), *(self._of(getattr(item, each.name)) for each in fields(item) if each.compare)
