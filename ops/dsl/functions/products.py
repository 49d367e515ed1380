"""Matrix products."""

import re
from functools import reduce
from typing import Any

from ops.dsl.arithmetic import apply
from ops.dsl.builder import Builder
from ops.dsl.folds import reduce_axes
from ops.dsl.functions.table import builtin
from ops.dsl.operands import as_array, broadcast_axes, common_dtype, element
from ops.dsl.refusals import Refusal
from ops.dsl.values import Array, describe
from ops.ir.expressions import Expr
from ops.ir.indices import Axis
from ops.library.computes import agreed, fits


def _sum_of_products(b: Builder, factors: list[Expr], axes: tuple[Axis, ...], reduced: tuple[Axis, ...]) -> Array:
    elements = [Array((), factor) for factor in factors]
    dtype = common_dtype(elements)
    product = reduce(lambda x, y: apply(b, "multiply", x, y), (Array((), element(b, each, dtype)) for each in elements))
    return b.array(axes, reduce_axes(b, "add", product.body, reduced))


@builtin("matmul")
def matmul(b: Builder, x: Any, y: Any) -> Array:
    x, y = as_array(b, x), as_array(b, y)
    if not x.ndim or not y.ndim or not fits(x.shape[-1:], [y.shape[-min(y.ndim, 2)]]):
        fix = "make the inner sizes equal, or transpose one with .T" if x.ndim and y.ndim else "use * for a number"
        raise Refusal(f"{describe(x)} and {describe(y)} have no matrix product; {fix}", code="bad_shape")
    batch = broadcast_axes([Array(each.axes[:-2], each.body) for each in (x, y)])
    rows, columns, depth = (
        [Axis(n) for n in x.shape[-2:-1]],
        [Axis(n) for n in y.shape[1:][-1:]],
        Axis(agreed(x.shape[-1], y.shape[-min(y.ndim, 2)])),
    )
    factors = [x.broadcast_at([*batch, *rows, depth]), y.broadcast_at([*batch, depth, *columns])]
    return _sum_of_products(b, factors, (*batch, *rows, *columns), (depth,))


@builtin("dot", method=True)
def dot(b: Builder, x: Any, y: Any) -> Any:
    if as_array(b, y).ndim > 2:
        raise Refusal("dot takes a vector or a matrix on its right; use @ or einsum", code="bad_shape")
    return matmul(b, x, y) if as_array(b, x).ndim and as_array(b, y).ndim else apply(b, "multiply", x, y)


@builtin("einsum")
def einsum(b: Builder, equation: Any, *operands: Any) -> Array:
    term = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
    pattern = rf"{term}(,{term})*(->{term})?"
    if not isinstance(equation, str) or not re.fullmatch(pattern, equation := equation.replace(" ", "")):
        raise Refusal('einsum takes an equation first; write one such as "ij,jk->ik"')
    left, arrow, right = equation.partition("->")
    if len(left.split(",")) != len(operands):
        raise Refusal(f"the equation has {len(left.split(','))} operands, not {len(operands)}; give one for each")
    arrays = [as_array(b, each) for each in operands]
    labels = [_labels(text, array.ndim) for text, array in zip(left.split(","), arrays, strict=True)]
    sizes: dict[str, Any] = {}
    labelled = zip(labels, arrays, strict=True)
    for label, size in (pair for names, array in labelled for pair in zip(names, array.shape, strict=True)):
        if size != 1 and sizes.get(label, 1) != 1 and not fits([sizes[label]], [size]):
            raise Refusal(f'"{label}" has the sizes {sizes[label]} and {size}; make them equal', code="bad_shape")
        sizes[label] = sizes.get(label, 1) if size == 1 else size
    right = right if arrow else "..." + "".join(sorted(n for n in sizes if n.isalpha() and left.count(n) == 1))
    kept = _labels(right, len(right.replace("...", "")) + sum(not n.isalpha() for n in sizes))
    if len(set(kept)) < len(kept) or not set(kept) <= set(sizes):
        raise Refusal("the result's labels must come from the operands; name each once")
    axes = {label: Axis(sizes[label]) for label in dict.fromkeys([*kept, *sizes])}
    factors = [array.broadcast_at([axes[n] for n in names]) for names, array in zip(labels, arrays, strict=True)]
    ordered = tuple(axes.values())
    return _sum_of_products(b, factors, ordered[: len(kept)], ordered[len(kept) :])


def _labels(text: str, rank: int) -> list[str]:
    """The axes under `...` are numbered from the right."""
    before, dots, after = text.partition("...")
    hidden = rank - len(before + after)
    if hidden < 0 or (hidden and not dots):
        raise Refusal(f'"{text}" does not name {rank} axes; give a label for each, or use ...', code="bad_shape")
    return [*before, *map(str, range(-hidden, 0)), *after]


builtin("outer")(lambda b, x, y: einsum(b, "i,j->ij", x, y))
