"""Symbolic sizes in a graph: the tensors that they come from, and the calls that make or check them.

A size is computed, where it is needed, from elements of small tensors. The context gives the request's dimensions as
one such tensor, and calls make the others. So a call also reads the tensors that its sizes come from.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opforge.graph import DIMS, TASK, Call, Tensor
from ops.ir.dimensions import Dim, SymbolicDim, element, most, tensors_of, typical

# An op sees no integer from the data that is farther from 0, so its arithmetic on sizes cannot overflow.
MAX_SIZE_OPERAND = 2**40
# From the size of each dimension by its name, a truth that a model's file needs of them.
Assumption = Callable[[Mapping[Any, Any]], Dim]


@dataclass(frozen=True)
class Dimension:
    """One that the caller sets. `DIMS` has it at `position`, counted in steps."""

    name: str
    position: int
    min: int
    max: int
    step: int
    typical: int

    @property
    def size(self) -> Dim:
        low, high, usual = (each // self.step for each in (self.min, self.max, self.typical))
        name = self.name if self.step == 1 else f"{self.name}/{self.step}"
        return element(DIMS, self.position, low, high, usual, name) * self.step


@dataclass(frozen=True, eq=False, kw_only=True)
class SizeTensor(Tensor):
    """Its `elements` are sizes, so a compute may make a shape of them. `limit` is for those that nothing bounds."""

    elements: np.ndarray = field(repr=False)
    limit: int


def task_number(repeats: Dim) -> Dim:
    return element(TASK, 0, 0, max(most(repeats) - 1, 1), typical(repeats) // 2)


def follows_from_dims(*sizes: Dim) -> bool:
    return all(tensor is DIMS for tensor in tensors_of(*sizes))


def bound_from_dims(size: Dim) -> Dim:
    """One that is known before a run."""
    return size if follows_from_dims(size) else most(size)


def _sizes_in(call: Call) -> Iterator[Any]:
    for tensor in filter(None, (*call.inputs, *call.outputs)):
        yield from tensor.shape
        yield from tensor.elements.flat if isinstance(tensor, SizeTensor) else ()
    for value in call.attrs.values():
        yield from value if isinstance(value, tuple) else getattr(value, "sizes", [value])


def is_dynamic(call: Call) -> bool:
    return any(isinstance(size, SymbolicDim) for size in _sizes_in(call))


def size_sources(call: Call) -> list[Tensor]:
    return [tensor for tensor in tensors_of(*_sizes_in(call)) if tensor not in call.outputs]


def reads_of(call: Call) -> list[Tensor]:
    return [*filter(None, call.inputs), *size_sources(call)]
