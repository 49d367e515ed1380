"""The scalars and vectors that a kernel computes with. Each operator adds a statement to the value's `Code`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from tvm import tirx

from opforge.dtypes import DType
from ops.ir.dimensions import SymbolicDim

if TYPE_CHECKING:
    from ops.backends.cpu.code import Code


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Operators broadcast scalars, and assume that integers do not overflow."""

    code: Code
    expr: Any
    dtype: DType
    lanes: int = 1
    # Its number, if it is a literal.
    literal: Any = None

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    def _binary(self, node: Any, other: Operand, dtype: str | None = None, swap: bool = False) -> Value:
        operands = self.code.align(self, other)
        if dtype == self.dtype == "bool":
            operands = [operand.cast("uint8") for operand in operands]  # TVM would compare bools as floats.
        return self.code.emit(node, dtype or self.dtype, operands[::-1] if swap else operands)

    def __add__(self, other: Operand) -> Value:
        return self._binary(tirx.Add, other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary(tirx.Sub, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._binary(tirx.Sub, other, swap=True)

    def __mul__(self, other: Operand) -> Value:
        return self._binary(tirx.Mul, other)

    def __truediv__(self, other: Operand) -> Value:
        """Integers truncate, as in C."""
        return self._binary(tirx.Div, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary(tirx.Div, other, swap=True)

    def __mod__(self, other: Operand) -> Value:
        return self._binary(tirx.Mod, other)

    def __lt__(self, other: Operand) -> Value:
        return self._binary(tirx.LT, other, "bool")

    def __le__(self, other: Operand) -> Value:
        return self._binary(tirx.LE, other, "bool")

    def __gt__(self, other: Operand) -> Value:
        return self._binary(tirx.GT, other, "bool")

    def __ge__(self, other: Operand) -> Value:
        return self._binary(tirx.GE, other, "bool")

    def equals(self, other: Operand) -> Value:
        return self._binary(tirx.EQ, other, "bool")

    def __and__(self, other: Operand) -> Value:
        return self._binary(tirx.And if self.dtype == "bool" else tirx.BitwiseAnd, other)

    def __or__(self, other: Operand) -> Value:
        return self._binary(tirx.Or if self.dtype == "bool" else tirx.BitwiseOr, other)

    def __xor__(self, other: Operand) -> Value:
        return ~self.equals(other) if self.dtype == "bool" else self._binary(tirx.BitwiseXor, other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(tirx.LShift, other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(tirx.RShift, other)

    def __invert__(self) -> Value:
        return self.code.emit(tirx.Not if self.dtype == "bool" else tirx.BitwiseNot, self.dtype, [self])

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time; use Code.when or Value.where")

    def where(self, chosen: Operand, other: Operand) -> Value:
        """`chosen` in the lanes where this holds, and `other` in the rest."""
        options = self.code.align(chosen, other, lanes=self.lanes)
        return self.code.emit(tirx.Select, options[0].dtype, [self, *options])

    def at_most(self, bound: Operand) -> Value:
        """NaN stays NaN, here and in `at_least`."""
        return (self > bound).where(bound, self)

    def at_least(self, bound: Operand) -> Value:
        return (self < bound).where(bound, self)

    def cast(self, dtype: str) -> Value:
        return self if dtype == self.dtype else self.code.emit(tirx.Cast, dtype, [self], vector_type(dtype, self.lanes))

    def view(self, dtype: str) -> Value:
        """The same bits as another dtype, in as many lanes as they fill."""
        if dtype == self.dtype:
            return self
        if self.literal is not None:  # TVM takes a reinterpreted 0 for a null pointer.
            return self.code.as_value(np.array(self.literal, self.dtype).view(dtype).item(), dtype)
        lanes = self.lanes * self.dtype.bits // DType(dtype).bits
        return self.code.emit(tirx.reinterpret, dtype, [self], vector_type(dtype, lanes), lanes=lanes)

    def llvm(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result all have this type."""
        operands = self.code.align(self, *others)
        return self.code.intrinsic(name, self.dtype, operands[0].lanes, *operands)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once on targets that can."""
        return self.llvm("fmuladd", factor, addend)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        spread = Value(self.code, tirx.Broadcast(self.expr, lanes), self.dtype, lanes)
        return self.code.once((self, lanes), lambda: spread)

    def pick(self, lanes: Sequence[int]) -> Value:
        """A vector of these lanes."""
        if self.lanes == 1:
            return self.spread(len(lanes))
        return self.code.shuffle([self], lanes)

    def any(self) -> Value:
        if self.lanes > 16 and self.code.target.system == "wasi":  # LLVM 22 crashes on more.
            half = (self.lanes + 1) // 2
            return (self.pick(range(half)) | self.pick(range(self.lanes - half, self.lanes))).any()
        return self if self.lanes == 1 else self.code.intrinsic("vector.reduce.or", "bool", 1, self)


Operand = Value | float | SymbolicDim
