"""Where a product's weights have their output channels."""

import onnx

from workers.graph.model import attributes


def channel_axis(node: onnx.NodeProto) -> int:
    """The axis of a product's weights that its result keeps."""
    return int(node.op_type != "Conv" and not attributes(node).get("transB"))


def has_channel_axis(node: onnx.NodeProto) -> bool:
    """A transposed convolution's groups lie along one axis of its weights, and each group's channels along another."""
    return node.op_type != "ConvTranspose" or attributes(node).get("group", 1) == 1
