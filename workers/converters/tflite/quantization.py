"""Quantised tensors, whose integers stand for `scale * (integer - zero_point)`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from workers.converters.tensorflow.operands import transposed
from workers.converters.tflite import maps
from workers.converters.tflite.flatbuffer import Fields, Malformed
from workers.converters.tflite.weights import dtype_of
from workers.graph.builder import GraphBuilder, Value

ACTIVATION_DTYPES = ("int8", "uint8", "int16")
BIAS_DTYPES = ("int32", "int64")


@dataclass(frozen=True, eq=False)
class Quantization:
    """The arrays are scalars, or have an entry for each index of `axis`. The zero point has the tensor's dtype."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None = None

    def transposed(self, order: Sequence[int]) -> "Quantization":
        return self if self.axis is None or not order else replace(self, axis=order.index(self.axis))

    def symmetric(self) -> "Quantization":
        return replace(self, zero_point=np.zeros_like(self.zero_point, "int8"))

    def of_bias(self, x: "Quantization", dtype: str) -> "Quantization":
        """A bias is added to the integer products of `x` and these weights, whatever scale it states itself."""
        scale = np.asarray(x.scale * self.scale)
        return Quantization(scale, np.zeros_like(scale, dtype), None if self.axis is None else 0)


def quantization_of(tensor: Fields) -> Quantization | None:
    stated, dtype, shape = tensor["quantization"], dtype_of(tensor), tensor["shape"]
    if not stated or dtype not in ACTIVATION_DTYPES + BIAS_DTYPES or not stated["scale"].any():
        return None
    scale, zero_point, limits = stated["scale"], stated["zero_point"], np.iinfo(dtype)
    # Early converters gave a bias the axis of its filter.
    axis = 0 if len(shape) == 1 else stated["quantized_dimension"]
    is_per_channel = 0 <= axis < len(shape) and shape[axis] == len(scale)
    fits = (len(scale) == 1 or is_per_channel) and len(zero_point) in (1, len(scale))
    if not (fits and np.isfinite(scale).all() and limits.min <= zero_point.min() <= zero_point.max() <= limits.max):
        raise Malformed(f'has a tensor "{tensor["name"]}" whose scales or zero points do not suit it')
    zero_point = np.broadcast_to(zero_point, scale.shape).astype(dtype)
    if len(scale) == 1:
        return Quantization(scale.reshape(()), zero_point.reshape(()))
    return Quantization(scale, zero_point, axis)


@dataclass(frozen=True)
class Scales:
    """How an op's weights and bias are quantised, if they are.

    They stay integers in the export, right before their op, which is how runtimes find their integer kernels.
    """

    of_weights: Quantization | None = None
    of_bias: Quantization | None = None

    def weights(self, g: GraphBuilder, stored: Value, order: Sequence[int] = ()) -> Value:
        moved = transposed(g, stored, order)
        return _dequantize_linear(g, moved, self.of_weights.transposed(order)) if self.of_weights else moved

    def factor(self, g: GraphBuilder, x: Value, stored: Value, order: Sequence[int] = ()) -> Value:
        """Weights to multiply `x` by. OpenVINO cannot load their product with a constant, such as a first state."""
        if x.value is None or self.of_weights is None:
            return self.weights(g, stored, order)
        return transposed(g, dequantize(g, stored, quantization=self.of_weights), order)

    def bias(self, g: GraphBuilder, stored: Value | None) -> Value | None:
        if stored is None or self.of_bias is None:
            return stored
        # int16 models have int64 biases, which ONNX has no quantised type for.
        if stored.dtype == "int64":
            return dequantize(g, stored, quantization=self.of_bias)
        return _dequantize_linear(g, stored, self.of_bias)


UNSCALED = Scales()


def _dequantize_linear(g: GraphBuilder, x: Value, quantization: Quantization) -> Value:
    return g.DequantizeLinear(x, quantization.scale, quantization.zero_point, axis=quantization.axis)


@maps("DEQUANTIZE")
def dequantize(g: GraphBuilder, x: Value, *, quantization: Quantization | None = None) -> Value:
    if quantization is None:
        return g.cast(x, "float32")
    if x.value is None:
        return _dequantize_linear(g, x, quantization)
    along_axis = [-1 if axis == quantization.axis else 1 for axis in range(x.rank)]
    real = x.value.astype("float32")
    real -= quantization.zero_point.reshape(along_axis)
    real *= quantization.scale.reshape(along_axis)
    return g.constant(real)


@maps("QUANTIZE")
def quantize(g: GraphBuilder, x: Value, *, quantization: Quantization) -> Value:
    return g.QuantizeLinear(x, quantization.scale, quantization.zero_point, axis=quantization.axis)
