"""LSTM, GRU and plain RNN layers, which are all the one op `rnn`."""

from dataclasses import dataclass, field
from typing import Any

from workers.converters.paddle.operands import chosen, sliced
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value


@dataclass(frozen=True)
class Cell:
    op_type: str
    # Where Paddle has each of ONNX's gates.
    gates: list[int]
    activation: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)


CELLS = {
    "LSTM": Cell("LSTM", [0, 3, 1, 2]),
    "GRU": Cell("GRU", [1, 0, 2], attrs={"linear_before_reset": 1}),
    "RNN_TANH": Cell("RNN", [0], "Tanh"),
    "RNN_RELU": Cell("RNN", [0], "Relu"),
}


def _stacked(g: GraphBuilder, directions: list[Value], cell: Cell, hidden_size: int) -> Value:
    rows = [gate * hidden_size + row for gate in cell.gates for row in range(hidden_size)]
    return g.Concat(*(g.Unsqueeze(g.Gather(each, rows), [0]) for each in directions), axis=0)


@maps(
    "rnn",
    inputs="Input PreState* WeightList* SequenceLength",
    outputs="Out DropoutState State",
    ignores=("dropout_prob", "seed", "input_size"),
)
def rnn(
    g: GraphBuilder,
    x: Value,
    pre_state: list[Value],
    weight_list: list[Value],
    sequence_length: Value | None = None,
    *,
    mode: str,
    hidden_size: int = 100,
    num_layers: int = 1,
    is_bidirec: bool = False,
) -> list[Value | None]:
    """The list has a pair of matrices for each layer and direction, and then their pairs of biases."""
    cell, ways = chosen(CELLS, "mode", mode), 1 + is_bidirec
    matrices, biases = weight_list[: 2 * ways * num_layers], weight_list[2 * ways * num_layers :]
    lengths = g.cast(sequence_length, "int32") if sequence_length else None
    attrs = cell.attrs | {"hidden_size": hidden_size, "direction": "bidirectional" if is_bidirec else "forward"}
    attrs["activations"] = [cell.activation] * ways if cell.activation else None
    finals = []
    for first in range(0, ways * num_layers, ways):
        pairs = [slice(2 * first + side, 2 * (first + ways), 2) for side in (0, 1)]
        weights = [_stacked(g, matrices[each], cell, hidden_size) for each in pairs]
        bias = g.Concat(*(_stacked(g, biases[each], cell, hidden_size) for each in pairs), axis=1) if biases else None
        states = [sliced(g, each, 0, first, first + ways) for each in pre_state]
        x, *last = g.ops(cell.op_type, 1 + len(states), x, *weights, bias, lengths, *states, **attrs)
        x = g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, ways * hidden_size])
        if lengths:  # ONNX Runtime zeroes the state of an empty sequence.
            last = [g.Where(g.Unsqueeze(g.Greater(lengths, 0), [1]), *pair) for pair in zip(last, states, strict=True)]
        finals.append(last)
    return [x, None, *(g.Concat(*layers, axis=0) for layers in zip(*finals, strict=True))]
