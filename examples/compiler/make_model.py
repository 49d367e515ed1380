"""Write net.onnx, the model that docs/compiler.md follows through the compiler."""

import numpy as np
import onnx
import onnx.parser

TEXT = """<ir_version: 10, opset_import: ["" : 21]>
net (float[1, 4, 8, 8] x) => (float[1, 16, 4, 4] y) {
    mix = Conv(x, w1, bias)
    half = Div(one, two)
    scaled = Mul(mix, half)
    relu = Relu(scaled)
    conv = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(relu, w2)
    y = Softmax<axis = 1>(conv)
}"""
SHAPES = {"w1": (16, 4, 1, 1), "bias": (16,), "w2": (16, 16, 3, 3)}

random = np.random.default_rng(0)
weights = {name: random.standard_normal(shape) / 4 for name, shape in SHAPES.items()} | {"one": 1, "two": 2}
model = onnx.parser.parse_model(TEXT)
model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(a), name) for name, a in weights.items())
onnx.save(model, "net.onnx")
