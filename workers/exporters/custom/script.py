"""Write the ONNX ops of a traced function, whose constants may be symbolic sizes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.dsl.sizes import largest
from ops.ir.dimensions import Dim, Symbol, is_static
from ops.ir.size_evaluation import Evaluator
from workers.graph.builder import GraphBuilder, Value
from workers.graph.composites import floor_mod

# An array of objects holds sizes.
Operand = Value | np.ndarray


def inexpressible(reason: str) -> InputError:
    return InputError("unsupported_ops", f'it cannot be said in standard ops: {reason}; "to": "native" can build it')


def integers(sizes: Any) -> np.ndarray:
    array = np.array(sizes, object)
    return array.astype("int64") if is_static(*array.flat) else array


def _size_operations(g: GraphBuilder) -> dict[str, Callable[..., Value]]:
    def on_values(operation: Callable[..., Value]) -> Callable[..., Value]:
        def applied(*operands: Any) -> Value:
            values = (
                x if isinstance(x, Value) else g.constant(x, "int64" if isinstance(x, int) else "float32")
                for x in operands
            )
            return g.cast(operation(*values), "int64")

        return applied

    def floor_divide(a: Value, b: Value) -> Value:
        divisor = b if b.value is not None else g.Where(g.Equal(b, 0), 1, b)
        return (a - floor_mod(g, a, divisor)) / divisor

    operations = {"add": g.Add, "equal": g.Equal, "less": g.Less, "maximum": g.Max, "minimum": g.Min, "multiply": g.Mul}
    operations["floor_divide"] = floor_divide
    operations["scaled"] = lambda size, factor: g.Floor(g.cast(size, "float32") * factor)
    operations["where"] = lambda condition, chosen, other: g.Where(g.cast(condition, "bool"), chosen, other)
    return {name: on_values(operation) for name, operation in operations.items()}


class Script:
    """`sources` has the input whose shape each symbol is an element of."""

    def __init__(self, g: GraphBuilder, sources: Mapping[Tensor, Value]) -> None:
        def extent(symbol: Symbol) -> Value:
            return g.Gather(g.Shape(sources[symbol.operands[0]]), symbol.operands[1])

        self._g, self._sizes = g, Evaluator(extent, _size_operations(g))
        # The size of the largest tensor that the traced function itself would never hold.
        self.most_bytes = 0

    def will_hold(self, size: Dim) -> None:
        self.most_bytes = max(self.most_bytes, largest(size))

    def value_of(self, operand: Operand) -> Value:
        g = self._g
        if isinstance(operand, Value) or operand.dtype != object:
            return operand if isinstance(operand, Value) else g.constant(operand)
        elements = [g.constant(size, "int64") if is_static(size) else self._sizes(size) for size in operand.flat]
        if not operand.ndim:
            return elements[0]
        joined = g.Concat(*(g.Unsqueeze(each, [0]) for each in elements), axis=0)
        return joined if operand.ndim == 1 else g.Reshape(joined, list(operand.shape))

    def add(self, op: str | Callable[..., Any], /, *operands: Operand | Sequence[Dim] | None, **attrs: Any) -> Any:
        """`op` is an ONNX op's type, or a function that is called like a mapping."""
        values = (x if x is None else self.value_of(integers(x) if isinstance(x, Sequence) else x) for x in operands)
        return (partial(self._g.op, op) if isinstance(op, str) else partial(op, self._g))(*values, **attrs)
