"""On x86 without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits. With one sign it is exact."""

from copy import deepcopy
from typing import Any

import numpy as np
import onnx

from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model, every_node
from workers.graph.rewriting import Rewriter

# The positions of each one's weights, and of their zero point.
INTEGER_PRODUCTS = {"ConvInteger": (1, 3), "MatMulInteger": (1, 3), "QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}
SIGN_OFFSET = 128


def with_other_sign(g: GraphBuilder, x: Value) -> Value:
    """int8 as uint8 that is 128 higher, or the reverse."""
    dtype, offset = ("uint8", SIGN_OFFSET) if x.dtype == "int8" else ("int8", -SIGN_OFFSET)
    if x.value is not None:
        return g.constant(np.asarray(x.value.view("uint8") ^ np.uint8(SIGN_OFFSET)).view(dtype), name=x.name)
    return g.cast(g.cast(x, "int32") + offset, dtype)


def with_unsigned_weights(model: Model) -> Model:
    """The same sums, from weights and zero points that are 128 higher. Beside an int8 input they are made signed."""
    if not any(node.op_type in INTEGER_PRODUCTS for node in every_node(model.nodes)):
        return model
    g, twins = Rewriter(model), dict[str, Value]()

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.domain or node.op_type not in INTEGER_PRODUCTS:
            return [node]
        (at, zero_at), operands = INTEGER_PRODUCTS[node.op_type], list[Any]([*g.operands(node), None, None])
        x, w = operands[0], operands[at]
        if w.dtype != ("uint8" if x.dtype == "int8" else "int8"):
            return [node]
        g.nodes, twin = [], deepcopy(node)
        moved = twins.get(w.name) or with_other_sign(g, w)
        twins.update({} if w.value is None else {w.name: moved})
        twin.input.extend([""] * (zero_at + 1 - len(twin.input)))
        twin.input[at], twin.input[zero_at] = (
            moved.name,
            with_other_sign(g, operands[zero_at] or g.constant(0, w.dtype)).name,
        )
        return [*g.nodes, twin]

    return g.rewrite(step)
