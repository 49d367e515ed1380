"""Branches and loops in a graph: calls that hold graphs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from opforge.graph import Call, Graph
from opforge.plugin import Definition

# Its first input is a flag. The first body gives its outputs if that holds, and otherwise the second does.
IF = Definition("if", NotImplemented)
# Its first `states` inputs start the states, of which the first is a flag and the second counts the passes from 0.
# While the flag holds, the body gives the next states, and then a row of each further output. A run that would make
# over `most_passes` fails. `passes` is their number, where that is known.
WHILE = Definition("while", NotImplemented)


@dataclass(frozen=True, eq=False)
class Control(Call):
    """Each body has an input for each of the call's, and reads nothing else but constants."""

    bodies: tuple[Graph, ...]


def every_call(graph: Graph) -> Iterator[Call]:
    """Those that a kernel runs, in the bodies too."""
    for call in graph.calls:
        if isinstance(call, Control):
            yield from (inner for body in call.bodies for inner in every_call(body))
        else:
            yield call


def has_control(graph: Graph) -> bool:
    return any(isinstance(call, Control) for call in graph.calls)


def in_every_body(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """The innermost first, and last the graph itself."""

    def entered(call: Call) -> Call:
        if not isinstance(call, Control):
            return call
        return replace(call, bodies=tuple(in_every_body(body, transform) for body in call.bodies))

    return transform(replace(graph, calls=tuple(map(entered, graph.calls))))
