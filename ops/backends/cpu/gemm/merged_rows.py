"""Run all the rows of a product in one loop, so that a tall tile can span the short lines of an image."""

import math
from dataclasses import replace

from ops.backends.cpu.gemm.products import as_product
from ops.ir.expressions import Access, Expr, expr, rewritten
from ops.ir.indices import Atom, Axis, Clamped, Index, Quotient
from ops.ir.nests import Loop, Nest


def with_merged_rows(nest: Nest) -> Nest:
    """Each row's addresses then take a division for each loop that is gone."""
    product = as_product(nest)
    if product is None or not product.outer_rows or nest.source is None:
        return nest
    extent = math.prod(loop.extent for loop in (*product.outer_rows, product.row))
    row, digits = Loop(Axis(extent), extent), dict[Atom, Index]()
    rest = Index.of(row.axis)
    for loop in reversed((*product.outer_rows, product.row)):
        digits[loop.axis], rest = rest % loop.extent, rest // loop.extent

    def of_atom(atom: Atom) -> Index:
        if isinstance(atom, Quotient):
            return Index.of(replace(atom, dividend=of_index(atom.dividend)))
        if isinstance(atom, Clamped):
            return Index.of(replace(atom, expr=rewritten(atom.expr, of_leaf)))
        return digits.get(atom, Index.of(atom))

    def of_index(index: Index) -> Index:
        return sum((of_atom(atom) * factor for atom, factor in index.parts), Index.of(index.offset))

    def of_access(access: Access) -> Access:
        return Access(access.buffer, of_index(access.address))

    def of_leaf(node: Expr) -> Expr | None:
        if node.op not in ("index", "load"):
            return None
        return expr(node.op, node.dtype, data=of_index(node.data) if node.op == "index" else of_access(node.data))

    return replace(
        nest,
        loops=[*product.batch, row, product.column],
        output=of_access(nest.output),
        value=rewritten(nest.value, of_leaf),
        source=rewritten(nest.source, of_leaf),
    )
