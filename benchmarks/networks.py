"""Generated models: long ones with few weights, and short ones with 100 MB of them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Network:
    def __init__(self, *shape: int) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "net", [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)], []),
            opset_imports=[helper.make_opsetid("", 21)],
        )
        self._random = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.model.graph.node)

    def weights(self, *shape: int, gain: float = 1) -> str:
        return self.constant(self._random.standard_normal(shape, "float32") * (gain / math.sqrt(math.prod(shape[1:]))))

    def constant(self, values: np.ndarray) -> str:
        name = f"w{len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def op(self, op_type: str, *inputs: str, **attrs: Any) -> str:
        name = f"t{len(self)}"
        self.model.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attrs))
        return name

    def ending_in(self, *outputs: str) -> onnx.ModelProto:
        self.model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        return self.model


def elementwise_chain(nodes: int) -> onnx.ModelProto:
    net, x = Network(1, 64), "x"
    while len(net) < nodes:
        x = net.op("Tanh", net.op("Add", x, net.weights(64)))
    return net.ending_in(x)


def dense_chain(nodes: int, width: int) -> onnx.ModelProto:
    net, x = Network(1, width), "x"
    for _ in range(nodes // 2):
        x = net.op("Tanh", net.op("Gemm", x, net.weights(width, width), net.weights(width), transB=1))
    return net.ending_in(x)


def residual_net(nodes: int, channels: int, width_of: Callable[[int], int]) -> onnx.ModelProto:
    net, x = Network(1, channels, 8, 8), "x"
    for block in range(nodes // 5):
        width = width_of(block)
        inner = net.op("Relu", net.op("Conv", x, net.weights(width, channels, 3, 3), pads=[1] * 4))
        outer = net.op("Conv", inner, net.weights(channels, width, 3, 3, gain=0.05), pads=[1] * 4)
        x = net.op("Relu", net.op("Add", x, outer))
    return net.ending_in(x)


def branches(nodes: int) -> onnx.ModelProto:
    """Every branch's result is alive until the end."""
    net = Network(1, 32)
    ends = [net.op("Tanh", net.op("MatMul", "x", net.weights(32, 32))) for _ in range(nodes // 2)]
    return net.ending_in(net.op("Concat", *ends, axis=1))


def transposed_matrix(width: int) -> onnx.ModelProto:
    """Its weights are computed from constants."""
    net = Network(8, width)
    return net.ending_in(net.op("MatMul", "x", net.op("Transpose", net.weights(width, width))))


# Each with the smaller of its two node counts. A layer of a new shape takes far longer to compile than a repeat.
LONG: dict[str, tuple[Callable[[int], onnx.ModelProto], int]] = {
    "elementwise chain": (elementwise_chain, 300),
    "dense chain": (partial(dense_chain, width=32), 100),
    "residual net, same shapes": (partial(residual_net, channels=8, width_of=lambda _: 8), 100),
    "residual net, differing shapes": (partial(residual_net, channels=8, width_of=lambda block: 8 + block), 20),
    "parallel branches": (branches, 300),
}
HEAVY: dict[str, Callable[[], onnx.ModelProto]] = {
    "24 dense layers": partial(dense_chain, 48, 1020),
    "one dense layer": partial(dense_chain, 2, 5000),
    "one transposed matrix": partial(transposed_matrix, 5000),
    "residual net": partial(residual_net, 25, 528, lambda _: 528),
}
