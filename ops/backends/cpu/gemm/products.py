"""Recognise a sum of products in a nest."""

from dataclasses import dataclass

from ops.ir.expressions import Expr, varies_with
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest


@dataclass(frozen=True)
class Product:
    """A nest, read as `output[batch, rows, column] = sum(left[batch, rows, depth] * right[batch, depth, column])`."""

    left: Expr
    right: Expr
    batch: list[Loop]
    outer_rows: list[Loop]
    row: Loop
    column: Loop
    depth: list[Loop]


def as_product(nest: Nest) -> Product | None:
    if nest.source is None or (nest.combine, nest.source.op) != ("add", "multiply") or not nest.loops:
        return None
    *others, column = nest.loops
    left, right = sorted(nest.source.args, key=lambda operand: varies_with(operand, column.axis))
    if varies_with(left, column.axis):
        return None
    batch = [loop for loop in others if varies_with(right, loop.axis)]
    *outer_rows, row = [loop for loop in others if loop not in batch] or [Loop(Axis(1), 1)]
    return Product(left, right, batch, outer_rows, row, column, nest.reduce_loops or [Loop(Axis(1), 1)])
