"""Recurrent layers in the forms that the runtimes get right."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from workers.compiler.lowering.decompositions.cells import CELLS
from workers.compiler.lowering.decompositions.recurrent import over_steps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.loops import loop
from workers.graph.model import attributes
from workers.graph.rewriting import Rewriter

OPENVINO_ACTIVATIONS = {b"relu", b"sigmoid", b"tanh"}
# Positions among a layer's inputs.
LENGTHS, PEEPHOLES = 4, 7


def is_recurrent(node: onnx.NodeProto) -> bool:
    return not node.domain and node.op_type in CELLS


def has_batch_first(node: onnx.NodeProto) -> bool:
    """ONNX Runtime has no such layout."""
    return is_recurrent(node) and bool(attributes(node).get("layout"))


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
    x, lengths = _ranked(x, 3), lengths and _ranked(lengths, 1)
    initials, names = [each and _ranked(each, 3) for each in (initial_h, initial_c)], [n.decode() for n in activations]
    return over_steps(g, loop, CELLS[op_type], x, (w, r, b, p), lengths, initials, activations=names, **attrs)


def _ranked(x: Value, rank: int) -> Value:
    return replace(x, shape=x.shape or (None,) * rank)
