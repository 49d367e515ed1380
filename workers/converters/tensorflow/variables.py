"""Only the variables between the requested inputs and outputs matter."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from opforge.specs import ConvertOptions
from workers.converters.tensorflow.nodes import WRITES, Graph, Node, origin_of, producers_of, shared_name
from workers.graph.dead_code import live_nodes
from workers.graph.refusals import bad_file

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
FREEZE = "freeze the graph, or export a SavedModel and zip its folder"


def with_needed_variables(model: Graph, options: ConvertOptions) -> Graph:
    """Each must have a value. Writes to the others, such as the seed of a dropout layer, are dropped."""
    given = {model.resolve(entry.name) for entry in options.inputs}
    producers = {name: node for name, node in producers_of(model.nodes).items() if name not in given}
    outputs = [model.resolve_output(name) for name in options.outputs or model.outputs]

    def reads(node: Node) -> Iterable[str]:
        return node.slots.get("after", ()) if _written_by(node, producers) else node.reads()

    read = list(filter(_is_variable, live_nodes(outputs, producers, reads)[0]))
    for variable in read:
        if "value" not in variable.attrs:
            problem = f'is not frozen: it has no value for the variable "{variable.name}"; {FREEZE}'
            raise bad_file(model.file, problem, "not_frozen")
    names = {None, *map(shared_name, read)}
    nodes = [
        node if _written_by(node, producers) in names else replace(node, type="NoOp", inputs=[], attrs={})
        for node in model.nodes
    ]
    return replace(model, nodes=nodes)


def _is_variable(node: Node) -> bool:
    return node.type in VARIABLES or (node.type == "Placeholder" and node.attrs["dtype"] == "resource")


def _written_by(node: Node, producers: Mapping[str, Node]) -> str | None:
    handle = producers.get(origin_of(node.inputs[0], producers)) if node.type.startswith(WRITES) else None
    return shared_name(handle) if handle and handle.type == "VarHandleOp" else None
