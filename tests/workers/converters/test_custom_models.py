"""`@maps` in a `.py` file beside a model of each format."""

from itertools import product

import numpy as np
import onnx
import pytest
from tvm import te

from opforge.errors import InputError
from opforge.plugin import Definition, Registry
from ops.plugins import load_registry
from tests.support.building import Forge, parse_model, values
from tests.support.formats import caffe_building as caffe
from tests.support.formats import paddle_building as paddle
from tests.support.formats import tensorflow_files as tf
from tests.support.formats import tflite_files as tflite
from tests.support.formats.tflite_files import flex

X, Y, GAINS = values((1, 3, 4, 4)), values((1, 3, 4, 4), seed=1), values(3, seed=2)


def with_source(files, source):
    return files | {"ops.py": source.encode()}


def refusal_of(forge, files, **options):
    with pytest.raises(InputError) as refusal:
        forge.files(files, **options)
    return refusal.value


def caffe_net(kind="Tilt", text="tilt_param { slope: 2 }", tops="y", blobs=()):
    prototxt = caffe.input_layer("x", X.shape) + caffe.layer("tilt", kind, "x", tops, text)
    return caffe.files(prototxt, blobs and caffe.caffemodel(("tilt", *blobs)))


def onnx_net(graph, opset=21, **weights):
    return {"net.onnx": parse_model(graph, opset, **weights).SerializeToString()}


def caffe_case():
    """A block that no caffe.proto has, with a blob, an enum, a nested message, and a repeated field given once."""
    block = "acme_param { lambda: 2 mode: UP order: 1 range { low: -1.5 } weight_filler { type: 'xavier' } }"
    prototxt = caffe.input_layer("x", X.shape) + caffe.layer("tilt", "Tilt", "x", "y mean", block)
    prototxt += caffe.layer("pool", "Pooling", "y", "top", "pooling_param { global_pooling: true }")
    source = """
def tilted(x, gains):
    return x * gains.reshape(1, -1, 1, 1)

@maps("caffe", "Tilt")
def tilt(x, gains, *, lambda_=1.0, mode="DOWN", order=[0, 0], range_low=0.0):
    y = maximum(tilted(x, gains) * lambda_ + len(order), range_low if mode == "UP" else 9)
    return y, y.mean(axis=1)
"""
    y = np.maximum(X * GAINS[:, None, None] * 2 + 1, -1.5)
    files = caffe.files(prototxt, caffe.caffemodel(("tilt", GAINS)))
    return with_source(files, source), [X], [y.mean(1), y.max((2, 3), keepdims=True)]


def onnx_case():
    """In an old opset, with an input left out, and a reader of the result's shape."""
    graph = """g (float[1,3,4,4] x) => (y, z) {
        low, high = acme.Halves <at = 1, names = ["a", "b"]> (x, , w)
        y = Softmax <axis = 2> (low)
        size = Shape(high)
        z = Reshape(high, size) }"""
    source = """
@maps("onnx", "acme::Halves")
def halves(x, unused=None, w=None, *, at: int, names: list[str]):
    return x[:, :at] * len(names), x[:, at:] + w[0]
"""
    weights = np.exp(X[:, :1] * 2)
    return with_source(onnx_net(graph, 11, w=GAINS), source), [X], [weights / weights.sum(), X[:, 1:] + GAINS[0]]


def tensorflow_case():
    """Inside a function, which knows the outputs by labels that are not in alphabetical order."""
    split = tf.node("s Bounds x", T=tf.FLOAT, margin=0.5, axes=[1, 2])
    body = tf.function("f", "x", [split, tf.node("d Sub s:upper:0 s:lower:0")], "d:z:0")
    source = """
@maps("tensorflow", "Bounds")
def bounds(x, *, margin, axes):
    upper, lower = x.max(axis=axes) + margin, x.min(axis=axes)
    return upper, lower
"""
    files = tf.frozen(tf.placeholder("x", X.shape), tf.node("y f x"), body)
    return with_source(files, source), [X], [np.ptp(X, (1, 2)) + 0.5]


def paddle_case():
    """Its file has the slots in alphabetical order."""
    blend = paddle.op("blend", {"Other": "b", "X": "a"}, {"Mask": "mask", "Out": "y"}, share=0.25, op_role=0)
    source = '@maps("paddle", "blend")\ndef blend(x, other, *, share):\n    return x + share * other\n'
    return with_source(paddle.pdmodel([blend], {"a": X, "b": Y}, "y"), source), [X, Y], [X + 0.25 * Y]


def paddle_3_case():
    """In the place of a built-in mapping."""
    program = paddle.JsonProgram()
    y = program.op("subtract", program.input("a", X), program.input("b", Y), times=3)
    source = '@maps("paddle", "subtract")\ndef f(a, b, *, times):\n    return a - times * b\n'
    return with_source(program.files(y), source), [X, Y], [X - 3 * Y]


def tflite_case():
    graph = tflite.Graph(x := tflite.fed(X))
    y = graph.op("Polynomial", x, out=tflite.like(X), coefficients=[1.0, 0.5, 2.0], negate=True)
    source = """
@maps("tflite", "Polynomial")
def polynomial(x, *, coefficients, negate=False):
    y = sum([c * x ** n for n, c in enumerate(coefficients)])
    return -y if negate else y
"""
    return with_source(tflite.files(graph.giving(y)), source), [X], [-(1 + 0.5 * X + 2 * X * X)]


CASES = [caffe_case, onnx_case, tensorflow_case, paddle_case, paddle_3_case, tflite_case]


@pytest.mark.parametrize(
    ("case", "to"), [*product(CASES, ["native", "onnx"]), (caffe_case, "openvino"), (onnx_case, "openvino")]
)
def test_a_function_stands_for_a_node(forge, case, to):
    files, inputs, outputs = case()
    built = forge.files(files, to=to)
    assert (built.manifest.verification.status, built.manifest.verification.oracle) == (
        "passed",
        "onnxruntime and numpy",
    )
    got = built(*inputs)
    for ours, want in zip(got if outputs[1:] else [got], outputs, strict=True):
        np.testing.assert_allclose(ours, want, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("case", [case for case in CASES if case is not paddle_3_case])
def test_the_stub_works_once_it_is_filled_in(forge, case):
    files, _, _ = case()
    del files["ops.py"]
    refusal = refusal_of(forge, files, to="onnx")
    stub = refusal.details["stub"]
    assert (refusal.code, stub in refusal.message) == ("unsupported_ops", True)
    assert "line" in refusal_of(forge, with_source(files, stub), to="onnx").details
    first = stub.partition("def ")[2].partition("(")[2].partition(",")[0].partition(")")[0]
    filled = forge.files(with_source(files, stub.replace("...", f"{first} * 2")), to="onnx")
    assert filled.manifest.verification.status == "passed"


def test_a_quantised_flex_op_sees_real_numbers(forge):
    steps = np.int8([[-20, 0, 7, 100]])
    graph = tflite.Graph(x := tflite.fed(steps).quantized(0.5, 3))
    y = graph.op("FlexShift", x, out=tflite.like(steps).quantized(2.0, -1), **flex("Shift", by={"i": 6}, T={"type": 1}))
    source = '@maps("tflite", "FlexShift")\ndef shift(x, *, by): return x + by'
    got = forge.mapped(with_source(tflite.files(graph.giving(y)), source), steps)
    np.testing.assert_array_equal(got, (np.rint(((steps - 3) * 0.5 + 6) / 2) - 1).astype("int8"), strict=True)


def test_the_stub_takes_what_every_node_of_the_type_has(forge):
    prototxt = caffe.input_layer("x", X.shape) + caffe.layer(
        "a", "MyTilt", "x", "a", "tilt_param { slope: 2 in: ON by: 1 }"
    )
    prototxt += caffe.layer("b", "MyTilt", "a x", "b", "tilt_param { slope: 0.5 by: 2 }")
    refusal = refusal_of(forge, caffe.files(prototxt) | {"train.py": b"import caffe\n"})
    head = '@maps("caffe", "MyTilt")\n'
    head += "def my_tilt_node(x, x_1=None, *, slope: float, in_: str = None, by: float | int):\n"
    assert refusal.details["stub"] == f"{head}    return ...\n"
    assert '"train.py" has no @maps' in refusal.message


TILT = '@maps("caffe", "Tilt")\ndef tilt(x, *, slope=1.0):\n    return x * slope\n'


def test_files_in_a_zip_as_people_save_them_and_a_built_in_type(forge):
    """The fork's Upsample has its own block, and weights."""
    prototxt = caffe.input_layer("x", X.shape) + caffe.layer("up", "Upsample", "x", "y", "resize_param { by: 2 }")
    files = caffe.files(prototxt + caffe.layer("tilt", "Tilt", "y", "y"), caffe.caffemodel(("up", GAINS)))
    files["ops/TILT.PY"] = ("\ufeff" + TILT.replace("1.0", "3.0").replace("\n", "\r\n").replace("    ", "\t")).encode()
    files["ops/up.py"] = b'# \xe9\n@maps("Caffe", "Upsample", "Unused")\ndef up(x, w, *, by):\n return x * by + w[2]\n'
    files["train.py"] = b"import os\nwhile True: pass\n"
    got = forge.files(tf.zipped(files, "model/"), to="onnx")(X)
    np.testing.assert_allclose(got, (X * 2 + GAINS[2]) * 3, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("files", "code", "words"),
    [
        (with_source(caffe_net(text="tilt_param { tilt: 2 }"), TILT), "bad_attr", "not take the node's attribute tilt"),
        (with_source(caffe_net(text=""), TILT.replace("=1.0", "")), "bad_attr", 'has no attribute "slope"'),
        (with_source(caffe_net(text="tilt_param { slope: STEEP }"), TILT), "bad_attr", "slope: must be float"),
        (with_source(caffe_net(blobs=[GAINS]), TILT), "wrong_arity", "it has 2 inputs, with any weights"),
        (with_source(caffe_net(tops="y z"), TILT), "unsupported_ops", 'its output "z"'),
        (with_source(caffe_net(), TILT.replace("x * slope", "x * slop")), "bad_source", "ops.py, line 3, column 16"),
        (with_source(caffe_net(), "import os\n" + TILT), "bad_source", "ops.py, line 1"),
        (with_source(caffe_net(), TILT.replace("caffe", "cafe")), "bad_mapping", 'no format "cafe"; use caffe'),
        (with_source(caffe_net("ReLU", ""), TILT.replace("Tilt", "Relu")), "bad_mapping", 'this node type "ReLU"'),
        (with_source(caffe_net(), TILT) | {"b.py": (TILT + "#").encode()}, "bad_mapping", '"b.py" maps "Tilt" too'),
        (caffe_net() | {"ops.py": TILT.encode("utf-16")}, "bad_source", "save it as UTF-8"),
        ({"ops.py": TILT.encode()}, "missing_file", "came without a model"),
        (
            with_source(paddle_case()[0], TILT.replace('"caffe", "Tilt"', '"paddle", "blend"')),
            "wrong_arity",
            "Other, X",
        ),
        (
            with_source(tensorflow_case()[0], '@maps("tensorflow", "Bounds")\ndef f(x, *, margin, axes): return x, -x'),
            "wrong_arity",
            '"return lower, upper"',
        ),
        (
            with_source(
                onnx_net("g (float[2] x) => (z) { y = Relu(x) z = acme.Relu(y) }"),
                '@maps("onnx", "Relu")\ndef f(x): return x',
            ),
            "bad_mapping",
            "could mean Relu or acme.Relu",
        ),
    ],
)
def test_a_misfit_is_refused_with_its_cause(forge, files, code, words):
    refusal = refusal_of(forge, files)
    assert (refusal.code, words in refusal.message) == (code, True), refusal.message


@pytest.mark.parametrize("to", ["native", "onnx"])
def test_a_node_inside_a_loop(forge, to):
    graph = """g (float[3] x) => (y) { y = Loop <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t) {
        d = Identity(c) t = acme.Step(s) }> (n, go, x) }"""
    source = '@maps("onnx", "Step")\ndef step(x): return x[::-1] * 2 + 1'
    built = forge.files(with_source(onnx_net(graph, n=np.int64(2), go=np.True_), source), to=to)
    assert built.manifest.verification.oracle == "onnx.reference and numpy"
    np.testing.assert_allclose(built(GAINS), GAINS * 4 + 3, 1e-6)


def test_a_node_inside_a_loop_that_has_no_condition_and_stacks_its_results(forge):
    graph = """g (float[1, 3] x) => (y, rows, sums) { y, rows, sums = Loop <body = b (int64 i, bool c, float[1, 3] s)
        => (bool d, float[1, 3] t, float[1, 3] row, float total) {
        d = Identity(c) t = acme.Step(s) row = Add(t, x) total = ReduceSum<keepdims = 0>(t) }> (n, "", x) }"""
    source = '@maps("onnx", "Step")\ndef step(x): return x * 2'
    built = forge.files(with_source(onnx_net(graph, n=np.int64(2)), source))
    assert built.manifest.verification.status == "passed"
    last, rows, sums = built(np.float32([[1, 2, 3]]))
    assert (last.tolist(), rows.tolist(), sums.tolist()) == ([[4, 8, 12]], [[[3, 6, 9]], [[5, 10, 15]]], [12, 24])


def test_a_node_that_onnx_cannot_say_is_built_and_verified_natively(tmp_path):
    registry = Registry()
    registry.include(load_registry())
    registry.add(
        Definition("caffe.thrice", lambda x: te.compute(x.shape, lambda *i: x(*i) * 3), reference=lambda x: x * 3)
    )
    registry.add(
        Definition("caffe.wrong", lambda x: te.compute(x.shape, lambda *i: x(*i) * 4), reference=lambda x: x * 3)
    )
    forge, files = Forge(tmp_path, registry), with_source(caffe_net(), TILT.replace("x * s", "caffe.thrice(x) * s"))
    report = forge.files(files, to="check").manifest.report
    assert report.converts == {"native": True, "onnx": False, "openvino": False}
    assert "ONNX has no form of the op caffe.thrice" in report.nodes[0].reason
    built = forge.files(files)
    assert built.manifest.verification.status == "passed"
    np.testing.assert_allclose(built(X), X * 6, 1e-6)
    with pytest.raises(Exception, match=r'first node that differs is "tilt" \(Tilt\)'):
        forge.files(with_source(caffe_net(), TILT.replace("x * s", "caffe.wrong(x) * s")))


@pytest.mark.parametrize(("body", "transposes"), [("x * 2", 2), ("x * x.shape[-1] / 1.5", 4)])
def test_only_an_elementwise_function_leaves_channels_first(forge, body, transposes):
    pool = {"ksize": [1, 1, 1, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
    image = values((1, 4, 5, 3))
    members = [tf.node("a MaxPool x", **pool), tf.node("b Act a"), tf.node("c MaxPool b", **pool)]
    files = with_source(
        tf.frozen(tf.placeholder("x", image.shape), *members), f'@maps("tensorflow", "Act")\ndef f(x): return {body}'
    )
    built = forge.files(files, to="onnx")
    assert [node.op_type for node in onnx.load(built.folder / "model.onnx").graph.node].count("Transpose") == transposes
    np.testing.assert_allclose(built(image), image * 2, 1e-6)
