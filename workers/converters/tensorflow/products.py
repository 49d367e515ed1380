"""Matrix products."""

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import moved
from workers.graph.builder import GraphBuilder, Value


@maps("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", ignores=["Ta", "Tb", "grad_x", "grad_y"])
def batch_matmul(
    g: GraphBuilder, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False, Tout: str | None = None
) -> Value:
    x, y = g.cast(x, Tout or x.dtype), g.cast(y, Tout or y.dtype)
    left, right = moved(g, x, -1, -2) if adj_x else x, moved(g, y, -1, -2) if adj_y else y
    product = g.MatMul(left, right)
    # A constant is transposed here and now, and anything else by the kernel.
    if (adj_x or adj_y) and x.value is None and y.value is None:
        g.same_as(product, "batch_matmul", x, y, adj_x=adj_x, adj_y=adj_y)
    return product


@maps("MatMul", ignores=["grad_a", "grad_b"])
def matmul(g: GraphBuilder, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return batch_matmul(g, a, b, adj_x=transpose_a, adj_y=transpose_b)


@maps("Einsum")
def einsum(g: GraphBuilder, *operands: Value, equation: str) -> Value:
    """To ONNX, every ellipsis must stand for as many axes."""
    terms = equation.partition("->")[0].split(",")
    spans = [x.rank - len(term) + 3 if "..." in term else None for term, x in zip(terms, operands, strict=True)]
    widest = max(span or 0 for span in spans)
    inputs = list(operands)
    for at, (term, span) in enumerate(zip(terms, spans, strict=True)):
        if span is not None and span != widest:
            inputs[at] = g.Unsqueeze(inputs[at], [term.index(".") + each for each in range(widest - span)])
    return g.Einsum(*inputs, equation=equation)
