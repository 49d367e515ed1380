"""Dead-code elimination."""

from dataclasses import replace

from opforge.graph import Graph, Tensor


def without_dead_calls(graph: Graph) -> Graph:
    live, calls = set[Tensor | None](graph.results), []
    for call in reversed(graph.calls):
        if not live.isdisjoint(call.outputs):
            live.update(call.inputs)
            calls.append(call)
    return replace(graph, calls=tuple(reversed(calls)))
