"""Recurrent layers. Each mapping gives the op's outputs, and then what it leaves in its variable tensors.

A sequence is a `Loop`, since ONNX's LSTM cannot clip the cell, as every layer converted from Keras does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.common.attributes import forwards_to
from workers.converters.tflite import maps
from workers.converters.tflite.activations import activate
from workers.converters.tflite.quantization import Quantization, dequantize, quantize
from workers.graph.builder import GraphBuilder, Value
from workers.graph.loops import loop, step_count
from workers.graph.lstm import by_gate, lstm_step

LAYER_NORM_EPSILON = 1e-8
# An LSTM's operands after its input: weights, then its two states, then the factors of layer normalisation.
WEIGHT_COUNT = 17
LSTM_STATES = slice(WEIGHT_COUNT + 1, WEIGHT_COUNT + 3)
SVDF_STATE = 4
GATES = "ifco"
RECURRENT = {"LSTM", "RNN", "SVDF"}
RECURRENT |= {"BIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"}

Operands = tuple[Value | None, ...]
Body = Callable[..., list[Value]]


@dataclass(frozen=True)
class IntegerStates:
    """Of an int8 LSTM. Its hidden state and its output are the same integers, each read with a scale of its own."""

    hidden: Quantization
    cell: Quantization
    output: Quantization


@maps("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(g: GraphBuilder, x: Value, *operands: Value, time_major: bool, fused_activation_function: str) -> list[Value]:
    weights, recurrent_weights, bias, hidden = operands
    recurrence = g.Transpose(recurrent_weights)

    def step(projected: Value, hidden: Value) -> list[Value]:
        return [activate(g, projected + g.MatMul(hidden, recurrence), fused_activation_function)] * 2

    return _over_steps(g, g.MatMul(x, g.Transpose(weights)) + bias, [hidden], step, time_major)


@maps("RNN")
def rnn_cell(g: GraphBuilder, x: Value, *operands: Value, fused_activation_function: str) -> list[Value]:
    weights, recurrent_weights, bias, hidden = operands
    total = g.MatMul(x, g.Transpose(weights)) + bias + g.MatMul(hidden, g.Transpose(recurrent_weights))
    return [activate(g, total, fused_activation_function)] * 2


@maps("SVDF")
def svdf(
    g: GraphBuilder,
    x: Value,
    *operands: Any,
    rank: int,
    fused_activation_function: str,
    integers: Quantization | None = None,
) -> list[Value]:
    """Each filter remembers its last few features and weighs them. A unit is the sum of `rank` filters."""
    feature_weights, time_weights, bias, state = operands
    filters, memory = time_weights.dim(0), time_weights.dim(1)
    features = g.MatMul(x, g.Transpose(feature_weights))
    if integers:
        features = dequantize(g, quantize(g, features, quantization=integers), quantization=integers)
    kept = g.Slice(g.Reshape(state, [-1, filters, memory]), [1], [memory], [2])
    history = g.Concat(kept, g.Unsqueeze(features, [2]), axis=2)
    # As a matrix, since OpenVINO adds the bias wrongly to the sums of a tensor of rank 3.
    sums = g.ReduceSum(g.Reshape(history * time_weights, [-1, rank * memory]), [1])
    total = g.Reshape(sums, [-1, filters // rank])
    total = total + bias if bias else total
    # LiteRT's integer kernel only saturates.
    y = total if integers else activate(g, total, fused_activation_function)
    return [y, g.Reshape(history, [-1, filters * memory])]


def _present(operand: Value | None) -> Value | None:
    """Some writers give an empty tensor for an absent one."""
    return None if operand is None or operand.shape == (0,) else operand


def _over_steps(
    g: GraphBuilder, x: Value, states: list[Value], step: Body, time_major: bool, backwards: bool = False
) -> list[Value]:
    """The outputs and the last states. `step` takes a step of `x` and the states, and gives them and its output."""
    axis = 0 if time_major else 1
    # The file has the states for a batch of its own, which "inputs" may have changed.
    batch = g.Shape(x, start=1 - axis, end=2 - axis)
    starts = [g.Expand(each, g.Concat(batch, [each.dim(1)], axis=0)) for each in states]
    count = step_count(g, x, axis)
    *lasts, y = loop(g, count, starts, lambda at, *now: step(g.Gather(x, at, axis=axis), *now), backwards=backwards)
    return [y if time_major else g.Transpose(y, perm=[1, 0, 2]), *lasts]


@dataclass(frozen=True, kw_only=True)
class _Lstm:
    """The options of every kind of LSTM."""

    fused_activation_function: str
    cell_clip: float
    proj_clip: float
    time_major: bool
    integers: IntegerStates | None = None

    def run(self, g: GraphBuilder, x: Value, operands: Operands, backwards: bool = False) -> list[Value]:
        """One direction. The input gate may have no weights."""
        given: list[Any] = [_present(each) for each in operands]
        weights, recurrent, biases = (_named(given[start : start + 4]) for start in (0, 4, 11))
        peepholes, norms = _named([given[8], given[9], None, given[10]]), _named(given[WEIGHT_COUNT + 2 :])
        projection, integers = given[15] and g.Transpose(given[15]), self.integers
        recurrence = g.Transpose(g.Concat(*recurrent.values(), axis=0))
        limits = (self.cell_clip, integers.cell.scale.item() * 2**15 if integers else 0)
        cell_clip = min((limit for limit in limits if limit > 0), default=0)

        def activated(name: str, total: Value) -> Value:
            if norms and name in GATES:
                total = g.LayerNormalization(total, norms[name], biases[name], epsilon=LAYER_NORM_EPSILON)
            return activate(g, total, self.fused_activation_function) if name in "ch" else g.Sigmoid(total)

        def step(projected: Value, hidden: Value, cell: Value) -> list[Value]:
            sums = by_gate(g, projected + g.MatMul(hidden, recurrence), "".join(weights))
            following = lstm_step(g, sums, cell, peepholes=peepholes, cell_clip=cell_clip, activate=activated)
            hidden = g.Gemm(following.hidden, projection, given[16]) if projection else following.hidden
            if projection and self.proj_clip > 0:
                hidden = g.Clip(hidden, -self.proj_clip, self.proj_clip)
            if not integers:
                return [hidden, following.cell, hidden]
            stored = quantize(g, hidden, quantization=integers.hidden if projection else integers.output)
            hidden, output = (dequantize(g, stored, quantization=each) for each in (integers.hidden, integers.output))
            return [hidden, following.cell, output]

        projected = g.MatMul(x, g.Transpose(g.Concat(*weights.values(), axis=0)))
        projected = projected if norms else projected + g.Concat(*(biases[gate] for gate in weights), axis=0)
        states = [g.Reshape(given[WEIGHT_COUNT + n], [-1, recurrent["c"].dim(1 - n)]) for n in (0, 1)]
        return _over_steps(g, projected, states, step, self.time_major, backwards)


@maps("UNIDIRECTIONAL_SEQUENCE_LSTM")
@forwards_to(_Lstm)
def lstm(
    g: GraphBuilder, x: Value, *operands: Value | None, diagonal_recurrent_tensors: bool, **attrs: Any
) -> list[Value]:
    if diagonal_recurrent_tensors:
        raise unsupported('"diagonal_recurrent_tensors"')
    return _Lstm(**attrs).run(g, x, operands)


@maps("LSTM")
@forwards_to(_Lstm)
def lstm_cell(g: GraphBuilder, x: Value, *operands: Value | None, kernel_type: str, **attrs: Any) -> list[Value]:
    if kernel_type != "FULL":
        raise unsupported(f"the kernel {kernel_type}")
    y, *states = _Lstm(time_major=True, **attrs).run(g, g.Unsqueeze(x, [0]), operands)
    return [g.Squeeze(y, [0]), *states]


@maps("BIDIRECTIONAL_SEQUENCE_LSTM")
@forwards_to(_Lstm)
def bidirectional_lstm(
    g: GraphBuilder, x: Value, *operands: Value | None, merge_outputs: bool, **attrs: Any
) -> list[Value]:
    states, (backward_x, *auxiliary_weights) = operands[2 * WEIGHT_COUNT :][:4], operands[2 * WEIGHT_COUNT + 4 :]
    if any(map(_present, auxiliary_weights)):
        raise unsupported("an auxiliary input with weights of its own")
    layer, later = _Lstm(**attrs), operands[WEIGHT_COUNT:]
    forward, *forward_states = layer.run(g, x, operands[:WEIGHT_COUNT] + states[:2])
    backward, *backward_states = layer.run(g, _present(backward_x) or x, later[:WEIGHT_COUNT] + states[2:], True)
    outputs = [g.Concat(forward, backward, axis=2)] if merge_outputs else [forward, backward]
    return [*outputs, *forward_states, *backward_states]


def _named(operands: list[Value | None]) -> dict[str, Value]:
    return {gate: operand for gate, operand in zip(GATES, operands, strict=False) if operand}
