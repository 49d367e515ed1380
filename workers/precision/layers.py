"""A model's layers: the nodes whose precision is chosen, one by one."""

from dataclasses import dataclass

import numpy as np
import onnx

from opforge.dtypes import DType
from workers.graph.model import Model, attributes, every_node, subgraphs
from workers.precision.editing import Editor, is_op

CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = (*CONVOLUTIONS, "Gemm", "MatMul")
OTHER_LAYERS = ("Attention", "DeformConv", "Einsum", "GRU", "LSTM", "RNN")
# A smaller or narrower table is more likely anchors or the like, and would save little.
MIN_EMBEDDING_SIZE, MIN_EMBEDDING_WIDTH = 2**15, 32


@dataclass(frozen=True)
class Layer:
    """`name` and `type` are those of the source's node."""

    name: str
    type: str
    op_type: str
    result: str
    # The float operands that are no constants.
    activations: tuple[str, ...] = ()
    # Why it can only stay in float.
    obstacle: str | None = None
    is_nested: bool = False


def weights_of(node: onnx.NodeProto, g: Editor) -> np.ndarray | None:
    """Of a product that has float32 filters, or one such matrix on the right."""
    weights = g.operands(node)[1].value if len(node.input) > 1 else None
    if weights is None or weights.dtype != "float32" or not weights.size:
        return None
    return weights if (weights.ndim > 2 if node.op_type in CONVOLUTIONS else weights.ndim == 2) else None


def is_embedding(node: onnx.NodeProto, g: Editor) -> bool:
    table = g.operands(node)[0].value if is_op(node, "Gather") and not attributes(node).get("axis") else None
    if table is None or table.ndim != 2 or not DType(table.dtype.name).is_float:
        return False
    return table.size >= MIN_EMBEDDING_SIZE and table.shape[1] >= MIN_EMBEDDING_WIDTH


def find_layers(model: Model) -> list[Layer]:
    """Those that compute in floats, in running order."""
    g, layers = Editor(model), []
    for node in model.nodes:
        for inner in every_node(each for graph in subgraphs(node) for each in graph.node):
            if is_op(inner, *PRODUCTS, *OTHER_LAYERS):
                reason = "it is inside a loop or a branch"
                layers.append(Layer(*model.origin(inner), inner.op_type, inner.output[0], (), reason, True))
        if not (is_op(node, *PRODUCTS, *OTHER_LAYERS) or is_embedding(node, g)):
            continue
        factors = g.operands(node)[: 1 if node.op_type == "Gather" else 2]
        is_quantized = all(g.is_dequantized(x.name) for x in factors)
        if not is_quantized and not any(DType(x.dtype).is_integer for x in factors):
            activations = tuple(x.name for x in factors if x.value is None)
            result = next(filter(None, node.output))
            layers.append(Layer(*model.origin(node), node.op_type, result, activations, _obstacle(node, g)))
    return layers


def _obstacle(node: onnx.NodeProto, g: Editor) -> str | None:
    operands = [each for each in g.operands(node) if each]
    if node.op_type in OTHER_LAYERS:
        return f"{node.op_type} is not lowered"
    if not all(np.isfinite(each.value).all() for each in operands if each.value is not None):
        return "its weights are not finite"
    if node.op_type == "Gather" or (operands[0].value is None and weights_of(node, g) is not None):
        return None
    if node.op_type == "MatMul" and all(each.value is None and each.dtype == "float32" for each in operands):
        return None
    return "its second operand is not one constant matrix or set of filters"
