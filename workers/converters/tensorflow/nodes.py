"""TensorFlow's nodes and their wiring. A first output has its node's name, and the others are `name:1` and on."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from workers.converters.common.source import SourceModel
from workers.graph.dead_code import live_nodes
from workers.graph.origins import SourceNode

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# The last node of a function. No node of TensorFlow's has a bracket in its name.
RETURN = "(return)"
# They write TensorFlow 1's reference variables, whose readers may or may not see it. None has a mapping.
REFERENCE_WRITE = re.compile(
    r"Assign(Add|Sub)?|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|StridedSliceAssign|CountUpTo|(Sparse)?Apply[A-Z]\w+"
)


@dataclass(eq=False)
class Node(SourceNode):
    # The nodes that must run first, although they pass no data.
    controls: list[str] = field(default_factory=list)
    # What a function calls its outputs, in order, where they have a label each.
    labels: Sequence[str] = ()

    def waits_for(self) -> list[str]:
        return [*self.inputs, *self.controls]

    def subgraphs(self) -> Iterator["Graph"]:
        for value in self.attrs.values():
            yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Graph))

    def writes_references(self) -> bool:
        return bool(REFERENCE_WRITE.fullmatch(self.type)) or any(graph.writes_references for graph in self.subgraphs())


@dataclass(repr=False, eq=False)
class Graph(SourceModel):
    """A function, or a loop's condition or body."""

    nodes: list[Node]  # type: ignore[assignment]
    labels: Sequence[str] = ()

    @cached_property
    def writes_references(self) -> bool:
        return any(node.writes_references() for node in self.nodes)


def tensor_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node


def shared_name(handle: Node) -> str:
    """Two handles may be those of one variable or table."""
    return str(handle.attrs.get("shared_name") or handle.name)


def producers_of(nodes: Iterable[Node]) -> dict[str, Node]:
    return {name: node for node in nodes for name in node.outputs}


def upstream(names: Sequence[str], producers: Mapping[str, Node]) -> list[Node]:
    """The nodes that TensorFlow runs for these tensors, in order."""
    return live_nodes(names, producers, Node.waits_for)[0]


def origin_of(name: str, producers: Mapping[str, Node]) -> str:
    """The tensor that a chain of Identity nodes passes on. The graph has no cycle."""
    while name in producers and producers[name].type == "Identity" and producers[name].inputs:
        name = producers[name].inputs[0]
    return name
