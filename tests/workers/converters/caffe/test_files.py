"""Caffe's files: their forms, how their blobs and weights are wired, and their faults."""

import io
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opforge.errors import InputError
from tests.support.building import values
from tests.support.formats.caffe_building import blob, caffemodel, field, files, input_layer, layer, shape_field, varint

X, W, B = values((1, 3, 1, 1)), np.rint(values((2, 3), seed=1) * 4) / 4, np.array([0.5, -2], "float32")
WANT = (X.reshape(1, 3) @ W.T + B).clip(0)
INPUT = input_layer("data", X.shape)
TWO_OUTPUTS = "inner_product_param { num_output: 2 weight_filler { type: 'xavier' } }"
LAYERS = layer("fc", "InnerProduct", "data", "fc", TWO_OUTPUTS) + layer("relu", "ReLU", "fc", "fc")
NET, WEIGHTS = "# A net.\n" + INPUT + LAYERS, caffemodel(("fc", W, B), ("relu",))
OLD_INPUT = 'input: "data" input_dim: 1 input_dim: 3 input_dim: 1 input_dim: 1\n'
OLD_LAYERS = f"""
layers {{ name: "fc" type: INNER_PRODUCT bottom: "data" top: "fc" blobs_lr: 1 weight_decay: 0 {TWO_OUTPUTS} }}
layers {{ name: "relu" type: RELU bottom: "fc" top: "fc" }}
"""
SOLVER = 'net: "train.prototxt"\nbase_lr: 0.01\n'
PROPERTY = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def old_blob(array):
    sizes = (1, 1, 1, *array.shape)[-4:]
    return b"".join(field(number, size) for number, size in enumerate(sizes, 1)) + field(5, array.tobytes())


def with_weights(data):
    return files(NET, caffemodel(("fc", shape_field(W.shape) + data, B)))


def saved_as(prototxt):
    return {"net.prototxt": prototxt, "net.caffemodel": WEIGHTS}


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"model/{name}", content)
    return {"model.zip": buffer.getvalue()}


def add(name, bottom, top, amount, text=""):
    return layer(name, "Power", bottom, top, f"power_param {{ shift: {amount} }} {text}")


FORMS = {
    "plain": files(NET, WEIGHTS),
    "input_dim": files(OLD_INPUT + LAYERS, WEIGHTS),
    "input_shape": files('input: "data" input_shape: < dim: [1, 3, 1, 1]; >,' + LAYERS, WEIGHTS),
    "old": files(OLD_INPUT + OLD_LAYERS, caffemodel(("fc", old_blob(W), old_blob(B)), old=True)),
    "old weights": files(NET, caffemodel(("fc", old_blob(W), old_blob(B)), old=True)),
    "other layers": files(NET, caffemodel(("loss", B), ("relu",), ("fc", W, B))),
    "one name twice": files(NET.replace('"relu"', '"fc"'), caffemodel(("fc", W, B), ("fc",))),
    "doubles": with_weights(field(8, W.astype("<f8").tobytes())),
    "raw halves": with_weights(field(10, 2) + field(12, W.astype("<f2").tobytes())),
    "unpacked floats": with_weights(b"".join(varint(5 * 8 + 5) + each.tobytes() for each in W.ravel())),
    "windows": saved_as(NET.replace("\n", "\r\n").encode("utf-8-sig")),
    "comment in gbk": saved_as(("# 网络\n" + NET).encode("gbk")),
    "saved by a browser": {"net.prototxt.txt": NET.encode(), "net.caffemodel": WEIGHTS},
    "any name": {"deploy.txt": NET.encode(), "net.caffemodel": WEIGHTS},
    "with a solver": zipped({"solver.prototxt": SOLVER, "a.solverstate": "?"} | files(NET, WEIGHTS)),
    "with a training net": zipped({"train.prototxt": INPUT, "deploy.prototxt": NET, "a.caffemodel": WEIGHTS}),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_model(forge, form):
    np.testing.assert_allclose(forge.mapped(FORMS[form], X), WANT, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("rules", "runs"),
    [
        ("include { phase: TEST }", True),
        ("include { phase: TRAIN }", False),
        ("include { phase: 0 } include { stage: 'deploy' }", True),
        ("include { phase: TEST stage: 'deploy' stage: 'val' }", False),
        ("include { not_stage: 'deploy' }", False),
        ("include { min_level: 1 }", False),
        ("include { min_level: -1 max_level: 2 }", True),
        ("exclude { phase: TEST }", False),
        ("exclude { max_level: -1 } exclude { phase: TRAIN }", True),
    ],
)
def test_rules(forge, rules, runs):
    net = "state { stage: 'deploy' }" + INPUT + add("a", "data", "y", 1) + add("b", "y", "y", 2, rules)
    np.testing.assert_allclose(forge.mapped(files(net), X), X + 1 + 2 * runs, atol=1e-6)


IN_PLACE = (
    INPUT
    + add("first", "data", "data", 1)
    + add("second", "data", "z", 10)
    + add("branch", "z", "a", 100)
    + add("third", "z", "z", 1000)
    + add("unused", "z", "b", 0)
    + add("fourth", "z", "z", 10000)
    + layer("hush", "Silence", "b", "")
)


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({}, [111, 11011]),
        ({"outputs": ["data", "z"]}, [1, 11011]),
        ({"outputs": ["z@second", "third"]}, [11, 1011]),
        ({"inputs": [{"name": "z@second"}]}, [100, 11000]),
    ],
)
def test_a_blob_means_its_last_writer(forge, options, added):
    np.testing.assert_allclose(forge.mapped(files(IN_PLACE), X, **options), [X + each for each in added], rtol=1e-6)


def test_shared_weights_are_stored_once(forge):
    shared = f"param {{ name: 'w' lr_mult: 1 }} param {{ name: 'b' }} {TWO_OUTPUTS}"
    net = (
        INPUT
        + layer("twin", "InnerProduct", "data", "twin", shared)
        + layer("fc", "InnerProduct", "data", "fc", shared)
    )
    np.testing.assert_allclose(forge.mapped(files(net, WEIGHTS), X), [X.reshape(1, 3) @ W.T + B] * 2, rtol=1e-6)


def test_inputs_without_a_shape_take_one_from_the_options(forge):
    got = forge.mapped(files('input: "data"' + LAYERS, WEIGHTS), X, inputs=[{"name": "data", "shape": [1, 3, 1, 1]}])
    np.testing.assert_allclose(got, WANT, rtol=1e-6)


def test_unknown_layers_are_listed_at_once_and_can_be_cut_off(forge):
    feed = layer("feed", "Data", "", "data label", "data_param { source: 'db' }")
    tail = layer("odd", "Softmax", "fc", "p", "softmax_param { heat: 2 }") + layer("loss", "Python", "p label", "loss")
    sent = files(feed + LAYERS + tail, WEIGHTS)
    with pytest.raises(InputError) as caught:
        forge.files(sent, to="onnx")
    assert [node["name"] for node in caught.value.details["nodes"]] == ["feed", "odd", "loss"]
    got = forge.mapped(sent, X, inputs=[{"name": "data", "shape": [1, 3, 1, 1]}], outputs=["fc"])
    np.testing.assert_allclose(got, WANT, rtol=1e-6)


FAULTS = [
    (files(NET), "send the .caffemodel"),
    ({"net.caffemodel": WEIGHTS}, '"net.caffemodel" comes without the net\'s definition'),
    (files(SOLVER, WEIGHTS), '"net.prototxt" is a solver'),
    (files(NET) | {"a.solverstate": b"\x08\x01"}, '"a.solverstate" is a solver\'s state'),
    ({"a.caffemodel.h5": b"\x89HDF"}, "is a snapshot in HDF5"),
    (files(NET) | {"other.prototxt": NET.encode()}, "could each be the net"),
    (files(""), '"net.prototxt" is empty'),
    (files("# Nothing"), "has no layers"),
    (files("node { name: 'a' op: 'Const' }"), "looks like tensorflow"),
    (files(NET + "stages: 2"), 'the field "stages" is unknown'),
    (files(NET[:-3]), "ends in the middle of a field"),
    (files(NET.replace("num_output:", "num_output =")), 'unexpected "=" at line 12'),
    (files("a {" * 5000), 'unexpected "{"'),
    (saved_as(WEIGHTS), "is binary"),
    (files(INPUT + "layer { name: 'a' }"), 'layer number 2: "layer.type" is missing'),
    (files(NET + OLD_LAYERS), 'mixes "layer" and "layers"'),
    (files(OLD_INPUT + "layers { layer { name: 'a' type: 'relu' } bottom: 'data' top: 'a' }"), "layers of 2013"),
    (files('input: "data" input_dim: 1 ' + LAYERS), 'four "input_dim"'),
    (files('input: "data" input_shape {} input_shape {}' + LAYERS), "has 2 shapes"),
    (files(INPUT + add("a", "z", "y", 1) + add("b", "y", "z", 1)), 'read "z" before anything writes it'),
    (files(INPUT + add("a", "data", "y", 1) + add("b", "data", "y", 1)), 'make "y" a second time'),
    (files(NET, WEIGHTS[:-20]), '"net.caffemodel" is cut short'),
    (files(NET, caffemodel(("other", W, B))), '"net.caffemodel" has no weights for it'),
    (files(NET, caffemodel(("fc", W.T, B))), "has weights of [[3, 2], [2]] for it, and it needs [[2, 3], [2]]"),
    (files(NET, caffemodel(("fc", W))), "has weights of [[2, 3]] for it"),
    (files(NET, caffemodel(("fc", W, B), ("relu", B))), "a ReLU layer takes none"),
    (files(NET, caffemodel(("fc", blob(W) + shape_field([2**40]), B))), "data do not match their shape"),
    (files(NET, caffemodel(("fc", shape_field([2, -1]) + field(5, W.tobytes()), B))), "data do not match"),
]


@pytest.mark.parametrize(("sent", "problem"), FAULTS, ids=[problem for _, problem in FAULTS])
def test_bad_files(forge, sent, problem):
    with pytest.raises(InputError) as caught:
        forge.files(sent, to="onnx")
    assert problem in caught.value.message


@PROPERTY
@given(st.integers(0, len(WEIGHTS)), st.integers(0, 4), st.binary(max_size=4))
def test_damaged_weights_are_refused_or_keep_their_shape(forge, start, length, noise):
    with suppress(InputError):
        assert forge.mapped(files(NET, WEIGHTS[:start] + noise + WEIGHTS[start + length :]), X).shape == WANT.shape


TOKENS = (NET + add("a", "fc", "y", 1, "include { phase: TEST }")).removeprefix("# A net.").split()
NOISE = [
    *sorted(set(TOKENS)),
    "",
    "[",
    "]",
    "<",
    "'",
    "-1",
    "0",
    "1e99",
    "9" * 30,
    "08",
    "'\\xff'",
    "'\\x'",
    "é",
    "true",
]


@PROPERTY
@given(st.dictionaries(st.integers(0, len(TOKENS) - 1), st.sampled_from(NOISE), min_size=1, max_size=2))
def test_a_damaged_prototxt_is_refused_or_converts(forge, edits):
    text = " ".join(edits.get(position, token) for position, token in enumerate(TOKENS))
    with suppress(InputError):
        assert forge.files(files(text, WEIGHTS), to="onnx", verify=False).manifest.outputs


@PROPERTY
@given(st.lists(st.sampled_from([" ", "\t", "\r\n", "\n\n", " # } 'a\n"]), min_size=1, max_size=5))
def test_spacing_and_comments_change_nothing(forge, gaps):
    text = "".join(token + gaps[position % len(gaps)] for position, token in enumerate(TOKENS))
    np.testing.assert_allclose(forge.mapped(files(text, WEIGHTS), X), WANT + 1, rtol=1e-6)
