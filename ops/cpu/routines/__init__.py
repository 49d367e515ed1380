"""The CPU's code for each of `ops.routines`. It is given the result's array, the operands' and the settings."""

from collections.abc import Callable

from opforge.graph import Tensor
from ops.cpu.code import Code
from ops.cpu.routines.arrays import Array
from ops.cpu.routines.indexing import scatter, true_positions
from ops.cpu.routines.sorting import first_in_order
from ops.cpu.routines.suppression import suppress, suppress_pixels
from ops.cpu.stages import Stage

ROUTINES: dict[str, Callable[..., None]] = {
    "first_in_order": first_in_order,
    "scatter": scatter,
    "suppress": suppress,
    "suppress_pixels": suppress_pixels,
    "true_positions": true_positions,
}


def emit_routine(code: Code, stage: Stage) -> None:
    assert stage.routine is not None
    # An empty stage is never computed, and so has no buffer yet.
    buffers = (each.buffer or Tensor(each.node, each.shape, each.dtype) for each in (stage, *stage.operands))
    ROUTINES[stage.routine.name](code, *(Array.of(code, buffer) for buffer in buffers), **stage.routine.settings)
