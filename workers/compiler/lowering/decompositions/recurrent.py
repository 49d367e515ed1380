"""LSTM, GRU and RNN: one product projects the whole input, and the steps are unrolled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError
from opforge.graph import Tensor
from workers.compiler.lowering.decompositions.blocks import cast, expect_shape, like, reshape, split, stack, unstack
from workers.compiler.lowering.decompositions.cells import CELLS, Transition, direction_count, directions
from workers.compiler.lowering.decompositions.limits import check_passes
from workers.compiler.lowering.nodes import Lowering
from workers.registry import registry


@registry.maps("onnx", *CELLS)
def layer(
    g: Lowering,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    node: onnx.NodeProto,
    **attrs: Any,
) -> list[Tensor]:
    """Every hidden state, then the last of each state."""
    cell, count = CELLS[node.op_type], direction_count(direction)
    # A state that was rounded to float16 at every step would drift.
    dtype, working = x.dtype, "float32" if x.dtype == "float16" else x.dtype
    x, weights = (
        _batch_swapped(g, cast(g, x, working), layout),
        [t and cast(g, t, working) for t in (w, r, b, p)],
    )
    initials = [t and _batch_swapped(g, cast(g, t, working), layout) for t in (initial_h, initial_c)]
    (steps, batch, features), hidden = x.shape, hidden_size or r.shape[-1]
    rows = cell.gates * hidden
    shapes = [(rows, features), (rows, hidden), (2 * rows,), (3 * hidden,), (batch, hidden), (batch, hidden)]
    for role, tensor, shape in zip([*"WRBP", "initial_h", "initial_c"], weights + initials, shapes, strict=True):
        expect_shape(tensor, role, count, *shape)
    expect_shape(lengths, "sequence_lens", batch)
    if not steps:
        raise InputError("bad_shape", "its input has no steps; give it one or more")
    check_passes(steps)

    zeros = g.constant(np.zeros((count, batch, hidden), working))
    starts = [unstack(g, initial or zeros) for initial in initials[: cell.states]]
    x, live, results = reshape(g, x, steps * batch, features), _live_steps(g, lengths, steps), []
    for each, *states in zip(directions(g, cell, weights, direction=direction, **attrs), *starts, strict=True):
        projected = split(g, g.op("Gemm", x, each.w, each.bias, transB=1), [batch] * steps)
        results.append(_unrolled(g, each.step, projected, states, live, each.backwards))

    every, *lasts = zip(*results, strict=True)
    y = stack(g, every, 1)
    outputs = [g.op("Transpose", y, perm=[2, 0, 1, 3]) if layout else y]
    outputs += [stack(g, last, 1 if layout else 0) for last in lasts]
    return [cast(g, each, dtype) for each in outputs]


def _batch_swapped(g: Lowering, x: Tensor, layout: int) -> Tensor:
    return g.op("Transpose", x, perm=[1, 0, 2]) if layout else x


def _live_steps(g: Lowering, lengths: Tensor | None, steps: int) -> Tensor | None:
    """Whether each step lies within each sequence, as [steps, batch, 1]. None if all do."""
    if lengths is None or (lengths.value is not None and (lengths.value >= steps).all()):
        return None
    numbers = np.arange(steps, dtype=lengths.dtype).reshape(steps, 1, 1)
    return g.op("Less", numbers, g.op("Unsqueeze", lengths, [1]))


def _unrolled(
    g: Lowering,
    step: Transition,
    projected: Sequence[Tensor],
    states: list[Tensor],
    live: Tensor | None,
    backwards: bool,
) -> list[Tensor]:
    """Past a sequence's end its states stand still, so a backward pass starts at that end."""
    steps, shape = len(projected), states[0].shape
    masks, hidden = unstack(g, live) if live else [], {}
    for t in reversed(range(steps)) if backwards else range(steps):
        following = step(projected[t], *states)
        states = (
            [g.op("Where", masks[t], *pair) for pair in zip(following, states, strict=True)] if masks else following
        )
        hidden[t] = states[0]
    every = reshape(g, g.op("Concat", *(hidden[t] for t in range(steps)), axis=0), steps, *shape)
    if live is None:
        return [every, *states]
    # As in ONNX Runtime, an empty sequence gives zeros and not its initial states.
    zero = like(every, 0)
    return [g.op("Where", live, every, zero), *(g.op("Where", masks[0], each, zero) for each in states)]
