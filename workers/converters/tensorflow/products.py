"""Matrix products."""

from workers.converters.emitter import Emitter, Value
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import moved


@maps("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", ignores=["Ta", "Tb", "grad_x", "grad_y"])
def batch_matmul(
    g: Emitter, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False, Tout: str | None = None
) -> Value:
    x, y = g.cast(x, Tout or x.dtype), g.cast(y, Tout or y.dtype)
    left, right = moved(g, x, -1, -2) if adj_x else x, moved(g, y, -1, -2) if adj_y else y
    product = g.MatMul(left, right)
    # A constant is transposed here and now, and anything else by the kernel.
    if (adj_x or adj_y) and x.value is None and y.value is None:
        g.same_as(product, "batch_matmul", x, y, adj_x=adj_x, adj_y=adj_y)
    return product


@maps("MatMul", ignores=["grad_a", "grad_b"])
def matmul(g: Emitter, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return batch_matmul(g, a, b, adj_x=transpose_a, adj_y=transpose_b)


@maps("Einsum")
def einsum(g: Emitter, *operands: Value, equation: str) -> Value:
    return g.Einsum(*operands, equation=equation)
