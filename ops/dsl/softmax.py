"""Find a softmax, however its steps are spread over tensors, and write it as the built-in one is.

That has one division for each row, and tensors of one rank, which are computed row by row.
"""

from collections.abc import Iterable, Iterator, Mapping

from opforge.graph import Tensor
from ops.dsl.traced import Compute, Operation, constant, position, read, shape_over, substitute
from ops.ir.expressions import Expr, expr, subexpressions
from ops.ir.indices import Axis


def with_plain_softmaxes(operations: Iterable[Operation]) -> Iterator[Operation]:
    """What only the old form read is left for the elimination of dead code."""
    computes: dict[Tensor, Compute] = {}
    for operation in operations:
        if not isinstance(operation, Compute):
            yield operation
            continue
        found = _as_softmax(operation, computes)
        computes[operation.output] = operation
        yield from _softmax(operation, *found) if found else [operation]


def _as_softmax(operation: Compute, computes: Mapping[Tensor, Compute]) -> tuple[Expr, Axis] | None:
    """Its scores and its axis."""

    def opened(node: Expr) -> Expr:
        while node.op == "read" and (own := computes.get(node.data)) and not own.combine:
            node = substitute(own.body, dict(zip(own.axes, node.args, strict=True)))
        return node

    def term(node: Expr, combine: str, axis: Axis) -> Expr | None:
        """Of a reduction along all of this axis."""
        own = computes.get(node.data) if node.op == "read" else None
        if not own or own.combine != combine or shape_over(own.reduced) != (axis.extent,) or axis in node.axes:
            return None
        return opened(
            substitute(own.body, dict(zip((*own.axes, *own.reduced), (*node.args, position(axis)), strict=True)))
        )

    def below_peak(weight: Expr | None) -> tuple[Expr, ...]:
        difference = opened(weight.args[0]) if weight and weight.op == "exp" else None
        return difference.args if difference and difference.op == "subtract" else ()

    if operation.combine or operation.body.op != "divide" or operation.body.dtype not in ("float32", "float64"):
        return None
    weight, total = map(opened, operation.body.args)
    along = weight.axes - total.axes
    if len(along) != 1 or not (parts := below_peak(weight)):
        return None
    (axis,), (scores, peak) = along, map(opened, parts)
    is_softmax = term(peak, "maximum", axis) is scores and [*map(opened, below_peak(term(total, "add", axis)))] == [
        scores,
        peak,
    ]
    return (
        (parts[0], axis) if is_softmax and not any(each.op == "checked" for each in subexpressions(parts[0])) else None
    )


def _softmax(operation: Compute, scores: Expr, axis: Axis) -> list[Compute]:
    made, dtype, term = list[Compute](), scores.dtype, Axis(axis.extent)
    rows = tuple(Axis(1) if each is axis else each for each in operation.axes)

    def stored(axes: tuple[Axis, ...], body: Expr, combine: str | None = None) -> Expr:
        body = substitute(body, {axis: position(term)}) if combine else body
        made.append(Compute(Tensor("softmax", shape_over(axes), dtype), axes, body, combine, (term,) * bool(combine)))
        return read(made[-1].output, *map(position, axes))

    weights = stored(
        operation.axes, expr("exp", dtype, expr("subtract", dtype, scores, stored(rows, scores, "maximum")))
    )
    # A total is at least 1, so its inverse is in range.
    inverse = stored(rows, expr("divide", dtype, constant(1, dtype), stored(rows, weights, "add")))
    return [*made, Compute(operation.output, operation.axes, expr("multiply", dtype, weights, inverse))]
