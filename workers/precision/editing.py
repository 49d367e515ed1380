"""A rewriter of a model's own nodes, which knows who reads each tensor."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy

import onnx

from workers.graph.builder import Value
from workers.graph.model import Model, reads
from workers.graph.rewriting import Rewriter
from workers.verification.dataflow import MOVERS


class Editor(Rewriter):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.producers = {name: node for node in model.nodes for name in node.output if name}
        self.readers = defaultdict[str, list[onnx.NodeProto]](list)
        for node in model.nodes:
            for name in dict.fromkeys(reads(node)):
                self.readers[name].append(node)

    def enter_subgraphs(self, *_: object) -> None:
        """Loops and branches stay as they are."""

    def sole_reader(self, name: str) -> onnx.NodeProto | None:
        is_sole = len(self.readers[name]) == 1 and name not in self.model.outputs
        return self.readers[name][0] if is_sole else None

    def is_dequantized(self, name: str) -> bool:
        """Whether it holds the real values of integers, which have at most been moved since."""
        while (node := self.producers.get(name)) and is_op(node, *MOVERS):
            name = node.input[0]
        return is_op(node, "DequantizeLinear")

    def float32(self, name: str) -> Value:
        """A tensor that is known to be one, though inference may have lost track of it."""
        value = self.values.setdefault(name, Value(self, name))
        value.dtype = "float32"
        return value

    def copy_of(self, node: onnx.NodeProto, inputs: Sequence[str], outputs: Sequence[str] = ()) -> onnx.NodeProto:
        """It keeps its origin, which for a node with no name would change with its output."""
        twin = deepcopy(node)
        twin.input[:], twin.output[:] = inputs, outputs or node.output
        twin.name = node.name or self._unique(node.output[0])
        self.origins[twin.name] = self.model.origin(node)
        return twin


def is_op(node: onnx.NodeProto | None, *op_types: str) -> bool:
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in op_types
