"""TensorFlow 1's loops, as While nodes.

A loop is a frame of nodes. A variable comes in by Enter and meets its NextIteration at a Merge. A Switch on the
LoopCond then sends it to the body or to its Exit.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from workers.converters.tensorflow.nodes import Graph, Node, producers_of, tensor_name, upstream
from workers.graph.refusals import damaged


@dataclass
class _Frame:
    loop: Node
    # A variable's tensor inside the loop, and its value for the next pass.
    variables: list[str] = field(default_factory=list)
    updates: list[str] = field(default_factory=list)
    condition: str = ""
    # The nodes that the While replaces, and those that stand in for them inside it.
    plumbing: list[Node] = field(default_factory=list)
    stand_ins: list[Node] = field(default_factory=list)


def fold_frames(file: str, nodes: list[Node]) -> tuple[list[Node], list[Graph]]:
    """The nodes outside every loop, and the conditions and bodies that their While nodes hold."""
    entries: dict[str, list[Node]] = defaultdict(list)
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if _is(node, "Enter"):
            entries[node.attrs["frame_name"]].append(node)
        for name in node.inputs:
            readers[name].append(node)
    producers = producers_of(nodes)
    frames = [_frame(file, name, enters, producers, readers) for name, enters in entries.items()]

    plumbing = {node for frame in frames for node in frame.plumbing}
    nodes = [node for node in nodes if node not in plumbing]
    nodes += [node for frame in frames for node in (frame.loop, *frame.stand_ins)]
    producers, bodies = producers_of(nodes), []
    for frame in frames:
        for role, outputs in (("cond", [frame.condition]), ("body", frame.updates)):
            frame.loop.attrs[role] = Graph(file, upstream(outputs, producers), frame.variables, outputs)
            bodies.append(frame.loop.attrs[role])
    inner = _downstream([name for frame in frames for name in frame.variables], nodes)
    return [node for node in nodes if node not in inner], bodies


def _is(node: Node, node_type: str) -> bool:
    return node.type.removeprefix("Ref") == node_type


def _frame(
    file: str, name: str, enters: Sequence[Node], producers: Mapping[str, Node], readers: Mapping[str, list[Node]]
) -> _Frame:
    frame = _Frame(Node(name, "While", [], []), plumbing=list(enters))
    for position, enter in enumerate(enters):
        frame.loop.inputs.append(enter.inputs[0])
        frame.loop.controls += enter.controls
        frame.loop.outputs.append(f"{name}({position})")
        variable = update = enter.name
        for merge in (node for node in readers[enter.name] if _is(node, "Merge")):
            for step in (producers[each] for each in merge.inputs if _is(producers[each], "NextIteration")):
                variable, update = merge.name, step.name
                frame.plumbing += [merge, step]
                frame.stand_ins.append(Node(step.name, "Identity", step.inputs, [step.name], controls=step.controls))
                _add_switches(frame, variable, producers, readers)
        frame.variables.append(variable)
        frame.updates.append(update)
    if not frame.condition:
        raise damaged(file, f'is incomplete: the loop "{name}" has no condition')
    return frame


def _add_switches(
    frame: _Frame, variable: str, producers: Mapping[str, Node], readers: Mapping[str, list[Node]]
) -> None:
    for switch in readers[variable]:
        if _is(switch, "Switch") and (condition := producers[switch.inputs[1]]).type == "LoopCond":
            frame.condition = condition.inputs[0]
            exits = [node for node in readers[switch.name] if _is(node, "Exit")]
            frame.plumbing += [switch, condition, *exits]
            frame.stand_ins.append(Node(switch.name, "Identity", [variable], [tensor_name(switch.name, 1)]))
            frame.stand_ins += [Node(node.name, "Identity", [frame.loop.outputs[-1]], [node.name]) for node in exits]


def _downstream(names: Sequence[str], nodes: Sequence[Node]) -> set[Node]:
    """Only a loop's own nodes read its variables, since the way out is through the While."""
    reached, found = set(names), set()
    for node in upstream([node.outputs[0] for node in nodes] if names else [], producers_of(nodes)):
        if not reached.isdisjoint(node.waits_for()):
            found.add(node)
            reached.update(node.outputs)
    return found
