"""Resource variables, and the variable tensors of recurrent ops. A subgraph's ops run in the file's order."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.common.control import Body
from workers.converters.common.source import SourceModel
from workers.converters.common.translation import Translator
from workers.converters.common.variables import Functionalizer, Scope, Variable, assign
from workers.converters.tflite import maps
from workers.converters.tflite.flatbuffer import Malformed
from workers.converters.tflite.recurrent import RECURRENT
from workers.converters.tflite.schema import OPERATORS
from workers.graph.builder import GraphBuilder, Value
from workers.graph.origins import SourceNode
from workers.graph.refusals import bad_file
from workers.registry import registry

BUILTINS = frozenset(OPERATORS.values())


@maps("VAR_HANDLE", ignores=["container", "shared_name"])
def handle(g: GraphBuilder, *, value: np.ndarray | None = None, refusal: str = "") -> Value:
    if refusal or value is None:
        raise unsupported(refusal or "a variable that has no constant initial value")
    return g.constant(value)


maps("READ_VARIABLE")(lambda g, value: value)
maps("ASSIGN_VARIABLE")(assign)
# The reader runs its subgraph, and no tensor depends on the node itself.
maps("CALL_ONCE", ignores=["init_graph"])(lambda g: [])


def as_resources(source: SourceModel, variables: Collection[str], number: int) -> tuple[SourceModel, dict[str, str]]:
    """Ops read their variable tensors, and assign them their last outputs. Also gives each new tensor's original."""
    nodes, weights, copies = [], dict(source.weights), dict[str, str]()
    for node in source.nodes:
        may_write = node.type in RECURRENT or node.type not in BUILTINS
        own = [name for name in node.inputs if may_write and name in variables]
        for name in own:
            attrs = {"container": f"(subgraph {number})", "shared_name": name, "value": weights.pop(name)}
            nodes.append(SourceNode(name, "VAR_HANDLE", [], [name], attrs))
            nodes.append(SourceNode(name, "READ_VARIABLE", [name], [f"{name}#read"]))
            copies |= {f"{name}#read": name, f"{name}#written": name}
        inputs = [f"{name}#read" if name in own else name for name in node.inputs]
        nodes.append(replace(node, inputs=inputs, outputs=[*node.outputs, *(f"{name}#written" for name in own)]))
        nodes += [SourceNode(name, "ASSIGN_VARIABLE", [name, f"{name}#written"], []) for name in own]
    tensors = {**source.tensors, **{name: source.tensors[each] for name, each in copies.items()}}
    return replace(source, nodes=nodes, weights=weights, tensors=tensors), copies


def with_variables(model: SourceModel, subgraphs: Sequence[SourceModel], keeps_tensors: bool) -> SourceModel:
    """The variables that a run assigns are state. Variable tensors are so only with `keeps_tensors`."""
    handles = [node for graph in subgraphs for node in graph.nodes if node.type == "VAR_HANDLE"]
    of_tensors = {_variable(node): node.attrs["value"] for node in handles if "value" in node.attrs}
    of_resources = _initial_values(model, handles)
    rewrite = _Functionalizer(model.file, of_resources | of_tensors)
    scope = rewrite.of_graph(model, handles)
    tensors = dict(model.tensors)
    for node, variable, writes in scope.accesses:
        # The integers are copied as they are, so they mean what the reader takes them for.
        if not writes and node.type == "READ_VARIABLE" and node.outputs:
            tensors[scope.starts[variable]] = tensors[node.outputs[0]]
    kept = rewrite.initial if keeps_tensors else of_resources
    return rewrite.with_state(replace(model, tensors=tensors), scope, kept)


def _variable(handle: SourceNode) -> Variable:
    return Variable(handle.attrs.get("container", ""), handle.attrs.get("shared_name", ""))


class _Functionalizer(Functionalizer):
    assignment, reads = "ASSIGN_VARIABLE", ("READ_VARIABLE",)
    condition, body = "cond_graph", "body_graph"

    def __init__(self, file: str, initial: Mapping[Variable, np.ndarray]) -> None:
        super().__init__()
        self.file, self.initial = file, initial

    def of_graph(self, graph: SourceModel, handles: Sequence[SourceNode]) -> Scope:
        nodes = [node for node in graph.nodes if node.type != "CALL_ONCE"]
        starts = {_variable(node): name for node in nodes[::-1] if node.type == "VAR_HANDLE" for name in node.outputs}
        taken = {*graph.tensors, *graph.aliases}
        for node in handles:
            # It may be used only inside a branch or a loop.
            if (variable := _variable(node)) not in starts:
                name = self.fresh(variable) if not variable.name or variable.name in taken else variable.name
                starts[variable] = name
                taken.add(name)
                nodes.append(replace(node, name=name, outputs=[name]))
        return self.run(nodes, starts)

    def variable_of(self, node: SourceNode) -> Variable | None:
        return _variable(node) if node.type == "VAR_HANDLE" else None

    def may_write(self, node: SourceNode) -> bool:
        return node.type not in BUILTINS or ("tflite", node.type) not in registry.mappings

    def in_order(self, graph: SourceModel) -> Sequence[SourceNode]:
        if any(node.type == "CALL_ONCE" for node in graph.nodes):
            raise _late_initializer(self.file)
        return graph.nodes

    def handle(self, node: SourceNode, variable: Variable) -> SourceNode:
        return super().handle(replace(node, attrs=node.attrs | {"value": self.initial.get(variable)}), variable)


def _initial_values(model: SourceModel, handles: Sequence[SourceNode]) -> dict[Variable, np.ndarray]:
    """What the subgraphs of CALL_ONCE assign, where that folds to a constant."""
    values: dict[Variable, np.ndarray] = {}
    is_late = False
    for node in model.nodes:
        if node.type != "CALL_ONCE":
            calls = any(isinstance(each, SourceModel) for each in node.attrs.values())
            is_late |= calls or node.type in ("READ_VARIABLE", "ASSIGN_VARIABLE")
            continue
        graph = node.attrs.get("init_graph")
        if graph is None or graph.inputs:
            raise Malformed("has a CALL_ONCE without a subgraph, or one whose subgraph has inputs")
        if is_late:
            raise _late_initializer(model.file)
        rewrite = _Functionalizer(model.file, values)
        scope = rewrite.of_graph(replace(graph, nodes=list(rewrite.in_order(graph))), handles)
        assigning = replace(graph, nodes=scope.nodes, outputs=list(scope.latest.values()))
        results = Body(Translator("tflite", registry, writes_subgraphs=False), assigning)([])
        found = values | {each: getattr(x, "value", None) for each, x in zip(scope.latest, results, strict=True)}
        values = {each: array for each, array in found.items() if array is not None and each not in rewrite.refusals}
    return values


def _late_initializer(file: str) -> Exception:
    problem = "has a CALL_ONCE inside a subgraph or after a variable's first use, which is not supported"
    return bad_file(file, f"{problem}; export it with the state as inputs and outputs", "unsupported_ops")
