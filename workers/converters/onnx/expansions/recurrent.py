"""LSTM, GRU and RNN: one product projects the whole input, and the steps are unrolled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from workers.converters.onnx.expansions.activations import Activation, named_activations
from workers.converters.onnx.expansions.blocks import cast, expect_shape, like, plus, reshape, split, stack, unstack
from workers.converters.onnx.expansions.limits import check_passes
from workers.converters.onnx.walk import Walk
from workers.converters.registry import registry

# Whether each of a node's directions runs backwards.
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# From a step's share of the projected input, and the states, to the next states. The first is the hidden one.
Step = Callable[..., list[Tensor]]


@dataclass
class Direction:
    """The weights and activations of one direction."""

    walk: Walk
    r: Tensor
    input_bias: Tensor | None
    state_bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    @property
    def hidden(self) -> int:
        return self.r.shape[1]

    @property
    def bias(self) -> Tensor | None:
        return self.input_bias and plus(self.walk, self.input_bias, self.state_bias)

    def gate(self, activation: int, x: Tensor) -> Tensor:
        if self.clip is not None:
            x = self.walk.op("Clip", x, like(x, -self.clip), like(x, self.clip))
        return self.activations[activation](x)


@dataclass(frozen=True)
class Cell:
    """`prepare` gives the bias that the input's projection takes, and the step."""

    gates: int
    default_activations: tuple[str, ...]
    prepare: Callable[[Direction], tuple[Tensor | None, Step]]


@registry.maps("onnx", "RNN")
def rnn(
    walk: Walk,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attrs: Any,
) -> list[Tensor]:
    def prepare(d: Direction) -> tuple[Tensor | None, Step]:
        return d.bias, lambda projected, h: [d.gate(0, walk.op("Gemm", h, d.r, projected, transB=1))]

    # The attribute's own default names two, whatever the direction.
    if attrs.get("direction") != "bidirectional" and len(attrs.get("activations", ())) == 2:
        attrs["activations"] = attrs["activations"][:1]
    return _layer(walk, Cell(1, ("Tanh",), prepare), x, (w, r, b, None), sequence_lens, [initial_h], **attrs)


@registry.maps("onnx", "GRU")
def gru(
    walk: Walk,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    op = walk.op

    def prepare(d: Direction) -> tuple[Tensor | None, Step]:
        sizes = [2 * d.hidden, d.hidden]
        r_gates, r_candidate = split(walk, d.r, sizes)

        def step(projected: Tensor, h: Tensor) -> list[Tensor]:
            x_gates, x_candidate = split(walk, projected, sizes, 1)
            if linear_before_reset:
                h_gates, h_candidate = split(walk, op("Gemm", h, d.r, d.state_bias, transB=1), sizes, 1)
                update, reset = split(walk, d.gate(0, op("Add", x_gates, h_gates)), [d.hidden] * 2, 1)
                candidate = op("Add", x_candidate, op("Mul", reset, h_candidate))
            else:
                update, reset = split(walk, d.gate(0, op("Gemm", h, r_gates, x_gates, transB=1)), [d.hidden] * 2, 1)
                candidate = op("Gemm", op("Mul", reset, h), r_candidate, x_candidate, transB=1)
            new = op("Mul", op("Sub", like(h, 1), update), d.gate(1, candidate))
            return [op("Add", new, op("Mul", update, h))]

        return d.input_bias if linear_before_reset else d.bias, step

    cell = Cell(3, ("Sigmoid", "Tanh"), prepare)
    return _layer(walk, cell, x, (w, r, b, None), sequence_lens, [initial_h], **attrs)


@registry.maps("onnx", "LSTM")
def lstm(
    walk: Walk,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    op = walk.op

    def prepare(d: Direction) -> tuple[Tensor | None, Step]:
        p_in, p_out, p_forget = split(walk, d.peepholes, [d.hidden] * 3) if d.peepholes else [None] * 3

        def gate(total: Tensor, peephole: Tensor | None, c: Tensor) -> Tensor:
            return d.gate(0, plus(walk, total, peephole and op("Mul", peephole, c)))

        def step(projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            i, o, f, candidate = split(walk, op("Gemm", h, d.r, projected, transB=1), [d.hidden] * 4, 1)
            admitted = gate(i, p_in, c)
            kept = op("Sub", like(c, 1), admitted) if input_forget else gate(f, p_forget, c)
            c = op("Add", op("Mul", kept, c), op("Mul", admitted, d.gate(1, candidate)))
            # As in ONNX Runtime, `clip` leaves the cell's state alone.
            return [op("Mul", gate(o, p_out, c), d.activations[2](c)), c]

        return d.bias, step

    cell = Cell(4, ("Sigmoid", "Tanh", "Tanh"), prepare)
    return _layer(walk, cell, x, (w, r, b, p), sequence_lens, [initial_h, initial_c], **attrs)


def _layer(
    walk: Walk,
    cell: Cell,
    x: Tensor,
    weights: Sequence[Any],
    lengths: Tensor | None,
    initials: Sequence[Tensor | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    """Every hidden state, then the last of each state."""
    if direction not in DIRECTIONS:
        raise InputError("bad_attr", f'there is no direction "{direction}"; use one of {", ".join(DIRECTIONS)}')
    count, each_takes = len(DIRECTIONS[direction]), len(cell.default_activations)
    functions = named_activations(
        walk, activations or cell.default_activations * count, activation_alpha, activation_beta
    )
    if len(functions) != count * each_takes:
        raise InputError("bad_attr", f'"activations" has {len(functions)} names, and should have {count * each_takes}')

    # A state that was rounded to float16 at every step would drift.
    dtype, working = x.dtype, "float32" if x.dtype == "float16" else x.dtype
    x = _batch_swapped(walk, cast(walk, x, working), layout)
    initials = [each and _batch_swapped(walk, cast(walk, each, working), layout) for each in initials]
    (steps, batch, features), hidden = x.shape, hidden_size or weights[1].shape[-1]
    rows = cell.gates * hidden
    for role, tensor, shape in zip(
        "WRBP", weights, [(rows, features), (rows, hidden), (2 * rows,), (3 * hidden,)], strict=True
    ):
        expect_shape(tensor, role, count, *shape)
    for role, tensor in zip(("initial_h", "initial_c"), initials, strict=False):
        expect_shape(tensor, role, count, batch, hidden)
    expect_shape(lengths, "sequence_lens", batch)
    if not steps:
        raise InputError("bad_shape", "its input has no steps; give it one or more")
    check_passes(steps)

    zeros = walk.constant(np.zeros((count, batch, hidden), working))
    operands = [*weights, *(initial or zeros for initial in initials)]
    shares = [unstack(walk, cast(walk, each, working)) if each else [None] * count for each in operands]
    x, live, results = reshape(walk, x, steps * batch, features), _live_steps(walk, lengths, steps), []
    for number, (backwards, w, r, b, p, *states) in enumerate(zip(DIRECTIONS[direction], *shares, strict=True)):
        w_bias, r_bias = split(walk, b, [rows, rows]) if b else [None, None]
        bias, step = cell.prepare(Direction(walk, r, w_bias, r_bias, p, functions[number * each_takes :], clip))
        projected = split(walk, walk.op("Gemm", x, w, bias, transB=1), [batch] * steps)
        results.append(_unrolled(walk, step, projected, states, live, backwards))

    every, *lasts = zip(*results, strict=True)
    y = stack(walk, every, 1)
    outputs = [walk.op("Transpose", y, perm=[2, 0, 1, 3]) if layout else y]
    outputs += [stack(walk, last, 1 if layout else 0) for last in lasts]
    return [cast(walk, each, dtype) for each in outputs]


def _batch_swapped(walk: Walk, x: Tensor, layout: int) -> Tensor:
    return walk.op("Transpose", x, perm=[1, 0, 2]) if layout else x


def _live_steps(walk: Walk, lengths: Tensor | None, steps: int) -> Tensor | None:
    """Whether each step lies within each sequence, as [steps, batch, 1]. None if all do."""
    if lengths is None or (lengths.value is not None and (lengths.value >= steps).all()):
        return None
    numbers = np.arange(steps, dtype=lengths.dtype).reshape(steps, 1, 1)
    return walk.op("Less", numbers, walk.op("Unsqueeze", lengths, [1]))


def _unrolled(
    walk: Walk, step: Step, projected: Sequence[Tensor], states: list[Tensor], live: Tensor | None, backwards: bool
) -> list[Tensor]:
    """Past a sequence's end its states stand still, so a backward pass starts at that end."""
    steps, shape = len(projected), states[0].shape
    masks, hidden = unstack(walk, live) if live else [], {}
    for t in reversed(range(steps)) if backwards else range(steps):
        following = step(projected[t], *states)
        states = (
            [walk.op("Where", masks[t], *pair) for pair in zip(following, states, strict=True)] if masks else following
        )
        hidden[t] = states[0]
    every = reshape(walk, walk.op("Concat", *(hidden[t] for t in range(steps)), axis=0), steps, *shape)
    if live is None:
        return [every, *states]
    # As in ONNX Runtime, an empty sequence gives zeros and not its initial states.
    zero = like(every, 0)
    return [walk.op("Where", live, every, zero), *(walk.op("Where", masks[0], each, zero) for each in states)]
