"""TFLite's files: how their tensors are named, and their faults."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opforge.errors import InputError
from tests.support.formats.tflite_cases import BIAS, MATRIX, WEIGHTS, case
from tests.support.formats.tflite_files import Graph, Tensor, constant, encode, fed, files, tables

WANT = np.tanh(MATRIX @ WEIGHTS.T + BIAS)
PROPERTY = settings(max_examples=150, derandomize=True, deadline=None, database=None)
# The indices of the network's tensors.
X, W, B, PRODUCT, Y = range(5)


def network():
    graph = Graph()
    product = graph.op("FULLY_CONNECTED", fed(MATRIX), WEIGHTS, BIAS, out=Tensor(shape=WANT.shape))
    return graph.giving(graph.op("TANH", product, out=Tensor(shape=WANT.shape)))


FILE = encode(tables(network()))


def sent(data):
    return {"net.tflite": data}


def changed(*path, **fields):
    """The network, with other fields in the table at this path."""
    table = model = tables(network())
    for step in path:
        table = table[step]
    table.update(fields)
    return sent(encode(model))


def with_tensor(index, **fields):
    return changed("subgraphs", 0, "tensors", index, **fields)


def with_operator(index, **fields):
    return changed("subgraphs", 0, "operators", index, **fields)


def with_weights_at(offset):
    (data,) = changed("buffers", 1, data=[], offset=offset, size=WEIGHTS.nbytes).values()
    return sent(data.ljust(2048, b"\0") + WEIGHTS.tobytes())


def signature(subgraph, x, y, y_index=Y):
    ports = {"inputs": [{"name": x, "tensor_index": X}], "outputs": [{"name": y, "tensor_index": y_index}]}
    return ports | {"subgraph_index": subgraph}


def port_names(built):
    return [port.name for port in (*built.manifest.inputs, *built.manifest.outputs)]


FORMS = {
    "plain": sent(FILE),
    "any name": {"net.bin": FILE},
    "metadata appended": sent(FILE + b"PK\x05\x06" + bytes(18)),
    "weights after the flatbuffer": with_weights_at(2048),
    "only the old operator code": changed("operator_codes", 1, builtin_code=0),
    "two tensors with one name": with_tensor(B, name="t1"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_model(forge, form):
    np.testing.assert_allclose(forge.mapped(FORMS[form], MATRIX), WANT, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("model", "options", "names"),
    [
        (with_tensor(Y, name=""), {}, ["t0", "tensor_4"]),
        (with_tensor(Y, name="t0"), {}, ["t0", "t0_4"]),
        (files(network(), signatures=[signature(0, "image", "scores")]), {}, ["image", "scores"]),
        (files(network(), signatures=[signature(0, "image", "scores")]), {"outputs": ["t4"]}, ["image", "t4"]),
        (
            files(network(), signatures=[signature(0, "image", "scores")]),
            {"inputs": [{"name": "t0"}]},
            ["t0", "scores"],
        ),
        (files(network(), signatures=[signature(0, "image", "t3")]), {}, ["image", "t4"]),
    ],
)
def test_names_of_ports(forge, model, options, names):
    built = forge.files(model, to="onnx", verify=False, **options)
    assert port_names(built) == names
    np.testing.assert_allclose(built(MATRIX), WANT, atol=1e-5)


def test_another_signature_is_picked_by_its_names(forge):
    signatures = [signature(0, "x", "scores"), signature(1, "x", "negated", 1)]
    model = files(network(), case("NEG", -MATRIX, MATRIX).graph, signatures=signatures)
    np.testing.assert_allclose(forge.mapped(model, MATRIX), WANT, atol=1e-5)
    np.testing.assert_array_equal(forge.mapped(model, MATRIX, outputs=["negated"]), -MATRIX)


def test_an_open_batch_stays_open_except_in_a_library(forge):
    model = with_tensor(X, shape=[1, 4], shape_signature=[-1, 4])
    np.testing.assert_allclose(forge.mapped(model, MATRIX), WANT, atol=1e-5)
    np.testing.assert_allclose(forge.files(model)(MATRIX[:1]), WANT[:1], atol=1e-5, strict=True)


def test_unknown_ops_are_listed_at_once(forge):
    graph = Graph()
    spectrum = graph.op("AudioSpectrogram", fed(MATRIX), window_size=4)
    graph.giving(graph.op("FlexErf", graph.op("TANH", spectrum), raw=b"\x12\x03Erf"))
    with pytest.raises(InputError) as caught:
        forge.files(files(graph), to="onnx")
    assert [node["type"] for node in caught.value.details["nodes"]] == ["AudioSpectrogram", "FlexErf"]


def calling_itself():
    return case("WHILE", MATRIX, MATRIX, cond_subgraph_index=0, body_subgraph_index=0).files


def adding(weights):
    return case("ADD", MATRIX, MATRIX, weights).files


FAULTS = [
    (sent(b""), '"net.tflite" is empty'),
    (sent(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"), "Git LFS pointer"),
    (sent(b"<!DOCTYPE html><html></html>"), '"net.tflite" is '),
    (sent(FILE.replace(b"TFL3", b"TFL2")), "lacks the mark TFL3"),
    (sent(FILE[: len(FILE) // 2]), '"net.tflite" is cut short'),
    (with_weights_at(2052), "ends before its weights do"),
    (sent(FILE) | {"other.tflite": FILE}, "could each be the model"),
    (changed(version=2), "has the schema version 2"),
    (changed(subgraphs=[]), "lacks the subgraph 0"),
    (changed("operator_codes", 1, builtin_code=900), "BUILTIN_900"),
    (with_operator(0, opcode_index=2), "lacks the operator code 2"),
    (with_operator(0, inputs=[X, 5]), "lacks the tensor 5"),
    (with_operator(0, inputs=[X, -2]), "lacks the tensor -2"),
    (with_operator(0, inputs=[Y, W]), "cycle"),
    (with_operator(0, builtin_options={"future": 1}), 'the attribute "field_5"'),
    (calling_itself(), "its subgraph 0 calls itself"),
    (with_tensor(W, buffer=9), 'lacks the buffer of the tensor "t1"'),
    (with_tensor(W, buffer=0), '"t1"'),
    (with_tensor(W, shape=[7, 4]), 'has weights "t1" whose data do not match'),
    (with_tensor(W, shape=[-6, -4]), 'has weights "t1" whose data do not match'),
    (with_tensor(W, external_buffer=1), "EXTERNAL_CONSTANT"),
    (with_tensor(W, type="string"), "STRING_CONSTANT"),
    (with_tensor(W, shape=[2**20, 2**20], is_variable=True), "far larger than the file"),
    (adding(constant(np.int8([1, 2, 3, 4])).quantized([1, 2, 3])), "scales or zero points do not suit it"),
    (adding(constant(np.int8([1, 2, 3, 4])).quantized(1, 128)), "scales or zero points do not suit it"),
]


@pytest.mark.parametrize(("model", "problem"), FAULTS, ids=[problem for _, problem in FAULTS])
def test_bad_files(forge, model, problem):
    with pytest.raises(InputError) as caught:
        forge.files(model, to="onnx")
    assert problem in caught.value.message


@PROPERTY
@given(st.integers(0, len(FILE) - 1))
def test_a_file_cut_short_is_refused_or_lost_only_padding(forge, length):
    with suppress(InputError):
        np.testing.assert_allclose(forge.mapped(sent(FILE[:length]), MATRIX), WANT, atol=1e-5)


@PROPERTY
@given(st.dictionaries(st.integers(0, len(FILE) - 1), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_file_is_refused_or_converts(forge, edits):
    data = bytes(edits.get(position, byte) for position, byte in enumerate(FILE))
    with suppress(InputError):
        assert forge.files(sent(data), to="onnx", verify=False).manifest.outputs
