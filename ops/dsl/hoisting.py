"""Rearrange a traced function for speed: what a loop would compute again and again is computed once, before it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from opforge.graph import Tensor
from ops.dsl import traced
from ops.dsl.bounds import linear
from ops.dsl.builder import MAX_DEPTH, MAX_SIZE
from ops.dsl.definitions import is_contraction
from ops.dsl.primitives import INEXACT, grid_over, values_of
from ops.dsl.softmax import with_plain_softmaxes
from ops.dsl.traced import Compute, Operation, TracedFunction, constant, points, position, read
from ops.ir.dimensions import is_static, least, maximum, typical
from ops.ir.expressions import Expr, expr, subexpressions
from ops.ir.indices import Axis

# In simple vector instructions.
COSTS = dict.fromkeys(INEXACT, 20) | dict.fromkeys(("divide", "sqrt", "floor_divide", "mod", "fmod"), 8)
WORTH_A_TENSOR = 8
# A table that depends on no data is computed when compiling, up to this size.
MAX_TABLE = 2**20
MAX_UNROLLED_WINDOW = 9
# A device recurses over what it fuses.
MAX_FUSED_DEPTH = 2 * MAX_DEPTH
BENDS = {"clamp", "maximum", "minimum", "where", "mod", "abs"}


def prepared(function: TracedFunction) -> list[Operation]:
    operations: list[Operation] = []
    for operation in with_plain_softmaxes(_with_whole_terms(function)):
        operations += (
            _hoisted(_unrolled(operation)) if isinstance(operation, Compute) and operation.output.size else [operation]
        )
    return _within_depth(operations)


def _with_whole_terms(function: TracedFunction) -> list[Operation]:
    """A reduction takes in the tensors that only it reads, so that `(a[:, None] * b).sum(-1)` is seen as a product."""
    reads = (tensor for operation in function.operations for tensor in set(operation.inputs))
    readers = Counter([*function.outputs, *reads])
    operations: dict[Tensor, Operation] = {}
    for operation in function.operations:
        while (
            isinstance(operation, Compute)
            and operation.combine
            and (pair := next(_sole_terms(operation, operations, readers), None))
        ):
            node, inner = pair
            body = traced.substitute(inner.body, dict(zip(inner.axes, node.args, strict=True)))
            operation = replace(operation, body=traced.rewrite(operation.body, {node: body}.get))
            del operations[inner.output]
        operations[operation.outputs[0]] = operation
    return list(operations.values())


def _sole_terms(
    operation: Compute, operations: dict[Tensor, Operation], readers: Counter[Tensor | None]
) -> Iterator[tuple[Expr, Compute]]:
    reads = [node for node in subexpressions(operation.body) if node.op == "read"]
    for node in reads:
        inner = operations.get(node.data)
        if not isinstance(inner, Compute) or inner.combine or readers[node.data] > 1 or node.dtype == "float16":
            continue
        is_shallow = operation.body.depth + inner.body.depth <= MAX_DEPTH
        is_small = is_shallow and operation.body.size * inner.body.size <= MAX_SIZE
        covers_all = node.data.size == points(operation.axes + operation.reduced) == points(node.axes)
        is_once = covers_all and sum(each.data is node.data for each in reads) == 1
        if is_small and is_once and not any(each.op == "checked" for each in subexpressions(inner.body, node)):
            yield node, inner


def _is_index(node: Expr) -> bool:
    is_whole = node.dtype in ("int64", "bool")
    return is_whole and all(each.dtype in ("int64", "bool") and each.op != "read" for each in subexpressions(node))


def _bends(node: Expr, reduced: tuple[Axis, ...]) -> bool:
    """Whether it treats the edges of a window in their own way."""
    bends = (each for each in subexpressions(node) if each.op in BENDS or each.dtype == "bool")
    return any(not each.axes.isdisjoint(reduced) and len(each.axes) > 1 and _is_index(each) for each in bends)


def _unrolled(operation: Compute) -> Compute:
    """Without its reduction, a small stencil's loops can be cut at the edges."""
    body, taps = operation.body, points(operation.reduced)
    is_small = is_static(taps) and taps <= MAX_UNROLLED_WINDOW and body.size * taps <= MAX_SIZE
    if not (operation.combine and is_small and body.dtype != "float16" and _bends(body, operation.reduced)):
        return operation
    places = product(*(map(constant, range(axis.extent)) for axis in operation.reduced))
    terms = (traced.substitute(operation.body, dict(zip(operation.reduced, place, strict=True))) for place in places)
    total = reduce(lambda a, b: expr(str(operation.combine), a.dtype, a, b), terms)
    return Compute(operation.output, operation.axes, total)


def _cost(node: Expr) -> int:
    arithmetic = (each for each in subexpressions(node) if each.args and each.op != "read" and not _is_index(each))
    return sum(COSTS.get(each.op, 2 if each.dtype == "float64" else 1) for each in arithmetic)


def _hoisted(operation: Compute) -> list[Compute]:
    before: list[Compute] = []
    total = typical(points(operation.axes + operation.reduced))
    factors = operation.body.args if is_contraction(operation) else ()

    def replacement(node: Expr) -> Expr | None:
        if not node.args:
            return node
        if any(least(axis.extent) == 0 for axis in node.axes):
            return None
        if _bends(node, operation.reduced) and not (node.dtype == "int64" and _is_index(node)):
            body, index = _over_windows(node)
        elif (node in factors and node.op != "read") or _cost(node) >= WORTH_A_TENSOR:
            body, index = node, {axis: position(axis) for axis in traced.in_order(node.axes)}
        else:
            return None
        axes = tuple(index)
        count = typical(points(axes))
        if body.is_known and count <= MAX_TABLE and (2 * count <= total or _cost(node) >= COSTS["exp"]):
            table = np.broadcast_to(values_of(body, grid_over(axes)), traced.shape_over(axes))
            return read(Tensor.constant("table", table.copy()), *index.values())
        largest = max(typical(each.size) for each in (operation.output, *operation.inputs))
        if 2 * count > total or count > largest * 4:
            return None
        before.extend(
            _hoisted(Compute(Tensor("hoisted", traced.shape_over(axes), body.dtype), axes, body, stored=True))
        )
        return read(before[-1].output, *index.values())

    body = traced.rewrite(operation.body, replacement)
    return [*before, replace(operation, body=body)]


def _over_windows(root: Expr) -> tuple[Expr, dict[Axis, Expr]]:
    """With an axis of its own for each sum of axes, such as `i + r`, and what each of its axes stands for."""
    sums: dict[frozenset[tuple[Expr, int]], tuple[Axis, int]] = {}
    index: dict[Axis, Expr] = {}

    def replacement(node: Expr) -> Expr | None:
        form = linear(node) if node.dtype == "int64" else None
        if not form or len(form.parts) < 2 or any(atom.op != "axis" for atom, _ in form.parts):
            return None
        key = frozenset(form.parts)
        if key not in sums:
            spans = [factor * (atom.data.extent - 1) for atom, factor in key]
            low = sum(span for span, (_, factor) in zip(spans, key, strict=True) if factor < 0)
            axis = Axis(maximum(sum(spans) - 2 * low + 1, 0), serial=min(atom.data.serial for atom, _ in form.parts))
            sums[key], index[axis] = (axis, low), expr("subtract", "int64", node, constant(low + form.offset))
        return expr("add", "int64", position(sums[key][0]), constant(sums[key][1] + form.offset))

    body = traced.rewrite(root, replacement)
    return body, {axis: index.get(axis) or position(axis) for axis in traced.in_order(body.axes)}


def _within_depth(operations: list[Operation]) -> list[Operation]:
    depths: dict[Tensor | None, int] = {}
    for at, operation in enumerate(operations):
        own = operation.body.depth if isinstance(operation, Compute) else 0
        depth = max((depths.get(each, 0) for each in operation.inputs), default=0) + own
        if isinstance(operation, Compute) and (operation.stored or depth > MAX_FUSED_DEPTH):
            operations[at], depth = replace(operation, stored=True), 0
        depths |= dict.fromkeys(operation.outputs, depth)
    return operations
