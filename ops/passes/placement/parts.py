"""Cut a graph into parts that take turns on the CPU and on an accelerator, or that lie around branches and loops."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import groupby

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Registry, Target
from ops.ir.control import Control
from ops.ir.module import Module
from ops.ir.sizes import reads_of


@dataclass(frozen=True)
class Part:
    on_device: bool
    graph: Graph
    # For a device that takes one.
    module: Module | None = None


def cpu_of(registry: Registry, target: Target) -> Target:
    return registry.target(target.name.partition("+")[0])


def variables(calls: Iterable[Call]) -> list[Tensor]:
    """What the calls read, but for constants."""
    return list(dict.fromkeys(each for call in calls for each in reads_of(call) if each.value is None))


def producers(calls: Iterable[Call]) -> dict[Tensor, Call]:
    return {tensor: call for call in calls for tensor in call.outputs}


def turns(graph: Graph, on_device: Collection[Call]) -> dict[Call, int]:
    """The CPU has the even turns. A call takes its side's first turn after all that it reads, so no cycle forms."""
    made_by, turn_of = producers(graph.calls), dict[Call, int]()
    for call in graph.calls:
        ready = max((turn_of[made_by[each]] for each in variables([call]) if each in made_by), default=0)
        turn_of[call] = ready + (ready % 2 != (call in on_device))
    return turn_of


def parts_of(graph: Graph, on_device: Collection[Call]) -> list[Part]:
    """In running order. What the device both makes and reads is in no part's inputs, as it stays there."""
    turn_of, made_by = turns(graph, on_device), producers(graph.calls)
    calls_by_turn: dict[int, list[Call]] = {turn: [] for turn in sorted(set(turn_of.values()))}
    for call, turn in turn_of.items():
        calls_by_turn[turn].append(call)

    def is_at_hand(tensor: Tensor, turn: int) -> bool:
        maker = made_by.get(tensor)
        return maker is not None and (turn_of[maker] == turn or (turn % 2 == 1 and maker in on_device))

    inputs = {
        turn: tuple(each for each in variables(calls) if not is_at_hand(each, turn))
        for turn, calls in calls_by_turn.items()
    }
    in_host_memory = set(graph.results).union(*inputs.values())
    return [
        Part(
            turn % 2 == 1, Graph(inputs[turn], tuple(calls), tuple(t for t in producers(calls) if t in in_host_memory))
        )
        for turn, calls in calls_by_turn.items()
    ]


def parts_around_control(graph: Graph) -> list[Part]:
    """In the calls' order. A branch or a loop is a part by itself."""
    runs = [tuple(calls) for _, calls in groupby(graph.calls, lambda call: isinstance(call, Control) and call)]
    made = [producers(calls) for calls in runs]
    inputs = [tuple(x for x in variables(calls) if x not in own) for calls, own in zip(runs, made, strict=True)]
    stored = set(graph.results).union(*inputs)
    return [
        Part(False, Graph(read, calls, tuple(each for each in own if each in stored)))
        for read, calls, own in zip(inputs, runs, made, strict=True)
    ]
