"""Find the groups of calls that would cost more to send to an accelerator than to run on the CPU."""

import math
from collections import defaultdict
from collections.abc import Iterator

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Accelerator
from ops.passes.placement.parts import producers, turns, variables
from ops.passes.placement.survey import survey


def unprofitable(graph: Graph, accepted: set[Call], accelerator: Accelerator) -> dict[Call, str]:
    """The calls of each island that does not pay for its trip and its copies, with the figures."""
    readers: defaultdict[Tensor, set[Call]] = defaultdict(set)
    for call in graph.calls:
        for tensor in variables([call]):
            readers[tensor].add(call)
    results, reasons = set(graph.results), dict[Call, str]()
    for island in _islands(graph, accepted):
        made = producers(island)
        entering = [each for each in variables(island) if each not in made]
        leaving = [each for each in made if each in results or not readers[each] <= accepted]
        work = sum(survey(call).operations for call in island)
        copied = sum(each.nbytes for each in entering + leaving)
        cost = math.ceil(accelerator.trip_cost + accelerator.byte_cost * copied)
        if work < cost:
            reason = f"its island is too small for {accelerator.name}: {work} operations, where "
            reasons |= dict.fromkeys(island, f"{reason}the trip and {copied} copied bytes cost {cost}")
    return reasons


def _islands(graph: Graph, accepted: set[Call]) -> Iterator[list[Call]]:
    """Accepted calls that are joined by tensors, and need nothing from the CPU in between."""
    turn_of, made_by = turns(graph, accepted), producers(graph.calls)
    neighbours: dict[Call, list[Call]] = {call: [] for call in graph.calls if call in accepted}
    for call in neighbours:
        for maker in (made_by[each] for each in variables([call]) if each in made_by):
            if turn_of[maker] == turn_of[call]:
                neighbours[call].append(maker)
                neighbours[maker].append(call)
    while neighbours:
        island, pending = [], [next(iter(neighbours))]
        while pending:
            if (call := pending.pop()) in neighbours:
                island.append(call)
                pending += neighbours.pop(call)
        yield island
