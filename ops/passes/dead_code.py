"""Dead-code elimination."""

from dataclasses import replace

from opforge.graph import Graph
from ops.ir.dimensions import tensors_of
from ops.ir.sizes import reads_of
from ops.library.sizes import REQUIRE


def without_dead_calls(graph: Graph) -> Graph:
    live, calls = {*graph.results, *tensors_of(*(n for x in graph.results for n in x.shape))}, []
    for call in reversed(graph.calls):
        if call.definition is REQUIRE or not live.isdisjoint(call.outputs):
            live.update(reads_of(call))
            calls.append(call)
    return replace(graph, calls=tuple(reversed(calls)))
