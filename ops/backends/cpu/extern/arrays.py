"""Buffers that an extern kernel reads and writes an element at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge.graph import Tensor
from ops.backends.cpu.code import Code, Memory, Operand, Value
from ops.backends.cpu.maths.conversions import from_storage, to_storage
from ops.ir.dimensions import Dim


@dataclass(frozen=True)
class Array:
    """Indexed by flat position. Nothing checks a position, so each kernel keeps its own in range."""

    memory: Memory
    shape: tuple[Dim, ...]
    dtype: str
    start: Value

    @classmethod
    def of(cls, code: Code, tensor: Tensor) -> Array:
        return cls(code.memory(tensor), tensor.shape, tensor.dtype, code.as_value(0, "int64"))

    @classmethod
    def scratch(cls, code: Code, dtype: str, size: Dim) -> Array:
        return cls(code.scratch(dtype, size), (size,), dtype, code.as_value(0, "int64"))

    def row(self, number: Value, length: Dim) -> Array:
        return replace(self, shape=(length,), start=self.start + number * length)

    def vector(self, position: Operand, lanes: int) -> Value:
        return from_storage(self.memory.load(self.start + position, lanes), self.dtype)

    def __getitem__(self, position: Operand) -> Value:
        return self.vector(position, 1)

    def __setitem__(self, position: Operand, value: Operand) -> None:
        stored = to_storage(self.memory.code.as_value(value, self.dtype), self.dtype)
        self.memory.store(self.start + position, stored)
