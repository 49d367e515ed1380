"""Evaluate a traced function with NumPy. Nothing here uses TVM, or any of the rewriting that a native build does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from opforge.graph import Tensor
from ops.dsl import primitives
from ops.dsl.error_bounds import NONE, Estimate, distance, error_bound_of, unknown_where
from ops.dsl.oracle_ops import estimate_op
from ops.dsl.oracle_sums import Total, contract
from ops.dsl.primitives import Grid, gather, grid_over
from ops.dsl.traced import Compute, Operation, PortCast, Reshape, TracedFunction, points
from ops.ir.expressions import Expr, subexpressions
from ops.ir.indices import Axis

# Of a block of points that is evaluated at once, and of an operand of a matrix product.
BLOCK_POINTS, MATRIX_POINTS = 2**16, 2**22


@dataclass
class Evaluation:
    """`may_fail` says that an index in doubt might be out of range, so that a right library may fail its run.

    Of an operation that is more than `most_work`, only evenly spread blocks are evaluated. The rest has an infinite
    error bound. With `flushes`, a float32 denormal may as well be zero.
    """

    tensors: dict[Tensor, Estimate]
    with_bounds: bool = True
    most_work: float = math.inf
    flushes: bool = False
    may_fail: bool = False
    is_partial: bool = False
    outputs: list[Estimate] = field(default_factory=list)
    # By the tensor and its maximum or minimum: where only one element can be that extreme.
    _clear_wins: dict[tuple[Tensor, ...], np.ndarray] = field(default_factory=dict)

    def of(self, tensor: Tensor) -> Estimate:
        return self.tensors[tensor] if tensor.value is None else Estimate(tensor.value)

    def operation(self, operation: Operation) -> list[Estimate]:
        if isinstance(operation, Compute):
            found = self._compute(operation)
            is_extremum = operation.combine in ("maximum", "minimum")
            if is_extremum and operation.body.op == "read" and not self.of(operation.body.data).is_exact:
                self._clear_wins[operation.body.data, operation.output] = self._contenders(operation, found) == 1
            return [found]
        if isinstance(operation, Reshape):
            source, shape = self.of(operation.source), operation.output.shape
            error_bound = (
                NONE if source.is_exact else np.broadcast_to(source.error_bound, source.values.shape).reshape(shape)
            )
            return [Estimate(source.values.reshape(shape), error_bound)]
        if isinstance(operation, PortCast):
            return [self.of(operation.source).astype(operation.output.dtype)]
        return estimate_op(operation, [self.of(each) if each else None for each in operation.inputs], self.with_bounds)

    def _compute(self, operation: Compute) -> Estimate:
        every, rank = operation.axes + operation.reduced, len(operation.axes)
        factors = operation.body.args if _is_product(operation) else ()
        groups = [frozenset(operation.axes), *(each.axes for each in factors)] if factors else [frozenset(every)]
        values, error_bound = np.zeros(operation.output.shape, operation.output.dtype), NONE
        sizes = _block_sizes(every, groups, MATRIX_POINTS if factors else BLOCK_POINTS)
        blocks = list(_blocks(operation.axes, sizes))
        if (count := int(len(blocks) * min(1, self.most_work / (_work(operation) + 1))) + 2) < len(blocks):
            blocks = [blocks[n * (len(blocks) - 1) // (count - 1)] for n in range(count)]
            error_bound = np.full(values.shape, np.inf)
            self.is_partial = True
            self.may_fail |= any(node.op == "checked" for node in subexpressions(operation.body))
        for outer in blocks:
            if operation.combine:
                total = Total(operation, is_product=bool(factors))
                for inner in _blocks(operation.reduced, sizes):
                    grid, shape = grid_over(every, outer + inner), tuple(map(len, outer + inner))
                    terms = self._terms(factors or [operation.body], grid)
                    if factors:
                        total.take_sums(*contract(terms[0], terms[1], shape, rank))
                    else:
                        total.take(terms[0], shape, rank)
                found = total.result()
            else:
                (found,) = self._terms([operation.body], grid_over(every, outer))
            block = _slices(outer)
            values[block] = found.values
            if self.with_bounds and not (found.is_exact and error_bound is NONE):
                error_bound = np.zeros(operation.output.shape) if error_bound is NONE else error_bound
                error_bound[block] = found.error_bound
        return Estimate(values, error_bound)

    def _contenders(self, operation: Compute, extreme: Estimate) -> np.ndarray:
        """How many terms are within rounding of their extreme."""
        every, rank = operation.axes + operation.reduced, len(operation.axes)
        counts = np.zeros(operation.output.shape, int)
        error_bound = np.broadcast_to(extreme.error_bound, operation.output.shape)
        for spans in _blocks(every, _block_sizes(every, [frozenset(every)], BLOCK_POINTS)):
            (terms,), block = self._terms([operation.body], grid_over(every, spans)), _slices(spans[:rank])
            spread = (*block, *[None] * len(operation.reduced))
            is_near = ~(distance(terms.values, extreme.values[spread]) > terms.error_bound + error_bound[spread])
            counts[block] += np.broadcast_to(is_near, tuple(map(len, spans))).sum(tuple(range(rank, len(every))))
        return counts

    def _terms(self, roots: Sequence[Expr], grid: Grid) -> list[Estimate]:
        known: dict[Expr, Estimate] = {}
        for node in sorted(subexpressions(*roots), key=lambda node: node.depth):
            found = self._node(node, [known[arg] for arg in node.args], grid)
            known[node] = found.flushed() if self.flushes else found
            pair = tuple(arg.data for arg in node.args if arg.op == "read")
            if node.op == "equal" and pair in self._clear_wins:
                # As in argmax. The winner equals itself, however it was rounded.
                is_clear = gather(self._clear_wins[pair], [known[index].values for index in node.args[1].args])
                cleared = np.where(known[node].values & is_clear, 0, known[node].error_bound)
                known[node] = Estimate(known[node].values, cleared)
        return [known[root] for root in roots]

    def _node(self, node: Expr, operands: Sequence[Estimate], grid: Grid) -> Estimate:
        arrays = [operand.values for operand in operands]
        if node.op == "read":
            source = self.of(node.data)
            error_bound = (
                NONE if source.is_exact else gather(np.broadcast_to(source.error_bound, node.data.shape), arrays)
            )
            doubts = (unknown_where(index.error_bound > 0) for index in operands if not index.is_exact)
            return Estimate(gather(source.values, arrays), sum(doubts, error_bound))
        self.may_fail |= node.op == "checked" and not operands[0].is_exact
        values = primitives.apply(node, arrays, grid, {})
        return Estimate(values, error_bound_of(node, operands, values) if self.with_bounds else NONE)


def _is_product(operation: Compute) -> bool:
    """Whether a matrix product saves evaluating each of its terms."""
    is_sum_of_products = (operation.combine, operation.body.op) == ("add", "multiply")
    return is_sum_of_products and all(points(each.axes) < points(operation.body.axes) for each in operation.body.args)


def _block_sizes(axes: Sequence[Axis], groups: Sequence[frozenset[Axis]], most: int) -> dict[Axis, int]:
    """Outer axes are cut first, until the block of each group of axes is small enough."""
    sizes = {axis: max(int(axis.extent), 1) for axis in axes}
    for group, axis in product(groups, axes):
        if axis in group:
            others = math.prod(sizes[each] for each in group if each is not axis)
            sizes[axis] = max(1, min(sizes[axis], most // others))
    return sizes


def _blocks(axes: Sequence[Axis], sizes: dict[Axis, int]) -> Iterator[tuple[range, ...]]:
    spans = ([range(axis.extent)[at : at + sizes[axis]] for at in range(0, axis.extent, sizes[axis])] for axis in axes)
    return product(*spans)


def _slices(spans: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in spans)


def _work(operation: Compute) -> float:
    terms, nodes = points(operation.axes + operation.reduced), list(subexpressions(operation.body))
    if _is_product(operation):
        terms, nodes = terms // (100 if operation.body.dtype.is_float else 1), nodes[1:]
    return terms + sum(points(node.axes) * (8 if node.op in primitives.INEXACT else 1) for node in nodes)


def work(traced: TracedFunction) -> float:
    """Roughly, how many simple values an evaluation takes. A term of a float matrix product counts for little."""
    return sum(_work(operation) for operation in traced.operations if isinstance(operation, Compute))


def is_reproducible(traced: TracedFunction) -> bool:
    """Whether its evaluation gives the same bits on every CPU."""

    def depends_on_cpu(operation: Operation) -> bool:
        if isinstance(operation, Compute):
            floats = [node for node in subexpressions(operation.body) if node.dtype.is_float]
            is_inexact = any(node.op in primitives.INEXACT for node in floats)
            return is_inexact or (operation.body in floats and _is_product(operation))
        is_exact = isinstance(operation, Reshape | PortCast)
        return not is_exact and any(each.dtype.is_float for each in operation.outputs)

    return not any(map(depends_on_cpu, traced.operations))


@np.errstate(all="ignore")
def estimate(
    traced: TracedFunction,
    arrays: Sequence[np.ndarray],
    with_bounds: bool = True,
    most_work: float = math.inf,
    flushes: bool = False,
) -> Evaluation:
    """Raises `primitives.OutOfRange` where a library would fail its run, and `oracle_ops.NoOracle`."""
    inputs = {tensor: Estimate(array) for tensor, array in zip(traced.inputs, arrays, strict=True)}
    state = Evaluation(inputs, with_bounds, most_work, flushes)
    uses = ((tensor, operation) for operation in traced.operations for tensor in operation.inputs)
    last_use = {tensor: operation for tensor, operation in uses if tensor not in traced.outputs}
    for operation in traced.operations:
        results = (each.flushed() if flushes else each for each in state.operation(operation))
        state.tensors.update(zip(operation.outputs, results, strict=True))
        for tensor in (tensor for tensor in operation.inputs if tensor and last_use.get(tensor) is operation):
            state.tensors.pop(tensor, None)
    state.outputs = list(map(state.of, traced.outputs))
    return state


def evaluate(traced: TracedFunction, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [each.values for each in estimate(traced, arrays, with_bounds=False).outputs]
