"""The CPU's kernels for the operations of custom ops."""

from opforge.graph import Call
from opforge.plugin import Declined, Target
from ops.backends.cpu.gemm.contraction import contraction
from ops.backends.cpu.kernels import PANEL_WIDTHS
from ops.backends.cpu.schedules.dots import dots
from ops.backends.cpu.schedules.loops import Schedule
from ops.registry import registry


@registry.kernel(
    "packed_matmul_by_index",
    device="cpu",
    ops=["compute.contraction"],
    schedule=Schedule(contraction),
    variants={name: Schedule(emit) for name, emit in PANEL_WIDTHS.items()},
)
def packed_matmul_by_index(call: Call, target: Target) -> int:
    """As `packed_matmul`, for any sum of products."""
    return 20


@registry.kernel("row_tiles", device="cpu", ops=["compute.pairs"], schedule=Schedule(dots))
def row_tiles(call: Call, target: Target) -> int | Declined:
    """A few rows of one operand against a few of the other, so that each load serves several sums."""
    if int(call.attrs["operation"].reduced[0].extent) < target.vector_bytes // 4:
        return Declined("a row does not fill a vector")
    return 20
