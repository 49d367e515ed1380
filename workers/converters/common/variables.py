"""Functionalize resource variables: each write makes a new tensor, and each read takes the latest one.

A call, a branch or a loop takes the variables that it uses as extra inputs, and gives those that it writes as extra
outputs. A variable that nothing writes is left alone, and its handle's mapping gives its value.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opforge.errors import InputError
from workers.converters.common.source import SourceModel
from workers.graph.builder import GraphBuilder, Value
from workers.graph.origins import SourceNode
from workers.graph.state import StatePair
from workers.graph.types import TensorType

Source = TypeVar("Source", bound=SourceModel)


class Variable(NamedTuple):
    container: str
    name: str


class Access(NamedTuple):
    node: SourceNode
    variable: Variable
    writes: bool


@dataclass
class Scope:
    """One graph, as far as it has been rewritten."""

    handles: dict[str, Variable] = field(default_factory=dict)
    # The tensors with each variable's first value, and with its latest if it has been written.
    starts: dict[Variable, str] = field(default_factory=dict)
    latest: dict[Variable, str] = field(default_factory=dict)
    nodes: list[SourceNode] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)


class Functionalizer(ABC):
    """A format names its node types, each of which takes the handle as its first input."""

    node_class: type[SourceNode] = SourceNode
    assignment: str
    reads: Collection[str]
    # The writes that also read.
    updates: Collection[str] = ()
    # How the types of the writes without a mapping begin.
    other_writes: tuple[str, ...] = ()
    # The attributes of a loop.
    condition: str
    body: str

    def __init__(self) -> None:
        # For each variable that cannot be converted, what kind it is.
        self.refusals: dict[Variable, str] = {}
        self._wanted: Collection[Variable] | None = None
        self._escaped: set[Variable] = set()
        self._writes_unknown_handle = False
        self._scopes: dict[tuple[int, tuple[Variable | None, ...]], Scope] = {}
        self._numbers = count(1)

    @abstractmethod
    def variable_of(self, node: SourceNode) -> Variable | None:
        """For a node that makes a handle."""

    @abstractmethod
    def may_write(self, node: SourceNode) -> bool:
        """Of any other node that takes a handle."""

    def passed_on(self, node: SourceNode) -> Mapping[str, str]:
        """For an identity, the input that each output is."""
        return {}

    def in_order(self, graph: SourceModel) -> Sequence[SourceNode]:
        return graph.nodes

    def check_order(self, nodes: Sequence[SourceNode], accesses: Sequence[Access]) -> None:  # noqa: B027
        """Refuse the variables whose accesses could run in another order."""

    def handle(self, node: SourceNode, variable: Variable) -> SourceNode:
        refusal = self.refusals.get(variable)
        return replace(node, attrs=node.attrs | {"refusal": refusal}) if refusal else node

    def rewritten(self, node: SourceNode, inputs: list[str], outputs: list[str]) -> SourceNode:
        return replace(node, inputs=inputs, outputs=outputs)

    def written(self, scope: Scope, node: SourceNode, variable: Variable, tensor: str) -> None:
        scope.latest[variable] = tensor

    def written_by(self, nodes: Sequence[SourceNode]) -> set[Variable]:
        return set(self._scope(nodes, Scope()).latest)

    def run(self, nodes: Sequence[SourceNode], starts: Mapping[Variable, str]) -> Scope:
        """The first pass finds the variables to rewrite. `starts` has a handle for each that may be."""
        written = self.written_by(nodes)
        for variable in self._escaped:
            if variable in written or self._writes_unknown_handle:
                self.refuse(variable, "whose handle is chosen at run time")
        for variable in written - starts.keys():
            self.refuse(variable, "that has no initial value")
        self._wanted, self._scopes = written - self.refusals.keys(), {}
        return self._scope(nodes, Scope(starts=dict(starts)))

    def with_state(self, model: Source, scope: Scope, initial: Mapping[Variable, np.ndarray]) -> Source:
        """The rewritten model, in which the written variables among `initial` are state."""
        nodes, tensors, state = list(scope.nodes), dict(model.tensors), []
        taken = {*model.tensors, *model.aliases, *(name for node in nodes for name in node.outputs)}
        for variable in (each for each in scope.latest if each in initial):
            first, array = scope.starts[variable], initial[variable]
            last = f"{first}_next"
            while last in taken:
                last += "_"
            nodes.append(self.node_class(last, self.assignment, [scope.latest[variable]], [last]))
            nodes[-1].slots = {"variable": first}
            described = replace(tensors.get(first, TensorType()), dtype=array.dtype.name, shape=array.shape)
            tensors |= {first: described, last: described}
            state.append(StatePair(first, last, array))
        return replace(model, nodes=nodes, tensors=tensors, state=state)

    def refuse(self, variable: Variable, kind: str) -> None:
        self.refusals.setdefault(variable, f"a variable {kind}")

    def value(self, scope: Scope, variable: Variable) -> str:
        if variable not in scope.starts:
            scope.starts[variable] = self.fresh(variable)
        return scope.latest.get(variable, scope.starts[variable])

    def fresh(self, variable: Variable) -> str:
        return f"{variable.name}(value {next(self._numbers)})"

    def _scope(self, nodes: Sequence[SourceNode], scope: Scope) -> Scope:
        for node in nodes:
            if (variable := self.variable_of(node)) is not None:
                scope.nodes.append(self.handle(node, variable))
                if self._wanted is None or variable in self._wanted:
                    scope.handles |= dict.fromkeys(node.outputs, variable)
            elif callees := _callees(node):
                self._call(scope, node, callees)
            else:
                self._plain_node(scope, node)
        self.check_order(nodes, scope.accesses)
        return scope

    def _plain_node(self, scope: Scope, node: SourceNode) -> None:
        taken = [scope.handles.get(name) for name in node.inputs]
        variable = taken[0] if taken else None
        writes = node.type == self.assignment or node.type in self.updates
        if variable is not None and (writes or node.type in self.reads):
            old = [] if node.type == self.assignment else [self.value(scope, variable)]
            outputs = node.outputs or [self.fresh(variable)]
            scope.nodes.append(self.rewritten(node, [*old, *node.inputs[1:]], outputs))
            scope.accesses.append(Access(node, variable, writes))
            if writes:
                self.written(scope, node, variable, outputs[0])
            return
        scope.nodes.append(node)
        if sources := self.passed_on(node):
            scope.handles |= {name: scope.handles[each] for name, each in sources.items() if each in scope.handles}
            return
        self._writes_unknown_handle |= variable is None and (writes or node.type.startswith(self.other_writes))
        for each in filter(None, taken):
            self._escaped.add(each)
            if self.may_write(node):
                self.refuse(each, f"that {node.type} may write")

    def _call(self, scope: Scope, node: SourceNode, callees: list[tuple[str, SourceModel]]) -> None:
        inner = [(role, graph, self._callee(scope, node, graph)) for role, graph in callees]
        self._pass_handles(scope, node, inner)
        written = list({variable: None for *_, each in inner for variable in each.latest})
        used = list(dict.fromkeys([*written, *(variable for *_, each in inner for variable in each.starts)]))
        attrs: dict[str, Any] = {}
        for role, graph, each in inner:
            if role == self.condition:
                for variable in each.latest:
                    self.refuse(variable, "that a loop's condition writes")
            # Its scope serves other calls too.
            each = replace(each, starts=dict(each.starts))
            lasts = [self.value(each, variable) for variable in used][: len(written) * (role != self.condition)]
            inputs = [*graph.inputs, *(each.starts[variable] for variable in used)]
            graph = replace(graph, nodes=each.nodes, inputs=inputs, outputs=[*graph.outputs, *lasts])
            attrs[role] = [*attrs.get(role, ()), graph] if isinstance(node.attrs[role], list) else graph
        inputs = [*node.inputs, *(self.value(scope, variable) for variable in used)]
        results = [self.fresh(variable) for variable in written]
        scope.nodes.append(replace(node, inputs=inputs, outputs=[*node.outputs, *results], attrs=node.attrs | attrs))
        scope.accesses += [Access(node, variable, variable in written) for variable in used]
        fits = all(len(graph.outputs) == len(node.outputs) for role, graph in callees if role != self.condition)
        for variable, result in zip(written, results, strict=True):
            self.written(scope, node, variable, result)
            if not fits:
                self.refuse(variable, "that a subgraph with the wrong number of outputs writes")

    def _callee(self, scope: Scope, node: SourceNode, graph: SourceModel) -> Scope:
        # A branch's first input is its condition.
        arguments = tuple(map(scope.handles.get, node.inputs[len(node.inputs) - len(graph.inputs) :]))
        if (id(graph), arguments) not in self._scopes:
            handles = {name: each for name, each in zip(graph.inputs, arguments, strict=False) if each}
            self._scopes[id(graph), arguments] = self._scope(self.in_order(graph), Scope(handles))
        return self._scopes[id(graph), arguments]

    def _pass_handles(self, scope: Scope, node: SourceNode, inner: list[tuple[str, SourceModel, Scope]]) -> None:
        """An output is a handle if it is the same one whichever branch runs, and however often a loop does."""
        sides = [map(each.handles.get, graph.outputs) for role, graph, each in inner if role != self.condition]
        if self.body in node.attrs:
            sides.append(map(scope.handles.get, node.inputs))
        for name, variable, *others in zip(node.outputs, *sides, strict=False):
            if any(each != variable for each in others):
                self._escaped.update(filter(None, (variable, *others)))
            elif variable:
                scope.handles[name] = variable


def _callees(node: SourceNode) -> list[tuple[str, SourceModel]]:
    listed = ((role, value if isinstance(value, list) else [value]) for role, value in node.attrs.items())
    return [(role, each) for role, values in listed for each in values if isinstance(each, SourceModel)]


def assign(g: GraphBuilder, value: Value, *, variable: Value | None = None) -> Value:
    """The value that a run leaves in a `variable` must have the type that the next run expects."""
    if variable is None or not (value.dtype and variable.dtype):
        return value
    if (value.dtype, value.shape) == (variable.dtype, variable.shape):
        return value
    sizes = (None,) * variable.rank if value.shape is None else value.shape
    fits = len(sizes) == variable.rank and all(n in (None, m) for n, m in zip(sizes, variable.dims, strict=True))
    if value.dtype != variable.dtype or not fits:
        problem = f"it turns a variable of {variable.dtype}{list(variable.dims)} into {value.dtype}{list(sizes)}"
        raise InputError("bad_shape", f"{problem}; keep the batch size that the model was saved with")
    return g.Reshape(value, g.constant(variable.dims, "int64"), allowzero=1)
