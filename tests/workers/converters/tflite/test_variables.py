"""Resource variables, and the variable tensors of recurrent ops, over several runs."""

import numpy as np
import openvino
import pytest

from opforge.errors import InputError
from opforge.loader import Bundle
from tests.support.building import values
from tests.support.formats.stepping import read, run_steps
from tests.support.formats.tflite_files import Graph, Tensor, constant, fed, files
from tests.workers.converters.tflite.test_networks import BATCH, UNITS, WIDTH, lstm, lstm_operands, lstm_weights, state

XS, A, B = values((5, 3)), values(3, seed=1), values(3, seed=2)
FRAMES = values((6, BATCH, WIDTH), seed=3)


def row():
    return Tensor(shape=(3,))


class Program(Graph):
    def handle(self, name):
        return name if isinstance(name, Tensor) else self.op("VAR_HANDLE", out=Tensor("resource"), shared_name=name)

    def get(self, name, out=None):
        return self.op("READ_VARIABLE", self.handle(name), out=out or row())

    def set(self, name, value):
        return self.effect("ASSIGN_VARIABLE", self.handle(name), value)

    def add(self, x, y):
        return self.op("ADD", x, y, out=row())

    def effect(self, op_type, *operands, **options):
        self.op(op_type, *operands, **options)
        self.operators[-1][2].clear()
        return self


def main(x=XS[0]):
    graph = Program(x if isinstance(x, Tensor) else fed(x)).effect("CALL_ONCE", init_subgraph_index=1)
    return graph, graph.inputs[0]


def model(graph, *subgraphs, init=None):
    return files(graph, init or Program().set("a", A).set("b", B), *subgraphs)


def accumulator():
    graph, x = main()
    before = graph.get("a")
    graph.set("a", graph.add(before, x))
    return model(graph.giving(before, graph.add(graph.get("a"), graph.get("b"))))


def accumulated():
    totals = A + np.cumsum([0 * A, *XS], 0)
    return np.stack([totals[:-1], totals[1:] + B], 1)


def test_reads_and_writes_keep_their_order_and_an_unwritten_variable_is_constant(forge):
    converted = read(forge, accumulator())
    assert len(converted.state) == 1
    np.testing.assert_allclose(run_steps(converted, XS), accumulated(), 1e-5)


def test_a_library_keeps_them_until_a_reset(forge):
    with Bundle(forge.files(accumulator()).folder) as bundle:
        np.testing.assert_allclose([bundle(x) for x in XS], accumulated(), 1e-5)
        bundle.reset()
        np.testing.assert_allclose(bundle(XS[0]), accumulated()[0], 1e-5)


def test_a_variable_that_only_feeds_another_is_state(forge):
    graph, x = main()
    oldest = graph.get("a")
    graph.set("a", graph.get("b")).set("b", x).set("unread", x)
    np.testing.assert_array_equal(run_steps(read(forge, model(graph.giving(oldest))), XS), [A, B, *XS[:3]])


def test_a_variable_that_is_written_first_needs_no_initial_value(forge):
    graph, x = main()
    converted = read(forge, model(graph.set("scratch", x).giving(graph.add(graph.get("scratch"), B))))
    assert not converted.state
    np.testing.assert_array_equal(run_steps(converted, XS), XS + B)


def test_a_quantised_ring_buffer_starts_from_what_its_initializer_computes(forge):
    def codes(size):
        return Tensor("int8", (size,)).quantized(0.5, -7)

    init, inputs = Program(), values((4, 1), "int8")
    init.set("ring", init.op("QUANTIZE", [1.0, -2.0], out=codes(2)))
    graph, x = main(fed(inputs[0]).quantized(0.5, -7))
    window = graph.op("CONCATENATION", graph.get("ring", codes(2)), x, out=codes(3))
    graph.set("ring", graph.op("SLICE", window, [1], [2], out=codes(2)))
    stream = np.int8([-5, -11, *inputs.ravel()])
    got = run_steps(read(forge, model(graph.giving(window), init=init)), inputs)
    np.testing.assert_array_equal(got, np.lib.stride_tricks.sliding_window_view(stream, 3), strict=True)


def branching(flag=None):
    """One side adds to `a`, and the other reads `b`."""
    then, otherwise, (graph, x) = Program(fed(A)), Program(fed(A)), main()
    then.set("a", then.add(then.get("a"), then.inputs[0])).giving(then.add(then.inputs[0], A))
    flag = flag or graph.op("LESS", graph.op("GATHER", x, [0]), 0.0, out=Tensor("bool", (1,)))
    y = graph.op("IF", flag, x, out=row(), then_subgraph_index=2, else_subgraph_index=3)
    return model(graph.giving(graph.add(y, graph.get("a"))), then, otherwise.giving(otherwise.get("b")))


def test_a_branch_writes_only_when_it_is_taken(forge):
    taken = XS[:, :1] < 0
    assert 0 < taken.sum() < len(XS)
    want = np.where(taken, XS + A, B) + A + np.cumsum(XS * taken, 0)
    np.testing.assert_allclose(run_steps(read(forge, branching()), XS), want, 1e-5)


def test_a_write_in_a_branch_that_is_never_taken_leaves_a_constant(forge):
    converted = read(forge, branching(constant([False])))
    assert not converted.state
    np.testing.assert_allclose(run_steps(converted, XS[:1]), [A + B])


def looping(condition_writes=False):
    """Three passes add the input to `a`, whose handle is one of the loop's variables."""
    condition, body = (Program(fed(0), Tensor("resource", is_input=True), fed(A)) for _ in range(2))
    if condition_writes:
        condition.set("a", B)
    condition.giving(condition.op("LESS", condition.inputs[0], 3, out=Tensor("bool")))
    (count, handle, step), (graph, x) = body.inputs, main()
    body.set(handle, body.add(body.get(handle), step))
    body.giving(body.op("ADD", count, 1, out=Tensor("int32")), handle, step)
    results = [Tensor("int32"), Tensor("resource"), row()]
    graph.op("WHILE", 0, graph.handle("a"), x, out=results, cond_subgraph_index=2, body_subgraph_index=3)
    return model(graph.giving(graph.get(results[1])), condition, body)


def test_a_loop_carries_its_writes(forge):
    np.testing.assert_allclose(run_steps(read(forge, looping()), XS), A + 3 * np.cumsum(XS, 0), 1e-5, 1e-5)


def after(change):
    graph, x = main()
    y = graph.add(graph.get("a"), x)
    change(graph, x)
    return model(graph.giving(y))


def chosen_handle():
    sides, (graph, x) = [Program(), Program()], main()
    handle = graph.op("IF", fed([True]), out=Tensor("resource"), then_subgraph_index=2, else_subgraph_index=3)
    graph.set(handle, x).giving(graph.get("a"))
    return model(graph, *(side.giving(side.handle(name)) for side, name in zip(sides, "ab", strict=True)))


REFUSED = {
    "no constant initial value": after(lambda graph, x: graph.set("a", graph.get("unset"))),
    r"float32\[3\] into float32\[6\]": after(lambda graph, x: graph.set("a", graph.op("TILE", x, [2]))),
    "that Mystery may write": after(lambda graph, x: graph.effect("Mystery", graph.handle("a"), x)),
    "after a variable's first use": after(lambda graph, x: graph.effect("CALL_ONCE", init_subgraph_index=1)),
    "a loop's condition writes": looping(condition_writes=True),
    "handle is chosen at run time": chosen_handle(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusal(forge, reason):
    with pytest.raises(InputError, match=reason):
        forge.files(REFUSED[reason], to="onnx")


def layer(op_type, x, *operands, out, **options):
    graph = Graph()
    return files(
        graph.giving(graph.op(op_type, x, *operands, out=out, **{"fused_activation_function": "TANH"} | options))
    )


def rnn_layer(op_type, inputs):
    weights, hidden = lstm_weights(), [np.zeros((BATCH, UNITS))]
    for frame in FRAMES:
        hidden.append(np.tanh(frame @ weights["wi"].T + hidden[-1] @ weights["ri"].T + weights["bi"]))
    want, options = np.reshape(hidden[1:], (*inputs.shape[:-1], UNITS)), {"time_major": True} if inputs.ndim > 3 else {}
    operands = [weights["wi"], weights["ri"], weights["bi"], state()]
    return layer(op_type, fed(inputs[0]), *operands, out=Tensor(shape=want.shape[1:]), **options), inputs, want


def lstm_layer(op_type, inputs):
    """Runs that keep their state add up to one long sequence."""
    want = lstm(FRAMES.swapaxes(0, 1), lstm_weights()).swapaxes(0, 1).reshape(*inputs.shape[:-1], UNITS)
    operands, options = (
        [*lstm_operands(lstm_weights()), state(), state()],
        {"time_major": True} if inputs.ndim > 3 else {},
    )
    return layer(op_type, fed(inputs[0]), *operands, out=Tensor(shape=want.shape[1:]), **options), inputs, want


def bidirectional_layer():
    """The backward direction goes on from the first frame of the run before."""
    inputs, first, second = FRAMES.reshape(3, 2, BATCH, WIDTH), lstm_weights(1), lstm_weights(2)

    def continued(runs, weights):
        return lstm(runs.reshape(FRAMES.shape).swapaxes(0, 1), weights).swapaxes(0, 1).reshape(3, 2, BATCH, UNITS)

    want = np.concatenate([continued(inputs, first), continued(inputs[:, ::-1], second)[:, ::-1]], -1)
    operands = [*lstm_operands(first), *lstm_operands(second), *(state() for _ in range(4)), *[None] * 9]
    out = Tensor(shape=want.shape[1:])
    return layer("BIDIRECTIONAL_SEQUENCE_LSTM", fed(inputs[0]), *operands, out=out, merge_outputs=True), inputs, want


def svdf_layer(is_quantized=False):
    rank, memory, filters = 2, 3, 2 * UNITS
    inputs, features, times = (values(shape, "int8", len(shape)) for shape in (FRAMES.shape, (filters, WIDTH), (24,)))
    times, bias = times.reshape(filters, memory).astype("int16"), values(UNITS, "int32") * 100
    stored = [fed(inputs[0]), constant(features), constant(times), constant(bias)]
    scales = [1 / 16, 1 / 64, 1 / 32, 1 / 1024 / 32]
    history = np.pad(inputs / 16 @ features.T / 64, [(memory - 1, 0), (0, 0), (0, 0)])
    weighed = sum(history[at : at + len(inputs)] * times[:, at] / 32 for at in range(memory))
    want = np.maximum(weighed.reshape(-1, BATCH, UNITS, rank).sum(-1) + bias * scales[3], 0)
    kept, out = state(filters * memory), Tensor(shape=(BATCH, UNITS))
    if is_quantized:
        operands = [each.quantized(scale) for each, scale in zip(stored, scales, strict=True)]
        kept = Tensor("int16", kept.shape, fields=kept.fields).quantized(1 / 1024)
        out, want = Tensor("int8", out.shape).quantized(1 / 16, -128), np.minimum(np.rint(want * 16) - 128, 127)
    else:
        inputs = (inputs / 16).astype("float32")
        weights = zip(stored[1:], scales[1:], strict=True)
        operands = [fed(inputs[0]), *((each.value * scale).astype("float32") for each, scale in weights)]
    return layer("SVDF", *operands, kept, out=out, rank=rank, fused_activation_function="RELU"), inputs, want


LAYERS = {
    "lstm": lstm_layer("LSTM", FRAMES),
    "lstm sequence": lstm_layer("UNIDIRECTIONAL_SEQUENCE_LSTM", FRAMES.reshape(3, 2, BATCH, WIDTH)),
    "bidirectional": bidirectional_layer(),
    "rnn": rnn_layer("RNN", FRAMES),
    "rnn sequence": rnn_layer("UNIDIRECTIONAL_SEQUENCE_RNN", FRAMES.reshape(3, 2, BATCH, WIDTH)),
    "svdf": svdf_layer(),
    "int8 svdf": svdf_layer(is_quantized=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_variable_tensors_are_kept_only_on_request(forge, name):
    sent, inputs, want = LAYERS[name]
    np.testing.assert_allclose(run_steps(read(forge, sent, state="variables"), inputs), want, 1e-5, 1e-5)
    np.testing.assert_allclose(run_steps(read(forge, sent), inputs[[0, 0]]), want[[0, 0]], 1e-5, 1e-5)


def test_openvino_keeps_an_int16_variable_tensor(forge):
    sent, inputs, want = LAYERS["int8 svdf"]
    path = forge.files(sent, to="openvino", state="variables").folder / "model.xml"
    request = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    np.testing.assert_array_equal([request.infer([x])[0] for x in inputs], want)
