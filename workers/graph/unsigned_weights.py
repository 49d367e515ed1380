"""On x86 without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits. Its uint8 kernels are exact."""

from copy import deepcopy

import numpy as np
import onnx

from workers.graph.model import Model, every_node
from workers.graph.rewriting import Rewriter

INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
SIGN_OFFSET = np.uint8(128)


def with_unsigned_weights(model: Model) -> Model:
    """The same sums, from weights and zero points that are 128 higher."""
    if not any(node.op_type in INTEGER_PRODUCTS for node in every_node(model.nodes)):
        return model
    g, twins = Rewriter(model), dict[str, str]()

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.domain or node.op_type not in INTEGER_PRODUCTS:
            return [node]
        x, w, *points = g.operands(node)
        zeros = points[1].value if points[1:] and points[1] else np.zeros((), "int8")
        if x.dtype == "int8" or w.dtype != "int8" or w.value is None or zeros is None:
            return [node]
        if w.name not in twins:
            twins[w.name] = g.constant(w.value.view("uint8") ^ SIGN_OFFSET, name=w.name).name
        twin, moved = deepcopy(node), g.constant(zeros.view("uint8") ^ SIGN_OFFSET)
        twin.input[1:] = [twins[w.name], [*node.input, ""][2], moved.name]
        return [twin]

    return g.rewrite(step)
