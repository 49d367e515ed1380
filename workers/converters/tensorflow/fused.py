"""The nodes that TensorFlow's graph optimisers merge others into."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.common.attributes import forwards_to
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.convolution import convolution, depthwise_convolution
from workers.converters.tensorflow.elementwise import bias_add
from workers.converters.tensorflow.normalization import batch_norm
from workers.converters.tensorflow.products import matmul
from workers.converters.tensorflow.resizing import resize_bilinear
from workers.converters.tensorflow.slicing import mirror_pad
from workers.graph.builder import GraphBuilder, Value
from workers.registry import registry

ACTIVATIONS: dict[str, Callable[[GraphBuilder, Value], Value]] = {
    **{name: registry.mappings["tensorflow", name].function for name in ("Elu", "Relu", "Relu6", "Sigmoid", "Tanh")},
    "GeluApproximate": lambda g, x: g.Gelu(x, approximate="tanh"),
    "GeluExact": lambda g, x: g.Gelu(x),
}
IGNORED_ATTRS = ["num_args", "num_host_args", "TArgs", "use_cudnn_on_gpu"]


def with_epilogue(
    product: Callable[..., Value],
    g: GraphBuilder,
    x: Value,
    weights: Value,
    *arguments: Value,
    fused_ops: Sequence[str] = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
    filter_format: str = "HWIO",
    **attrs: Any,
) -> Value:
    """Each of `fused_ops` takes its operands from the front of `arguments`."""
    if filter_format != "HWIO":
        raise unsupported(f'the filter_format "{filter_format}"')
    result, left, data_format = product(g, x, weights, **attrs), iter(arguments), attrs.get("data_format", "NHWC")
    for name in fused_ops:
        if name == "BiasAdd":
            result = bias_add(g, result, next(left), data_format=data_format)
        elif name == "Add":
            result += next(left)
        elif name == "FusedBatchNorm":
            statistics = [next(left) for _ in range(4)]
            result = batch_norm(g, result, *statistics, epsilon=epsilon, data_format=data_format, is_training=False)[0]
        elif name == "LeakyRelu":
            result = g.LeakyRelu(result, alpha=leakyrelu_alpha)
        elif name in ACTIVATIONS:
            result = ACTIVATIONS[name](g, result)
        else:
            raise unsupported(f'the fused op "{name}"')
    return result


maps("_FusedConv2D", "_FusedConv3D", ignores=IGNORED_ATTRS)(partial(with_epilogue, convolution))
maps("_FusedDepthwiseConv2dNative", ignores=IGNORED_ATTRS)(partial(with_epilogue, depthwise_convolution))
maps("_FusedMatMul", ignores=IGNORED_ATTRS)(partial(with_epilogue, matmul))


@maps("FusedPadConv2D")
def pad_and_convolve(
    g: GraphBuilder, x: Value, paddings: Value, filters: Value, *, mode: str, strides: Sequence[int], padding: str
) -> Value:
    return convolution(g, mirror_pad(g, x, paddings, mode=mode), filters, strides=strides, padding=padding)


@maps("FusedResizeAndPadConv2D")
@forwards_to(pad_and_convolve)
def resize_pad_and_convolve(
    g: GraphBuilder, x: Value, size: Value, *operands: Value, resize_align_corners: bool = False, **attrs: Any
) -> Value:
    resized = g.cast(resize_bilinear(g, x, size, align_corners=resize_align_corners), x.dtype)
    return pad_and_convolve(g, resized, *operands, **attrs)
