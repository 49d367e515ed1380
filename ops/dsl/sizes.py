"""Symbolic sizes in a source. To it, one is a Python integer whose value is not known yet, as an index is."""

import math
import operator
from collections.abc import Callable
from typing import Any

from ops.ir import dimensions
from ops.ir.dimensions import Dim, at_most, equal, less, maximum, minimum
from ops.ir.expressions import Expr

# The bound of a dimension that an export leaves open. A request's are all lower.
OPEN = 2**31 - 1
MAX_POWER = 4
ON_SIZES: dict[str, Callable[..., Dim]] = {
    "abs": abs,
    "add": operator.add,
    "cast": lambda size: size,
    "equal": equal,
    "floor_divide": dimensions.floor_divide,
    "greater": lambda a, b: less(b, a),
    "greater_equal": lambda a, b: at_most(b, a),
    "less": less,
    "less_equal": at_most,
    "logical_and": minimum,
    "logical_not": lambda truth: 1 - truth,
    "logical_or": maximum,
    "maximum": maximum,
    "minimum": minimum,
    "mod": lambda a, b: a - dimensions.floor_divide(a, b) * b,
    "multiply": operator.mul,
    "negative": operator.neg,
    "not_equal": lambda a, b: 1 - equal(a, b),
    "subtract": operator.sub,
    "where": dimensions.select,
}
ROUNDED: dict[str, Callable[[Dim, Dim], Dim]] = {
    "cast": dimensions.divided,
    "ceil": dimensions.ceil_divide,
    "floor": dimensions.floor_divide,
    "trunc": dimensions.divided,
}


def as_size(node: Expr) -> Dim | None:
    """If it is a whole number or a truth that follows from sizes alone."""
    if node.op in ("size", "constant"):
        return node.data if node.op == "size" else int(node.data) if float(node.data).is_integer() else None
    if node.axes or node.reads_data or node.dtype not in ("bool", "int64", "float64"):
        return None
    if node.op in ROUNDED and node.args[0].op == "divide" and (node.op != "cast" or node.dtype == "int64"):
        operands: list[Any] = list(map(as_size, node.args[0].args))
        return None if None in operands else ROUNDED[node.op](*operands)
    operands = list(map(as_size, node.args))
    if None in operands:
        return None
    if node.op == "cast" and node.dtype == "bool":
        return 1 - equal(operands[0], 0)
    if node.op == "power" and operands[1] in range(MAX_POWER + 1):
        return math.prod([operands[0]] * operands[1])
    return ON_SIZES[node.op](*operands) if node.op in ON_SIZES else None


def is_open(size: Dim) -> bool:
    return any(symbol.high == OPEN for symbol in dimensions.elements_of(size))


def largest(size: Dim) -> int:
    """For a limit. What an export leaves open counts as small."""
    return dimensions.least(size) if is_open(size) else dimensions.most(size)
