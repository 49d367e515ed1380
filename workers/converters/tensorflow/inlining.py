"""The main graph's calls, replaced by their functions' nodes.

So a SavedModel can be cut inside its functions, and an output that is not asked for costs nothing. The nodes are named
as TensorFlow names them when it freezes a graph: `call/node`.
"""

from collections.abc import Sequence
from dataclasses import replace

from workers.converters.common.source import map_slots
from workers.converters.tensorflow.nodes import CALLS, RETURN, Node


def without_calls(nodes: Sequence[Node]) -> list[Node]:
    taken = {node.name for node in nodes}
    flat, pending = [], list(reversed(nodes))
    while pending:
        node = pending.pop()
        if node.type in CALLS and taken.isdisjoint(f"{node.name}/{each.name}" for each in node.attrs["f"].nodes):
            inner = _body(node)
            taken.update(each.name for each in inner)
            pending += reversed(inner)
        else:
            flat.append(node)
    return flat


def _body(call: Node) -> list[Node]:
    function = call.attrs["f"]
    arguments = dict(zip(function.inputs, call.inputs, strict=True))

    def outer(names: Sequence[str]) -> list[str]:
        return [arguments.get(name, f"{call.name}/{name}") for name in names]

    nodes = []
    for node in function.nodes:
        slots = map_slots(node, lambda name: outer([name])[0])
        if node.name == RETURN:
            after = [*call.slots.get("after", ()), *slots.get("after", ())]
            # The variables that it writes follow its results.
            results = [*(outer(node.inputs) or [""]), *outer(function.outputs[len(node.outputs) :])]
            for result, name in zip(results, call.outputs, strict=True):
                nodes.append(Node(name, "Identity" if result else "NoOp", [result] * bool(result), [name]))
                nodes[-1].slots = {"after": after}
        else:
            name, inputs, outputs = f"{call.name}/{node.name}", outer(node.inputs), outer(node.outputs)
            nodes.append(replace(node, name=name, inputs=inputs, outputs=outputs, slots=slots, controls=[]))
            nodes[-1].guards = [*call.guards, *((outer([each])[0], side) for each, side in node.guards)]
    return nodes
