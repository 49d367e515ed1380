"""Unroll a model's loops and inline its branches, from ONNX to ONNX. What cannot be written out stays as it is.

A translated model loses all but its long loops, since cancelling transposes, our own ops and parts of verification do
not enter subgraphs, and OpenVINO runs an unrolled layer up to twice as fast. The export of an ONNX model loses only
what constants decide.
"""

import math
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opforge.plugin import DTYPES, Registry
from workers.graph.builder import Value
from workers.graph.choices import either
from workers.graph.folding import infer, is_standard
from workers.graph.if_conversion import IfConverter
from workers.graph.loops import STAYS_A_LOOP
from workers.graph.model import Model, attributes, constant_of, described, every_node, rename, subgraphs
from workers.graph.types import TensorType
from workers.graph.unrolling import Subgraph, as_flag, if_convert, needed_nodes, unroll_loop

# Of an ONNX model only conditions and counters need values, and those are small.
MAX_FOLDED_ELEMENTS = 1024
# Past this many unrolled nodes in one model, a loop stays a loop. A library needs static shapes, so it gets more room.
ROOM_OF_ONNX, ROOM_OF_EXPORT, ROOM_OF_LIBRARY = 2000, 100_000, 1_000_000
# For a library, a counted loop of static shapes stays one if it would unroll to more nodes than this.
LONG_LOOP = 1000

Scope = MutableMapping[str, Value]


class _Stays(Exception):
    """A loop or a branch cannot be written out."""


def specialized(model: Model, registry: Registry, is_export: bool = True) -> Model:
    if not any(map(subgraphs, model.nodes)):
        return model
    room = ROOM_OF_EXPORT if is_export else ROOM_OF_LIBRARY
    g = _Specializer(model, registry, room if model.flow else ROOM_OF_ONNX, is_export)
    scope = {name: Value(g, name, port.dtype, port.shape) for name, port in model.inputs.items()}
    scope |= {name: Value(g, name, array.dtype.name, array.shape, array) for name, array in model.weights.items()}
    g.run(model.nodes, scope, g.opset, keeps_names=True)
    if not g.has_inlined:
        return model
    rename(g.nodes, g.names)
    own_ops = {g.names.get(name, name): own.renamed(g.names) for name, own in g.own_ops.items()}
    weights = model.weights | {name: each.value for name, each in g.values.items() if each.value is not None}
    tensors = {name: TensorType(each.dtype, each.shape) for name, each in g.values.items()} | model.tensors
    result = replace(model, nodes=g.nodes, weights=weights, tensors=tensors, own_ops=own_ops, origins=g.origins)
    result.prune()
    domains = {"", *(node.domain for node in every_node(result.nodes))}
    return replace(result, opsets={domain: version for domain, version in model.opsets.items() if domain in domains})


class _Specializer(IfConverter):
    def __init__(self, model: Model, registry: Registry, room: int, is_export: bool) -> None:
        super().__init__(registry)
        self.model, self.opset, self.origins = model, model.opsets[""], dict(model.origins)
        self.has_inlined, self._room, self._is_export = False, room, is_export
        # The names of a loop's or a branch's results, which the new nodes take once they are all there.
        self.names: dict[str, str] = {}
        # A mapping may know more of a shape than inference does, and that holds for every pass.
        self._stated = model.tensors if model.flow else {}
        # What a tensor was stacked from. A list is read through one, although its items may differ in shape.
        self._rows: dict[Value, Sequence[Value]] = {}

    def tensor(self, described: TensorType, name: str | None = None) -> Value:
        return super().tensor(described, f"{name or self.origin[0]}#inlined")

    def run(self, nodes: Sequence[onnx.NodeProto], scope: Scope, opset: int, keeps_names: bool = False) -> None:
        outer = self.origin
        for node in nodes:
            self.origin, self._room = self.model.origin(node), self._room - (not keeps_names)
            inputs = [scope.get(name) or self._named(name) if name else None for name in node.input]
            results = self._replacement(node, inputs, scope, keeps_names)
            if results is None:
                results = self._copy(node, inputs, scope, keeps_names)
            elif keeps_names:
                for each, name in zip(results, node.output, strict=True):
                    self._give_name(each, name or self.tensor(TensorType()).name, not isinstance(scope, ChainMap))
            if keeps_names and self.model.flow:  # What a loop has decided becomes a weight.
                results = [each if each.value is None else self.constant(each.value) for each in results]
            scope.update(zip(node.output, results, strict=True))
        self.origin = outer

    def _replacement(
        self, node: onnx.NodeProto, inputs: list[Any], scope: Scope, keeps_names: bool
    ) -> list[Any] | None:
        """The results of a node that need not be copied."""
        if node.domain:
            return None
        if node.op_type == "Identity" and not keeps_names:
            return inputs
        if node.op_type == "Gather" and (rows := self._rows.get(inputs[0])) and not attributes(node).get("axis"):
            index = inputs[1].value
            return [rows[index]] if index is not None and index.ndim == 0 and 0 <= index < len(rows) else None
        if node.op_type not in ("If", "Loop") or node.doc_string == STAYS_A_LOOP:
            return None
        first, origin = len(self.nodes), self.origin
        # A node that breaks ONNX's rules can fail in any way. It stays, for lowering or the exporter to name.
        with suppress(Exception):
            results = (self._if if node.op_type == "If" else self._loop)(scope, *inputs, **attributes(node))
            if len(results) == len(node.output):
                self.has_inlined = True
                return results
        self.nodes[first:], self.origin = [], origin
        if self.is_guarded:  # It might never end on the side that is not taken, so that branch stays too.
            raise _Stays
        return None

    def _if(self, scope: Scope, condition: Value, **branches: onnx.GraphProto) -> list[Value]:
        if condition.value is None and not self.model.flow:
            raise _Stays
        sides = [Subgraph(self, branches[name], scope, self.opset) for name in ("then_branch", "else_branch")]
        return if_convert(self, as_flag(self, condition), sides, either)

    def _loop(self, scope: Scope, most: Any, condition: Any = None, *carried: Value, body: Any) -> list[Value]:
        if not self.model.flow:
            if not self.model.fixed.values:
                raise _Stays
            condition = condition or self.constant(True)  # ONNX Runtime heeds the body's condition even so.
        elif not condition and (most.value or 0) * len(body.node) > self._room_for(body):
            raise _Stays

        def one_pass(*inputs: Value) -> list[Value]:
            if self._room < 0 or (self.is_guarded and not self.model.flow):
                raise _Stays
            return step(*inputs)

        step, scan_count = Subgraph(self, body, scope, self.opset), len(body.output) - 1 - len(carried)
        lasts, scanned = unroll_loop(self, one_pass, either, scan_count, most, condition, *carried)
        return lasts + [self._stacked(rows) for rows in scanned]

    def _room_for(self, body: onnx.GraphProto) -> int:
        shapes = (described(port.type).shape for port in body.output)
        may_stay = not (self._is_export or self.is_guarded) and all(x is not None and None not in x for x in shapes)
        return min(self._room, LONG_LOOP) if may_stay else self._room

    def _give_name(self, x: Value, name: str, is_outermost: bool) -> None:
        if is_outermost and x.name in self.values and x.value is None and x.name not in self.names:
            self.names[x.name] = name
        else:
            self.nodes.append(helper.make_node("Identity", [x.name], [name]))

    def _stacked(self, rows: Sequence[Value]) -> Value:
        if not rows:
            raise _Stays
        # The axes were an attribute until opset 13, and None leaves that out.
        axes = [self.constant([0], "int64")] if self.opset >= 13 else []
        unsqueeze = helper.make_node("Unsqueeze", [], ["layer"], axes=None if axes else [0])
        layers = [self._copy(unsqueeze, [row, *axes], {}, False)[0] for row in rows]
        return self._copy(helper.make_node("Concat", [], ["stack"], axis=0), layers, {}, False)[0]

    def _copy(self, node: onnx.NodeProto, inputs: list[Any], scope: Scope, keeps_names: bool) -> list[Value]:
        if self.is_guarded and not node.domain:
            inputs = self.harmless(node.op_type, inputs, attributes(node))
        copy = deepcopy(node)
        outputs = [Value(self, name) if keeps_names or not name else self.tensor(TensorType()) for name in node.output]
        copy.input[:], copy.output[:] = ([x.name if x else "" for x in side] for side in (inputs, outputs))
        if not keeps_names:
            copy.name = next(filter(None, copy.output))
            self.origins[copy.name] = self.origin
        for graph in subgraphs(copy):
            self._enter(graph, scope)
        self._evaluate(copy, inputs, outputs)
        if self.model.flow:
            self._note_rows(node, inputs, outputs[0])
        for name, output in zip(node.output, outputs, strict=True):
            known = TensorType(output.dtype, output.shape).completed_by(self._stated.get(name, TensorType()))
            output.dtype, output.shape = known.dtype, known.shape
            if (own := self.model.own_ops.get(name)) and output.value is None and all(x in scope for x in own.inputs):
                self.own_ops[output.name] = replace(own, inputs=tuple(scope[each].name for each in own.inputs))
        if keeps_names or any(each.value is None for each in outputs):
            self.nodes.append(copy)
        return outputs

    def _evaluate(self, node: onnx.NodeProto, inputs: list[Any], outputs: list[Value]) -> None:
        if (array := constant_of(node)) is not None:
            outputs[0].dtype, outputs[0].shape, outputs[0].value = array.dtype.name, array.shape, array
        elif is_standard(node) and not subgraphs(node) and all(not x or x.dtype in DTYPES for x in inputs):
            with suppress(Exception):
                for output, inferred in zip(outputs, infer(node, inputs, self.opset), strict=True):
                    output.dtype, output.shape = inferred.dtype, inferred.shape
                sizes = (math.prod(size or 1 for size in each.shape or ()) for each in outputs)
                if all(node.output) and (self.model.flow or max(sizes) <= MAX_FOLDED_ELEMENTS):
                    self.fold(node, inputs, outputs)

    def _named(self, name: str) -> Value:
        stated = self._stated.get(name, TensorType())
        return Value(self, name, stated.dtype, stated.shape)

    def _note_rows(self, node: onnx.NodeProto, inputs: list[Any], output: Value) -> None:
        if node.op_type == "Unsqueeze" and np.array_equal(inputs[1].value, [0]):
            self._rows[output] = inputs[:1]
        elif node.op_type == "Concat" and attributes(node)["axis"] == 0 and all(x in self._rows for x in inputs):
            self._rows[output] = [row for x in inputs for row in self._rows[x]]

    def _enter(self, graph: onnx.GraphProto, outer: Scope) -> None:
        """A subgraph that stays may hold others that need not."""
        own = {port.name: self._named(port.name) for port in graph.input}
        for each in graph.initializer:
            array = numpy_helper.to_array(each)
            own[each.name] = Value(self, each.name, array.dtype.name, array.shape, array)
        made = {*own, *(name for node in graph.node for name in node.output)}
        with self.subgraph() as nodes:
            self.run(deepcopy(needed_nodes(graph)), ChainMap(own, outer), self.opset, keeps_names=True)
        for port in graph.output:
            port.name = outer[port.name].name if port.name not in made and port.name in outer else port.name
        del graph.node[:]
        graph.node.extend(nodes)
