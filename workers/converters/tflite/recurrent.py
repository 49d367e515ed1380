"""Recurrent layers over a whole sequence.

They are unrolled, since ONNX's LSTM cannot clip the cell, as every layer converted from Keras does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opforge.errors import InputError
from ops.library.onnx import unsupported
from workers.converters.tflite import maps
from workers.converters.tflite.activations import activate
from workers.converters.tflite.quantization import Quantization, dequantize, quantize
from workers.graph.builder import GraphBuilder, Value

MAX_STEPS = 4096
LAYER_NORM_EPSILON = 1e-8
# An LSTM's operands after its input: weights, then its two states, then the factors of layer normalisation.
WEIGHT_COUNT = 17
LSTM_STATES = slice(WEIGHT_COUNT + 1, WEIGHT_COUNT + 3)
GATES = ("input", "forget", "cell", "output")

Operands = tuple[Value | None, ...]


@dataclass(frozen=True)
class IntegerStates:
    """Of an int8 LSTM. Its hidden state and its output are the same integers, each read with a scale of its own."""

    hidden: Quantization
    cell: Quantization
    output: Quantization


@maps("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    g: GraphBuilder,
    x: Value,
    weights: Value,
    recurrent_weights: Value,
    bias: Value,
    hidden: Value,
    *,
    time_major: bool,
    fused_activation_function: str,
) -> Value:
    recurrence = g.Transpose(recurrent_weights)

    def step(projected: Value) -> Value:
        nonlocal hidden
        hidden = activate(g, projected + g.MatMul(hidden, recurrence), fused_activation_function)
        return hidden

    return _unroll(g, g.MatMul(x, g.Transpose(weights)) + bias, step, time_major)


@maps("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    g: GraphBuilder,
    x: Value,
    *operands: Value | None,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool,
    integers: IntegerStates | None = None,
) -> Value:
    if diagonal_recurrent_tensors:
        raise unsupported('"diagonal_recurrent_tensors"')
    layer = _Lstm(g, operands, _Cell(fused_activation_function, cell_clip, proj_clip, integers))
    return _unroll(g, layer.projected(x), layer.step, time_major)


@maps("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(
    g: GraphBuilder,
    x: Value,
    *operands: Value | None,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    merge_outputs: bool,
) -> list[Value]:
    states, (backward_x, *auxiliary_weights) = operands[2 * WEIGHT_COUNT :][:4], operands[2 * WEIGHT_COUNT + 4 :]
    if any(map(_present, auxiliary_weights)):
        raise unsupported("an auxiliary input with weights of its own")
    cell = _Cell(fused_activation_function, cell_clip, proj_clip)
    forward = _Lstm(g, operands[:WEIGHT_COUNT] + states[:2], cell)
    backward = _Lstm(g, operands[WEIGHT_COUNT : 2 * WEIGHT_COUNT] + states[2:], cell)
    outputs = [
        _unroll(g, forward.projected(x), forward.step, time_major),
        _unroll(g, backward.projected(_present(backward_x) or x), backward.step, time_major, reverse=True),
    ]
    return [g.Concat(*outputs, axis=2)] if merge_outputs else outputs


def _present(operand: Value | None) -> Value | None:
    """Some writers give an empty tensor for an absent one."""
    return None if operand is None or operand.shape == (0,) else operand


def _unroll(
    g: GraphBuilder, x: Value, step: Callable[[Value], Value], time_major: bool, reverse: bool = False
) -> Value:
    axis, direction = 0 if time_major else 1, -1 if reverse else 1
    if x.dim(axis) > MAX_STEPS:
        raise InputError("too_large", f"its sequence has over {MAX_STEPS} steps; give the model a shorter input")
    outputs = [g.Unsqueeze(step(g.Gather(x, time, axis=axis)), [axis]) for time in range(x.dim(axis))[::direction]]
    return g.Concat(*outputs[::direction], axis=axis)


@dataclass(frozen=True)
class _Cell:
    activation: str
    cell_clip: float
    projection_clip: float
    integers: IntegerStates | None = None


class _Lstm:
    """One direction, with its state. Without weights of its own, the input gate is one less the forget gate."""

    def __init__(self, g: GraphBuilder, operands: Operands, options: _Cell) -> None:
        given: list[Any] = [_present(each) for each in operands]
        self.g, self.options = g, options
        self.weights, recurrent, self.biases = (_by_gate(given[start : start + 4]) for start in (0, 4, 11))
        self.peepholes = _by_gate([given[8], given[9], None, given[10]])
        self.projection, self.projection_bias = given[15] and g.Transpose(given[15]), given[16]
        self.norms = _by_gate(given[WEIGHT_COUNT + 2 :])
        self.recurrence = g.Transpose(g.Concat(*recurrent.values(), axis=0))
        self.hidden = g.Reshape(given[WEIGHT_COUNT], [-1, recurrent["cell"].dim(1)])
        self.cell = g.Reshape(given[WEIGHT_COUNT + 1], [-1, recurrent["cell"].dim(0)])

    def projected(self, x: Value) -> Value:
        """The input's part of every gate, for all steps at once."""
        g = self.g
        product = g.MatMul(x, g.Transpose(g.Concat(*self.weights.values(), axis=0)))
        return product if self.norms else product + g.Concat(*(self.biases[gate] for gate in self.weights), axis=0)

    def step(self, projected: Value) -> Value:
        g, activation, count = self.g, self.options.activation, len(self.weights)
        parts = g.ops("Split", count, projected + g.MatMul(self.hidden, self.recurrence), axis=1, num_outputs=count)
        sums = dict(zip(self.weights, parts, strict=True))
        forget = g.Sigmoid(self._gate("forget", sums))
        admit = g.Sigmoid(self._gate("input", sums)) if "input" in sums else 1 - forget
        update = admit * activate(g, self._gate("cell", sums), activation)
        self.cell = self._clipped(forget * self.cell + update, self.options.cell_clip)
        if integers := self.options.integers:
            self.cell = self._clipped(self.cell, integers.cell.scale.item() * 2**15)
        self.hidden = g.Sigmoid(self._gate("output", sums)) * activate(g, self.cell, activation)
        if self.projection:
            output = g.Gemm(self.hidden, self.projection, self.projection_bias)
            self.hidden = self._clipped(output, self.options.projection_clip)
        if not integers:
            return self.hidden
        stored = quantize(g, self.hidden, quantization=integers.hidden if self.projection else integers.output)
        self.hidden = dequantize(g, stored, quantization=integers.hidden)
        return dequantize(g, stored, quantization=integers.output)

    def _gate(self, gate: str, sums: dict[str, Value]) -> Value:
        total = sums[gate] + self.peepholes[gate] * self.cell if gate in self.peepholes else sums[gate]
        if not self.norms:
            return total
        return self.g.LayerNormalization(total, self.norms[gate], self.biases[gate], epsilon=LAYER_NORM_EPSILON)

    def _clipped(self, x: Value, limit: float) -> Value:
        return self.g.Clip(x, -limit, limit) if limit > 0 else x


def _by_gate(operands: list[Value | None]) -> dict[str, Value]:
    return {gate: operand for gate, operand in zip(GATES, operands, strict=False) if operand}
