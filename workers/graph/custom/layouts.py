"""Whether a function may be given its inputs with their axes in another order."""

from collections.abc import Sequence
from typing import Any

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.dsl.traced import Compute, TracedFunction, position
from ops.ir.expressions import Expr
from workers.graph.builder import Value
from workers.graph.custom.open_sizes import open_shapes
from workers.graph.custom.uses import Use


def is_elementwise(use: Use, operands: Sequence[Value], order: Sequence[int]) -> bool:
    """It does the same to each element of inputs of one shape, also when they are transposed back from `order`."""
    if len({each.shape for each in operands}) > 1 or any(each.value is not None for each in operands):
        return False
    shape = open_shapes(operands)[1][0]
    shapes = tuple(shape), tuple(shape[order.index(axis)] for axis in range(len(order)))
    try:
        first, second = (_formula(use.trace([Tensor("", each, x.dtype or "") for x in operands])) for each in shapes)
    except InputError:
        return False
    return first is not None and first == second


def _formula(traced: TracedFunction) -> list[Any] | None:
    """What it does to one element, with no trace of the shape. None if that is not all it does."""
    numbers: dict[Tensor | Expr, int] = {tensor: number for number, tensor in enumerate(traced.inputs)}
    lines: list[Any] = []

    def add(node: Expr, index: tuple[Expr, ...]) -> int:
        if node.op == "read":
            return numbers[node.data] if node.args == index else numbers[node]
        if node not in numbers and node.op not in ("axis", "size"):
            lines.append((node.op, node.dtype, repr(node.data), [add(each, index) for each in node.args]))
            numbers[node] = -len(lines)
        return numbers[node]

    try:
        for operation in traced.operations:
            if (
                not isinstance(operation, Compute)
                or operation.combine
                or operation.output.shape != traced.inputs[0].shape
            ):
                return None
            numbers[operation.output] = add(operation.body, tuple(map(position, operation.axes)))
    except KeyError:  # It uses an index, a table, or an element from another place.
        return None
    return [*lines, [numbers[tensor] for tensor in traced.outputs]]
