"""Recurrent layers and their cells."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.activations import IN_TRAINING
from workers.converters.pytorch.mappings.joining import joined
from workers.converters.pytorch.mappings.linear import linear
from workers.converters.pytorch.mappings.shapes import flatten
from workers.converters.pytorch.operands import sliced, swapped
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value


@dataclass(frozen=True)
class Cell:
    op_type: str
    # PyTorch's gates, in ONNX's order.
    gates: Sequence[int]
    activation: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)


CELLS = {
    "lstm": Cell("LSTM", (0, 3, 1, 2)),
    "gru": Cell("GRU", (1, 0, 2), attrs={"linear_before_reset": 1}),
    "rnn_tanh": Cell("RNN", (0,), "Tanh"),
    "rnn_relu": Cell("RNN", (0,), "Relu"),
}


def _layer(
    cell: Cell, g: GraphBuilder, x: Value, states: Sequence[Value], directions: Sequence[Sequence[Value]]
) -> list[Value]:
    """On [steps, batch, features]. A direction has two weights, and two biases or none."""

    def stacked(position: int) -> Value:
        rows = []
        for weight in (each[position] for each in directions):
            gates = [sliced(g, weight, 0, at * size, (at + 1) * size) for at in cell.gates]
            rows.append(g.Unsqueeze(joined(g, gates, 0), [0]))
        return joined(g, rows, 0)

    size, count = states[0].dim(-1), len(directions)
    bias = joined(g, [stacked(2), stacked(3)], 1) if len(directions[0]) > 2 else None
    attrs = {"hidden_size": size, "direction": "bidirectional" if count == 2 else "forward", **cell.attrs}
    attrs["activations"] = [cell.activation] * count if cell.activation else None
    y, *lasts = g.ops(cell.op_type, 1 + len(states), x, stacked(0), stacked(1), bias, None, *states, **attrs)
    return [flatten(g, swapped(g, y, 1, 2), 2), *lasts]


def _projected_layer(
    g: GraphBuilder, x: Value, states: Sequence[Value], directions: Sequence[Sequence[Value]]
) -> list[Value]:
    """ONNX's LSTM has no projection, so the steps are written out."""
    results = []
    for direction, (*weights, projection) in enumerate(directions):
        (hidden, memory), outputs = (g.Gather(each, direction) for each in states), {}
        for step in range(x.dim(0))[:: -1 if direction else 1]:
            hidden, memory = lstm_cell(g, g.Gather(x, step), [hidden, memory], *weights)
            outputs[step] = g.Unsqueeze(hidden := linear(g, hidden, projection), [0])
        y = joined(g, [outputs[step] for step in sorted(outputs)], 0)
        results.append([y, g.Unsqueeze(hidden, [0]), g.Unsqueeze(memory, [0])])
    return [joined(g, parts, axis) for parts, axis in zip(zip(*results, strict=True), (2, 0, 0), strict=True)]


def layers(
    cell: Cell,
    g: GraphBuilder,
    x: Value,
    hx: Any,
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if train and dropout and num_layers > 1:
        raise unsupported(f"dropout {IN_TRAINING}")
    count, states = 1 + bidirectional, hx if isinstance(hx, list) else [hx]
    each = len(params) // (num_layers * count)
    directions = [params[at : at + each] for at in range(0, len(params), each)]
    layer = _projected_layer if each > 2 + 2 * has_biases else partial(_layer, cell)
    x, lasts = swapped(g, x, 0, 1) if batch_first else x, []
    for first in range(0, len(directions), count):
        x, *last = layer(
            g, x, [sliced(g, state, 0, first, first + count) for state in states], directions[first : first + count]
        )
        lasts.append(last)
    return [swapped(g, x, 0, 1) if batch_first else x, *(joined(g, parts, 0) for parts in zip(*lasts, strict=True))]


def _simple_cell(
    activation: str,
    g: GraphBuilder,
    x: Value,
    hx: Value,
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> Value:
    return g.op(activation, linear(g, x, w_ih, b_ih) + linear(g, hx, w_hh, b_hh))


for name, cell in CELLS.items():
    maps(f"{name}.input", widens=True)(partial(layers, cell))
    if cell.activation:
        maps(f"{name}_cell", widens=True)(partial(_simple_cell, cell.activation))


@maps("lstm_cell", widens=True)
def lstm_cell(
    g: GraphBuilder,
    x: Value,
    hx: Sequence[Value],
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> list[Value]:
    gates = linear(g, x, w_ih, b_ih) + linear(g, hx[0], w_hh, b_hh)
    admit, keep, candidate, emit = g.ops("Split", 4, gates, axis=-1, num_outputs=4)
    memory = g.Sigmoid(keep) * hx[1] + g.Sigmoid(admit) * g.Tanh(candidate)
    return [g.Sigmoid(emit) * g.Tanh(memory), memory]


@maps("gru_cell", widens=True)
def gru_cell(
    g: GraphBuilder, x: Value, hx: Value, w_ih: Value, w_hh: Value, b_ih: Value | None = None, b_hh: Value | None = None
) -> Value:
    new, old = (
        g.ops("Split", 3, linear(g, *each), axis=-1, num_outputs=3) for each in ((x, w_ih, b_ih), (hx, w_hh, b_hh))
    )
    candidate = g.Tanh(new[2] + g.Sigmoid(new[0] + old[0]) * old[2])
    return candidate + g.Sigmoid(new[1] + old[1]) * (hx - candidate)
