"""LSTM, GRU and RNN: one product projects the whole input, and the steps are a loop, unless they are few."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import is_static, most
from workers.compiler.lowering import jumps
from workers.compiler.lowering.decompositions.blocks import (
    cast,
    extent,
    in_shape,
    like,
    places,
    plus,
    reshape,
    size,
    stack,
)
from workers.compiler.lowering.decompositions.cells import CELLS, Cell, Transition, direction_count, directions
from workers.compiler.lowering.nodes import Lowering
from workers.graph.loops import reversed_rows
from workers.graph.op_builder import OpBuilder
from workers.graph.unrolling import Uncounted, check_passes
from workers.registry import registry

SWAPPED = [1, 0, 2]
# Positions among a layer's inputs.
INITIAL_STATES = (5, 6)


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
    if layout:
        attrs |= {"direction": direction, "hidden_size": hidden_size}
        return steps_first(g, x, w, r, b, lengths, initial_h, initial_c, p, op_type=node.op_type, **attrs)
    cell, count = CELLS[node.op_type], direction_count(direction)
    # A state that was rounded to float16 at every step would drift.
    dtype, working = x.dtype, "float32" if x.dtype == "float16" else x.dtype
    x = cast(g, x, working)
    weights, initials = ([t and cast(g, t, working) for t in each] for each in ((w, r, b, p), (initial_h, initial_c)))
    (steps, batch, features), hidden = x.shape, hidden_size or r.shape[-1]
    rows = cell.gates * hidden
    shapes = [(rows, features), (rows, hidden), (2 * rows,), (3 * hidden,), (batch, hidden), (batch, hidden)]
    roles = zip([*"WRBP", "initial_h", "initial_c"], weights + initials, shapes, strict=True)
    operands = [in_shape(g, tensor, role, count, *shape) for role, tensor, shape in roles]
    weights, initials, lengths = operands[:4], operands[4:], in_shape(g, lengths, "sequence_lens", batch)
    if not steps:
        raise InputError("bad_shape", "its input has no steps; give it one or more")
    lengths = None if lengths and lengths.value is not None and (lengths.value >= most(steps)).all() else lengths
    loop = _looped if g.has_jumps and (not is_static(steps) or steps > jumps.FEW_PASSES) else _unrolled
    results = over_steps(g, loop, cell, x, weights, lengths, initials, direction=direction, **attrs)
    return [cast(g, each, dtype) for each in results]


def steps_first(g: OpBuilder[Any], *operands: Any, op_type: str, layout: int = 1, **attrs: Any) -> list[Any]:
    """A layer with the batch first, as the usual one between Transposes."""
    inputs = [g.Transpose(x, perm=SWAPPED) if x and at in (0, *INITIAL_STATES) else x for at, x in enumerate(operands)]
    every, *lasts = g.ops(op_type, 1 + CELLS[op_type].states, *inputs, **attrs)
    return [g.Transpose(every, perm=[2, 0, 1, 3]), *(g.Transpose(last, perm=SWAPPED) for last in lasts)]


def over_steps(
    g: Any,
    loop: Callable[..., list[Any]],
    cell: Cell,
    x: Any,
    weights: Sequence[Any],
    lengths: Any,
    initials: Sequence[Any],
    **attrs: Any,
) -> list[Any]:
    """The layer's outputs, for a native build or an export. `loop` runs the steps, as `workers.graph.loops.loop`."""
    zero = like(x, 0)
    zeros = g.Expand(zero, g.Concat(g.Shape(x, start=1, end=2), [size(weights[1], 2)], axis=0))
    # Whether each step lies within each sequence, as [steps, batch, 1].
    live = lengths and g.Less(g.Unsqueeze(places(g, x, 0), [1, 2]), g.Unsqueeze(cast(g, lengths, "int64"), [1]))

    def one_pass(step: Transition, projected: Any, at: Any, *states: Any) -> list[Any]:
        following = step(g.Gather(projected, at), *states)
        if live:  # Past a sequence's end its states stand still, so a backward pass starts at that end.
            following = [g.Where(g.Gather(live, at), *pair) for pair in zip(following, states, strict=True)]
        return [*following, following[0]]

    results = []
    for number, each in enumerate(directions(g, cell, weights, **attrs)):
        body = partial(one_pass, each.step, plus(g, g.MatMul(x, g.Transpose(each.w)), each.bias))
        states = [g.Gather(state, number) if state else zeros for state in initials[: cell.states]]
        *lasts, every = loop(g, extent(g, x, 0), states, body, backwards=each.backwards)
        if live:  # As in ONNX Runtime, an empty sequence gives zeros and not its initial states.
            every, lasts = g.Where(live, every, zero), [g.Where(g.Gather(live, 0), last, zero) for last in lasts]
        results.append([every, *lasts])
    return [stack(g, parts, int(at == 0)) for at, parts in enumerate(zip(*results, strict=True))]


def _looped(
    g: Lowering, passes: Tensor, states: list[Tensor], one_pass: Callable[..., list[Tensor]], backwards: bool
) -> list[Tensor]:
    def step(number: Tensor, *before: Tensor) -> list[Any]:
        return [None, *one_pass(g.Sub(g.Sub(passes, 1), number) if backwards else number, *before)]

    *lasts, rows = jumps.loop(g, passes, None, states, step)
    return [*lasts, reversed_rows(g, rows) if backwards else rows]


def _unrolled(
    g: Lowering, passes: Tensor, states: list[Tensor], one_pass: Callable[..., list[Tensor]], backwards: bool
) -> list[Tensor]:
    rows, order = [], -1 if backwards else 1
    if passes.value is None:
        raise Uncounted("the data decide how many steps it makes, and this build unrolls them", g.sources_of([passes]))
    check_passes(count := int(passes.value))
    for at in range(count)[::order]:
        *states, row = one_pass(np.int64(at), *states)
        rows.append(row)
    return [*states, reshape(g, g.Concat(*rows[::order], axis=0), len(rows), *rows[0].shape)]
