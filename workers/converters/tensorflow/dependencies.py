"""What a node depends on beside its data.

Control inputs carry no data and are dropped, but for two kinds. One puts a node in a branch of a TensorFlow 1
conditional, and the other makes it wait for a write to a reference variable. Both become the node's slot `after`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from workers.converters.tensorflow.nodes import Node, origin_of, producers_of, tensor_name, upstream

# The predicates, with the value that each must have for a tensor to be computed.
Guards = frozenset[tuple[str, bool]]
UNGUARDED: Guards = frozenset()


def with_dependencies(nodes: Sequence[Node]) -> list[Node]:
    """Also gives each Merge the slot `predicate`, which picks its input."""
    producers = producers_of(nodes)
    guards: dict[str, Guards] = {}
    follows_write: set[str] = set()
    pivots: dict[str, Node] = {}
    linked: dict[Node, Node] = {}
    for node in upstream([node.outputs[0] for node in nodes], producers):
        of_inputs = [guards.get(name, UNGUARDED) for name in node.inputs]
        # A node runs in both branches of a predicate that only its outputs depend on.
        controls = [producers[name].inputs[0] if _is_switch(producers.get(name)) else name for name in node.controls]
        # A Merge runs although a control input is dead.
        of_controls = UNGUARDED.union(*(guards.get(name, UNGUARDED) for name in controls if node.type != "Merge"))
        own = UNGUARDED.union(*of_inputs)
        after = [name for name in node.controls if name in follows_write]
        for predicate, branch in sorted(of_controls - own):
            after.append(pivots.setdefault(predicate, _pivot(predicate)).outputs[branch])
        linked[node] = replace(node, slots={"after": after}) if after else node
        if node.type == "Merge" and of_inputs:
            own = frozenset.intersection(*of_inputs)
            linked[node] = _with_predicate(linked[node], of_inputs)
        if own or of_controls:
            linked[node] = replace(linked[node], guards=sorted(own | of_controls))
        guards |= _output_guards(node, own | of_controls, producers)
        if node.writes_references() or not follows_write.isdisjoint(node.waits_for()):
            follows_write.update(node.outputs)
    return [*(linked.get(node, node) for node in nodes), *pivots.values()]


def _is_switch(node: Node | None) -> bool:
    return node is not None and node.type in ("Switch", "RefSwitch")


def _pivot(predicate: str) -> Node:
    name = f"{predicate}(branch)"
    return Node(name, "Switch", [predicate, predicate], [name, tensor_name(name, 1)])


def _output_guards(node: Node, guards: Guards, producers: Mapping[str, Node]) -> dict[str, Guards]:
    if not _is_switch(node):
        return dict.fromkeys(node.outputs, guards)
    predicate = origin_of(node.inputs[1], producers)
    return {name: guards | {(predicate, bool(branch))} for branch, name in enumerate(node.outputs)}


def _with_predicate(merge: Node, of_inputs: Sequence[Guards]) -> Node:
    if len(of_inputs) == 2:
        for predicate, branch in sorted(of_inputs[0]):
            if (predicate, not branch) in of_inputs[1]:
                attrs = merge.attrs | {"true_input": 0 if branch else 1}
                return replace(merge, attrs=attrs, slots=merge.slots | {"predicate": predicate})
    return merge
