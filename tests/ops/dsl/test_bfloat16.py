"""Custom ops and nodes with bfloat16 ports. Expected values are ml_dtypes' roundings of NumPy's float64."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import openvino
import pytest
from ml_dtypes import bfloat16

from opforge import OpforgeError, Verify
from ops.dsl.oracle import evaluate
from ops.onnx_runtime import open_session, with_bfloat16_arrays
from tests.ops.dsl.python import ports, traced
from tests.support.building import assert_identical, parse_model, values
from tests.support.formats import paddle_building as paddle
from workers.verification.custom_ops import verify_custom_op

# Eighths, so that float32 holds every sum and product below, and bfloat16 does not.
X, W = ((np.rint(values(shape, seed=n) * 8) / 8).astype(bfloat16) for n, shape in enumerate([(5, 37), (37, 3)]))
WIDE_X, WIDE_W = X.astype("float64"), W.astype("float64")


def assert_all_identical(got, want):
    for result, expected in zip(got, want, strict=True):
        assert_identical(result, expected)


def test_an_op_computes_in_float32_and_rounds_once(forge):
    source = """
def f(x, w, unused):
    return (x + 256) - 256, x @ w, (x * x).sum(), x > 0, x.astype("float16"), x, w, ones(2) / 3
"""
    constant = {"value": WIDE_W.tolist(), "dtype": "bfloat16"}
    built = forge.spec(source=source, inputs=[*ports(X), constant, *ports(X)])
    assert built.manifest.verification.status == "passed"
    sums = [np.asarray(each).astype(bfloat16) for each in (WIDE_X @ WIDE_W, (WIDE_X**2).sum())]
    want = [(WIDE_X + 256 - 256).astype(bfloat16), *sums, WIDE_X > 0]
    want += [WIDE_X.astype("float16"), X, W, np.full(2, 1 / 3).astype(bfloat16)]
    assert_all_identical(built(X, X), want)


def test_a_norm_and_a_softmax_of_dynamic_rows(forge):
    source = "def f(x, gain):\n    return softmax(x / sqrt((x * x).mean(-1, keepdims=True)) * gain)"
    inputs = [{"shape": ["n", 37], "dtype": "bfloat16"}, {"shape": [37]}]
    built, gain = forge.spec(source=source, inputs=inputs, dims={"n": {"max": 8}}), values(37)
    assert built.manifest.verification.status == "passed"
    powers = np.exp(WIDE_X / np.sqrt((WIDE_X**2).mean(-1, keepdims=True)) * gain)
    got = built(X, gain)
    assert got.dtype == bfloat16
    np.testing.assert_allclose(got.astype("float64"), powers / powers.sum(-1, keepdims=True), rtol=2**-8 + 1e-5)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("bfloat16", "float32", "bfloat16"),
        ("bfloat16", "float16", "bfloat16"),
        ("bfloat16", "float64", "float64"),
        ("int8", "bfloat16", "bfloat16"),
        ("float32", "bfloat16", "float32"),
        ("float16", "bfloat16", "float32"),
    ],
)
def test_the_first_float_input_decides_whether_results_are_rounded(first, second, result, is_constant):
    a = {"dtype": first} | ({"value": [1, 2]} if is_constant else {"shape": [2]})
    function = traced("def f(a, b):\n    return a * b", [a, {"shape": [2], "dtype": second}])
    assert function.outputs[0].dtype == result


@pytest.mark.parametrize(
    ("said", "done"),
    [("x + 256 - 256", "(x + 2**20) - 2**20"), ("exp(x)", "exp(x) * 1.001"), ("x.sum(1)", "x[:, 1:].sum(1)")],
)
def test_verification_fails_a_result_that_is_less_than_a_step_off(said, done):
    right, wrong = (traced(f"def f(x):\n    return {each}", ports(X)) for each in (said, done))
    verify_custom_op([("", right)], ["output"], lambda: nullcontext(partial(evaluate, right)), Verify())
    with pytest.raises(OpforgeError, match="disagrees"):
        verify_custom_op([("", right)], ["output"], lambda: nullcontext(partial(evaluate, wrong)), Verify())


def onnx_files():
    """The file states none of the types behind the node."""
    nodes = "signs, a, b = acme.Tilt(x, w) y = Mul(a, b)"
    return {
        "net.onnx": parse_model(f"net (bfloat16[5,37] x) => (signs, a, b, y) {{ {nodes} }}", w=W).SerializeToString()
    }


def paddle_files():
    net = paddle.JsonProgram()
    signs, a, b = net.op_with_results("Tilt", [net.input("x", X), net.weight("w", W)], [None] * 3, {})
    return net.files(signs, a, b, net.op("multiply", a, b))


def run(built, x):
    if built.manifest.to == "onnx":
        return with_bfloat16_arrays(open_session((built.folder / "model.onnx").read_bytes())).run(None, {"x": x})
    if built.manifest.to == "native":
        return built(x)
    model = openvino.Core().compile_model(built.folder / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    signs, *floats = model(openvino.Tensor(x.view("float16"), x.shape, openvino.Type.bf16)).to_tuple()
    return [signs, *(each.view(bfloat16) for each in floats)]


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
@pytest.mark.parametrize(("kind", "files"), [("onnx", onnx_files), ("paddle", paddle_files)])
def test_a_custom_node_rounds_each_float_result(forge, kind, files, to):
    source = f'@maps("{kind}", "Tilt")\ndef tilt(x, w):\n    return x > 0, x @ w + 256 - 256, (x * x) @ w'
    built = forge.files(files() | {"ops.py": source.encode()}, to=to)
    assert built.manifest.verification.status == "passed"
    a, b = ((each @ WIDE_W).astype(bfloat16).astype("float64") for each in (WIDE_X, WIDE_X**2))
    want = [WIDE_X > 0, *(each.astype(bfloat16) for each in (a, b, a * b))]
    got = run(built, X)
    if to != "openvino":
        assert_all_identical(got, want)
    # OpenVINO's own cast may be a step off, and it drops one between two nodes.
    for result, expected, steps in zip(got, want, (0, 1, 1, 3), strict=True):
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result.astype("float64"), expected.astype("float64"), rtol=steps * 2**-7)
