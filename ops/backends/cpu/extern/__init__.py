"""The CPU's code for each of `ops.library.extern`. It is given the result's array, the operands' and the settings."""

from collections.abc import Callable

from opforge.graph import Tensor
from ops.backends.cpu.code import Code
from ops.backends.cpu.extern.arrays import Array
from ops.backends.cpu.extern.indexing import append, scatter, true_positions
from ops.backends.cpu.extern.sorting import first_in_order
from ops.backends.cpu.extern.suppression import suppress, suppress_pixels
from ops.ir.stages import Stage

EXTERN_KERNELS: dict[str, Callable[..., None]] = {
    "append": append,
    "first_in_order": first_in_order,
    "scatter": scatter,
    "suppress": suppress,
    "suppress_pixels": suppress_pixels,
    "true_positions": true_positions,
}


def emit_extern_kernel(code: Code, stage: Stage) -> None:
    assert stage.extern is not None
    # An empty stage is never computed, and so has no buffer yet.
    buffers = (each.buffer or Tensor(each.node, each.shape, each.dtype) for each in (stage, *stage.operands))
    EXTERN_KERNELS[stage.extern.name](code, *(Array.of(code, buffer) for buffer in buffers), **stage.extern.settings)
