"""Float16 models keep float32 between their nodes, and round where ONNX Runtime does."""

import numpy as np
import onnx
import pytest

from tests.support.building import parse_model, run_onnxruntime

# Each square is past float16's largest number, 65504.
X = np.linspace(301, 900, 32).astype("float16").reshape(4, 8)
WEIGHTS = {"big": np.float16(400), "w": (np.eye(8) * 300 + 1).astype("float16"), "three": np.int64(3), "at": [0]}
LOOP = """Loop<body = b (int64 n, bool c, float16[4,8] s) => (bool d, float16[4,8] r)
    { d = Identity(c) q = Mul(s, s) r = Div(q, x) }>(three, "", x)"""
ROWS = {
    "fused": "a = Mul(x, x) y = Div(a, x)",
    "stored": "a = Mul(x, x) m = ReduceMean(a) r = Sqrt(m) b = Div(a, m) y = Mul(b, r)",
    "products": "a = MatMul(x, w) b = MatMul(a, w) m = ReduceMax(b) y = Div(b, m)",
    "folded": "c = Mul(big, big) d = Mul(c, big) a = Mul(x, c) y = Div(a, d)",
    "masks": "c = Mul(big, big) a = Sub(x, c) b = Sub(a, c) y = Softmax(b)",
    "moved": "a = Mul(x, x) b = Transpose(a) y = Sqrt(b)",
    "an output too": "y2 = Mul(x, x) y = Div(y2, x)",
    "cast up": "a = Mul(x, x) y = Cast<to=1>(a)",
    "cast before arithmetic": "a = Cast<to=1>(x) b = Mul(a, a) c = Cast<to=10>(b) y = Sqrt(c)",
    "cast there and back": "a = Cast<to=1>(x) b = Mul(a, a) c = Cast<to=10>(b) y = Cast<to=1>(c)",
    "cast, moved and back": "a = Cast<to=1>(x) b = Mul(a, a) c = Cast<to=10>(b) d = Transpose(c) y = Cast<to=1>(d)",
    "tested for infinity": "a = Mul(x, x) y = IsInf(a)",
    "in a subgraph": f"y = {LOOP}",
    "in a function body": "a = Mul(x, x) y = MeanVarianceNormalization<axes=[1]>(a)",
}


def model_of(nodes):
    model = parse_model(f"g (float16[4,8] x) => () {{ {nodes} }}", **WEIGHTS)
    names = (name for node in model.graph.node for name in node.output if name[0] == "y")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("name", ROWS)
def test_results_are_onnxruntimes(forge, name):
    model = model_of(ROWS[name])
    got = forge.model(model, verify=False)(X)
    for ours, theirs in zip(got if isinstance(got, list) else [got], run_onnxruntime(model, X), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-6, strict=True)


def test_the_reference_kernels_store_float32(forge):
    np.testing.assert_array_equal(forge.model(model_of(ROWS["fused"]), kernels="reference")(X), X)


def test_a_table_stays_float16_in_the_library(forge):
    weights = np.random.default_rng(0).standard_normal((512, 512)).astype("float16")
    text = "g (int64[4] x) => (float16[4,512] y) { t = Transpose(w) a = Gather(t, x) y = Relu(a) }"
    built = forge.model(parse_model(text, w=weights))
    assert (built.folder / built.manifest.library).stat().st_size < 1.2 * weights.nbytes
    assert built.manifest.verification.status == "passed"
