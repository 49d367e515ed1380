"""Paddle's files: their forms, their variables and control flow, and their faults."""

import io
import json
import pickle
import struct
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opforge.errors import InputError
from tests.support.building import assert_identical, values
from tests.support.formats.paddle_building import JsonProgram, op, pdiparams, pdmodel, stored, variable

X = values((2, 3))
# As text, "w_10" comes before "w_9". Their shapes are the same, so only that order tells them apart.
WEIGHTS = {"w_9": values((3, 3), seed=1), "w_10": values((3, 3), seed=2)}
WANT = (X @ WEIGHTS["w_9"]).clip(0) @ WEIGHTS["w_10"]
OPS = [
    op("matmul_v2", {"X": "x", "Y": "w_9"}, "hidden", use_mkldnn=False, op_role=0),
    op("relu", "hidden", "hidden"),
    op("matmul_v2", {"X": "hidden", "Y": "w_10"}, "y"),
]
OLD = pdmodel(OPS, {"x": (-1, 3)}, "y", WEIGHTS)
PROPERTY = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def json_net():
    net = JsonProgram()
    first, second = (net.weight(*each) for each in WEIGHTS.items())
    hidden = net.op("matmul", net.input("x", X), first, transpose_x=False)
    net.op("relu_", hidden)
    return net.files(net.op("matmul", hidden, second))


NEW = json_net()
PROGRAM, TEXT, PARAMS = OLD["net.pdmodel"], NEW["net.json"], OLD["net.pdiparams"]


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"model/{name}", content)
    return {"model.zip": buffer.getvalue()}


def with_offsets(array):
    return struct.pack("<IQQ2Q", 0, 1, 16, 0, len(array)) + stored(array)[12:]


FORMS = {
    "pdmodel": OLD,
    "json": NEW,
    "json from windows": NEW | {"net.json": json.dumps(json.loads(TEXT), indent=1).encode("utf-8-sig")},
    "both": OLD | NEW,
    "with other files": zipped(NEW | {"config.json": b"{}", "net.pdiparams.info": b"?", "inference.yml": b"a: 1"}),
    "paddle 1": {"__model__": PROGRAM, "__params__": PARAMS},
    "a file a weight": zipped({"__model__": PROGRAM} | {name: stored(each) for name, each in WEIGHTS.items()}),
    "offset tables": OLD | {"net.pdiparams": with_offsets(WEIGHTS["w_10"]) + stored(WEIGHTS["w_9"])},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_the_files_is_read(forge, form):
    np.testing.assert_allclose(forge.mapped(FORMS[form], X), WANT, rtol=1e-5)


@pytest.mark.parametrize("to", ["native", "openvino"])
def test_a_model_is_built_under_its_own_names(forge, to):
    built = forge.files(OLD, to=to, inputs=[{"name": "x", "shape": [2, 3]}])
    assert [port.name for port in (*built.manifest.inputs, *built.manifest.outputs)] == ["x", "y"]
    assert (built.manifest.verification.status, built.manifest.verification.covers) == ("passed", "compilation")
    np.testing.assert_allclose(built(X), WANT, rtol=1e-5)


@pytest.mark.parametrize(("files", "name"), [(OLD, "hidden"), (NEW, "%4")])
def test_a_cut_is_at_a_variables_last_value(forge, files, name):
    np.testing.assert_allclose(forge.mapped(files, X, outputs=[name]), (X @ WEIGHTS["w_9"]).clip(0), rtol=1e-5)
    tail = forge.mapped(files, X, inputs=[{"name": name, "shape": [2, 3], "dtype": "float32"}])
    np.testing.assert_allclose(tail, X @ WEIGHTS["w_10"], rtol=1e-5)


def test_the_state_of_an_rnns_dropout_need_not_be_saved(forge):
    net = JsonProgram()
    x, start = net.input("x", X[None]), net.input("start", X[None])
    weights = net.combined([net.weight(*each) for each in WEIGHTS.items()])
    operands = [x, net.combined([start]), weights, 0, net.weight("dropout_state", np.zeros(0, "int32"), is_saved=False)]
    y, *_ = net.op_with_results("rnn_", operands, [None, None, 1], {"mode": "RNN_TANH", "hidden_size": 3})
    want = np.tanh(X / 9 @ WEIGHTS["w_9"].T + X / 7 @ WEIGHTS["w_10"].T)
    np.testing.assert_allclose(forge.mapped(net.files(y), X[None] / 9, X[None] / 7), want[None], atol=1e-5)


def test_ports_are_in_the_order_of_their_columns(forge):
    ops = [op("elementwise_sub", {"X": "b", "Y": "a"}, "z"), op("relu", "a", "y")]
    got = forge.mapped(pdmodel(ops, {"b": X, "a": X}, "z y"), X * 3, X)
    np.testing.assert_allclose(got, [X * 2, X.clip(0)], rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_full_reduction_has_the_shape_that_its_paddle_gave_it(forge, shape):
    ops = [op("reduce_max", "x", "y", reduce_all=True)]
    assert forge.mapped(pdmodel(ops, {"x": X}, "y", variables=[variable("y", "float32", shape)]), X).shape == shape


def test_a_shape_may_be_a_list_of_tensors_that_only_a_run_knows(forge):
    ops = [
        op("shape", {"Input": "x"}, "shape"),
        op("slice", {"Input": "shape"}, "rows", axes=[0], starts=[0], ends=[1]),
        op("fill_constant", {}, "rest", shape=[1], dtype="int32", value=0.0, str_value="-1"),
        op("reshape2", {"X": "x", "ShapeTensor": "rest rows"}, {"Out": "y", "XShape": "unused"}, shape=[-1, -1]),
    ]
    assert_identical(forge.mapped(pdmodel(ops, {"x": (-1, 3)}, "y"), X), X.reshape(3, 2))


def count(name, value):
    return op("fill_constant", {}, name, shape=[1], dtype="int64", value=float(value))


def old_branch():
    ops = [op("logical_not", "flag", "other"), op("cast", "flag", "mask", out_dtype="int32")]
    for block, (condition, result) in enumerate([("flag", "doubled"), ("other", "row")], 1):
        ops.append(op("conditional_block", {"Cond": condition}, result, sub_block=block, is_scalar_condition=True))
    ops.append(op("select_input", {"X": "row doubled", "Mask": "mask"}, "y"))
    blocks = [
        [op("scale", "x", "doubled", scale=2.0)],
        [op("slice", {"Input": "x"}, "row", axes=[0], starts=[0], ends=[1])],
    ]
    return pdmodel(ops, {"x": X, "flag": np.array([True])}, "y", blocks=blocks)


def new_branch():
    net = JsonProgram()
    x, flag = net.input("x", X), net.input("flag", np.array([True]))
    doubled = net.region(lambda: [net.op("add", x, x)])
    row = net.region(lambda: [net.op("slice", x, net.constant([0]), net.constant([1]), axes=[0])])
    return net.files(*net.control("if", [flag], 1, doubled, row))


@pytest.mark.parametrize("files", [old_branch(), new_branch()])
def test_the_data_decides_a_branch_and_its_shape(forge, files):
    built = forge.files(files, to="onnx", verify=False)
    assert_identical(built(X, np.array([True])), X * 2)
    assert_identical(built(X, np.array([False])), X[:1])


def test_a_branch_that_is_not_taken_cannot_fail(forge):
    net, far = JsonProgram(), np.array([99])
    x, index, flag = net.input("x", X), net.input("index", far), net.input("flag", np.array([True]))
    picked = net.region(lambda: [net.op("gather", x, index, net.constant([0]))])
    files = net.files(*net.control("if", [flag], 1, picked, net.region(lambda: [x])))
    assert_identical(forge.mapped(files, X, far, np.array([False])), X)


def test_a_variable_that_one_side_leaves_undefined_has_the_others_value(forge):
    ops = [
        op("assign_value", {}, "undefined", shape=[1], dtype="float32", fp32_values=[1.77113e27]),
        op("select_input", {"X": "undefined x", "Mask": "mask"}, "y"),
    ]
    mask = np.ones(1, "int32")
    assert_identical(forge.mapped(pdmodel(ops, {"x": X, "mask": mask}, "y"), X, mask), X)


def old_loop(limit=None):
    test = op("less_than", {"X": "step", "Y": "limit"}, "goes_on")
    body = [op("elementwise_add", {"X": "y", "Y": "y"}, "y"), op("increment", "step", "step", step=1.0), test]
    loop = op("while", {"X": "y step limit", "Condition": "goes_on"}, "y step", sub_block=1)
    ops = [count("step", 0), limit or count("limit", 3), op("assign", "x", "y"), test, loop]
    return pdmodel(ops, {"x": X}, "y", blocks=[body])


def new_loop():
    def body(step, y):
        step = net.op("increment", step, value=1.0)
        return [net.op("less_than", step, limit), step, net.op("add", y, y)]

    net = JsonProgram()
    x, start, limit = net.input("x", X), net.constant(0), net.constant(3)
    _, y = net.control("while", [net.op("less_than", start, limit), start, x], 2, net.region(body, [-1, -2]))
    return net.files(y)


@pytest.mark.parametrize("files", [old_loop(), new_loop()])
def test_a_loop_is_unrolled(forge, files):
    assert_identical(forge.mapped(files, X), X * 8)


def test_the_data_may_decide_a_loops_end(forge):
    files = old_loop(op("arg_max", "x", "limit", flatten=True))
    assert_identical(forge.mapped(files, X), X * 2 ** int(X.argmax()))
    assert_identical(forge.files(files)(X), X * 2 ** int(X.argmax()))


def test_an_error_lists_every_refused_node(forge):
    ops = [op("first_unknown", "x", "a"), op("relu", "a", "b", slope=1.0), op("second_unknown", "b", "y")]
    with pytest.raises(InputError) as caught:
        forge.mapped(pdmodel(ops, {"x": X}, "y"), X)
    assert [node["name"] for node in caught.value.details["nodes"]] == ["a", "b", "y"]


def with_params(data):
    return OLD | {"net.pdiparams": data}


CHECKPOINT = pickle.dumps({"w_9": [1.0]}, protocol=4)
CYCLE = pdmodel([op("relu", "b", "a"), op("relu", "a", "b")], {"x": X}, "b")
OWN_BLOCK = op("while", {"Condition": "x"}, "y", sub_block=1)
BAD_FILES = {
    "empty program": (OLD | {"net.pdmodel": b""}, "net.pdmodel", "is empty"),
    "empty weights": (with_params(b""), "net.pdiparams", "is empty"),
    "truncated program": (OLD | {"net.pdmodel": PROGRAM[:-30]}, "net.pdmodel", "cut short"),
    "truncated json": (NEW | {"net.json": TEXT[:-30]}, "net.json", "cut short"),
    "truncated weights": (with_params(PARAMS[:-4]), "net.pdiparams", "cut short"),
    "other json": ({"net.json": b'{"labels": []}'}, "net.json", "no Paddle program"),
    "nested json": ({"net.json": b'{"program": ' + b"[" * 100_000}, "net.json", "no Paddle program"),
    "lfs pointer": (with_params(b"version https://git-lfs.github.com/spec/v1\n"), "net.pdiparams", "Git LFS"),
    "too few weights": (with_params(stored(WEIGHTS["w_9"])), "net.pdiparams", "holds 1 tensors, and the model has 2"),
    "too many weights": (with_params(PARAMS + stored(X)), "net.pdiparams", "more than the model's 2"),
    "other shapes": (with_params(pdiparams(WEIGHTS | {"w_9": X})), "net.pdiparams", r'\[2, 3\] where .* "w_9"'),
    "no weights": ({"net.pdmodel": PROGRAM}, "net.pdmodel", "send its .pdiparams"),
    "no program": ({"net.pdiparams": PARAMS}, "net.pdiparams", "is missing"),
    "two programs": (OLD | {"other.pdmodel": PROGRAM}, "other.pdmodel", "one model at a time"),
    "checkpoint": ({"net.pdparams": CHECKPOINT}, "net.pdparams", "training checkpoint"),
    "checkpoint beside": ({"net.json": TEXT, "net.pdparams": CHECKPOINT}, "net.pdparams", "training checkpoint"),
    "checkpoint renamed": (with_params(CHECKPOINT), "net.pdiparams", "training checkpoint"),
    "no outputs": (pdmodel(OPS, {"x": X}, "", WEIGHTS), "net.pdmodel", "saved in training"),
    "cycle": (CYCLE, "net.pdmodel", "cycle"),
    "block in itself": (pdmodel([OWN_BLOCK], {"x": X}, "y", blocks=[[OWN_BLOCK]]), "net.pdmodel", "damaged"),
    "unwritten variable": (pdmodel([op("relu", "lost", "y")], {"x": X}, "y"), "net.pdmodel", '"lost"'),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(forge, fault):
    files, name, cause = BAD_FILES[fault]
    with pytest.raises(InputError, match=cause) as caught:
        forge.files(files, to="onnx")
    assert f'"{name}"' in str(caught.value)


TENSORS = arrays.arrays(
    st.sampled_from(["bool", "int32", "int64", "float32", "float64"]), arrays.array_shapes(min_dims=0, max_side=3)
)


@settings(PROPERTY, max_examples=25)
@given(st.dictionaries(st.text("aB_.19é", min_size=1, max_size=3), TENSORS, min_size=1, max_size=4))
def test_weights_come_back_under_their_names(forge, weights):
    net = JsonProgram()
    numbers = [net.weight(*each) for each in weights.items()]
    *got, _ = forge.mapped(net.files(*numbers, net.op("relu", net.input("x", X))), X)
    for result, want in zip(got, weights.values(), strict=True):
        assert_identical(result, want)


@PROPERTY
@given(st.sampled_from([OLD, old_branch()]), st.data(), st.integers(0, 3), st.binary(max_size=3))
def test_damaged_bytes_are_refused_or_convert(forge, files, data, length, noise):
    name = data.draw(st.sampled_from(sorted(files)))
    start = data.draw(st.integers(0, len(files[name])))
    damaged = files | {name: files[name][:start] + noise + files[name][start + length :]}
    with suppress(InputError):
        assert forge.files(damaged, to="onnx", verify=False).manifest.outputs


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


@PROPERTY
@given(
    st.sampled_from([NEW, new_branch(), new_loop()]),
    st.data(),
    st.sampled_from([None, True, -1, 0, 2, 2**70, 1.5, "", "x", "\ud800", [], [[]], {}, {"%": 1}]),
)
def test_json_with_a_wrong_value_is_refused_or_converts(forge, files, data, noise):
    program = json.loads(files["net.json"])
    everywhere = list(places(program))
    parent, key = everywhere[data.draw(st.integers(0, len(everywhere) - 1))]
    parent[key] = noise
    with suppress(InputError):
        assert forge.files(files | {"net.json": json.dumps(program).encode()}, to="onnx", verify=False).manifest.outputs


def test_a_size_past_64_bits_is_refused(forge):
    program = json.loads(NEW["net.json"])
    for parent, key in places(program):
        if isinstance(parent[key], list) and parent[key] and all(type(size) is int for size in parent[key]):
            parent[key] = [2**70, *parent[key][1:]]
    with pytest.raises(InputError, match="damaged"):
        forge.files(NEW | {"net.json": json.dumps(program).encode()}, to="onnx")
