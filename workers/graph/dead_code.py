"""Dead-code elimination, for any kind of node."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

Node = TypeVar("Node")


class Cycle(Exception):
    pass


def live_nodes(
    outputs: Sequence[str], producers: Mapping[str, Node], reads: Callable[[Node], Iterable[str]]
) -> tuple[list[Node], dict[str, None]]:
    """The nodes behind the outputs, depth first, and the tensors that none of them makes."""
    nodes, leaves = dict[int, Node](), dict[str, None]()
    started = set[int]()
    pending = [(name, False) for name in reversed(outputs)]
    while pending:
        name, inputs_are_made = pending.pop()
        if name not in producers:
            leaves[name] = None
        elif inputs_are_made:
            nodes[id(producers[name])] = producers[name]
        elif id(node := producers[name]) not in nodes:
            if id(node) in started:
                raise Cycle(name)
            started.add(id(node))
            pending += [(name, True), *((source, False) for source in reversed(list(reads(node))) if source)]
    return list(nodes.values()), leaves
