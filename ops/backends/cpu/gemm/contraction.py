"""The schedule of a sum of products."""

from ops.backends.cpu.code import Code
from ops.backends.cpu.gemm.amx import MIN_ROWS, SIDE, AmxDriver, steps_a_load
from ops.backends.cpu.gemm.driver import Driver
from ops.backends.cpu.gemm.merged_rows import with_merged_rows
from ops.backends.cpu.gemm.operands import Operands
from ops.backends.cpu.gemm.products import as_product
from ops.backends.cpu.gemm.saturation import GuardedDriver, can_be_guarded
from ops.backends.cpu.gemm.split_bfloat16 import SplitDriver
from ops.backends.cpu.schedules.reduction import reduction
from ops.ir.dimensions import is_static
from ops.ir.nests import Nest


def contraction(codes: list[Code], nest: Nest, vectors: int | None = None) -> None:
    product = as_product(nest)
    if product is None or not is_static(*(loop.extent for loop in product.depth[1:])):
        reduction(codes, nest)
        return
    operands = Operands(codes[-1], product)
    driver = AmxDriver if steps_a_load(operands) else GuardedDriver if can_be_guarded(operands) else Driver
    driver(nest, operands, vectors).emit()


def split_contraction(codes: list[Code], nest: Nest) -> None:
    """float32 as bfloat16 pieces on AMX. Fusion and tiling may leave a nest that does not suit it."""
    if is_static(nest.points, nest.depth) and (product := as_product(merged := with_merged_rows(nest))):
        operands = Operands(codes[-1], product)
        if operands.kr == 1 and int(product.row.extent) >= MIN_ROWS and int(product.column.extent) >= SIDE:
            SplitDriver(merged, operands, None).emit()
            return
    contraction(codes, nest)
