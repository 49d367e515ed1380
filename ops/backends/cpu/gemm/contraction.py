"""The schedule of a sum of products."""

from ops.backends.cpu.code import Code
from ops.backends.cpu.gemm.amx import AmxDriver, steps_a_load
from ops.backends.cpu.gemm.driver import Driver
from ops.backends.cpu.gemm.operands import Operands
from ops.backends.cpu.gemm.products import as_product
from ops.backends.cpu.schedules.reduction import reduction
from ops.ir.dimensions import is_static
from ops.ir.nests import Nest


def contraction(codes: list[Code], nest: Nest, vectors: int | None = None) -> None:
    product = as_product(nest)
    if product is None or not is_static(*(loop.extent for loop in product.depth[1:])):
        reduction(codes, nest)
        return
    operands = Operands(codes[-1], product)
    (AmxDriver if steps_a_load(operands) else Driver)(nest, operands, vectors).emit()
