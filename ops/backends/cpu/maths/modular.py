"""Integers whose operators wrap, for formulas that are written once for them and for floats."""

from __future__ import annotations

from collections.abc import Callable

from ops.backends.cpu.maths.arithmetic import add, multiply, subtract
from ops.backends.cpu.values import Operand, Value


class Modular(Value):
    @staticmethod
    def of(value: Value) -> Modular:
        return Modular(**vars(value))

    def _with(self, operation: Callable[[Value, Value], Value], other: Operand) -> Modular:
        return self.of(operation(*(Value(**vars(each)) for each in self.code.align(self, other))))

    def __add__(self, other: Operand) -> Modular:
        return self._with(add, other)

    def __sub__(self, other: Operand) -> Modular:
        return self._with(subtract, other)

    def __mul__(self, other: Operand) -> Modular:
        return self._with(multiply, other)

    def fma(self, factor: Operand, addend: Operand) -> Modular:
        return self * factor + addend
