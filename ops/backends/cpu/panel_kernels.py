"""The CPU's kernel for products with weights in panels."""

from tvm import te

from opforge.graph import Call
from opforge.plugin import Target
from ops.backends.cpu.gemm.panel_products import panel_product
from ops.backends.cpu.schedules.loops import Schedule
from ops.library.computes import (
    Indices,
    PrimExpr,
    compute,
    constant,
    number,
    primitive,
    reduce_axes,
    shape_of,
    value_of,
)
from ops.library.panel_weights import PANEL_COLUMNS, PANEL_MATMUL, as_float
from ops.registry import registry


def _matmul(
    x: te.Tensor,
    weights: te.Tensor,
    scales: te.Tensor | None,
    zero_points: te.Tensor | None,
    *,
    bits: int,
    block_size: int,
    zero_point: int,
    rounds: bool,
) -> te.Tensor:
    """Its term only names the operands and the layout. The schedule finds a weight's place by itself."""
    (*rows, depth), tables = shape_of(x), [each for each in (weights, scales, zero_points) if each is not None]
    (k,), flat = reduce_axes([depth]), [constant(value_of(each, "weights").reshape(-1)) for each in tables]
    layout = [number(each, "int32") for each in (bits, block_size, zero_point, rounds)]

    def element(i: Indices) -> PrimExpr:
        operands = (x(*i[:-1], k), *layout, *(as_float(each(i[-1])) for each in flat))
        return te.sum(primitive("panel_term", *operands, dtype="float32"), axis=k)

    return compute((*rows, shape_of(weights)[0] * PANEL_COLUMNS), element)


SCHEDULE = Schedule(panel_product, is_tiled=False, flops=lambda nest: 2 * nest.points * nest.depth)


@registry.kernel("panel_matmul", device="cpu", ops=[PANEL_MATMUL.name], compute=_matmul, schedule=SCHEDULE)
def panel_matmul(call: Call, target: Target) -> int:
    """Weights that are unpacked in registers, against floats or blocks of int8."""
    return 40
