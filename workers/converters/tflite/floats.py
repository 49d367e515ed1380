"""Rewrite a quantised graph's ops to work on floats, between DEQUANTIZE and QUANTIZE nodes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workers.converters.common.source import SourceModel
from workers.converters.tflite.quantization import ACTIVATION_DTYPES, Quantization, Scales
from workers.converters.tflite.recurrent import LSTM_STATES, RECURRENT, SVDF_STATE, IntegerStates
from workers.graph.origins import SourceNode

# These take the integers as they are, and LiteRT's kernels never look at their scales.
ON_INTEGERS = {
    *("CAST", "DENSIFY", "EXPAND_DIMS", "GATHER", "GATHER_ND", "IF", "NEG", "RANK", "RESHAPE", "SHAPE", "SLICE"),
    *("SPLIT", "SPLIT_V", "SQUEEZE", "STABLEHLO_COMPOSITE", "STRIDED_SLICE", "TRANSPOSE", "UNPACK", "WHILE"),
    *("ASSIGN_VARIABLE", "READ_VARIABLE", "VAR_HANDLE"),
}
# LiteRT's kernels for these never rescale: each input's integers count as if they had the output's scale.
ON_ONE_SCALE = {
    *("AVERAGE_POOL_2D", "BROADCAST_TO", "DEPTH_TO_SPACE", "MAXIMUM", "MAX_POOL_2D", "MINIMUM", "PAD", "PADV2"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2", "SELECT", "SELECT_V2", "SPACE_TO_DEPTH", "TILE"),
}
# The mappings of these ops dequantise their own weights, which are input 1, and their bias. Here is where the data and
# the bias are among the inputs.
WEIGHTED: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("BATCH_MATMUL", "EMBEDDING_LOOKUP"), (0, None)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 2)),
    "TRANSPOSE_CONV": (2, 3),
}


def on_floats(model: SourceModel, quantizations: Mapping[str, Quantization]) -> SourceModel:
    """The file's tensors keep their names and their integers, so that cuts and ports are as LiteRT has them."""
    rewrite = _Rewrite(model, quantizations)
    nodes = [each for node in model.nodes for each in rewrite.nodes_for(node)]
    return replace(model, nodes=[*rewrite.dequantizers.values(), *nodes], weights=rewrite.weights)


class _Rewrite:
    def __init__(self, model: SourceModel, quantizations: Mapping[str, Quantization]) -> None:
        self.model, self.quantizations = model, quantizations
        self.weights = dict(model.weights)
        self.dequantizers: dict[str, SourceNode] = {}

    def nodes_for(self, node: SourceNode) -> list[SourceNode]:
        if node.type in ON_INTEGERS:
            return [node]
        if node.type == "DEQUANTIZE" and node.inputs:
            return [replace(node, attrs=node.attrs | {"quantization": self.quantizations.get(node.inputs[0])})]
        attrs: dict[str, Any] = self._weight_attrs(node)
        own = {1, WEIGHTED[node.type][1]} if attrs else set()
        inputs = [name if at in own else self._dequantized(name, node) for at, name in enumerate(node.inputs)]
        quantizers = {
            name: SourceNode(name, "QUANTIZE", [f"{name}#real"], [name], {"quantization": self.quantizations[name]})
            for name in node.outputs
            if name in self.quantizations and self.model.tensors[name].dtype in ACTIVATION_DTYPES
        }
        if node.type == "QUANTIZE":
            return [replace(each, inputs=inputs) for each in quantizers.values()] or [node]
        outputs = [quantizers[name].inputs[0] if name in quantizers else name for name in node.outputs]
        attrs = node.attrs | attrs | self._state_attrs(node)
        return [replace(node, inputs=inputs, outputs=outputs, attrs=attrs), *quantizers.values()]

    def _state_attrs(self, node: SourceNode) -> dict[str, Any]:
        if node.type == "SVDF" and len(node.inputs) > SVDF_STATE:
            return {"integers": self.quantizations.get(node.inputs[SVDF_STATE])}
        found = [self.quantizations.get(name) for name in (*node.inputs[LSTM_STATES], *node.outputs[:1])]
        if node.type not in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM") or len(found) != 3 or None in found:
            return {}
        return {"integers": IntegerStates(*filter(None, found))}

    def _weight_attrs(self, node: SourceNode) -> dict[str, Scales]:
        names = dict[int | None, str](enumerate(node.inputs))
        if node.type not in WEIGHTED or names.get(1) not in self.quantizations:
            return {}
        x, bias = (names.get(at, "") for at in WEIGHTED[node.type])
        weights = self._as_read(names[1], node)
        if not bias or x not in self.quantizations:
            return {"scales": Scales(weights)}
        of_bias = weights.of_bias(self.quantizations[x], self.model.tensors[bias].dtype or "int32")
        return {"scales": Scales(weights, of_bias)}

    def _as_read(self, name: str, node: SourceNode) -> Quantization:
        """Dynamic-range kernels read int8 around 0, though early converters labelled those bytes uint8."""
        has_weights = node.type in WEIGHTED or node.type in RECURRENT
        gives_floats = not any(output in self.quantizations for output in node.outputs)
        if not (has_weights and gives_floats and name in self.weights and self.weights[name].itemsize == 1):
            return self.quantizations[name]
        self.weights[name] = self.weights[name].view("int8")
        return self.quantizations[name].symmetric()

    def _dequantized(self, name: str, node: SourceNode) -> str:
        # Elsewhere a wide integer is an index or a size, even if it was given a scale.
        has_scale = name in self.quantizations
        if not (has_scale and (self.model.tensors[name].dtype in ACTIVATION_DTYPES or node.type in RECURRENT)):
            return name
        real, quantization = f"{name}#dequantized", self._as_read(name, node)
        if node.type in ON_ONE_SCALE and node.name in self.quantizations:
            real, quantization = f"{real}#{node.name}", self.quantizations[node.name]
        self.dequantizers[real] = SourceNode(real, "DEQUANTIZE", [name], [real], {"quantization": quantization})
        return real
