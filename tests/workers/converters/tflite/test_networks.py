"""TFLite's recurrent layers, control flow, spectra, Flex ops and detection ops."""

# ruff: noqa: E501

import numpy as np
import onnx
import pytest

from opforge.errors import InputError
from tests.support.building import values
from tests.support.formats.tflite_cases import MATRIX, ROW, Case, case, sigmoid
from tests.support.formats.tflite_files import Graph, Tensor, constant, fed, flex

BATCH, STEPS, WIDTH, UNITS = 2, 5, 3, 4
SEQUENCE = values((BATCH, STEPS, WIDTH))


def state(size=UNITS, batch=BATCH):
    return Tensor(shape=(batch, size), fields={"is_variable": True})


def lstm_weights(seed=0, *, input_gate=True, peepholes=False, projection=0, norm=False):
    shapes = {"w": (UNITS, WIDTH), "r": (UNITS, projection or UNITS), "b": UNITS}
    for kind, is_there in (("p", peepholes), ("n", norm)):
        shapes |= {kind: UNITS} if is_there else {}
    named = {kind + gate: shape for kind, shape in shapes.items() for gate in "ifco"[not input_gate :]}
    named.pop("pc", None)
    named |= {"projection": (projection, UNITS), "projection_bias": projection} if projection else {}
    return {name: values(shape, seed=100 * seed + at) / 4 for at, (name, shape) in enumerate(named.items())}


def lstm_operands(weights):
    names = ["wi", "wf", "wc", "wo", "ri", "rf", "rc", "ro", "pi", "pf", "po", "bi", "bf", "bc", "bo"]
    return [weights.get(name) for name in (*names, "projection", "projection_bias")]


def lstm(x, weights, activation=np.tanh, cell_clip=np.inf, proj_clip=np.inf, fed_back=np.asarray):
    def gate(name):
        total = step @ weights["w" + name].T + hidden @ weights["r" + name].T + weights.get("p" + name, 0) * cell
        if "nf" in weights:
            total = (total - total.mean(1, keepdims=True)) / total.std(1, keepdims=True) * weights["n" + name]
        return total + weights["b" + name]

    hidden, cell, outputs = np.zeros((len(x), weights["rf"].shape[1])), np.zeros((len(x), UNITS)), []
    for step in x.swapaxes(0, 1):  # noqa: B007
        admit = sigmoid(gate("i")) if "wi" in weights else 1 - sigmoid(gate("f"))
        cell = np.clip(sigmoid(gate("f")) * cell + admit * activation(gate("c")), -cell_clip, cell_clip)
        hidden = sigmoid(gate("o")) * activation(cell)
        if "projection" in weights:
            hidden = np.clip(hidden @ weights["projection"].T + weights["projection_bias"], -proj_clip, proj_clip)
        outputs.append(hidden)
        hidden = fed_back(hidden)
    return np.stack(outputs, 1)


def lstm_case(weights, activation="TANH", time_major=False, **clips):
    want = lstm(SEQUENCE, weights, np.tanh if activation == "TANH" else lambda x: x.clip(0), **clips)
    x, want = (each.swapaxes(0, 1) if time_major else each for each in (SEQUENCE, want))
    norms = [weights.get("n" + gate) for gate in "ifco"]
    operands = [x, *lstm_operands(weights), state(want.shape[2]), state(), *norms]
    options = {"fused_activation_function": activation, "time_major": time_major, **clips}
    return case("UNIDIRECTIONAL_SEQUENCE_LSTM", want, *operands, **options)


def bidirectional_case(merge, batch=BATCH):
    forward, backward = lstm_weights(1), lstm_weights(2)
    want = [lstm(SEQUENCE, forward), lstm(SEQUENCE[:, ::-1], backward)[:, ::-1]]
    operands = [
        SEQUENCE,
        *lstm_operands(forward),
        *lstm_operands(backward),
        *[state(batch=batch) for _ in range(4)],
        *[None] * 9,
    ]
    options = {"fused_activation_function": "TANH", "time_major": False, "merge_outputs": merge}
    return case("BIDIRECTIONAL_SEQUENCE_LSTM", np.concatenate(want, 2) if merge else want, *operands, **options)


def rnn_case():
    weights, outputs = lstm_weights(), [np.zeros((BATCH, UNITS))]
    for step in SEQUENCE.swapaxes(0, 1):
        outputs.append(np.tanh(step @ weights["wi"].T + outputs[-1] @ weights["ri"].T + weights["bi"]))
    operands = [SEQUENCE, weights["wi"], weights["ri"], weights["bi"], state()]
    return case("UNIDIRECTIONAL_SEQUENCE_RNN", np.stack(outputs[1:], 1), *operands, fused_activation_function="TANH")


def function(op_type, *operands, **options):
    graph = Graph()
    return graph.giving(graph.op(op_type, fed(MATRIX), *operands, **options))


def calling(main, *subgraphs):
    return Case(main.graph, main.want, subgraphs)


def counted_loop(start, limit, body_op="MUL"):
    condition, body = Graph(fed(0), fed(MATRIX)), Graph(fed(0), fed(MATRIX))
    condition.giving(condition.op("LESS", condition.inputs[0], limit, out=Tensor("bool")))
    body.giving(body.op("ADD", body.inputs[0], 1, out=Tensor("int32")), body.op(body_op, body.inputs[1], ROW))
    want = [np.int32(3), MATRIX * ROW**3]
    main = case("WHILE", want, start, fed(MATRIX), cond_subgraph_index=1, body_subgraph_index=2)
    return calling(main, condition, body)


def branch(condition, want, then=None):
    main = case("IF", want, condition, fed(MATRIX), then_subgraph_index=1, else_subgraph_index=2)
    return calling(main, then or function("ADD", ROW), function("NEG"))


def integer_lstm_case():
    """Its cell saturates, and its hidden state has another scale than its output."""
    weights, scales = lstm_weights(), {"hidden": 0.004, "output": 0.005, "cell": 2.0**-16}
    stored = {
        name: np.rint(array * 100).astype("int32" if name[0] == "b" else "int8") for name, array in weights.items()
    }
    x = np.rint(SEQUENCE * 25).astype("int8")
    hidden = Tensor("int8", (BATCH, UNITS), fields={"is_variable": True}).quantized(scales["hidden"], -9)
    cell = Tensor("int16", (BATCH, UNITS), fields={"is_variable": True}).quantized(scales["cell"])
    operands = lstm_operands({name: constant(array).quantized(0.01) for name, array in stored.items()})
    graph, out = Graph(), Tensor("int8").quantized(scales["output"], 3)
    graph.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        fed(x).quantized(0.04),
        *operands,
        hidden,
        cell,
        out=out,
        fused_activation_function="TANH",
    )

    def as_stored(real):
        return np.rint(real / scales["output"]) + 3

    real = {name: array * 0.01 for name, array in stored.items()}
    want = lstm(x * 0.04, real, cell_clip=0.5, fed_back=lambda each: (as_stored(each) + 9) * scales["hidden"])
    return Case(graph.giving(out), [as_stored(want).astype("int8")])


def spectrum_case(lengths):
    graph, turns = Graph(), np.exp(1j * np.arange(lengths[1] // 2 + 1)).astype("complex64")
    spectrum = graph.op("RFFT2D", fed(MATRIX / 4), lengths, out=Tensor("complex64"))
    turned = graph.op("MUL", spectrum, turns, out=Tensor("complex64"))
    want = (np.fft.rfft2(MATRIX / 4, lengths) * turns).astype("complex64")
    outputs = (graph.op(op_type, turned) for op_type in ("REAL", "IMAG", "COMPLEX_ABS", "CAST"))
    return Case(graph.giving(*outputs), [want.real, want.imag, np.abs(want), want.real])


def list_case():
    graph, floats = Graph(), {"element_dtype": {"type": 1}}
    rows = graph.op("FlexTensorListReserve", [4], 2, out=Tensor("variant"), **flex("TensorListReserve", **floats))
    rows = graph.op(
        "FlexTensorListSetItem", rows, 1, fed(ROW), out=Tensor("variant"), **flex("TensorListSetItem", **floats)
    )
    return Case(
        graph.giving(graph.op("FlexTensorListStack", rows, [4], **flex("TensorListStack", **floats))),
        [np.stack([0 * ROW, ROW])],
    )


def reading_a_variable():
    graph = Graph(fed(ROW))
    handle = graph.op("FlexVarHandleOp", out=Tensor("resource"), **flex("VarHandleOp"))
    return Case(graph.giving(graph.op("FlexReadVariableOp", handle, **flex("ReadVariableOp"))), [])


# Anchors are (y, x, height, width). Box 1 overlaps box 0, and box 3 is moved and doubled by its encoding.
ANCHORS = np.float32([[1, 1, 2, 2], [1, 1.25, 2, 2], [5, 5, 2, 2], [9, 9, 1, 1]])
ENCODINGS = np.float32([[[0, 0, 0, 0]] * 3 + [[10, -8, 5 * np.log(2), 4 * np.log(2)]]])
CORNERS = np.float32([[0, 0, 2, 2], [0, 0.25, 2, 2.25], [4, 4, 6, 6], [9, 7, 11, 9], [0, 0, 0, 0]])
SCORES = np.float32([[[1, 0.9, 0.1], [1, 0.6, 0.8], [1, 0.1, 0.2], [1, 0.125, 0.25]]])
VACANT = 4


def postprocess(boxes, classes, scores, count, **options):
    want = [CORNERS[None, boxes], np.float32([classes]), np.float32([scores]), np.float32([count])]
    scales = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "num_classes": 2}
    usual = {"nms_score_threshold": 0.25, "nms_iou_threshold": 0.5, "max_classes_per_detection": 1}
    return case("TFLite_Detection_PostProcess", want, fed(ENCODINGS), fed(SCORES), ANCHORS, **scales | usual | options)


def suppression(version, want, *operands):
    flipped = CORNERS[:4, [2, 1, 0, 3]]
    return case(f"NON_MAX_SUPPRESSION_V{version}", want, fed(flipped), fed(SCORES[0, :, 2]), *operands)


# fmt: off
CASES = {
    "lstm": lstm_case(lstm_weights()),
    "lstm with a clipped cell": lstm_case(lstm_weights(), time_major=True, cell_clip=0.3),
    "lstm with coupled gates": lstm_case(lstm_weights(input_gate=False, peepholes=True), "RELU"),
    "lstm with everything": lstm_case(lstm_weights(peepholes=True, projection=3, norm=True), proj_clip=0.6),
    "bidirectional": bidirectional_case(merge=False),
    "bidirectional merged": bidirectional_case(merge=True),
    "int8 lstm": integer_lstm_case(),
    "rnn": rnn_case(),
    "spectrum": spectrum_case([3, 4]),
    "spectrum cropped and padded": spectrum_case([2, 8]),
    "flex": case("FlexLeakyRelu", np.where(ROW < 0, ROW * 2, ROW), ROW, **flex("LeakyRelu", T={"type": 1}, alpha={"f": 2.0})),
    "flex lists": list_case(),
    "while": counted_loop(0, 3),
    "if constant": branch(constant([False]), -MATRIX),
    "if true": branch(fed([True]), MATRIX + ROW),
    "if false": branch(fed([False]), -MATRIX),
    "if not taken, out of range": branch(fed([False]), -MATRIX, function("GATHER", [99] * len(MATRIX), axis=0)),
    "if between shapes": branch(fed([True]), np.vstack([MATRIX, MATRIX]), function("TILE", [2, 1])),
    "composite": calling(case("STABLEHLO_COMPOSITE", MATRIX * ROW, MATRIX, name="scale", decomposition_subgraph_index=1), function("MUL", ROW)),
    "fast detections": postprocess([0, 3, VACANT, VACANT, VACANT], [0, 1, 0, 0, 0], [0.9, 0.25, 0, 0, 0], 2, max_detections=5),
    "two classes a box": postprocess([0, 0, 3, 3], [0, 1, 1, 0], [0.9, 0.1, 0.25, 0.125], 2, max_detections=2, max_classes_per_detection=2),
    "regular detections": postprocess([0, 1, 3, VACANT], [0, 1, 1, 0], [0.9, 0.8, 0.25, 0], 3, max_detections=4, use_regular_nms=True),
    "one detection a class": postprocess([0, 1, VACANT], [0, 1, 0], [0.9, 0.8, 0], 2, max_detections=3, use_regular_nms=True, detections_per_class=1),
    "nms": suppression(4, [np.int32([1, 3, 2, 0, 0]), np.int32(3)], 5, 0.5, 0.0),
    "nms with scores": suppression(5, [np.int32([1, 3, 0]), np.float32([0.8, 0.25, 0]), np.int32(2)], 3, 0.5, 0.2, 0.0),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_mapping(forge, name):
    CASES[name].check(forge, to="onnx", verify=False)


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_an_export_keeps_the_steps_and_the_batch_open(forge, to):
    sent, x = bidirectional_case(merge=True, batch=1).files, values((3, 7, WIDTH))
    name = forge.files(sent, to="onnx", verify=False).manifest.inputs[0].name
    built = forge.files(sent, to=to, inputs=[{"name": name, "shape": [-1, -1, WIDTH]}])
    want = np.concatenate([lstm(x, lstm_weights(1)), lstm(x[:, ::-1], lstm_weights(2))[:, ::-1]], 2)
    np.testing.assert_allclose(built(x), want, 1e-5, 1e-5)


def test_the_passes_of_a_loop_share_its_weights(forge):
    graph = onnx.load(forge.files(CASES["while"].files, to="onnx", verify=False).folder / "model.onnx").graph
    assert [tensor.dims for tensor in graph.initializer].count([len(ROW)]) == 1


@pytest.mark.parametrize("to", ["native", "openvino"])
@pytest.mark.parametrize("name", ["lstm with everything", "bidirectional merged", "int8 lstm", "fast detections"])
def test_other_outputs(forge, name, to):
    CASES[name].check(forge, to=to)


@pytest.mark.parametrize(
    ("refused", "reason"),
    [
        (counted_loop(fed(0), 3), "its trip count depends on the data"),
        (counted_loop(0, 3, "Mystery"), r"1 node cannot be converted, .*\(Mystery\)"),
        (counted_loop(0, 100), "over 10 passes"),
        (case("FlexErf", ROW, ROW, **flex("Erf", heat={"i": 1})), 'the attribute "heat"'),
        (reading_a_variable(), "FlexReadVariableOp"),
        (suppression(5, [ROW] * 3, 3, 0.5, 0.2, 0.5), "soft suppression"),
    ],
)
def test_refusal(forge, monkeypatch, refused, reason):
    monkeypatch.setattr("workers.graph.unrolling.MAX_PASSES", 10)
    with pytest.raises(InputError, match=reason):
        forge.files(refused.files, target="opencl")  # It unrolls every loop.
