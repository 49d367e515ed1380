"""Cancelling Transposes changes no result."""

import numpy as np
import pytest
from onnx import numpy_helper

from ops.plugins import load_registry
from tests.support.building import parse_model, run_onnxruntime, values
from workers.graph.model import Model
from workers.graph.saving import skeleton
from workers.graph.transposes import without_transpose_pairs
from workers.graph.types import TensorType

# Nodes from `a` to `b`, which are both channels-last; the weights; the Transposes that must stay.
ROWS = [
    ("s = Add(a, bias) b = Clip(s, , top)", {"bias": (4,), "top": np.float32(1)}, 0),
    ("m = ReduceMean(a, axes) s = Sigmoid(m) b = Mul(s, a)", {"axes": [1, -2]}, 0),
    ("p, q = Split<axis=-1, num_outputs=2>(a) s = Softmax(p) b = Concat<axis=3>(q, s, c)", {"c": (2, 5, 6, 1)}, 0),
    ("p = Pad(a, pads) b = Slice(p, one, five, two)", {"pads": [0, 1, 2, 0, 0, 3, 0, 1], "one": [1], "five": [5], "two": [2]}, 0),
    ("b = Resize(a, , scales)", {"scales": np.float32([1, 2, 3, 1])}, 0),
    ("q = QuantizeLinear<axis=3>(a, scale) b = DequantizeLinear<axis=-1>(q, scale)", {"scale": np.float32([1, 2, 3, 4]) / 9}, 0),
    ("m = ReduceMax<keepdims=0>(a, one) r = Relu(m) b = Unsqueeze(r, one)", {"one": [1]}, 2),
    ("r = Reshape(x, shape) b = Sub(r, a)", {"shape": [2, 5, 6, 4]}, 1),
    ("s = Sin(a) c = Celu(s) b = Mean(c, a, bias)", {"bias": (4,)}, 0),
    ("b = CumSum(a, one)", {"one": 1}, 2),
]  # fmt: skip


@pytest.mark.parametrize(("nodes", "weights", "left"), ROWS)
def test_transposes_cancel_across(nodes, weights, left):
    around = f"a = Transpose<perm=[0,2,3,1]>(x) {nodes} t = Transpose<perm=[0,3,1,2]>(b) y = GlobalAveragePool(t)"
    proto = parse_model(f"g (float[2,4,5,6] x) => (y, t) {{ {around} }}", **weights)
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    model = Model({"x": TensorType("float32", (2, 4, 5, 6))}, list(proto.graph.node), ["y", "t"], arrays, {"": 21})
    result, x = without_transpose_pairs(model, load_registry()), values((2, 4, 5, 6))
    assert [node.op_type for node in result.nodes].count("Transpose") == left
    for got, want in zip(run_onnxruntime(skeleton(result), x), run_onnxruntime(proto, x), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-6)
