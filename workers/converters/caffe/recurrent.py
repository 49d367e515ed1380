"""LSTM and RNN, as a `Loop`: their second bottom may restart a sequence at any step, which ONNX's layers cannot do."""

import math
from typing import Any

import numpy as np
from pydantic import PositiveInt

from workers.converters.caffe.bottoms import misshapen, same_shape, sizes_of
from workers.converters.caffe.caffemodel import Blobs
from workers.converters.caffe.parameters import Fields, layer, malformed
from workers.graph.builder import GraphBuilder, Value
from workers.graph.loops import loop, step_count
from workers.graph.lstm import by_gate, lstm_step


class Recurrence(Fields):
    num_output: PositiveInt
    expose_hidden: bool = False


def _prepared(
    g: GraphBuilder, bottoms: list[Value], blobs: Blobs, shapes: list[list[int]], state_count: int, fields: Recurrence
) -> tuple[Value, Value, list[Value], list[Value]]:
    """The inputs' share of the gates, 0 or 1 for whether each sequence goes on, the states, and the other blobs.

    The bottoms are the sequence, its flags, perhaps an input that is the same at each step, and exposed states.
    """
    (x, flags, *rest), expose_hidden = bottoms, fields.expose_hidden
    static_count = len(rest) - state_count * expose_hidden
    if static_count not in (0, 1):
        raise malformed(f'{len(bottoms)} bottoms do not go with "expose_hidden: {str(expose_hidden).lower()}"')
    if x.rank < 2 or not same_shape(x.dims[:2], flags.dims):
        raise misshapen(f"its bottoms {list(x.dims)} and {list(flags.dims)} are not [T, N, ...] and [T, N]")
    statics, exposed = rest[:static_count], rest[static_count:]
    gates, hidden = shapes[0]
    static_shapes = [[gates, math.prod(sizes_of(static, 1))] for static in statics]
    from_input, bias, *weights = blobs.shaped([gates, math.prod(sizes_of(x, 2))], [gates], *static_shapes, *shapes)

    shares = g.MatMul(g.Reshape(x, [0, 0, from_input.shape[1]]), from_input.T) + bias
    for static in statics:
        shares = shares + g.Gemm(g.Flatten(static), weights.pop(0), transB=1)
    zeros = g.Expand(np.float32(0), g.Concat(g.Shape(x, start=1, end=2), [hidden], axis=0))
    states = [g.Squeeze(state, [0]) for state in exposed] or [zeros] * state_count
    return shares, g.Unsqueeze(flags, [2]), states, [g.constant(each) for each in weights]


@layer("LSTM", ignores=["debug_info"])
def lstm(g: GraphBuilder, x: Value, flags: Value, *rest: Value, blobs: Blobs, **fields: Any) -> list[Value]:
    parameters = Recurrence(**fields)
    shapes = [[4 * parameters.num_output, parameters.num_output]]
    shares, flags, states, (from_hidden,) = _prepared(g, [x, flags, *rest], blobs, shapes, 2, parameters)

    def one_pass(at: Value, hidden: Value, cell: Value) -> list[Value]:
        goes_on = g.Gather(flags, at)
        sums = g.Gather(shares, at) + g.Gemm(hidden * goes_on, from_hidden, transB=1)
        step = lstm_step(g, by_gate(g, sums, "ifoc"), cell * goes_on)
        return [step.hidden, step.cell, step.hidden]

    *lasts, outputs = loop(g, step_count(g, x), states, one_pass)
    return [outputs, *(g.Unsqueeze(last, [0]) for last in lasts)]


@layer("RNN", ignores=["debug_info"])
def rnn(g: GraphBuilder, x: Value, flags: Value, *rest: Value, blobs: Blobs, **fields: Any) -> list[Value]:
    parameters = Recurrence(**fields)
    shapes = [[parameters.num_output] * 2] * 2 + [[parameters.num_output]]
    shares, flags, states, weights = _prepared(g, [x, flags, *rest], blobs, shapes, 1, parameters)
    from_hidden, to_output, output_bias = weights

    def one_pass(at: Value, hidden: Value) -> list[Value]:
        return [g.Tanh(g.Gather(shares, at) + g.Gemm(hidden * g.Gather(flags, at), from_hidden, transB=1))] * 2

    last, every = loop(g, step_count(g, x), states, one_pass)
    return [g.Tanh(g.MatMul(every, g.Transpose(to_output)) + output_bias), g.Unsqueeze(last, [0])]
