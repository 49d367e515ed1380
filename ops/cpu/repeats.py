"""The passes of an unrolled loop differ only in where their tensors lie, so they share their code and weights."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from opforge.graph import Step, Tensor
from ops.cpu.indices import Axis
from ops.cpu.nests import Nest
from ops.cpu.terms import Access, Term, loads


class Repeats:
    def __init__(self) -> None:
        self._firsts: dict[Hashable, tuple[_Form, list[Step]]] = {}
        self._by_content: dict[Hashable, Tensor] = {}
        self._shared: dict[Tensor, Tensor] = {}

    def steps(self, nests: Sequence[Nest], schedule: Hashable, generate: Callable[[], list[Step]]) -> list[Step]:
        """The steps that run these nests. They are generated only for the first nests of a form."""
        # A schedule may repack what a reduction reads, so those constants must be the very same.
        reduced = loads(*(nest.source for nest in nests if nest.source))
        constants = {each.buffer: self._share(each.buffer) for each in reduced if each.buffer.value is not None}
        form = _Form(nests, constants)
        key = (schedule, form.key)
        if key not in self._firsts:
            self._firsts[key] = form, [self._with_shared_constants(step, form) for step in generate()]
        first, steps = self._firsts[key]

        moves = {
            old: (self._share(new), (form.origins[new] - first.origins[old]) * np.dtype(new.dtype).itemsize)
            for old, new in zip(first.origins, form.origins, strict=True)
        }
        for buffer in (buffer for step in steps for buffer in step.buffers if buffer not in moves):
            # The schedule's own: packed weights, or room for partial results.
            moves[buffer] = (replace(buffer) if buffer.value is None else buffer, 0)
        return [
            replace(
                step,
                buffers=tuple(moves[each][0] for each in step.buffers),
                shifts=tuple(moves[each][1] for each in step.buffers),
            )
            for step in steps
        ]

    def _with_shared_constants(self, step: Step, form: "_Form") -> Step:
        def shared(buffer: Tensor) -> Tensor:
            # A later pass puts its own tensors in place of the form's, which must not take packed weights along.
            first = buffer if buffer in form.origins else self._first(buffer)
            return buffer if first in form.origins else first

        return replace(step, buffers=tuple(map(shared, step.buffers)))

    def _share(self, tensor: Tensor) -> Tensor:
        if tensor not in self._shared:
            self._shared[tensor] = self._first(tensor)
        return self._shared[tensor]

    def _first(self, tensor: Tensor) -> Tensor:
        """The first constant that had these bytes."""
        if tensor.value is None:
            return tensor
        digest = hashlib.sha256(np.ascontiguousarray(tensor.value).data).digest()
        return self._by_content.setdefault((tensor.shape, tensor.dtype, digest), tensor)


class _Form:
    """Nests with their axes and buffers numbered, and each buffer's addresses counted from its first, its origin."""

    def __init__(self, nests: Sequence[Nest], fixed: dict[Tensor, Tensor]) -> None:
        self.origins: dict[Tensor, int] = {}
        self._fixed = fixed
        self._numbers: dict[Axis | Tensor | Term, int] = {}
        self._entries: list[Hashable] = []
        self.key = (self._of(nests), tuple(self._entries))

    def _of(self, item: Any) -> Hashable:
        if isinstance(item, Axis | Tensor | Term):
            if item not in self._numbers:
                entry = self._of_tensor(item) if isinstance(item, Tensor) else self._of_fields(item)
                self._numbers[item] = len(self._entries)
                self._entries.append(entry)
            return self._numbers[item]
        if isinstance(item, Access):
            offset = item.address.offset
            origin = self.origins.setdefault(item.buffer, 0 if item.buffer in self._fixed else offset)
            return self._of(item.buffer), self._of(item.address.parts), offset - origin
        if isinstance(item, list | tuple):
            return tuple(map(self._of, item))
        # The repr tells -0.0 from 0.0, and finds NaN again.
        return self._of_fields(item) if is_dataclass(item) else repr(item)

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        return self._fixed.get(tensor) or (tensor.shape, tensor.dtype, tensor.value is None)

    def _of_fields(self, item: Any) -> Hashable:
        return type(item), *(self._of(getattr(item, each.name)) for each in fields(item))
