"""Calls, branches and loops, written out in a straight line.

Mappings need constants that only a pass of its own has, such as the index of a tensor list, so no `Loop` can hold them.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from opforge.errors import InputError
from workers.converters.common.source import SourceModel
from workers.converters.common.subgraph_extraction import nodes_between
from workers.converters.common.translation import Translator
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import either
from workers.graph.refusals import NotConstant
from workers.graph.types import TensorType

MAX_PASSES = 10_000
# Loops within loops, and functions that call others twice, grow far faster than their file.
MAX_TENSORS = 1_000_000

# One of two results by a scalar condition. A format has its own if its results are more than tensors.
Select = Callable[[GraphBuilder, Value, Any, Any], Any]


def require_few_passes(g: GraphBuilder, passes: int) -> None:
    if passes > MAX_PASSES or len(g.values) > MAX_TENSORS:
        problem = f"it unrolls to over {MAX_PASSES} passes or {MAX_TENSORS} tensors"
        raise InputError("too_large", f'{problem}; give a shorter sequence in "inputs"')


class Body:
    """A function, a branch or a loop's body. Each call runs only the nodes whose inputs have changed.

    So what a loop computes from its weights is there once.
    """

    def __init__(self, g: Translator, graph: SourceModel) -> None:
        self.g, self.graph = g, graph
        self._tensors: dict[str, Any] = {}
        self._nodes = nodes_between(graph, (), graph.outputs)[0]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        g, graph = self.g, self.graph
        require_few_passes(g, 1)
        given = dict(zip(map(graph.resolve, graph.inputs), inputs, strict=True))
        changed = {name for name, value in given.items() if self._tensors.get(name) is not value}
        stale = []
        for node in self._nodes:
            if node.outputs[0] not in self._tensors or not changed.isdisjoint(node.reads()):
                stale.append(node)
                changed.update(node.outputs)
        kept = {name: value for name, value in self._tensors.items() if name not in changed}
        self._tensors = g.run(graph, stale, kept | given)
        return [g.read(graph, self._tensors, graph.resolve(name)) for name in graph.outputs]


def branch(
    g: Translator,
    conditions: Sequence[Value],
    sides: Sequence[SourceModel | None],
    inputs: Sequence[Any],
    select: Select = either,
) -> list[Any]:
    """The first side whose condition holds, and else the last. A side that is None gives the inputs."""

    def run(side: SourceModel | None) -> list[Any]:
        return Body(g, side)(inputs) if side else list(inputs)

    undecided, last = [], sides[-1]
    for condition, side in zip(conditions, sides[:-1], strict=True):
        if condition.value is None:
            undecided.append((condition, side))
        elif condition.value:
            last = side
            break
    with g.only_if(*((condition, False) for condition, _ in undecided)):
        results = run(last)
    for condition, side in reversed(undecided):
        with g.only_if((condition, True)):
            pairs = zip(run(side), results, strict=False)
        results = [select(g, condition, *pair) for pair in pairs]
    return results


def unroll(
    g: Translator,
    test: Callable[[list[Any]], list[Value]],
    body: SourceModel,
    inputs: Sequence[Any],
    select: Select = either,
) -> list[Any]:
    """It goes on while all the scalars that `test` gives hold. One must be a constant, and then others may be data.

    What the body gives no result for stays as it is.
    """
    step, is_running = Body(g, body), g.constant(True)
    state = results = list(inputs)
    for number in count():
        require_few_passes(g, number)
        with g.only_if((is_running, True)):
            terms = test(state)
        bounds = [bool(term.value) for term in terms if term.value is not None]
        if not all(bounds):
            break
        for term in terms:
            is_running = is_running if term.value is not None else g.And(is_running, term)
        with g.only_if((is_running, True)):
            state = step(state) + state[len(body.outputs) :]
        # One pass shows which of the body's nodes are refused.
        if g.refused:
            return [g.tensor(TensorType()) for _ in inputs]
        if not bounds:
            problem = "how often it loops depends on the data or on a dynamic size"
            advice = 'give the shapes in "inputs", or export it with a fixed limit'
            raise NotConstant(f"{problem}; {advice}", [term.name for term in terms])
        if is_running.value is None:
            # Once the data has ended the loop its results stay, while its counters run on to the bound.
            results = [select(g, is_running, new, old) for new, old in zip(state, results, strict=True)]
            state = [new if isinstance(new, Value) else result for new, result in zip(state, results, strict=True)]
        else:
            results = state
    return results
