"""Fold the constant scales and shifts after a sum of products, such as bias and batch norm, into one multiply-add.

That costs what adding a bias does, so the weights can stay as they are.
"""

from dataclasses import dataclass, replace

import numpy as np

from opforge.graph import Tensor
from ops.ir.expressions import Access, Expr, expr, literal
from ops.ir.indices import Index
from ops.ir.module import Module

# Larger constants are no bias or scale, and would be copied.
MAX_VALUES = 1 << 16
ROUND_STEPS = np.float32(256)


@dataclass(frozen=True)
class _Affine:
    """`base * scale + shift`, after this many steps. Scales and shifts are scalars, or are read at `address`."""

    base: Expr
    scale: np.ndarray
    shift: np.ndarray | None = None
    address: Index | None = None
    steps: int = 0
    # Whether the base is the sum times something else, as in a swish.
    is_gated: bool = False


def are_round(weights: np.ndarray) -> bool:
    """Whether sums with these weights may be exact, as counts and masks are, so that a new rounding would show."""
    with np.errstate(over="ignore"):
        return all(np.array_equal(part * ROUND_STEPS, np.rint(part * ROUND_STEPS)) for part in np.atleast_2d(weights))


def fold_scales(module: Module) -> None:
    for function in module.functions():
        if len(function.stages) == 1 and not function.stages[0].plain:
            function.nests = [
                replace(nest, value=_folded(nest.value, nest.source)) if nest.source and nest.combine == "add" else nest
                for nest in function.nests
            ]


def _folded(value: Expr, source: Expr) -> Expr:
    """Only what follows from an inexact sum is changed: its last bits depend on the order of its terms anyway."""
    factors = source.args if (source.op, source.dtype) == ("multiply", "float32") else ()
    weights = (factor.data.buffer.value for factor in factors if factor.op == "load")
    if all(each is None or are_round(each) for each in weights):
        return value
    forms: dict[Expr, _Affine | None] = {}
    folded: dict[Expr, Expr] = {}

    def form(node: Expr) -> _Affine | None:
        if node not in forms:
            operands = list(map(form, node.args))
            follows_sum = node.op == "reduced" or any(operands)
            is_gated = node.op == "multiply" and any(each and each.base.op == "reduced" for each in operands)
            unscaled = _Affine(node, np.array(1.0), is_gated=is_gated)
            forms[node] = (_extended(node, operands) or unscaled) if follows_sum else None
        return forms[node]

    def fold(node: Expr) -> Expr:
        if node not in folded:
            affine = form(node)
            if affine and (affine.steps > 1 or (affine.steps and node.op == "divide")):
                folded[node] = _as_expr(affine, fold(affine.base))
            elif affine and node.op == "maximum" and node.args[1] is literal(0.0, "float32"):
                # One instruction, where telling the zeros apart takes three. NaN still passes.
                x, zero = map(fold, node.args)
                folded[node] = expr("where", "float32", expr("greater", "bool", zero, x), zero, x)
            else:
                folded[node] = expr(node.op, node.dtype, *map(fold, node.args), data=node.data) if affine else node
        return folded[node]

    return fold(value)


def _extended(node: Expr, operands: list[_Affine | None]) -> _Affine | None:
    if node.dtype != "float32" or node.op not in ("add", "subtract", "multiply", "divide"):
        return None
    swapped = operands[0] is None and node.op in ("add", "multiply")
    before, other = operands[swapped], node.args[not swapped]
    # An activation may give an exact value, such as 0 or 1, on which a later floor or a small epsilon relies.
    if before is None or not (before.base.op == "reduced" or (before.is_gated and before.shift is None)):
        return None
    if other.op == "constant":
        values, address = np.array(other.data, "float64"), before.address
    elif other.op == "load" and other.data.buffer.value is not None and other.data.buffer.size <= MAX_VALUES:
        values, address = other.data.buffer.value.astype("float64").ravel(), other.data.address
        sizes = {each.size for each in (before.scale, before.shift) if each is not None and each.ndim}
        if before.address not in (None, address) or sizes - {values.size}:
            return None
    else:
        return None
    with np.errstate(all="ignore"):
        values = {"subtract": -values, "divide": 1 / values}.get(node.op, values)
        if node.op in ("add", "subtract"):
            scale, shift = before.scale, values if before.shift is None else before.shift + values
        else:
            scale, shift = before.scale * values, None if before.shift is None else before.shift * values
    if not all(map(is_ordinary, (values, scale, 0 if shift is None else shift))):
        return None
    return replace(before, scale=scale, shift=shift, address=address, steps=before.steps + 1)


def is_ordinary(values: np.ndarray | float) -> bool:
    """Whether float32 holds these without overflow, and without making 0 of any."""
    sizes, limits = np.abs(values), np.finfo("float32")
    return bool(np.all((sizes == 0) | ((sizes >= limits.tiny) & (sizes <= limits.max))))


def _as_expr(affine: _Affine, base: Expr) -> Expr:
    def constant(values: np.ndarray) -> Expr:
        if not values.ndim or affine.address is None:
            return literal(np.float32(values).item(), "float32")
        return expr("load", "float32", data=Access(Tensor.constant("folded", values.astype("float32")), affine.address))

    if affine.shift is None:
        return expr("multiply", "float32", base, constant(affine.scale))
    return expr("multiply_add", "float32", base, constant(affine.scale), constant(affine.shift))
