"""Rearrange a program for speed: what a loop would compute again and again is computed once, before it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from opforge.graph import Tensor
from ops.dsl.bounds import linear
from ops.dsl.builder import MAX_DEPTH, MAX_SIZE
from ops.dsl.definitions import is_contraction
from ops.dsl.primitives import INEXACT, grid_over, values_of
from ops.dsl.traced import (
    Axis,
    Compute,
    Expr,
    Program,
    Step,
    constant,
    expr,
    in_order,
    points,
    position,
    read,
    rewrite,
    shape_over,
    substitute,
    walk,
)

# In simple vector instructions.
COSTS = dict.fromkeys(INEXACT, 20) | dict.fromkeys(("divide", "sqrt", "floor_divide", "mod", "fmod"), 8)
WORTH_A_TENSOR = 8
# A table that depends on no data is computed when compiling, up to this size.
MAX_TABLE = 2**20
MAX_UNROLLED_WINDOW = 9
# A device recurses over what it fuses.
MAX_FUSED_DEPTH = 2 * MAX_DEPTH
BENDS = {"clamp", "maximum", "minimum", "where", "mod", "abs"}


def prepared(program: Program) -> list[Step]:
    steps: list[Step] = []
    for step in _with_whole_terms(program):
        steps += _hoisted(_unrolled(step)) if isinstance(step, Compute) and step.output.size else [step]
    return _within_depth(steps)


def _with_whole_terms(program: Program) -> list[Step]:
    """A reduction takes in the tensors that only it reads, so that `(a[:, None] * b).sum(-1)` is seen as a product."""
    readers = Counter([*program.outputs, *(tensor for step in program.steps for tensor in set(step.inputs))])
    steps: dict[Tensor, Step] = {}
    for step in program.steps:
        while isinstance(step, Compute) and step.combine and (pair := next(_sole_terms(step, steps, readers), None)):
            node, inner = pair
            body = substitute(inner.body, dict(zip(inner.axes, node.args, strict=True)))
            step = replace(step, body=rewrite(step.body, {node: body}.get))
            del steps[inner.output]
        steps[step.outputs[0]] = step
    return list(steps.values())


def _sole_terms(
    step: Compute, steps: dict[Tensor, Step], readers: Counter[Tensor | None]
) -> Iterator[tuple[Expr, Compute]]:
    reads = [node for node in walk(step.body) if node.op == "read"]
    for node in reads:
        inner = steps.get(node.data)
        if not isinstance(inner, Compute) or inner.combine or readers[node.data] > 1 or node.dtype == "float16":
            continue
        is_small = step.body.depth + inner.body.depth <= MAX_DEPTH and step.body.size * inner.body.size <= MAX_SIZE
        is_once = sum(each.data is node.data for each in reads) == 1 and node.data.size == points(
            step.axes + step.reduced
        ) == points(node.axes)
        if is_small and is_once and not any(each.op == "checked" for each in walk(inner.body, node)):
            yield node, inner


def _is_index(node: Expr) -> bool:
    return node.dtype in ("int64", "bool") and all(
        each.dtype in ("int64", "bool") and each.op != "read" for each in walk(node)
    )


def _bends(node: Expr, reduced: tuple[Axis, ...]) -> bool:
    """Whether it treats the edges of a window in their own way."""
    return any(
        (each.op in BENDS or each.dtype == "bool")
        and not each.axes.isdisjoint(reduced)
        and len(each.axes) > 1
        and _is_index(each)
        for each in walk(node)
    )


def _unrolled(step: Compute) -> Compute:
    """Without its reduction, a small stencil's loops can be cut at the edges."""
    is_small = points(step.reduced) <= MAX_UNROLLED_WINDOW and step.body.size * points(step.reduced) <= MAX_SIZE
    if not (step.combine and is_small and step.body.dtype != "float16" and _bends(step.body, step.reduced)):
        return step
    places = product(*(map(constant, range(axis.extent)) for axis in step.reduced))
    terms = (substitute(step.body, dict(zip(step.reduced, place, strict=True))) for place in places)
    return Compute(step.output, step.axes, reduce(lambda a, b: expr(str(step.combine), a.dtype, a, b), terms))


def _cost(node: Expr) -> int:
    return sum(
        COSTS.get(each.op, 2 if each.dtype == "float64" else 1)
        for each in walk(node)
        if each.args and each.op != "read" and not _is_index(each)
    )


def _hoisted(step: Compute) -> list[Compute]:
    before: list[Compute] = []
    total, factors = points(step.axes + step.reduced), step.body.args if is_contraction(step) else ()

    def replacement(node: Expr) -> Expr | None:
        if not node.args:
            return node
        if _bends(node, step.reduced) and not (node.dtype == "int64" and _is_index(node)):
            body, index = _over_windows(node)
        elif (node in factors and node.op != "read") or _cost(node) >= WORTH_A_TENSOR:
            body, index = node, {axis: position(axis) for axis in in_order(node.axes)}
        else:
            return None
        axes = tuple(index)
        if (
            not body.reads_data
            and points(axes) <= MAX_TABLE
            and (2 * points(axes) <= total or _cost(node) >= COSTS["exp"])
        ):
            table = np.broadcast_to(values_of(body, grid_over(axes)), shape_over(axes))
            return read(Tensor.constant("table", table.copy()), *index.values())
        if 2 * points(axes) > total or points(axes) > max(each.size for each in (step.output, *step.inputs)) * 4:
            return None
        before.extend(_hoisted(Compute(Tensor("hoisted", shape_over(axes), body.dtype), axes, body, stored=True)))
        return read(before[-1].output, *index.values())

    body = rewrite(step.body, replacement)
    return [*before, replace(step, body=body)]


def _over_windows(root: Expr) -> tuple[Expr, dict[Axis, Expr]]:
    """With an axis of its own for each sum of axes, such as `i + r`, and what each of its axes stands for."""
    sums: dict[frozenset[tuple[Expr, int]], tuple[Axis, int]] = {}
    index: dict[Axis, Expr] = {}

    def replacement(node: Expr) -> Expr | None:
        form = linear(node) if node.dtype == "int64" else None
        if not form or len(form.factors) < 2 or any(atom.op != "axis" for atom in form.factors):
            return None
        key = frozenset(form.factors.items())
        if key not in sums:
            spans = [factor * (atom.data.extent - 1) for atom, factor in key]
            low = sum(min(span, 0) for span in spans)
            axis = Axis(sum(map(abs, spans)) + 1, serial=min(atom.data.serial for atom in form.factors))
            sums[key], index[axis] = (axis, low), expr("subtract", "int64", node, constant(low + form.offset))
        return expr("add", "int64", position(sums[key][0]), constant(sums[key][1] + form.offset))

    body = rewrite(root, replacement)
    return body, {axis: index.get(axis) or position(axis) for axis in in_order(body.axes)}


def _within_depth(steps: list[Step]) -> list[Step]:
    depths: dict[Tensor | None, int] = {}
    for at, step in enumerate(steps):
        depth = max((depths.get(each, 0) for each in step.inputs), default=0) + (
            step.body.depth if isinstance(step, Compute) else 0
        )
        if isinstance(step, Compute) and (step.stored or depth > MAX_FUSED_DEPTH):
            steps[at], depth = replace(step, stored=True), 0
        depths |= dict.fromkeys(step.outputs, depth)
    return steps
