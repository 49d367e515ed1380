"""A source's calls, branches and loops. A call is inlined, a branch becomes an `If`, and a loop a `Loop`.

A subgraph has one form for all its runs, and only tensors pass in and out. Where that will not do, as for an axis that
follows a loop's counter, the mappings run under the unroller instead, once for each pass.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from opforge.errors import InputError
from workers.converters.common.loop_nodes import is_same_type, write_loop
from workers.converters.common.source import SourceModel
from workers.converters.common.subgraph_extraction import nodes_between
from workers.converters.common.translation import Translator
from workers.graph.builder import Value
from workers.graph.choices import either
from workers.graph.loops import add_node, as_graph, like
from workers.graph.types import TensorType
from workers.graph.unrolling import Results, Select, if_convert, unroll

# Loops within loops, and functions that call others twice, grow far faster than their file.
MAX_TENSORS = 1_000_000


class Body:
    """A function, a branch or a loop's body. Each call runs only the nodes whose inputs have changed.

    So what a loop computes from its weights is there once.
    """

    def __init__(self, g: Translator, graph: SourceModel) -> None:
        self.g, self.graph, self._emitted_to = g, graph, g.nodes
        self._tensors: dict[str, Any] = {}
        self._nodes = nodes_between(graph, (), graph.outputs)[0]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        g, graph = self.g, self.graph
        if len(g.values) > MAX_TENSORS:
            raise InputError(
                "too_large", f'it unrolls to over {MAX_TENSORS} tensors; give a shorter sequence in "inputs"'
            )
        if self._emitted_to is not g.nodes:  # One subgraph cannot read another's tensors.
            self._tensors, self._emitted_to = {}, g.nodes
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


class _Blind(Exception):
    """Behind a refused node nothing is known, so further passes would show nothing."""


def branch(g: Translator, flag: Value, sides: Sequence[Callable[[], Results]], select: Select = either) -> Results:
    """The first side is for a flag that holds. A format has its own `select` if its results are more than tensors."""
    if g.writes_subgraphs and flag.value is None and (results := _write_if(g, flag, sides)) is not None:
        return results
    return if_convert(g, flag, sides, select)


def _write_if(g: Translator, flag: Value, sides: Sequence[Callable[[], Results]]) -> Results | None:
    traces = []
    for side in sides:
        with g.subgraph() as nodes:
            traces.append((nodes, side()))
    (_, results), (_, others) = traces
    chosen = [at for at, (x, y) in enumerate(zip(results, others, strict=False)) if x is not y]
    if not chosen or not flag.dtype or not all(is_same_type(results[at], others[at]) for at in chosen):
        return None
    then, otherwise = (as_graph(g, nodes, [], [values[at] for at in chosen]) for nodes, values in traces)
    outputs = {at: like(g, results[at]) for at in chosen}
    add_node(g, "If", [flag], list(outputs.values()), then_branch=then, else_branch=otherwise)
    g.has_subgraphs = True
    return [outputs.get(at, each) for at, each in enumerate(results)]


def while_loop(
    g: Translator, test: Callable[[Results], list[Value]], body: SourceModel, inputs: Results, select: Select = either
) -> Results:
    """It goes on while all the flags that `test` gives hold. What the body gives no result for stays as it is."""
    call, refused = Body(g, body), dict(g.refused)

    def step(state: Results) -> Results:
        state = call(state) + state[len(body.outputs) :]
        if len(g.refused) > len(refused) or any(isinstance(each, Value) and not each.dtype for each in state):
            raise _Blind
        return state

    with suppress(Exception):  # If the model is at fault, unrolling it shows where.
        if g.writes_subgraphs and (results := write_loop(g, test, step, inputs)) and len(g.refused) == len(refused):
            g.has_subgraphs = True
            return results
    call, g.refused = Body(g, body), dict(refused)
    with suppress(_Blind):
        return unroll(g, test, step, inputs, select)
    return [g.tensor(TensorType()) for _ in inputs]
