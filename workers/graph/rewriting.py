"""Replace some of a model's nodes. A rule is written as a mapping is, and what it emits has the default opset."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import count
from typing import Any

import onnx
import onnx.compose
import onnx.inliner
from onnx import helper, numpy_helper

from opforge.plugin import DTYPES
from workers.graph.builder import GraphBuilder, Value
from workers.graph.folding import can_fold, fold_operands, infer, is_standard
from workers.graph.model import Model, attributes, constant_of, every_node, rename, subgraphs, value_info
from workers.graph.refusals import refused_node
from workers.graph.saving import annotated, types_in
from workers.graph.types import TensorType

NodeRule = Callable[[onnx.NodeProto], Sequence[onnx.NodeProto]]
# For those of ONNX Runtime's ops that stay in an export: the input that has the outputs' dtype.
DTYPE_SOURCES = {"GatherBlockQuantized": 2, "GroupQueryAttention": 0, "MatMulNBits": 2, "RotaryEmbedding": 0}


class Rewriter(GraphBuilder):
    """The model that it is given stays as it is."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.graph, self.refused = model, annotated(model), list(model.refused)
        self._numbers = count()
        # A subgraph's tensors join `values` only once it is entered.
        graphs = [graph for node in every_node(model.nodes) for graph in subgraphs(node)]
        self._taken = {*model.origins, *(each.name for graph in graphs for each in graph.initializer)}
        self._taken.update(name for graph in graphs for name in (*types_in(graph), *_outputs(graph.node)))
        self._learn(self.graph)
        for name, array in model.weights.items():
            self.values[name] = Value(self, name, array.dtype.name, array.shape, array)

    def rewrite(self, step: NodeRule, before: Sequence[onnx.NodeProto] = ()) -> Model:
        """Put what `step` gives in place of each node, after those `before`. A node that it raises on is refused."""
        nodes = [*before, *self._rewritten(self.graph, step)]
        made = {name for node in nodes for name in node.output}
        weights = {name: v.value for name, v in self.values.items() if v.value is not None and name not in made}
        origins = {**self.model.origins, **self.origins}
        model = replace(self.model, nodes=nodes, weights=weights, origins=origins, refused=self.refused)
        model.prune()
        return model

    def tensor(self, described: TensorType, name: str | None = None) -> Value:
        unique = self._unique(name or self.origin[0])
        return self.values.setdefault(unique, Value(self, unique, described.dtype, described.shape))

    def operands(self, node: onnx.NodeProto) -> list[Any]:
        return [self.values.setdefault(name, Value(self, name)) if name else None for name in node.input]

    def apply(self, rule: Callable[..., Any], node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The nodes that the rule emits for this one's inputs and attributes, which make its outputs."""
        operands = self.operands(node)
        if any(each and each.dtype is None for each in operands):
            raise ValueError("the types of its inputs are unknown")
        self.nodes = []
        result = rule(self, *operands, **attributes(node))
        made, names = {name for each in self.nodes for name in each.output}, {}
        for name, value in zip(node.output, result if isinstance(result, list) else [result], strict=False):
            if name and value.name in made and value.name not in names:
                names[value.name] = name
            elif name:
                self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        rename(self.nodes, names)
        self.values |= {name: replace(self.values[old], name=name) for old, name in names.items()}
        return self.nodes

    def after(self, node: onnx.NodeProto, rule: Callable[[GraphBuilder, Value], Value]) -> list[onnx.NodeProto]:
        """The node, and then those that the rule emits for its first output, which make that output in its place."""
        result = self.values[node.output[0]]
        if result.dtype is None:
            return [node]
        twin, before = deepcopy(node), self.tensor(TensorType(result.dtype, result.shape))
        twin.output[0] = before.name
        return [twin, *self.apply(rule, helper.make_node("Identity", [before.name], [result.name]))]

    def typed(self, nodes: list[onnx.NodeProto], opset: int) -> list[onnx.NodeProto]:
        """Learn the types of their outputs, which inference on the whole graph loses behind a node it does not know."""
        for node in nodes:
            outputs = [self.values.setdefault(name, Value(self, name)) for name in node.output]
            operands = self.operands(node)
            if node.domain == "com.microsoft" and (
                source := operands[DTYPE_SOURCES.get(node.op_type, len(operands)) :][:1]
            ):
                for output in outputs:
                    output.dtype = output.dtype or (source[0] and source[0].dtype)
            if all(each.shape is not None for each in outputs) or subgraphs(node) or not is_standard(node):
                continue
            if all(each is None or each.dtype in DTYPES for each in operands):
                for output, inferred in zip(outputs, infer(node, operands, opset), strict=True):
                    known = inferred.completed_by(TensorType(output.dtype, output.shape))
                    output.dtype, output.shape = known.dtype, known.shape
        return nodes

    def function_body(self, node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto] | None:
        """The nodes that ONNX defines an op by, if it does, in the same opset."""
        ports = {each.name: TensorType(each.dtype, each.shape) for each in self.operands(node) if each}
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "body", [value_info(*port) for port in ports.items()], outputs)
        alone = onnx.shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        )
        inlined = onnx.inliner.inline_selected_functions(alone, [("", node.op_type)], inline_schema_functions=True)
        if any(each.op_type == node.op_type for each in inlined.graph.node):
            return None
        prefix = self.tensor(TensorType()).name + "/"
        body = onnx.compose.add_prefix_graph(onnx.shape_inference.infer_shapes(inlined).graph, prefix)
        self._learn(body)
        rename(body.node, {prefix + name: name for name in (*node.input, *node.output) if name})
        for each in every_node(body.node):
            each.name = self.tensor(TensorType()).name
            self.origins[each.name] = self.origin
        return [each for each in body.node if set(each.output) & set(node.output) or not self.settle(each, opset)]

    def settle(self, node: onnx.NodeProto, opset: int) -> bool:
        """Fold a node if it can be. Bodies work out their axes, which older opsets need as attributes."""
        if not can_fold(node, operands := self.operands(node)):
            return False
        for name, array in fold_operands(node, operands, opset).items():
            self.values[name] = Value(self, name, array.dtype.name, array.shape, array)
        return True

    def _rewritten(self, graph: onnx.GraphProto, step: NodeRule) -> list[onnx.NodeProto]:
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            self.enter_subgraphs(node, step)
            self.origin = self.model.origin(node)
            try:
                nodes += step(node)
            except (MemoryError, OSError):  # A full disk is no fault of the node.
                raise
            except Exception as error:  # A malformed node can fail in any way, in ONNX or NumPy.
                self.refused.append(refused_node(*self.origin, error))
        return nodes

    def enter_subgraphs(self, node: onnx.NodeProto, step: NodeRule) -> None:
        for graph in subgraphs(node):
            self._learn(graph)
            nodes = self._rewritten(graph, step)
            del graph.node[:], graph.value_info[:]
            graph.node.extend(nodes)

    def _learn(self, graph: onnx.GraphProto) -> None:
        types = dict.fromkeys(_outputs(graph.node), TensorType()) | types_in(graph)
        for name, inferred in types.items():
            known = inferred.completed_by(self.model.tensors.get(name, TensorType()))
            self.values[name] = Value(self, name, known.dtype, known.shape)
        constants = [(node.output[0], constant_of(node)) for node in graph.node if node.output]
        if graph is not self.graph:
            constants += [(tensor.name, numpy_helper.to_array(tensor)) for tensor in graph.initializer]
        self.values |= {name: Value(self, name, a.dtype.name, a.shape, a) for name, a in constants if a is not None}

    def _unique(self, stem: str) -> str:
        """A node takes its output's name, and keeps it when that output is renamed."""
        names = (f"{stem}#{number}" for number in self._numbers)
        return next(name for name in names if name not in self.values and name not in self._taken)


def _outputs(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]
