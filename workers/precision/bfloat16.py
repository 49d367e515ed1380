"""bfloat16: a layer's two operands are rounded, and its sums and its result stay float32."""

from collections.abc import Sequence

import onnx
from onnx import helper

from workers.graph.builder import Value
from workers.graph.model import Model
from workers.graph.types import TensorType
from workers.precision.editing import Editor
from workers.precision.layers import Layer


def with_bfloat16_operands(model: Model, layers: Sequence[Layer]) -> Model:
    g, results, rounded = Editor(model), {layer.result for layer in layers}, dict[str, Value]()

    def widened(narrow: Value, name: str = "") -> onnx.NodeProto:
        """As a node, since the builder would fold a constant's Cast."""
        wide = g.tensor(TensorType("float32", narrow.shape), narrow.name)
        g.origins[wide.name] = g.origin
        return helper.make_node("Cast", [narrow.name], [name or wide.name], wide.name, to=onnx.TensorProto.FLOAT)

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.output[0] not in results:
            return [node]
        g.nodes = []
        if node.op_type == "Gather":
            rows = g.tensor(TensorType("bfloat16"), node.output[0])
            table = g.cast(g.float32(node.input[0]), "bfloat16")
            return [g.copy_of(node, [table.name, node.input[1]], [rows.name]), widened(rows, node.output[0])]
        for name in (name for name in node.input[:2] if name not in rounded):
            cast = widened(g.cast(g.float32(name), "bfloat16"))
            g.nodes.append(cast)
            rounded[name] = g.values[cast.output[0]]
        return [*g.nodes, g.copy_of(node, [*(rounded[name].name for name in node.input[:2]), *node.input[2:]])]

    return g.rewrite(step)
