"""Layers of one shape have scales and zero points of their own. As data, those let the layers share their code."""

from dataclasses import replace

import numpy as np

from opforge.graph import Tensor
from ops.ir.expressions import Access, Expr, expr, rewritten, subexpressions
from ops.ir.indices import Index
from ops.ir.module import Module
from ops.ir.nests import Nest

# A literal makes none of these quicker, unless it is 0.
TAKE_PARAMETERS = {
    "add",
    "cast",
    "divide",
    "greater",
    "less",
    "multiply",
    "multiply_add",
    "quantize",
    "subtract",
    "where",
}


def hoist_parameters(module: Module) -> None:
    for function in module.functions():
        terms = [each for nest in function.nests for each in (nest.value, nest.source) if each]
        if any(node.dtype in ("int8", "uint8") for node in subexpressions(*terms)):
            function.nests = list(map(_Parameters().hoisted, function.nests))


class _Parameters:
    def __init__(self) -> None:
        self._loads: dict[Expr, Expr] = {}

    def hoisted(self, nest: Nest) -> Nest:
        value, source = (each and rewritten(each, self._replaced, addresses=True) for each in (nest.value, nest.source))
        return replace(nest, value=value or nest.value, source=source)

    def _replaced(self, node: Expr) -> Expr | None:
        return expr(node.op, node.dtype, *map(self._load, node.args)) if node.op in TAKE_PARAMETERS else None

    def _load(self, node: Expr) -> Expr:
        if node.op != "constant" or not node.data or node.dtype not in ("float32", "int32", "int8", "uint8"):
            return node
        if node not in self._loads:
            buffer = Tensor.constant("parameter", np.array(node.data, node.dtype))
            self._loads[node] = expr("load", node.dtype, data=Access(buffer, Index.of(0)))
        return self._loads[node]
