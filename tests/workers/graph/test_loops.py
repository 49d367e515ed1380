"""The recurrent layers that mappings write as a `Loop`, in each kind of output."""

import numpy as np
import onnx
import pytest

from opforge.specs import Limits
from tests.support.building import values
from tests.support.formats import caffe_references, tensorflow_references
from tests.support.formats.caffe_building import caffemodel, files, input_layer, layer
from tests.support.formats.tensorflow_files import assert_outputs, const, frozen, node, nodes, placeholder

X, STATE = values((5, 2, 3)), values((2, 4), seed=1) / 4
MATRIX, BIAS = values((7, 16), seed=2) / 4, values(16, seed=3) / 4
EXPORTS = ["onnx", "openvino"]


def block_lstm(shape, *others):
    """Of the sequence `s` and the length `n`."""
    weights = [const("state", STATE), const("w", MATRIX), const("p", STATE[0]), const("b", BIAS)]
    return frozen(placeholder("x", shape), *weights, node("y BlockLSTMV2 n s state state w p p p b"), *others)


def hidden_states(x):
    return tensorflow_references.lstm(x, STATE, STATE, MATRIX, BIAS, order="ifco")[6]


@pytest.mark.parametrize(("to", "steps"), [("native", 5), ("onnx", 5), ("onnx", -1), ("openvino", 5), ("openvino", -1)])
def test_the_steps_past_a_block_lstms_length_are_zeros(forge, to, steps):
    sent = block_lstm([steps, 2, 3], placeholder("n", [], np.dtype("int64")), node("s Identity x"))
    built = forge.files(sent, to=to, inputs=[{"name": "x"}, {"name": "n"}], outputs=["y:6"], verify=False)
    for length in (0, 3, 5):
        assert_outputs(built(X, np.array(length)), [hidden_states(X) * (np.arange(5) < length)[:, None, None]])


@pytest.mark.parametrize(("to", "steps"), [("native", 5), ("onnx", -1)])
def test_a_constant_length_takes_only_its_steps(forge, monkeypatch, to, steps):
    monkeypatch.setattr("workers.graph.unrolling.MAX_PASSES", 3)
    sent = block_lstm([steps, 2, 3], const("n", np.int64(3)), node("s Identity x"))
    built = forge.files(sent, to=to, outputs=["y:6"], verify=False)
    assert_outputs(built(X), [hidden_states(X) * (np.arange(5) < 3)[:, None, None]])


def test_a_library_has_room_for_the_steps_that_an_export_keeps_in_a_loop(forge, monkeypatch):
    """Counters and copies take none of the limit on nodes, so it holds a step for each 14."""
    monkeypatch.setattr("workers.graph.specialization.ROOM_OF_EXPORT", 20)
    sent = block_lstm(X.shape, const("n", np.int64(5)), node("s Identity x"))
    exported = forge.files(sent, to="onnx", outputs=["y:6"])
    assert "Loop" in {each.op_type for each in onnx.load(exported.folder / "model.onnx").graph.node}
    monkeypatch.setattr(forge.builder, "limits", Limits(max_nodes=5 * 14 + 5))
    assert_outputs(forge.files(sent, outputs=["y:6"], verify=False)(X), [hidden_states(X)])


@pytest.mark.parametrize("to", ["native", *EXPORTS])
def test_a_layer_in_a_branch(forge, to):
    branch = nodes("side Switch x c; s Identity side:1; other Neg side; sum Sum y:6 last; rest Sum other last")
    members = [
        placeholder("c", [], np.dtype(bool)),
        const("n", np.int64(5)),
        const("last", 2),
        node("z Merge rest sum"),
    ]
    built = forge.files(block_lstm(X.shape, *branch, *members), to=to, inputs=[{"name": "x"}, {"name": "c"}])
    assert_outputs(built(X, np.array(True)), [hidden_states(X).sum(2)])
    assert_outputs(built(X, np.array(False)), [-X.sum(2)])


@pytest.mark.parametrize("opset", [11, 21])
def test_an_export_unrolls_a_constant_count(forge, opset):
    sent = block_lstm(X.shape, const("n", np.int64(5)), node("s Identity x"))
    built = forge.files(sent, to="onnx", opset=opset, outputs=["y:6"])
    assert "Loop" not in {each.op_type for each in onnx.load(built.folder / "model.onnx").graph.node}
    assert_outputs(built(X), [hidden_states(X)])


@pytest.mark.parametrize(("to", "shape"), [("native", (5, 2)), *((to, (-1, -1)) for to in EXPORTS)])
def test_a_caffe_lstm_restarts_its_sequences(forge, to, shape):
    weights, flags = (MATRIX[:3].T, BIAS, MATRIX[3:].T), np.float32([[0, 1], [1, 1], [0, 1], [1, 0], [1, 1]])
    text = input_layer("x", (*shape, 3)) + input_layer("flags", shape)
    text += layer("lstm", "LSTM", "x flags", "y", "recurrent_param { num_output: 4 }")
    built = forge.files(files(text, caffemodel(("lstm", *weights))), to=to)
    for part in [np.s_[:]] + [np.s_[:3, :1]] * (to != "native"):
        assert_outputs(
            built(X[part].copy(), flags[part].copy()), [caffe_references.lstm(X[part], flags[part], *weights)[0]]
        )
