"""Variables. A resource variable that a run writes is state, and any other is a constant.

Only data and control edges order TensorFlow's nodes, so a write that they leave unordered is refused.
"""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from opforge.errors import InputError
from opforge.plugin import DTYPES
from opforge.specs import ConvertOptions
from ops.library.onnx import unsupported
from workers.converters.common.source import SourceModel
from workers.converters.common.variables import Access, Functionalizer, Scope, Variable, assign
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.indexing import scatter
from workers.converters.tensorflow.nodes import (
    CALLS,
    REFERENCE_WRITE,
    RETURN,
    Graph,
    Node,
    producers_of,
    shared_name,
    upstream,
)
from workers.converters.tensorflow.sources import constant
from workers.graph.builder import GraphBuilder, Value
from workers.graph.dead_code import live_nodes
from workers.graph.origins import SourceNode
from workers.graph.refusals import bad_file
from workers.registry import registry

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
FREEZE = "freeze the graph, or export a SavedModel and zip its folder"
READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp")


@maps(*VARIABLES, ignores=["shape", "container", "shared_name", "debug_name", "allowed_devices"])
def variable(g: GraphBuilder, *, dtype: str, refusal: str = "", **restored: Any) -> Any:
    if refusal:
        raise unsupported(refusal)
    if "value" not in restored:
        raise InputError("not_frozen", f"the file has no value for it; {FREEZE}")
    return constant(g, value=restored["value"], dtype=dtype)


def _scatter_rows(g: GraphBuilder, x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    rows = updates if updates.rank else g.Expand(updates, g.Concat(g.Shape(indices), g.Shape(x, start=1), axis=0))
    return scatter(reduction, g, x, g.Unsqueeze(indices, [-1]), rows)


# Each takes the variable's value, and gives its next one.
UPDATES: dict[str, Callable[..., Value]] = {
    "AssignAddVariableOp": lambda g, x, y: x + y,
    "AssignSubVariableOp": lambda g, x, y: x - y,
    "ResourceScatterUpdate": lambda g, x, at, y: _scatter_rows(g, x, at, y, "none"),
    "ResourceScatterAdd": lambda g, x, at, y: _scatter_rows(g, x, at, y, "add"),
    "ResourceScatterNdUpdate": lambda g, x, at, y, **attrs: scatter("none", g, x, at, y, **attrs),
    "ResourceScatterNdAdd": lambda g, x, at, y, **attrs: scatter("add", g, x, at, y, **attrs),
}
for node_type, update in UPDATES.items():
    maps(node_type, ignores=["dtype", "use_locking"])(update)
maps("AssignVariableOp", ignores=["dtype", "validate_shape"])(assign)


def with_variables(model: Graph, options: ConvertOptions) -> Graph:
    """Rewrite the nodes that TensorFlow runs for the requested outputs. Their calls are not yet inlined."""
    handles = {node.name: node for node in model.nodes if _is_handle(node)}
    given = {model.resolve(entry.name) for entry in options.inputs} - handles.keys()
    producers = {name: node for name, node in producers_of(model.nodes).items() if name not in given}
    patterns = [each.output for each in options.state] if isinstance(options.state, list) else []
    paired = [name for pattern in patterns for name in fnmatch.filter([*model.aliases, *producers], pattern)]
    outputs = [*(options.outputs or model.outputs), *paired]
    fetched = [_outermost(model.resolve_output(name), producers) for name in outputs]
    running = upstream(fetched, producers)

    # Of a variable's handles, the checkpoint gives one a value.
    firsts = {_variable(node): node for node in sorted(handles.values(), key=lambda node: "value" in node.attrs)}
    rewrite = _Functionalizer({each: node.attrs.get("dtype") for each, node in firsts.items()})
    scope = rewrite.run(running, {each: node.name for each, node in firsts.items()})
    if not scope.latest and not rewrite.refusals:
        return model
    restored = {each: node.attrs.get("value") for each, node in firsts.items() if "refusal" not in node.attrs}
    initial = {each: array for each, array in restored.items() if array is not None}
    idle = set(model.nodes) - set(running)
    scope.nodes += [node for node in model.nodes if node in idle]
    return rewrite.with_state(model, scope, initial)


def refuse_overwritten(nodes: Sequence[Node], init_ops: Sequence[str]) -> None:
    """A variable that these ops write does not start from its value in the checkpoint."""
    producers, analysis = producers_of(nodes), _Functionalizer({})
    running = upstream(init_ops, producers)
    written = {*analysis.written_by(running), *analysis.refusals}
    references = {node.inputs[0] for node in running if REFERENCE_WRITE.fullmatch(node.type)}
    for node in (node for node in nodes if node.type in VARIABLES):
        if node.name in references or _variable(node) in written:
            node.attrs["refusal"] = "a variable that the model's init op writes"


def check_frozen(model: Graph, options: ConvertOptions) -> None:
    """Only the variables between the requested inputs and outputs need a value."""
    given = {model.resolve(entry.name) for entry in options.inputs}
    producers = {name: node for name, node in producers_of(model.nodes).items() if name not in given}
    outputs = [model.resolve_output(name) for name in options.outputs or model.outputs]
    for node in live_nodes(outputs, producers, Node.reads)[0]:
        if (node.type in VARIABLES or _is_handle(node)) and "value" not in node.attrs:
            problem = f'is not frozen: it has no value for the variable "{node.name}"; {FREEZE}'
            raise bad_file(model.file, problem, "not_frozen")


def _is_handle(node: SourceNode) -> bool:
    return node.type == "VarHandleOp" or (node.type == "Placeholder" and node.attrs["dtype"] == "resource")


def _variable(handle: Node) -> Variable:
    return Variable(str(handle.attrs.get("container") or ""), shared_name(handle))


def _outermost(name: str, producers: Mapping[str, Node]) -> str:
    """A tensor inside a function stands for the whole call."""
    call = name
    while name not in producers and "/" in call:
        call = call.rpartition("/")[0]
        if call in producers and producers[call].type in CALLS:
            return call
    return name


class _Functionalizer(Functionalizer):
    node_class, assignment, reads, updates = Node, "AssignVariableOp", READS, UPDATES
    condition, body = "cond", "body"
    other_writes = ("ResourceApply", "ResourceScatter", "ResourceSparseApply", "ResourceStridedSliceAssign")

    def __init__(self, dtypes: Mapping[Variable, str | None]) -> None:
        super().__init__()
        self.dtypes = dtypes

    def variable_of(self, node: SourceNode) -> Variable | None:
        return _variable(cast(Node, node)) if _is_handle(node) else None

    def may_write(self, node: SourceNode) -> bool:
        return ("tensorflow", node.type) not in registry.mappings

    def passed_on(self, node: SourceNode) -> Mapping[str, str]:
        if node.type in ("Identity", "IdentityN"):
            return dict(zip(node.outputs, node.inputs, strict=False))
        return dict.fromkeys(node.outputs, node.inputs[0]) if node.type in ("Switch", "DisableCopyOnRead") else {}

    def in_order(self, graph: SourceModel) -> Sequence[SourceNode]:
        nodes = cast(Graph, graph).nodes
        # The end comes first, so that what it does not wait for follows it.
        ends = [node.outputs[0] for node in sorted(nodes, key=lambda node: node.name != RETURN)]
        return upstream(ends, producers_of(nodes))

    def rewritten(self, node: SourceNode, inputs: list[str], outputs: list[str]) -> SourceNode:
        # In a branch of TensorFlow 1, the handle may be all that tells that it is not taken.
        after = {"after": [*node.slots.get("after", ()), node.inputs[0]]} if node.guards else {}
        return replace(node, inputs=inputs, outputs=outputs, slots=node.slots | after)

    def written(self, scope: Scope, node: SourceNode, variable: Variable, tensor: str) -> None:
        """In a branch of TensorFlow 1 it counts only if each guard holds, from the innermost out."""
        places = {name: at for at, each in enumerate(scope.nodes if node.guards else ()) for name in each.outputs}
        for predicate, side in sorted(node.guards, key=lambda guard: -places.get(guard[0], -1)):
            inputs, tensor = [self.value(scope, variable), tensor], self.fresh(variable)
            merge = Node(tensor, "Merge", inputs, [tensor], {"true_input": int(side)}, {"predicate": predicate})
            scope.nodes.append(merge)
        if node.type == "While" and "T" not in node.attrs:
            self.refuse(variable, "that a loop of TensorFlow 1 writes")
        if (dtype := self.dtypes.get(variable)) not in (None, "resource", *DTYPES):
            self.refuse(variable, f"of {dtype} that is written")
        scope.latest[variable] = tensor

    def check_order(self, nodes: Sequence[SourceNode], accesses: Sequence[Access]) -> None:
        written = {each.variable for each in accesses if each.writes}
        accesses = [each for each in accesses if each.variable in written]
        # Sets of accesses, as bits: each node's own, and those that are over once a tensor is made.
        own, over = defaultdict[SourceNode, int](int), dict[str, int]()
        for at, access in enumerate(accesses):
            own[access.node] |= 1 << at
        for node in cast(Sequence[Node], nodes if accesses else ()):
            done = own[node]
            for name in node.waits_for():
                done |= over.get(name, 0)
            over |= dict.fromkeys(node.outputs, done)
        uses, writes = defaultdict[Variable, int](int), defaultdict[Variable, int](int)
        for at, (accessor, variable, is_write) in enumerate(accesses):
            unordered = (uses if is_write else writes)[variable] & ~over[accessor.outputs[0]]
            rivals = [
                each.node for place, each in enumerate(accesses[:at] if unordered else ()) if unordered >> place & 1
            ]
            for rival in (each for each in rivals if not _are_exclusive(each, accessor)):
                self.refuse(variable, f'that "{rival.name}" and "{accessor.name}" use in no fixed order')
            if is_write and not over.get(RETURN, -1) >> at & 1:
                self.refuse(variable, f'that "{accessor.name}" writes without its function waiting for that')
            uses[variable] |= 1 << at
            writes[variable] |= is_write << at


def _are_exclusive(first: SourceNode, second: SourceNode) -> bool:
    return any((predicate, not side) in second.guards for predicate, side in first.guards)
