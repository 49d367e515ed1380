"""What an expression costs, in vector instructions."""

from __future__ import annotations

from ops.ir.expressions import Expr, subexpressions

# Rough costs in simple vector instructions, for deciding what is worth threads or unrolling. The rest cost 1.
COSTS = {"divide": 6, "sqrt": 8, "exp": 12, "log": 14, "expm1": 18, "log1p": 22, "sigmoid": 22, "tanh": 26, "erf": 26}
COSTS |= {"fmod": 20, "mod": 26, "power": 45, "cos": 40, "sin": 40, "quantize": 4}


def cost_of(*terms: Expr | None) -> int:
    return sum(COSTS.get(node.op, 1) for node in subexpressions(*filter(None, terms)) if node.op != "constant")
