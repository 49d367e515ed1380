"""The fused recurrent cells of TensorFlow 1. Other recurrent layers are loops of plain ops."""

from functools import partial

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.detection import padded
from workers.converters.tensorflow.operands import malformed, scalar
from workers.graph.builder import GraphBuilder, Value
from workers.graph.loops import loop, step_count
from workers.graph.lstm import LstmStep, by_gate, lstm_step


def _step(
    g: GraphBuilder, sums: dict[str, Value], cell: Value, peepholes: list[Value], forget_bias: float, clip: float
) -> LstmStep:
    """Its fields are in the order of the op's outputs."""
    sums = sums | {"f": sums["f"] + forget_bias} if forget_bias else sums
    return lstm_step(g, sums, cell, peepholes=dict(zip("ifo", peepholes, strict=False)), cell_clip=clip)


@maps("LSTMBlockCell")
def lstm_cell(
    g: GraphBuilder,
    x: Value,
    cell: Value,
    hidden: Value,
    *weights: Value,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[Value]:
    matrix, *peepholes, bias = weights
    sums = by_gate(g, g.MatMul(g.Concat(x, hidden, axis=1), matrix) + bias, "icfo")
    return list(_step(g, sums, cell, peepholes if use_peephole else [], forget_bias, cell_clip))


def block_lstm(
    gate_order: str,
    g: GraphBuilder,
    length: Value,
    x: Value,
    cell: Value,
    hidden: Value,
    *weights: Value,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool = False,
) -> list[Value]:
    """The steps past `length` give zeros."""
    matrix, *peepholes, bias = weights
    total, count = step_count(g, x), scalar(g, g.cast(length, "int64"))
    if count.value is not None and total.value is not None and not 0 <= count.value <= total.value:
        raise malformed(f"it takes {count.value} steps of a sequence of {total.value}")
    of_input, of_hidden = g.ops("Split", 2, matrix, [x.dim(2), matrix.dim(0) - x.dim(2)], axis=0)
    projected = g.MatMul(x, of_input) + bias

    def one_pass(at: Value, cell: Value, hidden: Value) -> list[Value]:
        sums = by_gate(g, g.Gather(projected, at) + g.MatMul(hidden, of_hidden), gate_order)
        step = _step(g, sums, cell, peepholes if use_peephole else [], forget_bias, cell_clip)
        return [step.cell, step.hidden, *step]

    sequences = loop(g, count if count.value else total, [cell, hidden], one_pass)[2:]
    if g.Equal(count, total).value:
        return sequences
    if count.value:
        return [padded(g, each, 0, total) for each in sequences]
    is_live = g.Unsqueeze(g.Less(g.Range(0, total, 1), count), [1, 2])
    return [g.Where(is_live, each, 0) for each in sequences]


maps("BlockLSTM")(partial(block_lstm, "icfo", forget_bias=1.0, cell_clip=3.0))
maps("BlockLSTMV2")(partial(block_lstm, "ifco", forget_bias=0.0, cell_clip=0.0))


@maps("GRUBlockCell")
def gru_cell(
    g: GraphBuilder, x: Value, hidden: Value, gate_matrix: Value, matrix: Value, gate_bias: Value, bias: Value
) -> list[Value]:
    reset, update = by_gate(g, g.Sigmoid(g.MatMul(g.Concat(x, hidden, axis=1), gate_matrix) + gate_bias), "ru").values()
    candidate = g.Tanh(g.MatMul(g.Concat(x, hidden * reset, axis=1), matrix) + bias)
    return [reset, update, candidate, update * (hidden - candidate) + candidate]
