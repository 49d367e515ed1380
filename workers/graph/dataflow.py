"""Which of the source's nodes lead to which, by name alone. Behind a refused node there may be no ONNX to follow."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

# A source node's name and type.
Origin = tuple[str, str]


@dataclass(frozen=True)
class FlowNode:
    # Its own, and those of the nodes in its branches and bodies.
    origins: Collection[Origin]
    reads: Sequence[str]
    writes: Sequence[str]


@dataclass(frozen=True)
class Dataflow:
    """The nodes are in an order that they can run in. `inputs` and `outputs` have each port's tensor."""

    nodes: Sequence[FlowNode]
    inputs: Mapping[str, str]
    outputs: Sequence[str]

    def outputs_after(self, names: Sequence[str]) -> dict[Origin, list[str]]:
        """The outputs that need each node, by these names for them."""
        ports = dict(zip(names, self.outputs, strict=True))
        return self._spread(ports, ((node, node.writes, node.reads) for node in reversed(self.nodes)))

    def inputs_before(self) -> dict[Origin, list[str]]:
        """The inputs that each node needs."""
        return self._spread(self.inputs, ((node, node.reads, node.writes) for node in self.nodes))

    def followers(self, origins: Sequence[Origin]) -> set[Origin]:
        """Those of these nodes that come after another of them. Within one branch or loop, their order tells."""
        places = {origin: place for place, origin in enumerate(origins)}
        behind, found = set[str](), set[Origin]()
        for node in self.nodes:
            own = sorted((origin for origin in node.origins if origin in places), key=places.__getitem__)
            follows = not behind.isdisjoint(node.reads)
            found.update(own if follows else own[1:])
            if follows or own:
                behind.update(node.writes)
        return found

    @staticmethod
    def _spread(
        ports: Mapping[str, str], steps: Iterable[tuple[FlowNode, Sequence[str], Sequence[str]]]
    ) -> dict[Origin, list[str]]:
        reached: dict[str, set[str]] = {}
        for port, tensor in ports.items():
            reached.setdefault(tensor, set()).add(port)
        found: dict[Origin, set[str]] = {}
        for node, sources, targets in steps:
            own = set[str]().union(*(reached.get(name, ()) for name in sources))
            for name in filter(None, targets):
                reached.setdefault(name, set()).update(own)
            for origin in node.origins:
                found.setdefault(origin, set()).update(own)
        return {origin: [port for port in ports if port in own] for origin, own in found.items()}
