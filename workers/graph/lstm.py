"""The one LSTM cell. Each framework's layer differs from ONNX's `LSTM` in something, such as a clipped cell state."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from workers.graph.op_builder import OpBuilder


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
    g: OpBuilder[Any],
    sums: Mapping[str, Any],
    cell: Any,
    *,
    peepholes: Mapping[str, Any] = {},
    cell_clip: float = 0,
    activate: Callable[[str, Any], Any] | None = None,
) -> LstmStep:
    """A gate that `sums` lacks, "i" or "f", is one less the other.

    The gates are "i", "f" and "o", and the candidate is "c". `activate` takes one of those, or "h" for the new cell.
    """

    def activated(name: str, x: Any) -> Any:
        return activate(name, x) if activate else g.Tanh(x) if name in "ch" else g.Sigmoid(x)

    def gate(name: str) -> Any:
        return activated(name, g.Add(sums[name], g.Mul(peepholes[name], cell)) if name in peepholes else sums[name])

    admit, keep = (gate(name) if name in sums else None for name in "if")
    admit, keep = admit or g.Sub(1, keep), keep or g.Sub(1, admit)
    cell = g.Add(g.Mul(keep, cell), g.Mul(admit, candidate := gate("c")))
    if cell_clip > 0:
        cell = g.Clip(cell, -cell_clip, cell_clip)
    emit, squashed = gate("o"), activated("h", cell)
    return LstmStep(admit, cell, keep, emit, candidate, squashed, g.Mul(emit, squashed))


def by_gate(g: OpBuilder[Any], sums: Any, order: str) -> dict[str, Any]:
    """The equal parts of the last axis, by the letters of their gates."""
    return dict(zip(order, g.ops("Split", len(order), sums, axis=-1, num_outputs=len(order)), strict=True))
