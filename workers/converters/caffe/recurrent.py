"""LSTM and RNN, unrolled: their second bottom may restart a sequence at any step, which ONNX's own ops cannot do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from ops.library.onnx import unsupported
from workers.converters.caffe.caffemodel import Blobs
from workers.converters.caffe.parameters import layer, malformed, misshapen, same_shape, sizes_of
from workers.graph.builder import GraphBuilder, Value

MAX_STEPS = 2048


@dataclass(frozen=True)
class Unrolled:
    """Each step has its inputs' share of the gates [N, gates], and 0 or 1 for whether the sequence goes on [N, 1]."""

    steps: list[tuple[Value, Value]]
    states: list[Value]
    # The blobs that follow those for the inputs.
    weights: list[Value]


def _unrolled(
    g: GraphBuilder,
    bottoms: Sequence[Value],
    blobs: Blobs,
    shapes: list[list[int]],
    state_count: int,
    expose_hidden: bool,
) -> Unrolled:
    """The bottoms are the sequence, its flags, perhaps an input that is the same at each step, and exposed states."""
    x, flags, *rest = bottoms
    static_count = len(rest) - state_count * expose_hidden
    if static_count not in (0, 1):
        raise malformed(f'{len(bottoms)} bottoms do not go with "expose_hidden: {str(expose_hidden).lower()}"')
    if x.rank < 2 or not same_shape(x.dims[:2], flags.dims):
        raise misshapen(f"its bottoms {list(x.dims)} and {list(flags.dims)} are not [T, N, ...] and [T, N]")
    if x.dim(0) > MAX_STEPS:
        raise unsupported(f"a sequence of over {MAX_STEPS} steps")
    statics, exposed = rest[:static_count], rest[static_count:]
    gates, hidden = shapes[0]
    static_shapes = [[gates, math.prod(sizes_of(static, 1))] for static in statics]
    from_input, bias, *weights = blobs.shaped([gates, math.prod(sizes_of(x, 2))], [gates], *static_shapes, *shapes)

    shares = g.Reshape(g.Gemm(g.Flatten(x, axis=2), from_input, bias, transB=1), [x.dim(0), -1, gates])
    for static in statics:
        shares = shares + g.Gemm(g.Flatten(static), weights.pop(0), transB=1)
    flags = g.Unsqueeze(flags, [2])
    steps = [(g.Gather(shares, step), g.Gather(flags, step)) for step in range(x.dim(0))]
    zeros = g.Expand(np.float32(0), g.Concat(g.Shape(x, start=1, end=2), [hidden], axis=0))
    states = [g.Squeeze(state, [0]) for state in exposed] or [zeros] * state_count
    return Unrolled(steps, states, [g.constant(each) for each in weights])


def _stacked(g: GraphBuilder, *steps: Value) -> Value:
    return g.Concat(*(g.Unsqueeze(step, [0]) for step in steps), axis=0)


@layer("LSTM", ignores=["debug_info"])
def lstm(
    g: GraphBuilder,
    x: Value,
    flags: Value,
    *rest: Value,
    blobs: Blobs,
    num_output: PositiveInt,
    expose_hidden: bool = False,
) -> list[Value]:
    unrolled = _unrolled(g, [x, flags, *rest], blobs, [[4 * num_output, num_output]], 2, expose_hidden)
    (hidden, cell), (from_hidden,) = unrolled.states, unrolled.weights
    outputs = []
    for share, goes_on in unrolled.steps:
        gates = share + g.Gemm(hidden * goes_on, from_hidden, transB=1)
        admit, keep, emit, candidate = g.ops("Split", 4, gates, [num_output] * 4, axis=1)
        cell = g.Sigmoid(keep) * goes_on * cell + g.Sigmoid(admit) * g.Tanh(candidate)
        hidden = g.Sigmoid(emit) * g.Tanh(cell)
        outputs.append(hidden)
    return [_stacked(g, *outputs), _stacked(g, hidden), _stacked(g, cell)]


@layer("RNN", ignores=["debug_info"])
def rnn(
    g: GraphBuilder,
    x: Value,
    flags: Value,
    *rest: Value,
    blobs: Blobs,
    num_output: PositiveInt,
    expose_hidden: bool = False,
) -> list[Value]:
    square = [num_output, num_output]
    unrolled = _unrolled(g, [x, flags, *rest], blobs, [square, square, [num_output]], 1, expose_hidden)
    (hidden,), (from_hidden, to_output, output_bias) = unrolled.states, unrolled.weights
    outputs = []
    for share, goes_on in unrolled.steps:
        hidden = g.Tanh(share + g.Gemm(hidden * goes_on, from_hidden, transB=1))
        outputs.append(g.Tanh(g.Gemm(hidden, to_output, output_bias, transB=1)))
    return [_stacked(g, *outputs), _stacked(g, hidden)]
