"""ResNet and MobileNetV2 as PyTorch exports them, with batch norm folded, and with random weights."""

import math

import numpy as np
import onnx

from benchmarks.networks import Network

IMAGE = (1, 3, 224, 224)
CLASSES = 1000
# Expansion, channels, blocks and the first block's stride.
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class _Classifier(Network):
    def __init__(self) -> None:
        super().__init__(*IMAGE)
        self.channels = {"x": IMAGE[1]}

    def conv(self, x: str, filters: int, size: int, stride: int = 1, group: int = 1, then: str = "") -> str:
        weights = self.weights(filters, self.channels[x] // group, size, size, gain=math.sqrt(2) if then else 0.7)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
        y = self.op("Conv", x, weights, self.weights(filters, gain=0.1), **window)
        return self.activated(y, filters, then)

    def activated(self, x: str, channels: int, activation: str) -> str:
        bounds = [self.constant(np.array(n, "float32")) for n in (0, 6)] if activation == "Clip" else []
        y = self.op(activation, x, *bounds) if activation else x
        self.channels[y] = channels
        return y

    def classes_of(self, x: str) -> onnx.ModelProto:
        pooled = self.op("Flatten", self.op("GlobalAveragePool", x))
        weights = self.weights(CLASSES, self.channels[x]), self.weights(CLASSES)
        return self.ending_in(self.op("Gemm", pooled, *weights, transB=1))


def resnet(depths: tuple[int, ...], bottleneck: bool) -> onnx.ModelProto:
    net = _Classifier()
    x = net.op("MaxPool", net.conv("x", 64, 7, 2, then="Relu"), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    net.channels[x] = 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride, out = 2 if stage and not block else 1, width * (4 if bottleneck else 1)
            y = net.conv(net.conv(x, width, 1, then="Relu") if bottleneck else x, width, 3, stride, then="Relu")
            y = net.conv(y, out, 1 if bottleneck else 3)
            x = net.activated(
                net.op("Add", y, x if net.channels[x] == out else net.conv(x, out, 1, stride)), out, "Relu"
            )
    return net.classes_of(x)


def mobilenet_v2() -> onnx.ModelProto:
    net = _Classifier()
    x = net.conv("x", 32, 3, 2, then="Clip")
    for expansion, out, blocks, stride in MOBILENET_STAGES:
        for block in range(blocks):
            wide = net.channels[x] * expansion
            y = net.conv(x, wide, 1, then="Clip") if expansion > 1 else x
            y = net.conv(net.conv(y, wide, 3, 1 if block else stride, wide, then="Clip"), out, 1)
            x = net.activated(net.op("Add", x, y), out, "") if block else y
    return net.classes_of(net.conv(x, 1280, 1, then="Clip"))
