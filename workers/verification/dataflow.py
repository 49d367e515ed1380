"""What a model's tensors have passed through, which decides how they can be checked."""

from collections.abc import Iterator

import numpy as np
import onnx

from opforge.dtypes import DType
from workers.graph.block_quantization import rounds_activations
from workers.graph.custom.uses import use_of
from workers.graph.model import Model, attributes, constant_of, dtype_name, every_node, reads

# The position of the scale that each rounds its result by. A dynamic one finds its own.
QUANTISERS = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6, "DynamicQuantizeLinear": None}
# The position of the scores that each ranks.
RANKINGS = {"ArgMax": 0, "ArgMin": 0, "Hardmax": 0, "Multinomial": 0, "NonMaxSuppression": 1, "TopK": 0}
ROUNDINGS = {"Ceil", "Floor", "Round"}
THRESHOLDS = {
    "Bernoulli",
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "NonZero",
    "Shrink",
    "Sign",
    "ThresholdedRelu",
}
PROBABILITIES = {"Sigmoid", "Softmax"}
SATURATIONS = PROBABILITIES | {"Clip", "HardSigmoid", "Relu", "Tanh"}
LAYERS = {
    *("Conv", "ConvInteger", "ConvTranspose", "QLinearConv"),
    *("Einsum", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits", "QLinearMatMul"),
    *("Attention", "GroupQueryAttention", "MultiHeadAttention", "GRU", "LSTM", "RNN"),
}
# Each value of the result is one of the first input's.
MOVERS = {
    *("DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "SpaceToDepth"),
    *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


def is_network(model: Model) -> bool:
    """A custom node may be many ops."""
    return len(model.nodes) > 1 or bool(model.uses)


def has_layers(model: Model) -> bool:
    return any(node.op_type in LAYERS for node in every_node(model.nodes))


def is_discontinuous(node: onnx.NodeProto) -> bool:
    """Whether a last bit of a float input can change a result by any amount, or by one of bfloat16's wide steps."""
    return any(
        each.op_type in (*QUANTISERS, *RANKINGS, *ROUNDINGS, *THRESHOLDS)
        or rounds_activations(each)
        or (each.op_type == "Cast" and (_cast_to(each) == "bfloat16" or not DType(_cast_to(each)).is_float))
        for each in every_node([node])
    )


def constants(model: Model) -> dict[str, np.ndarray]:
    stated = ((node.output[0], constant_of(node)) for node in model.nodes if node.op_type == "Constant")
    return model.weights | {name: array for name, array in stated if array is not None}


def traits_behind(model: Model) -> dict[str, frozenset[str]]:
    """For each tensor that the inputs' values reach: the dtypes on the way, and the traits of `_traits`."""
    behind = {name: frozenset([each.dtype or ""]) for name, each in model.inputs.items()}
    for node in model.nodes:
        sources = [behind[name] for name in reads(node) if name in behind]
        if sources and node.op_type not in ("Shape", "Size"):
            inherited, use = frozenset[str]().union(*sources), use_of(node, model.uses)
            behind |= dict.fromkeys(
                filter(None, node.output), inherited.union(_traits(node, inherited), use.dtypes if use else ())
            )
    return behind


def _traits(node: onnx.NodeProto, inherited: frozenset[str]) -> Iterator[str]:
    has_floats = any(DType(trait).is_float for trait in inherited)
    if is_discontinuous(node) and (has_floats or node.op_type in QUANTISERS):
        yield "discontinuous"
    for each in every_node([node]):
        if each.op_type in ROUNDINGS:
            yield "rounded"
        # Fake quantisation is spelled out in roundings.
        if (
            each.op_type in QUANTISERS
            or rounds_activations(each)
            or (each.op_type in LAYERS and "rounded" in inherited)
        ):
            yield "quantised"
        if each.op_type == "Sigmoid":
            yield "sigmoid"
        if each.op_type == "Cast":
            yield _cast_to(each)
        if each.op_type == "DequantizeLinear":
            yield "float32"


def _cast_to(node: onnx.NodeProto) -> str:
    return dtype_name(attributes(node).get("to", 0))
