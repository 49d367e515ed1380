"""int8 with ranges from a data set, written as QDQ: uint8 activations, int8 weights and int32 biases."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from workers.graph.builder import Value
from workers.graph.model import Model, attributes
from workers.graph.weight_axes import channel_axis
from workers.precision.calibration import Range
from workers.precision.editing import is_op
from workers.precision.layers import Layer, weights_of
from workers.precision.placement import CLAMPS, place
from workers.precision.weights import MAX_ACTIVATION, MAX_SUM, Int8Editor, along, channel_scales

Means = Mapping[str, np.ndarray]
# How far past a Clip's bound rounding may put the last step.
ROUNDING = 1e-6


def with_qdq(
    model: Model,
    layers: Sequence[Layer],
    *,
    ranges: Mapping[str, Range],
    means: Means,
    closes_convolutions: bool,
    max_weight: int,
) -> Model:
    writer = _Writer(model, layers, ranges, means, closes_convolutions, max_weight)
    return writer.rewrite(writer.step)


class _Writer(Int8Editor):
    def __init__(
        self,
        model: Model,
        layers: Sequence[Layer],
        ranges: Mapping[str, Range],
        means: Means,
        closes: bool,
        max_weight: int,
    ) -> None:
        super().__init__(model)
        self.layers, self.ranges, self.means = {layer.result for layer in layers}, ranges, means
        self.placement = place(self, layers, ranges.__contains__, closes)
        self.max_weight = max_weight
        self._pairs: dict[str, Value] = {}

    def step(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        result = node.output[0]
        if result in self.layers and node.op_type == "Gather":
            return self.embedding(node)
        if result not in self.placement.rounded:
            return [node]
        self.nodes = []
        inputs = [self._rounded(name).name if name in self.placement.rounded[result] else name for name in node.input]
        if result in self.layers and (weights := weights_of(node, self)) is not None:
            parameters = self._parameters(node, weights)
            inputs[1 : 1 + len(parameters)] = [each.name for each in parameters]
        return [*self.nodes, self.copy_of(node, inputs)]

    def _steps(self, name: str) -> tuple[np.float32, np.uint8]:
        """The scale and the zero point."""
        low, high = self.ranges[self.placement.range_owner(name)]
        scale = np.float32((high - low) / MAX_ACTIVATION)
        return scale, np.uint8(np.clip(np.rint(-low / scale), 0, MAX_ACTIVATION))

    def _rounded(self, name: str) -> Value:
        if name not in self._pairs:
            scale, zero_point = map(self.constant, self._steps(name))
            integers = self.QuantizeLinear(self.float32(self._before_clamp(name)), scale, zero_point)
            self._pairs[name] = self.DequantizeLinear(integers, scale, zero_point)
        return self._pairs[name]

    def _before_clamp(self, name: str) -> str:
        """The input of the Relu or Clip that makes a tensor, if the rounding saturates within its bounds anyway."""
        node = self.producers.get(name)
        if not (node and is_op(node, *CLAMPS) and self.placement.is_only_read_rounded(name, self)):
            return name
        bounds = [0 if node.op_type == "Relu" else -np.inf, np.inf]
        for position, bound in enumerate(self.operands(node)[1:]):
            if bound:
                bounds[position] = np.nan if bound.value is None else bound.value.item()
        scale, zero_point = self._steps(name)
        low, high = (np.array([0, MAX_ACTIVATION]) - int(zero_point)) * float(scale) * (1 - ROUNDING)
        is_plain = node.output[0] not in self.placement.rounded
        return node.input[0] if is_plain and bounds[0] <= low and high <= bounds[1] else name

    def _parameters(self, node: onnx.NodeProto, weights: np.ndarray) -> list[Value]:
        """The weights, and the bias if it is a constant vector."""
        _, given, *rest = self.operands(node)
        axis, input_scale = channel_axis(node), self._steps(node.input[0])[0]
        bias = rest[0].value if rest and rest[0] and not attributes(node).keys() & {"alpha", "beta"} else None
        if bias is not None and bias.shape != (weights.shape[axis],):
            bias = None
        least = 0 if bias is None else np.abs(bias) / input_scale / (MAX_SUM / 2)
        scales = channel_scales(weights, axis, least, self.max_weight)
        integers = self.integers(given, scales, axis)
        parameters = [self._dequantized(integers, scales, axis)]
        if bias is not None:
            lost = weights - integers.known("weights") * along(scales, axis, weights.ndim)
            steps = np.rint((bias + self._mean_result(node, lost)) / (input_scale * scales)).clip(-MAX_SUM, MAX_SUM)
            parameters.append(self._dequantized(self.constant(steps, "int32"), input_scale * scales, 0))
        return parameters

    def _dequantized(self, integers: Value, scales: np.ndarray, axis: int) -> Value:
        return self.DequantizeLinear(integers, scales, np.zeros(scales.shape, integers.dtype), axis=axis)

    def _mean_result(self, node: onnx.NodeProto, weights: np.ndarray) -> np.ndarray:
        """Of the layer with these weights. Bias correction adds it for what rounding took from them."""
        attrs, means = attributes(node), self.means.get(node.input[0])
        if means is None or attrs.get("transA"):
            return np.zeros(1)
        if node.op_type == "ConvTranspose":
            taps = weights.reshape(*weights.shape[:2], -1).mean(2, "float64")
            return (taps.T * means).sum(1) if _tiles_its_result(weights.shape[2:], **attrs) else np.zeros(1)
        if node.op_type != "Conv":
            return ((weights if attrs.get("transB") else weights.T) * means).sum(1)
        groups = attrs.get("group", 1)
        taps = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1).sum(3, "float64")
        return (taps * means.reshape(groups, 1, -1)).sum(2).ravel()


def _tiles_its_result(kernel: Sequence[int], **attrs: Any) -> bool:
    """Whether each result of a transposed convolution is of one tap. If not, their mean depends on the map's size."""
    has_margins = any(any(attrs.get(name, ())) for name in ("output_padding", "output_shape", "pads"))
    return (
        list(kernel) == attrs.get("strides", [1] * len(kernel))
        and not has_margins
        and max(attrs.get("dilations", [1])) == 1
    )
