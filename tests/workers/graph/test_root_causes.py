"""What a refusal and a check say: the causes, what they block, and the inputs that would settle them."""

import json
import re

import numpy as np
import onnx
import pytest

from opforge import InputError
from tests.support.building import parse_model, run_onnxruntime, values
from tests.support.formats import caffe_building as caffe
from tests.support.formats import tensorflow_files as tf
from tests.workers.converters.tensorflow import test_control as tf_control

KINDS = ["native", "onnx", "openvino"]


def onnx_files(text, **weights):
    return {"net.onnx": parse_model(text, **weights).SerializeToString()}


def refusal_of(forge, files, **options):
    with pytest.raises(InputError) as caught:
        forge.files(files, **options)
    return caught.value


def example_in(message):
    return json.loads(re.search(r'"inputs": (\[.*\}\])', message)[1])


def convolution(text, **attrs):
    return tf.node(text, strides=[1, 1, 1, 1], padding="SAME", **attrs)


FILTER = tf.const("w", values((1, 1, 3, 3)))
BRANCHES = [
    tf.function("odd", "x", tf.nodes("inner Mystery x"), "inner:y:0"),
    tf.function("same", "x", [], "x"),
]
BLOCKED = {
    "a size that a refused node gives": (
        onnx_files(
            """g (float[4] x) => (y, z, free) <int64[1] size> {
                [odd] size = acme.Odd(x) a = Reshape(x, size) y = Tile(a, size) [other] z = acme.Other(y) free = Neg(x)
            }"""
        ),
        {"odd": ["y", "z"], "other": ["z"]},
    ),
    "a rank that a refused node gives": (
        onnx_files("g (float[4] x) => (y) <int64[N] size> { [odd] size = acme.Odd(x) y = Reshape(x, size) }"),
        {"odd": ["y"]},
    ),
    "types that a refused node hides": (
        onnx_files("g (float[4] x) => (y) { [odd] a = acme.Odd(x) b = Gelu(a) c = Softplus(b) y = Mish(c) }"),
        {"odd": ["y"]},
    ),
    "a branch around a refused node": (
        tf.frozen(
            tf.placeholder("x", [1, 4, 4, 3]),
            tf.placeholder("flag", [], np.dtype(bool)),
            FILTER,
            *BRANCHES,
            tf.node("a StatelessIf flag x", then_branch=tf.Call("odd"), else_branch=tf.Call("same"), Tout=[tf.FLOAT]),
            convolution("y Conv2D a w"),
            tf.node("free Neg x"),
        ),
        {"inner": ["y"]},
    ),
}


@pytest.mark.parametrize(("files", "outputs_by_cause"), BLOCKED.values(), ids=BLOCKED)
def test_only_root_causes_are_named_with_the_outputs_that_they_block(forge, files, outputs_by_cause):
    report = forge.files(files, to="check", opset=13).manifest.report
    assert {node.name: node.outputs for node in report.nodes} == outputs_by_cause
    assert [node.blocks for node in report.nodes] == [KINDS] * len(outputs_by_cause)
    for to in KINDS:
        error = refusal_of(forge, files, to=to, opset=13)
        assert {node["name"]: node["outputs"] for node in error.details["nodes"]} == outputs_by_cause
        assert re.search(r'which blocks the outputs? "y"', error.message)


def test_a_fault_of_its_own_is_named_behind_a_refused_node(forge):
    text = "g (float[4] x, int64[2] size) => (y) <float[4] a> { [odd] a = acme.Odd(x) [own] y = Unsqueeze(a, size) }"
    assert [node["name"] for node in refusal_of(forge, onnx_files(text)).details["nodes"]] == ["odd", "own"]


def test_openvino_does_not_blame_what_follows_a_branch_of_two_ranks(forge):
    text = """g (float[1,4] x, bool flag) => (y) {
        [choice] a = If(flag) <then_branch = t () => (r) { r = Squeeze(x) }, else_branch = e () => (r) { r = Neg(x) }>
        b = Relu(a) y = Exp(b) }"""
    assert [node["name"] for node in refusal_of(forge, onnx_files(text), to="openvino").details["nodes"]] == ["choice"]


def test_a_branch_on_an_open_size_asks_for_it_and_is_then_inlined(forge):
    """As PyTorch exports `squeeze(0)`."""
    text = """g (float[N,4] x) => (y) { size = Shape<end = 1>(x) is_one = Equal(size, one)
        a = If(is_one) <then_branch = t () => (r) { r = Squeeze(x, zero) }, else_branch = e () => (r) { r = Abs(x) }>
        y = Neg(a) }"""
    files = onnx_files(text, one=[1], zero=[0])
    assert 'give the shapes of "x"' in refusal_of(forge, files, to="openvino").message
    built = forge.files(files, to="openvino", inputs=[{"name": "x", "shape": [1, 4]}])
    np.testing.assert_array_equal(built(values((1, 4))), -values(4), strict=True)


def test_a_prototxt_is_checked_without_its_weights_but_does_not_convert(forge):
    text = caffe.input_layer("x", (1, 3))
    text += caffe.layer("fc", "InnerProduct", "x", "fc", "inner_product_param { num_output: 2 }")
    text += caffe.layer("act", "ReLU", "fc", "act")
    report = forge.files(caffe.files(text), to="check").manifest.report
    error = refusal_of(forge, caffe.files(text))
    assert (error.code, error.details["file"]) == ("missing_file", "net.prototxt")
    assert 'without the weights of "fc"; send the .caffemodel' in error.message
    assert (report.converts, report.nodes) == (dict.fromkeys(KINDS, False), [])
    assert report.problems == dict.fromkeys(KINDS, error.message)

    with_odd = forge.files(caffe.files(text + caffe.layer("odd", "Odd", "act", "y")), to="check").manifest.report
    assert ([node.name for node in with_odd.nodes], with_odd.problems) == (["odd"], report.problems)
    past_the_weights = forge.files(caffe.files(text), to="check", inputs=[{"name": "fc"}]).manifest.report
    assert all(past_the_weights.converts.values())


@pytest.mark.parametrize("to", KINDS)
@pytest.mark.parametrize("first", [convolution("a Conv2D x w"), tf.node("a Relu x")], ids=["Conv2D", "Relu"])
def test_an_unknown_rank_names_every_input_that_has_one(forge, to, first):
    inputs = *(tf.node(f"{name} Placeholder", dtype=tf.FLOAT) for name in "xz"), tf.placeholder("k", [None])
    files = tf.frozen(*inputs, FILTER, first, *tf.nodes("b AddV2 a z; c Neg b; d Neg k"))
    error = refusal_of(forge, files, to=to)
    assert (error.code, error.details["inputs"]) == ("open_shape", ["x", "z", "k"] if to == "native" else ["x", "z"])
    assert 'input "x" has no shape' in error.message
    report = forge.files(files, to="check").manifest.report
    assert (report.nodes, report.problems[to]) == ([], error.message)
    assert forge.files(files, to="check", inputs=example_in(error.message)).manifest.report.converts[to]


def test_every_open_input_is_named_in_the_models_own_layout(forge):
    files = onnx_files("g (float[N,3,H,W] x, float[2] fixed, float[2,batch,8] h) => (y, z) { y = Neg(x) z = Neg(h) }")
    error = refusal_of(forge, files, inputs=[{"name": "x", "preprocess": {"layout": "NHWC"}}])
    assert 'input "x" has the dynamic dimensions 0, 2, 3, and input "h" has the dynamic dimension 1' in error.message
    assert example_in(error.message) == [{"name": "x", "shape": [1, 3, 224, 224]}, {"name": "h", "shape": [2, 1, 8]}]


def test_a_check_names_open_inputs_beside_refused_nodes(forge):
    report = forge.files(onnx_files("g (float[N] x) => (y) { y = acme.Odd(x) }"), to="check").manifest.report
    assert ([node.name for node in report.nodes], list(report.problems)) == (["y"], ["native"])


WHILE = """y = Loop(most, yes, x) <body = b (int64 i, bool going, a) => (bool more, b) {
    more = Less(i, n) b = Unsqueeze(a, zero) }>"""
GROWING = "j AddV2 i one:output:0; y ExpandDims x one:output:0"
TF_LOOP = [
    tf.function("test", "i x n", tf.nodes("less Less i n"), "less:z:0"),
    tf.function("step", "i x n", [tf.const("one", 1), *tf.nodes(GROWING)], "j:z:0 y:output:0 n"),
    tf.const("zero", 0),
    tf.node("loop StatelessWhile zero x n", cond=tf.Call("test"), body=tf.Call("step"), T=[tf.INT, tf.FLOAT, tf.INT]),
    tf.node("y Identity loop:1"),
]


def deciding(nodes):
    text = f"g (float[4] x, int64[1] other, int64 n) => (y) {{ {nodes} }}"
    return onnx_files(text, most=np.int64(2**63 - 1), yes=np.True_, zero=[0], one=np.int64(1))


@pytest.mark.parametrize(
    "files",
    [
        deciding("axes = Unsqueeze(n, zero) y = Unsqueeze(other, axes)"),
        deciding(WHILE),
        deciding(WHILE.replace("most", "n")),
        deciding(
            """flag = Less(n, one) y = If(flag) <
                then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (r) { r = Unsqueeze(x, zero) }>"""
        ),
        tf.frozen(*tf_control.INPUTS, tf.node("y ConcatV2 x x n")),
        tf.frozen(*tf_control.INPUTS, *TF_LOOP),
    ],
    ids=["Unsqueeze", "while", "for", "If", "TensorFlow's axis", "TensorFlow's loop"],
)
def test_the_input_that_needs_a_value_is_named_and_the_example_converts(forge, files):
    error = refusal_of(forge, files)
    assert error.code == "not_constant"
    assert example_in(error.message) == [{"name": "n", "value": 1}]
    assert forge.files(files, to="check", inputs=example_in(error.message)).manifest.report.converts["native"]


def test_a_models_data_is_not_taken_for_a_setting(forge):
    text = "g (float[40] x, float b) => (y) { top = ArgMax(x) y = Unsqueeze(x, top) }"
    message = refusal_of(forge, onnx_files(text)).message
    assert 'follows from the data in the input "x", so use "to": "onnx"' in message
    assert "for example" not in message


def test_a_constant_that_follows_from_an_open_shape_asks_for_that_shape(forge):
    files = tf.frozen(tf.placeholder("x", [None, 1]), *tf.nodes("axis Size x; y ConcatV2 x x axis"))
    error = refusal_of(forge, files, to="onnx")
    assert (error.code, example_in(error.message)) == ("open_shape", [{"name": "x", "shape": [1, 1]}])
    assert '"y" (ConcatV2)' in error.message


def test_a_single_op_names_the_entry_that_needs_a_value(forge):
    with pytest.raises(InputError, match=r'add a "value" to inputs\[1\]$'):
        forge.spec(op="onnx.Unsqueeze", inputs=[{"shape": [4]}, {"shape": [2], "dtype": "int64"}])


@pytest.mark.parametrize(
    ("dtype", "members", "lack"),
    [
        (tf.INT, [tf.const("w", np.ones((1, 1, 3, 3), "int32")), convolution("y Conv2D x w")], "on int32"),
        (np.dtype("int8"), [tf.const("axis", 0), tf.node("y Cumsum x axis")], "on int8"),
    ],
)
def test_a_dtype_that_tensorflow_runs_is_a_lack_of_ours(forge, dtype, members, lack):
    error = refusal_of(forge, tf.frozen(tf.placeholder("x", [1, 4, 4, 3], dtype), *members), to="onnx")
    assert error.code == "unsupported_ops"
    assert f"is not supported {lack}" in error.message


def test_a_cast_to_a_narrow_type_is_a_lack_of_ours(forge):
    text = b"""node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "y" op: "Cast" input: "x" attr { key: "DstT" value { type: DT_FLOAT8_E4M3FN } } }"""
    error = refusal_of(forge, {"net.pbtxt": text}, to="onnx", inputs=[{"name": "x", "shape": [2]}])
    assert (error.code, error.details["nodes"][0]["reason"]) == (
        "unsupported_ops",
        "a cast to float8_e4m3fn is not supported",
    )


@pytest.mark.parametrize("to", [*KINDS, "check"])
@pytest.mark.parametrize("port", ["seq(float[]) y", "y"])
def test_an_output_that_is_no_tensor_is_a_lack_of_ours(forge, to, port):
    model = parse_model(f"g (float[4] x) => ({port}) {{ a = Neg(x) y = SplitToSequence(a) }}")
    assert len(run_onnxruntime(model, values(4))[0]) == 4
    error = refusal_of(forge, {"net.onnx": model.SerializeToString()}, to=to)
    assert error.code == "unsupported_ops"
    assert re.search(r'"y" is no tensor but an ONNX sequence.*made from "a"', error.message)


def test_a_name_in_another_encoding_is_a_lack_of_ours(forge):
    data = parse_model("g (float[4] x) => (y) { [abcd] y = Neg(x) }").SerializeToString()
    data = data.replace(b"abcd", "卷积".encode("gbk"))
    assert run_onnxruntime(onnx.load_from_string(data), np.ones(4, "float32"))[0].tolist() == [-1] * 4
    assert "not UTF-8 text, which is not supported; rename it" in refusal_of(forge, {"net.onnx": data}).message
