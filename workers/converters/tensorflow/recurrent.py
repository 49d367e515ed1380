"""The fused recurrent cells of TensorFlow 1. Other recurrent layers are loops of plain ops."""

from functools import partial

from workers.converters.common.control import require_few_passes
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import ints, malformed
from workers.converters.tensorflow.shapes import pack, zeros_like
from workers.graph.builder import GraphBuilder, Value


def _lstm_step(
    g: GraphBuilder,
    gates: dict[str, Value],
    cell: Value,
    peepholes: list[Value] | None,
    forget_bias: float,
    clip: float,
) -> list[Value]:
    """The gates come before their activations. The results are in the order of the op's outputs."""

    def gate(name: str, state: Value) -> Value:
        logits = gates[name] + forget_bias if name == "f" and forget_bias else gates[name]
        return g.Sigmoid(logits + state * peepholes["ifo".index(name)] if peepholes else logits)

    admit, keep, candidate = gate("i", cell), gate("f", cell), g.Tanh(gates["c"])
    cell = candidate * admit + cell * keep
    if clip > 0:
        cell = g.Clip(cell, -clip, clip)
    emit, squashed = gate("o", cell), g.Tanh(cell)
    return [admit, cell, keep, emit, candidate, squashed, squashed * emit]


def _gates(g: GraphBuilder, logits: Value, order: str) -> dict[str, Value]:
    return dict(zip(order, g.ops("Split", len(order), logits, axis=1, num_outputs=len(order)), strict=True))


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
    gates = _gates(g, g.MatMul(g.Concat(x, hidden, axis=1), matrix) + bias, "icfo")
    return _lstm_step(g, gates, cell, peepholes if use_peephole else None, forget_bias, cell_clip)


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
    total, (count,) = x.dim(0), ints(length, "seq_len_max")
    if not 0 <= count <= total:
        raise malformed(f"it takes {count} steps of a sequence of {total}")
    require_few_passes(g, total)
    of_input, of_hidden = g.ops("Split", 2, matrix, [x.dim(2), matrix.dim(0) - x.dim(2)], axis=0)
    projected, steps = g.MatMul(x, of_input) + bias, []
    for step in range(count):
        gates = _gates(g, g.Gather(projected, step) + g.MatMul(hidden, of_hidden), gate_order)
        steps.append(_lstm_step(g, gates, cell, peepholes if use_peephole else None, forget_bias, cell_clip))
        cell, hidden = steps[-1][1], steps[-1][-1]
    steps += [[zeros_like(g, hidden)] * 7] * (total - count)
    return [pack(g, *sequence) for sequence in zip(*steps, strict=True)]


maps("BlockLSTM")(partial(block_lstm, "icfo", forget_bias=1.0, cell_clip=3.0))
maps("BlockLSTMV2")(partial(block_lstm, "ifco", forget_bias=0.0, cell_clip=0.0))


@maps("GRUBlockCell")
def gru_cell(
    g: GraphBuilder, x: Value, hidden: Value, gate_matrix: Value, matrix: Value, gate_bias: Value, bias: Value
) -> list[Value]:
    reset, update = _gates(g, g.Sigmoid(g.MatMul(g.Concat(x, hidden, axis=1), gate_matrix) + gate_bias), "ru").values()
    candidate = g.Tanh(g.MatMul(g.Concat(x, hidden * reset, axis=1), matrix) + bias)
    return [reset, update, candidate, update * (hidden - candidate) + candidate]
