"""The one LSTM cell. Each framework's layer differs from ONNX's `LSTM` in something, such as a clipped cell state."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class LstmStep(NamedTuple):
    """The gates and the candidate are after their activations, and `squashed` is the cell after its own."""

    input_gate: Any
    cell: Any
    forget_gate: Any
    output_gate: Any
    candidate: Any
    squashed: Any
    hidden: Any


def lstm_step(
    g: Any,
    sums: Mapping[str, Any],
    cell: Any,
    *,
    peepholes: Mapping[str, Any] = {},
    cell_clip: float = 0,
    activate: Callable[[str, Any], Any] | None = None,
) -> LstmStep:
    """`g` is a graph builder or a lowering. A gate that `sums` lacks, "i" or "f", is one less the other.

    The gates are "i", "f" and "o", and the candidate is "c". `activate` takes one of those, or "h" for the new cell.
    """

    def activated(name: str, x: Any) -> Any:
        return activate(name, x) if activate else g.op("Tanh" if name in "ch" else "Sigmoid", x)

    def gate(name: str) -> Any:
        peephole = peepholes.get(name)
        return activated(name, g.op("Add", sums[name], g.op("Mul", peephole, cell)) if peephole else sums[name])

    one = np.ones((), cell.dtype)
    admit, keep = (gate(name) if name in sums else None for name in "if")
    admit, keep = admit or g.op("Sub", one, keep), keep or g.op("Sub", one, admit)
    cell = g.op("Add", g.op("Mul", keep, cell), g.op("Mul", admit, candidate := gate("c")))
    if cell_clip > 0:
        cell = g.op("Clip", cell, *np.array([-cell_clip, cell_clip], cell.dtype))
    emit, squashed = gate("o"), activated("h", cell)
    return LstmStep(admit, cell, keep, emit, candidate, squashed, g.op("Mul", emit, squashed))


def by_gate(g: Any, sums: Any, order: str) -> dict[str, Any]:
    """The equal parts of the last axis, by the letters of their gates."""
    return dict(zip(order, g.ops("Split", len(order), sums, axis=-1, num_outputs=len(order)), strict=True))
