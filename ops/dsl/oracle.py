"""Evaluate a program with NumPy. Nothing here uses TVM, or any of the rewriting that a native build does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from opforge.graph import Tensor
from ops.dsl import primitives
from ops.dsl.error_bounds import NONE, Estimate, distance, slack_of, unknown_where
from ops.dsl.oracle_ops import estimate_op
from ops.dsl.oracle_sums import Total, contract
from ops.dsl.primitives import Grid, gather, grid_over
from ops.dsl.traced import Axis, Compute, Expr, Program, Reshape, Step, points, walk

# Of a block of points that is evaluated at once, and of an operand of a matrix product.
BLOCK_POINTS, MATRIX_POINTS = 2**16, 2**22


@dataclass
class Evaluation:
    """`may_fail` says that an index in doubt might be out of range, so that a right library may fail its run.

    Of a step that is more than `most_work`, only evenly spread blocks are evaluated. The rest has infinite slack.
    With `flushes`, a float32 denormal may as well be zero.
    """

    tensors: dict[Tensor, Estimate]
    with_slack: bool = True
    most_work: float = math.inf
    flushes: bool = False
    may_fail: bool = False
    is_partial: bool = False
    outputs: list[Estimate] = field(default_factory=list)
    # By the tensor and its maximum or minimum: where only one element can be that extreme.
    _clear_wins: dict[tuple[Tensor, ...], np.ndarray] = field(default_factory=dict)

    def of(self, tensor: Tensor) -> Estimate:
        return self.tensors[tensor] if tensor.value is None else Estimate(tensor.value)

    def step(self, step: Step) -> list[Estimate]:
        if isinstance(step, Compute):
            found = self._compute(step)
            if (
                step.combine in ("maximum", "minimum")
                and step.body.op == "read"
                and not self.of(step.body.data).is_exact
            ):
                self._clear_wins[step.body.data, step.output] = self._contenders(step, found) == 1
            return [found]
        if isinstance(step, Reshape):
            source, shape = self.of(step.source), step.output.shape
            slack = NONE if source.is_exact else np.broadcast_to(source.slack, source.values.shape).reshape(shape)
            return [Estimate(source.values.reshape(shape), slack)]
        return estimate_op(step, [self.of(each) if each else None for each in step.inputs], self.with_slack)

    def _compute(self, step: Compute) -> Estimate:
        every, rank = step.axes + step.reduced, len(step.axes)
        factors = step.body.args if _is_product(step) else ()
        groups = [frozenset(step.axes), *(each.axes for each in factors)] if factors else [frozenset(every)]
        values, slack = np.zeros(step.output.shape, step.output.dtype), NONE
        sizes = _block_sizes(every, groups, MATRIX_POINTS if factors else BLOCK_POINTS)
        blocks = list(_blocks(step.axes, sizes))
        if (count := int(len(blocks) * min(1, self.most_work / (_work(step) + 1))) + 2) < len(blocks):
            blocks, slack = (
                [blocks[n * (len(blocks) - 1) // (count - 1)] for n in range(count)],
                np.full(values.shape, np.inf),
            )
            self.is_partial = True
            self.may_fail |= any(node.op == "checked" for node in walk(step.body))
        for outer in blocks:
            if step.combine:
                total = Total(step, is_product=bool(factors))
                for inner in _blocks(step.reduced, sizes):
                    grid, shape = grid_over(every, outer + inner), tuple(map(len, outer + inner))
                    terms = self._terms(factors or [step.body], grid)
                    if factors:
                        total.take_sums(*contract(terms[0], terms[1], shape, rank))
                    else:
                        total.take(terms[0], shape, rank)
                found = total.result()
            else:
                (found,) = self._terms([step.body], grid_over(every, outer))
            block = _slices(outer)
            values[block] = found.values
            if self.with_slack and not (found.is_exact and slack is NONE):
                slack = np.zeros(step.output.shape) if slack is NONE else slack
                slack[block] = found.slack
        return Estimate(values, slack)

    def _contenders(self, step: Compute, extreme: Estimate) -> np.ndarray:
        """How many terms are within rounding of their extreme."""
        every, rank = step.axes + step.reduced, len(step.axes)
        counts, slack = np.zeros(step.output.shape, int), np.broadcast_to(extreme.slack, step.output.shape)
        for spans in _blocks(every, _block_sizes(every, [frozenset(every)], BLOCK_POINTS)):
            (terms,), block = self._terms([step.body], grid_over(every, spans)), _slices(spans[:rank])
            spread = (*block, *[None] * len(step.reduced))
            is_near = ~(distance(terms.values, extreme.values[spread]) > terms.slack + slack[spread])
            counts[block] += np.broadcast_to(is_near, tuple(map(len, spans))).sum(tuple(range(rank, len(every))))
        return counts

    def _terms(self, roots: Sequence[Expr], grid: Grid) -> list[Estimate]:
        known: dict[Expr, Estimate] = {}
        for node in sorted(walk(*roots), key=lambda node: node.depth):
            found = self._node(node, [known[arg] for arg in node.args], grid)
            known[node] = found.flushed() if self.flushes else found
            pair = tuple(arg.data for arg in node.args if arg.op == "read")
            if node.op == "equal" and pair in self._clear_wins:
                # As in argmax. The winner equals itself, however it was rounded.
                is_clear = gather(self._clear_wins[pair], [known[index].values for index in node.args[1].args])
                known[node] = Estimate(
                    known[node].values, np.where(known[node].values & is_clear, 0, known[node].slack)
                )
        return [known[root] for root in roots]

    def _node(self, node: Expr, operands: Sequence[Estimate], grid: Grid) -> Estimate:
        arrays = [operand.values for operand in operands]
        if node.op == "read":
            source = self.of(node.data)
            slack = NONE if source.is_exact else gather(np.broadcast_to(source.slack, node.data.shape), arrays)
            doubts = (unknown_where(index.slack > 0) for index in operands if not index.is_exact)
            return Estimate(gather(source.values, arrays), sum(doubts, slack))
        self.may_fail |= node.op == "checked" and not operands[0].is_exact
        values = primitives.apply(node, arrays, grid, {})
        return Estimate(values, slack_of(node, operands, values) if self.with_slack else NONE)


def _is_product(step: Compute) -> bool:
    """Whether a matrix product saves evaluating each of its terms."""
    is_sum_of_products = (step.combine, step.body.op) == ("add", "multiply")
    return is_sum_of_products and all(points(each.axes) < points(step.body.axes) for each in step.body.args)


def _block_sizes(axes: Sequence[Axis], groups: Sequence[frozenset[Axis]], most: int) -> dict[Axis, int]:
    """Outer axes are cut first, until the block of each group of axes is small enough."""
    sizes = {axis: max(axis.extent, 1) for axis in axes}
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


def _work(step: Compute) -> float:
    terms, nodes = points(step.axes + step.reduced), list(walk(step.body))
    if _is_product(step):
        terms, nodes = terms // (100 if "float" in step.body.dtype else 1), nodes[1:]
    return terms + sum(points(node.axes) * (8 if node.op in primitives.INEXACT else 1) for node in nodes)


def work(program: Program) -> float:
    """Roughly, how many simple values an evaluation takes. A term of a float matrix product counts for little."""
    return sum(_work(step) for step in program.steps if isinstance(step, Compute))


def is_reproducible(program: Program) -> bool:
    """Whether its evaluation gives the same bits on every CPU."""

    def depends_on_cpu(step: Step) -> bool:
        if isinstance(step, Compute):
            floats = [node for node in walk(step.body) if "float" in node.dtype]
            return any(node.op in primitives.INEXACT for node in floats) or (step.body in floats and _is_product(step))
        return not isinstance(step, Reshape) and any("float" in each.dtype for each in step.outputs)

    return not any(map(depends_on_cpu, program.steps))


@np.errstate(all="ignore")
def estimate(
    program: Program,
    arrays: Sequence[np.ndarray],
    with_slack: bool = True,
    most_work: float = math.inf,
    flushes: bool = False,
) -> Evaluation:
    """Raises `primitives.OutOfRange` where a library would fail its run, and `oracle_ops.NoOracle`."""
    inputs = {tensor: Estimate(array) for tensor, array in zip(program.inputs, arrays, strict=True)}
    state = Evaluation(inputs, with_slack, most_work, flushes)
    last_use = {tensor: step for step in program.steps for tensor in step.inputs if tensor not in program.outputs}
    for step in program.steps:
        results = (each.flushed() if flushes else each for each in state.step(step))
        state.tensors.update(zip(step.outputs, results, strict=True))
        for tensor in (tensor for tensor in step.inputs if tensor and last_use.get(tensor) is step):
            state.tensors.pop(tensor, None)
    state.outputs = list(map(state.of, program.outputs))
    return state


def evaluate(program: Program, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [each.values for each in estimate(program, arrays, with_slack=False).outputs]
