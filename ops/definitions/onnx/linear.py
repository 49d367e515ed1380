"""ONNX's matrix products."""

from tvm import te

from ops import tensors
from ops.definitions.onnx import onnx_op
from ops.expr import Expr, dtype_of, elementwise, primitive, shape_of, widen


@onnx_op("MatMul")
def matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    left = tensors.reshape(a, (1, *shape_of(a))) if a.ndim == 1 else a
    right = tensors.reshape(b, (*shape_of(b), 1)) if b.ndim == 1 else b
    product = tensors.matmul(left, right)
    *batch, rows, columns = shape_of(product)
    return tensors.reshape(product, [*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)])


@onnx_op("Gemm")
def gemm(
    a: te.Tensor,
    b: te.Tensor,
    c: te.Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> te.Tensor:
    def scaled(value: Expr, factor: float) -> Expr:
        if factor == 1:
            return value
        return primitive(
            "multiply", widen(value) if dtype_of(a).startswith("float") else value.astype("float64"), factor
        )

    product = tensors.matmul(a, b, bool(transA), bool(transB))
    if c is None or beta == 0:
        return elementwise(lambda p: scaled(p, alpha).astype(dtype_of(a)), product)
    return elementwise(lambda p, q: (scaled(p, alpha) + scaled(q, beta)).astype(dtype_of(a)), product, c)
