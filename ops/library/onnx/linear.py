"""ONNX's matrix products and determinants."""

from tvm import te, tirx

from ops.library import tensors
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, elementwise, number, primitive, shape_of, widen
from ops.library.onnx import onnx_op, unsupported
from ops.library.onnx.reductions import arg_max

# Each row adds stages to the program.
MAX_DETERMINANT_ROWS = 16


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
    def scaled(value: PrimExpr, factor: float) -> PrimExpr:
        if factor == 1:
            return value
        return primitive("multiply", widen(value) if dtype_of(a).is_float else value.astype("float64"), factor)

    if a.ndim == 1:
        row = tensors.matmul(tensors.reshape(a, (1, *shape_of(a))), b, adj_y=bool(transB))
        product = tensors.reshape(row, shape_of(row)[1:])
    else:
        product = tensors.matmul(a, b, bool(transA), bool(transB))
    if c is None or beta == 0:
        return elementwise(lambda p: scaled(p, alpha).astype(dtype_of(a)), product)
    return elementwise(lambda p, q: (scaled(p, alpha) + scaled(q, beta)).astype(dtype_of(a)), product, c)


def _eliminate_first_column(x: te.Tensor) -> tuple[te.Tensor, te.Tensor]:
    """The pivot, negated if it took a swap of rows, and the smaller matrix that is left."""
    *batch, size, _ = shape_of(x)
    pivot_row = arg_max(compute((*batch, size), lambda i: primitive("abs", x(*i, 0))), axis=-1, keepdims=0)
    top = compute((*batch, size), lambda i: x(*i[:-1], pivot_row(*i[:-1]), i[-1]), stored=True)

    def remainder(i: Indices) -> PrimExpr:
        matrix, row, column = i[:-2], i[-2] + 1, i[-1] + 1
        source = tirx.Select(tirx.EQ(row, pivot_row(*matrix)), number(0, "int64"), row)
        pivot = top(*matrix, 0)
        ratio = tirx.Select(primitive("abs", pivot) > 0, x(*matrix, source, 0) / pivot, pivot)
        return x(*matrix, source, column) - ratio * top(*matrix, column)

    signed = compute(batch, lambda i: tirx.Select(pivot_row(*i) > 0, primitive("negative", top(*i, 0)), top(*i, 0)))
    return signed, compute((*batch, size - 1, size - 1), remainder)


@onnx_op("Det")
def determinant(x: te.Tensor) -> te.Tensor:
    *batch, size, _ = shape_of(x)
    if size > MAX_DETERMINANT_ROWS:
        raise unsupported(f"a matrix of more than {MAX_DETERMINANT_ROWS} rows")
    matrix = elementwise(widen, x)
    product = compute(batch, lambda _: number(1, dtype_of(matrix)))
    for _ in range(size):
        pivot, matrix = _eliminate_first_column(matrix)
        product = elementwise(tirx.Mul, product, pivot)
    return tensors.cast(product, dtype_of(x))
