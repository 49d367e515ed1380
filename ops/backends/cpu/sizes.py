"""Symbolic sizes in a kernel, which computes them at its entry from the tensors that they come from."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opforge.graph import DIMS
from ops.backends.cpu.values import Value
from ops.ir.dimensions import Symbol
from ops.ir.size_evaluation import Evaluator

if TYPE_CHECKING:
    from ops.backends.cpu.code import Code


def _floor_divide(a: Value, b: Value) -> Value:
    if b.literal and b.literal & (b.literal - 1) == 0:
        return a >> b.literal.bit_length() - 1
    divisor = b.equals(0).where(1, b)
    rest = a % divisor
    is_rounded_up = ~rest.equals(0) & ((rest < 0) ^ (divisor < 0))
    return b.equals(0).where(0, a / divisor - is_rounded_up.cast("int64"))


def _scaled(size: Value, factor: Value) -> Value:
    product = size.cast("float32") * factor
    whole = product.cast("int64")
    return whole - (whole.cast("float32") > product).cast("int64")


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "equal": lambda a, b: a.equals(b).cast("int64"),
    "floor_divide": _floor_divide,
    "less": lambda a, b: (a < b).cast("int64"),
    "maximum": Value.at_least,
    "minimum": Value.at_most,
    "multiply": operator.mul,
    "scaled": _scaled,
    "where": lambda condition, chosen, other: condition.equals(0).where(other, chosen),
}


def size_evaluator(code: Code) -> Evaluator:
    def element(symbol: Symbol) -> Value:
        tensor, position = symbol.operands
        value = code.memory(tensor).load(position).cast("int64")
        return value if tensor is DIMS else value.at_least(symbol.low).at_most(symbol.high)

    def on_values(operation: Callable[..., Value]) -> Callable[..., Value]:
        def applied(*operands: Any) -> Value:
            return operation(*(code.as_value(x, "float32" if isinstance(x, float) else "int64") for x in operands))

        return applied

    return Evaluator(element, {name: on_values(operation) for name, operation in OPERATIONS.items()})
