"""One step of an LSTM, a GRU or an RNN, for whatever runs the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opforge.errors import InputError
from opforge.graph import Tensor
from workers.compiler.lowering.decompositions.activations import Activation, named_activations
from workers.compiler.lowering.decompositions.blocks import like, plus, size, split, unstack
from workers.compiler.lowering.nodes import Lowering
from workers.graph.lstm import by_gate, lstm_step

# Whether each of a node's directions runs backwards.
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# From a step's share of the projected input, and the states, to the next states. The first is the hidden one.
Transition = Callable[..., list[Tensor]]


class Direction(NamedTuple):
    """`w` and `bias` project the whole input at once."""

    backwards: bool
    w: Tensor
    bias: Tensor | None
    step: Transition


@dataclass
class Gates:
    """What one direction's step is made of."""

    g: Lowering
    r: Tensor
    input_bias: Tensor | None
    state_bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    @property
    def hidden(self) -> int:
        return size(self.r, 1)

    @property
    def bias(self) -> Tensor | None:
        return self.input_bias and plus(self.g, self.input_bias, self.state_bias)

    def gate(self, activation: int, x: Tensor) -> Tensor:
        if self.clip is not None:
            x = self.g.op("Clip", x, like(x, -self.clip), like(x, self.clip))
        return self.activations[activation](x)


def _rnn(d: Gates) -> tuple[Tensor | None, Transition]:
    return d.bias, lambda projected, h: [d.gate(0, d.g.op("Gemm", h, d.r, projected, transB=1))]


def _gru(d: Gates, linear_before_reset: int = 0) -> tuple[Tensor | None, Transition]:
    g, op, sizes = d.g, d.g.op, [2 * d.hidden, d.hidden]
    r_gates, r_candidate = split(g, d.r, sizes)

    def step(projected: Tensor, h: Tensor) -> list[Tensor]:
        x_gates, x_candidate = split(g, projected, sizes, 1)
        if linear_before_reset:
            h_gates, h_candidate = split(g, op("Gemm", h, d.r, d.state_bias, transB=1), sizes, 1)
            update, reset = split(g, d.gate(0, op("Add", x_gates, h_gates)), [d.hidden] * 2, 1)
            candidate = op("Add", x_candidate, op("Mul", reset, h_candidate))
        else:
            update, reset = split(g, d.gate(0, op("Gemm", h, r_gates, x_gates, transB=1)), [d.hidden] * 2, 1)
            candidate = op("Gemm", op("Mul", reset, h), r_candidate, x_candidate, transB=1)
        new = op("Mul", op("Sub", like(h, 1), update), d.gate(1, candidate))
        return [op("Add", new, op("Mul", update, h))]

    return d.input_bias if linear_before_reset else d.bias, step


def _lstm(d: Gates, input_forget: int = 0) -> tuple[Tensor | None, Transition]:
    g, peepholes = d.g, by_gate(d.g, d.peepholes, "iof") if d.peepholes else {}

    def activate(name: str, x: Tensor) -> Tensor:
        # As in ONNX Runtime, `clip` leaves the cell's state alone.
        return d.activations[2](x) if name == "h" else d.gate(int(name == "c"), x)

    def step(projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = by_gate(g, g.op("Gemm", h, d.r, projected, transB=1), "iofc")
        if input_forget:
            del sums["f"]
        following = lstm_step(g, sums, c, peepholes=peepholes, activate=activate)
        return [following.hidden, following.cell]

    return d.bias, step


@dataclass(frozen=True)
class Cell:
    """`prepare` takes the attributes that only this cell has, and gives the projection's bias and the step."""

    gates: int
    states: int
    default_activations: tuple[str, ...]
    prepare: Callable[..., tuple[Tensor | None, Transition]]


CELLS = {
    "RNN": Cell(1, 1, ("Tanh",), _rnn),
    "GRU": Cell(3, 1, ("Sigmoid", "Tanh"), _gru),
    "LSTM": Cell(4, 2, ("Sigmoid", "Tanh", "Tanh"), _lstm),
}


def direction_count(direction: str) -> int:
    if direction not in DIRECTIONS:
        raise InputError("bad_attr", f'there is no direction "{direction}"; use one of {", ".join(DIRECTIONS)}')
    return len(DIRECTIONS[direction])


def directions(
    g: Lowering,
    cell: Cell,
    weights: Sequence[Tensor | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    **own: Any,
) -> list[Direction]:
    """The weights are W, R, B and P."""
    count, each_takes = direction_count(direction), len(cell.default_activations)
    # The default of an RNN's attribute names two, whatever the direction.
    names = activations[:count] if each_takes == 1 and len(activations) == 2 else activations
    functions = named_activations(g, names or cell.default_activations * count, activation_alpha, activation_beta)
    if len(functions) != count * each_takes:
        raise InputError("bad_attr", f'"activations" has {len(functions)} names, and should have {count * each_takes}')
    shares, found = [unstack(g, each) if each else [None] * count for each in weights], []
    for number, (backwards, w, r, b, p) in enumerate(zip(DIRECTIONS[direction], *shares, strict=True)):
        input_bias, state_bias = split(g, b, [size(r, 0)] * 2) if b else [None, None]
        gates = Gates(g, r, input_bias, state_bias, p, functions[number * each_takes :], clip)
        found.append(Direction(backwards, w, *cell.prepare(gates, **own)))
    return found
