"""Inputs with a `value`, which become constants."""

import json

import numpy as np
import onnx
import pytest

from opforge import ConvertOptions, InputError
from ops.plugins import load_registry
from ops.requests import canonical_convert_options
from tests.support.building import HOST, parse_model, run_onnxruntime, values
from tests.support.formats import caffe_building as caffe
from tests.support.formats import tensorflow_files as tf
from tests.support.formats import tflite_files
from tests.support.models import assert_matches
from tests.workers.converters.paddle import test_files as paddle
from tests.workers.converters.tensorflow import test_control as tf_control
from tests.workers.converters.tflite import test_networks as tflite
from tests.workers.verification.helpers import npz

KINDS = ["native", "onnx", "openvino"]
X, STATE = values((2, 4)), values((2, 4), seed=1)
# As a voice detector chooses its network by the sample rate. The branches differ in shape, and the inner one in rank.
DETECTOR = """g (float[2,4] x, float[2,4] state, int64 sr) => (float[2,N] y) {
    wide = Constant<value = int64 {16000}>()
    is_wide = Equal(sr, wide)
    y = If(is_wide) <
        then_branch = a () => (float[2,N] r) <float[4] w = {1, 2, 3, 4}> {
            s = Mul(x, w)
            r = Concat<axis = 1>(s, state)
        },
        else_branch = b () => (float[2,N] r) {
            size = Size(x)
            is_short = Less(size, sr)
            r = If(is_short) <
                then_branch = c () => (float[2,4] t) { t = %s(x, state) },
                else_branch = d () => (t) { t = ReduceMax<keepdims = 0>(x) }>
        }>
}"""
LOOP = """g (float[2,4] x, int64 n) => (float[2,4] y, float[N,2,4] steps) {
    yes = Constant<value = bool {1}>()
    y, steps = Loop(%s, yes, x) <body = body (int64 i, bool going, float[2,4] a)
                                    => (bool more, float[2,4] b, float[2,4] c) {
        half = Constant<value = float {0.5}>()
        %s
        b = Mul(a, half)
        count = Cast<to = 1>(i)
        c = Add(b, count)
    }>
}"""


def types_in(built):
    return {node.op_type for node in onnx.load(built.folder / "model.onnx").graph.node}


def fixing(**given):
    return [{"name": name, "value": value} for name, value in given.items()]


@pytest.mark.parametrize("to", KINDS)
@pytest.mark.parametrize("rate", [16000, 8000])
def test_a_value_decides_a_branch(forge, to, rate):
    model = parse_model(DETECTOR % "Sub", 16)
    built = forge.model(model, to=to, inputs=fixing(sr=rate))
    assert [port.name for port in built.manifest.inputs] == ["x", "state"]
    assert built.manifest.verification.status == "passed"
    assert_matches(built(X, STATE), run_onnxruntime(model, X, STATE, np.array(rate)))
    assert to != "onnx" or "If" not in types_in(built)


def test_a_branch_that_is_not_taken_need_not_convert(forge):
    model = parse_model(DETECTOR % "acme.Odd")
    for rate in (16000, 8000):
        report = forge.model(model, to="check", inputs=fixing(sr=rate)).manifest.report
        assert report.converts == dict.fromkeys(KINDS, rate == 16000)


@pytest.mark.parametrize(
    ("to", "opset", "trip_count", "condition", "n", "is_unrolled"),
    [
        *((to, 21, "n", "more = Identity(going)", 3, True) for to in KINDS),
        ("onnx", 11, '""', "more = Less(i, n)", 2, True),
        ("onnx", 21, "n", "top = ReduceMax<keepdims = 0>(a) more = Greater(top, half)", 9, False),
        ("onnx", 21, "n", "more = Identity(going)", 1000, False),
    ],
)
def test_a_value_decides_a_loop(forge, to, opset, trip_count, condition, n, is_unrolled):
    model = parse_model(LOOP % (trip_count, condition), opset)
    built = forge.model(model, to=to, inputs=fixing(n=n), verify=is_unrolled)
    assert_matches(built(X), run_onnxruntime(model, X, np.array(n)))
    assert to != "onnx" or ("Loop" not in types_in(built)) == is_unrolled


def other_formats():
    sum_of_two = caffe.input_layer("x", X.shape) + caffe.input_layer("b", X.shape)
    sum_of_two += caffe.layer("y", "Eltwise", "x b", "y")
    yield pytest.param(caffe.files(sum_of_two), fixing(b=STATE.tolist()), X, X + STATE, id="caffe")
    members = *tf_control.INPUTS, *tf_control.FUNCTIONS, tf_control.branch("n", "twice", "unknown")
    yield pytest.param(tf.frozen(*members), fixing(**{"n:0": 1}), tf_control.X, np.tile(tf_control.X, (2, 1)), id="tf")
    for name, files in (("pdmodel", paddle.old_branch()), ("json", paddle.new_branch())):
        yield pytest.param(files, fixing(flag=[False]), paddle.X, paddle.X[:1], id=name)
    loop = tflite.counted_loop(tflite_files.fed(0, name=b"start"), 3)
    files = tflite_files.files(loop.graph.giving(loop.graph.outputs[1]), *loop.subgraphs)
    yield pytest.param(files, fixing(start=1), tflite.MATRIX, tflite.MATRIX * tflite.ROW**2, id="tflite")


@pytest.mark.parametrize("to", KINDS)
@pytest.mark.parametrize(("files", "inputs", "x", "want"), list(other_formats()))
def test_every_format_takes_a_value(forge, to, files, inputs, x, want):
    built = forge.files(files, to=to, inputs=inputs)
    assert len(built.manifest.inputs) == 1
    np.testing.assert_allclose(built(x), want, rtol=1e-6)


@pytest.mark.parametrize("to", KINDS)
def test_every_input_and_an_inner_tensor_may_have_one(forge, to):
    model = parse_model("g (float[N] x, int64 k) => (float[N] y, int64 k) { odd = acme.Odd(x) y = Neg(odd) }")
    built = forge.model(model, to=to, inputs=fixing(odd=[1, "-inf"], k=2**31 - 1))
    assert not built.manifest.inputs
    assert [each.tolist() for each in built()] == [[-1, np.inf], 2**31 - 1]


@pytest.mark.parametrize(
    ("port", "entry", "message"),
    [
        ("int64", {"value": 0.5}, r'\.value: input "k" is int64; give whole numbers'),
        ("uint8", {"value": 256}, "is uint8; give whole numbers from 0 to 255"),
        ("bool", {"value": 2}, "give true or false"),
        ("float16", {"value": 1e6}, "within ±65504"),
        ("int64", {"value": "nan"}, "give whole numbers"),
        ("int64", {"value": "16000"}, "must be a number, or numbers in evenly nested lists"),
        ("int64[2,N]", {"value": [[1], [2, 3]]}, "evenly nested"),
        ("int64", {"value": [1]}, r'has the shape \[1\], but input "k" has \[\]; give one number'),
        ("int64[2,N]", {"value": [[1, 2]]}, r'has the shape \[1, 2\], but input "k" has \[2, null\]'),
        ("int64[N]", {"value": [1], "shape": [2]}, r"has the shape \[1\], not \[2\]"),
        ("int64", {"value": 1, "dtype": "float32"}, r'\.dtype: input "k" is int64'),
        ("float", {"value": 1, "preprocess": {"std": 2}}, 'leave out "preprocess"'),
    ],
)
def test_a_value_must_fit_its_input(forge, port, entry, message):
    model = parse_model(f"g (float x, {port} k) => (y) {{ y = Identity(k) }}")
    with pytest.raises(InputError, match=message) as refusal:
        forge.model(model, to="check", inputs=[{"name": "x"}, {"name": "k", **entry}])
    assert refusal.value.details["field"].startswith("options.inputs[1]")


def test_each_value_is_another_request_in_strict_json():
    def request(value):
        options = ConvertOptions(inputs=fixing(k=value))
        canonical = canonical_convert_options(options, ["net.onnx"], load_registry(), HOST)
        assert canonical_convert_options(canonical, ["net.onnx"], load_registry(), HOST) == canonical
        return json.dumps(canonical.model_dump(exclude_none=True), allow_nan=False)

    given = [None, 0, [0], [], 1, 2**62, 2**62 + 1, float("inf"), float("nan"), [1.5, -float("inf")]]
    assert len(set(map(request, given))) == len(given)


@pytest.mark.parametrize(
    ("order", "saved"),
    [
        ("sr", "x state"),
        ("sr", "x state sr"),
        ("sr", "sr x state"),
        ("state sr x", "state sr x"),
        ("state sr x", "state - x"),
        ("sr state x", "x state sr"),
    ],
)
def test_a_sample_may_still_have_the_input(forge, order, saved):
    def convert(rate):
        inputs = [{"name": name, "value": rate if name == "sr" else None} for name in order.split()]
        files = {"net.onnx": parse_model(DETECTOR % "Sub").SerializeToString(), "sample.npz": sample}
        return forge.files(files, to="onnx", inputs=inputs)

    arrays = {"x": X, "state": STATE, "sr": np.array(8000)}
    numbered = {f"input_{number}": arrays[name] for number, name in enumerate(saved.split()) if name != "-"}
    sample = npz(**numbered, output_0=X - STATE)
    assert "sample.npz" in convert(8000).manifest.verification.samples
    if "sr" in saved:
        problem = f'input_{saved.split().index("sr")} as 8000, but the request gives "sr" the value 16000'
        with pytest.raises(InputError, match=problem):
            convert(16000)
