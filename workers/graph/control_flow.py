"""For an export, inline the branches that constants and static shapes decide, and unroll the loops that a `value` does.

A mapping's loop is unrolled whenever its trip count is a constant, as OpenVINO then runs it up to twice as fast. A
native build does all this as it lowers.
"""

import math
from collections import ChainMap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count
from typing import cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opforge.plugin import DTYPES
from workers.graph.dead_code import live_nodes
from workers.graph.folding import SHAPE_READERS, fold, infer, is_foldable, is_standard
from workers.graph.model import Model, attributes, constant_of, every_node, reads, rename, subgraphs
from workers.graph.types import Dims

# Conditions and counters are small.
MAX_FOLDED_ELEMENTS = 1024
# Past this many unrolled nodes in one model, a loop stays a loop, with its constant trip count.
MAX_UNROLLED_NODES, MAX_UNROLLED_MAPPED_NODES = 2000, 100_000


@dataclass(frozen=True)
class Known:
    dtype: str | None
    shape: Dims | None
    value: np.ndarray | None = None
    follows_from_input: bool = False

    @classmethod
    def of(cls, value: np.ndarray, follows_from_input: bool = False) -> "Known":
        return cls(value.dtype.name, value.shape, value, follows_from_input)


# None hides an outer tensor of the same name.
Scope = ChainMap[str, Known | None]
Nodes = list[onnx.NodeProto]


def specialized(model: Model) -> Model:
    if not any(map(subgraphs, model.nodes)):
        return model
    result = replace(model, weights=dict(model.weights), origins=dict(model.origins))
    scope: Scope = ChainMap({name: Known(port.dtype, port.shape) for name, port in model.inputs.items()})
    scope.update({name: Known.of(array, name in model.fixed.values) for name, array in model.weights.items()})
    specializer = _Specializer(result)
    result.nodes = specializer.run(deepcopy(model.nodes), scope)
    if not specializer.has_inlined:
        return model
    result.prune()
    domains = {"", *(node.domain for node in every_node(result.nodes))}
    return replace(result, opsets={domain: version for domain, version in model.opsets.items() if domain in domains})


class _Specializer:
    """It adds to the model's weights and origins, and changes the nodes that it is given."""

    def __init__(self, model: Model) -> None:
        self.model, self.opset = model, model.opsets[""]
        self.has_inlined = False
        self._serials, self._room = count(), MAX_UNROLLED_MAPPED_NODES if model.flow else MAX_UNROLLED_NODES

    def run(self, nodes: Iterable[onnx.NodeProto], scope: Scope) -> Nodes:
        return [each for node in nodes for each in self._replacement(node, scope)]

    def _replacement(self, node: onnx.NodeProto, scope: Scope) -> Nodes:
        if not node.domain and node.op_type == "If" and (flag := _number(scope, node.input[0])) is not None:
            branch = attributes(node).get("then_branch" if flag else "else_branch")
            if isinstance(branch, onnx.GraphProto) and len(branch.output) == len(node.output):
                nodes, results = self._inlined(self._without_weights(branch, scope), [], scope)
                return nodes + self._copies(results, node.output, scope)
        elif not node.domain and node.op_type == "Loop" and (self.model.flow or _is_decided(scope, reads(node))):
            return self._unrolled(node, scope) or self._kept(node, scope)
        return self._kept(node, scope)

    def _kept(self, node: onnx.NodeProto, scope: Scope) -> Nodes:
        for graph in subgraphs(node):
            own = {each.name: Known.of(numpy_helper.to_array(each)) for each in graph.initializer}
            inner = scope.new_child({port.name: None for port in graph.input} | own)
            nodes = self.run(deepcopy(_in_order(graph)), inner)
            del graph.node[:]
            graph.node.extend(nodes)
        scope.update(dict.fromkeys(node.output) | self._folded(node, scope))
        return [node]

    def _folded(self, node: onnx.NodeProto, scope: Scope) -> dict[str, Known]:
        if (constant := constant_of(node)) is not None:
            return {node.output[0]: Known.of(constant)}
        operands = {name: each for name in node.input if (each := scope.get(name)) and each.dtype in DTYPES}
        if not is_standard(node) or subgraphs(node) or any(name not in operands for name in reads(node)):
            return {}
        values = {name: each.value for name, each in operands.items() if each.value is not None}
        if node.op_type in SHAPE_READERS:
            static = ((name, each.shape) for name, each in operands.items() if _size(each.shape) < math.inf)
            values = {name: np.broadcast_to(np.False_, cast(tuple[int, ...], shape)) for name, shape in static}
        # A node that breaks ONNX's rules can fail in any way. It stays, for the exporter to name.
        with suppress(Exception):
            types = infer(node, list(map(operands.get, node.input)), self.opset)
            is_small = all(_size(each.shape) <= MAX_FOLDED_ELEMENTS for each in types)
            if is_small and is_foldable(node) and values.keys() == operands.keys():
                is_decided = _is_decided(scope, node.input)
                return {name: Known.of(array, is_decided) for name, array in fold(node, values, self.opset).items()}
            return {name: Known(each.dtype, each.shape) for name, each in zip(node.output, types, strict=True) if name}
        return {}

    def _unrolled(self, loop: onnx.NodeProto, scope: Scope) -> Nodes | None:
        """None if the data may end it, or if it is too long."""
        trip_count, condition, *state = [*loop.input, "", ""][: max(len(loop.input), 2)]
        most = _number(scope, trip_count) if trip_count else math.inf
        going = condition or self._constant(np.array(True), scope)
        body = attributes(loop).get("body")
        if not isinstance(body, onnx.GraphProto) or len(body.output) != len(loop.output) + 1:
            return None
        body = self._without_weights(body, scope)
        nodes, rows, size = Nodes(), list[list[str]](), 1 + sum(1 for _ in every_node(body.node))
        while most is not None and len(rows) < most and _number(scope, going) and size <= self._room:
            self._room -= size
            number = self._constant(np.array(len(rows), "int64"), scope)
            made, (going, *results) = self._inlined(body, [number, going, *state], scope)
            nodes += made
            state = results[: len(state)]
            rows.append(results[len(state) :])
        has_ended = most is not None and (len(rows) >= most or (bool(condition) and _number(scope, going) == 0))
        scanned = loop.output[len(state) :]
        if not has_ended or (scanned and not rows):
            return None
        for name, parts in zip(scanned, zip(*rows, strict=True), strict=False):
            nodes += self._stacked(parts, name, scope) if name else []
        return nodes + self._copies(state, loop.output, scope)

    def _without_weights(self, graph: onnx.GraphProto, scope: Scope) -> onnx.GraphProto:
        """A copy whose constants are the model's weights, so that all passes share them."""
        arrays = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        arrays |= {node.output[0]: array for node in graph.node if (array := constant_of(node)) is not None}
        names = {name: self._constant(array, scope) for name, array in arrays.items()}
        nodes = [node for node in _in_order(graph) if arrays.keys().isdisjoint(node.output)]
        inputs = [port for port in graph.input if port.name not in arrays]
        outputs = [helper.make_empty_tensor_value_info(names.get(port.name, port.name)) for port in graph.output]
        copy = helper.make_graph(nodes, "body", inputs, outputs)
        rename(copy.node, names)
        return copy

    def _inlined(self, graph: onnx.GraphProto, inputs: Sequence[str], scope: Scope) -> tuple[Nodes, list[str]]:
        nodes = deepcopy(list(graph.node))
        names = {name: self._unique(name) for node in nodes for name in node.output if name}
        names |= {port.name: name for port, name in zip(graph.input, inputs, strict=False)}
        for node in nodes:
            origin = self.model.origin(node)
            node.name = self._unique(origin[0])
            self.model.origins[node.name] = origin
        rename(nodes, names)
        return self.run(nodes, scope), [names.get(port.name, port.name) for port in graph.output]

    def _stacked(self, parts: Sequence[str], name: str, scope: Scope) -> Nodes:
        rows = [self._unique(name) for _ in parts]
        # The axes were an attribute until opset 13, and None leaves that out.
        axes = [self._constant(np.zeros(1, "int64"), scope)] if self.opset >= 13 else []
        pairs = zip(parts, rows, strict=True)
        nodes = [helper.make_node("Unsqueeze", [x, *axes], [y], axes=None if axes else [0]) for x, y in pairs]
        return self.run([*nodes, helper.make_node("Concat", rows, [name], axis=0)], scope)

    def _copies(self, sources: Sequence[str], names: Sequence[str], scope: Scope) -> Nodes:
        """What a decided node gives is decided too."""
        self.has_inlined = True
        pairs = [(source, name) for source, name in zip(sources, names, strict=False) if name]
        for source, name in pairs:
            known = scope.get(source)
            if known and known.value is not None and self.model.fixed.values:
                known = replace(known, follows_from_input=True)
            scope[name] = known
        return [helper.make_node("Identity", [source], [name]) for source, name in pairs]

    def _constant(self, array: np.ndarray, scope: Scope) -> str:
        name = self._unique("constant")
        self.model.weights[name], scope[name] = array, Known.of(array)
        return name

    def _unique(self, stem: str) -> str:
        return f"{stem}#inlined{next(self._serials)}"


def _in_order(graph: onnx.GraphProto) -> Nodes:
    producers = {name: node for node in graph.node for name in node.output if name}
    return live_nodes([port.name for port in graph.output], producers, reads)[0]


def _size(shape: Dims | None) -> float:
    return math.inf if shape is None or None in shape else math.prod(size or 0 for size in shape)


def _number(scope: Scope, name: str) -> int | None:
    known = scope.get(name)
    return int(known.value.item()) if known and known.value is not None and known.value.size == 1 else None


def _is_decided(scope: Scope, names: Iterable[str]) -> bool:
    return any((known := scope.get(name)) and known.follows_from_input for name in names)
