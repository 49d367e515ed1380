"""Recurrent layers in the forms that the runtimes get right."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import onnx

from workers.compiler.lowering.decompositions.cells import CELLS, directions
from workers.compiler.lowering.nodes import Lowering
from workers.graph.builder import GraphBuilder, Value
from workers.graph.loops import loop, step_count
from workers.graph.model import attributes
from workers.graph.rewriting import Rewriter

OPENVINO_ACTIVATIONS = {b"relu", b"sigmoid", b"tanh"}
SWAPPED = [1, 0, 2]
# Positions among a layer's inputs.
LENGTHS, INITIAL_STATES, PEEPHOLES = 4, (5, 6), 7


def is_recurrent(node: onnx.NodeProto) -> bool:
    return not node.domain and node.op_type in CELLS


def has_batch_first(node: onnx.NodeProto) -> bool:
    """ONNX Runtime has no such layout."""
    return is_recurrent(node) and bool(attributes(node).get("layout"))


def steps_first(g: GraphBuilder, *operands: Value | None, op_type: str, layout: int, **attrs: Any) -> list[Value]:
    inputs = [g.Transpose(x, perm=SWAPPED) if x and at in (0, *INITIAL_STATES) else x for at, x in enumerate(operands)]
    every, *lasts = g.ops(op_type, 1 + CELLS[op_type].states, *inputs, **attrs)
    return [g.Transpose(every, perm=[2, 0, 1, 3]), *(g.Transpose(last, perm=SWAPPED) for last in lasts)]


def is_beyond_openvino(g: Rewriter, node: onnx.NodeProto) -> bool:
    """Whether OpenVINO would refuse a part of this layer, or silently drop it, as it does `sequence_lens`."""
    attrs, count = attributes(node), len(CELLS[node.op_type].default_activations)
    names = [name.lower() for name in attrs.get("activations", ())]
    if not OPENVINO_ACTIVATIONS.issuperset(names) or names[:count] != names[-count:]:
        return True
    operands = dict(enumerate(g.operands(node)))
    x, lengths = operands[0], operands.get(LENGTHS)
    is_ragged = lengths and not (x.shape and lengths.value is not None and (lengths.value == x.shape[0]).all())
    return bool(is_ragged or "clip" in attrs or attrs.get("input_forget") or operands.get(PEEPHOLES))


def as_loops(
    g: GraphBuilder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    op_type: str,
    activations: Sequence[bytes] = (),
    hidden_size: int | None = None,
    layout: int = 0,
    **attrs: Any,
) -> list[Value]:
    """A Loop for each direction, so that the steps and the batch may stay open. The steps come first."""
    cell, names = CELLS[op_type], [name.decode() for name in activations]
    x, lengths = _ranked(x, 3), lengths and _ranked(lengths, 1)
    initials = [each and _ranked(each, 3) for each in (initial_h, initial_c)[: cell.states]]
    zeros = g.Expand(g.constant(0, x.dtype), g.Concat(g.Shape(x, start=1, end=2), [r.dim(2)], axis=0))
    weights: Any = (w, r, b, p)
    results = []
    # A cell uses only `op` and `ops`, which an emitter has too.
    for number, each in enumerate(directions(cast(Lowering, g), cell, weights, activations=names, **attrs)):
        projected = g.MatMul(x, g.Transpose(each.w))
        projected = projected + each.bias if each.bias else projected
        states = [g.Gather(state, number) if state else zeros for state in initials]
        results.append(_direction(g, each.step, projected, states, lengths, each.backwards))
    axes = [1] + [0] * cell.states
    return [
        g.Concat(*(g.Unsqueeze(part, [axis]) for part in parts), axis=axis)
        for axis, *parts in zip(axes, *results, strict=True)
    ]


def _ranked(x: Value, rank: int) -> Value:
    return replace(x, shape=x.shape or (None,) * rank)


def _direction(
    g: GraphBuilder,
    step: Callable[..., Any],
    projected: Value,
    states: list[Value],
    lengths: Value | None,
    backwards: bool,
) -> list[Value]:
    """As in a native build, states stand still past a sequence's end, and an empty sequence gives zeros."""
    steps, zero = step_count(g, projected), g.constant(0, projected.dtype)
    ends = lengths and g.Unsqueeze(g.cast(lengths, "int64"), [1])

    def one_pass(at: Value, *states: Value) -> list[Value]:
        following = step(g.Gather(projected, at), *states)
        if ends is None:
            return [*following, following[0]]
        live = g.Less(at, ends)
        kept = [g.Where(live, *pair) for pair in zip(following, states, strict=True)]
        return [*kept, g.Where(live, following[0], zero)]

    *lasts, every = loop(g, steps, states, one_pass, backwards=backwards)
    return [every, *(g.Where(g.Greater(ends, 0), last, zero) if ends else last for last in lasts)]
