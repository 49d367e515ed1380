"""Matrix products."""

from ops.library.onnx import unsupported
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value

TRANSPOSES = {old: f"transpose_{side}" for side in "xy" for old in (f"trans_{side}", f"transpose_{side.upper()}")}


def _transposed(g: GraphBuilder, x: Value, is_asked: bool) -> Value:
    return g.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]) if is_asked and x.rank > 1 else x


@maps("matmul bmm", "matmul matmul_v2 bmm", inputs="X Y", renames=TRANSPOSES)
def matmul(
    g: GraphBuilder,
    x: Value,
    y: Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1,
    head_number: int = 1,
) -> Value:
    if head_number != 1:
        raise unsupported("a head_number other than 1")
    product = g.MatMul(_transposed(g, x, transpose_x), _transposed(g, y, transpose_y))
    return product if alpha == 1 else product * alpha


@maps("matmul_with_flatten", "mul", inputs="X Y")
def flattened_matmul(g: GraphBuilder, x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Value:
    product = g.MatMul(g.Flatten(x, axis=x_num_col_dims), g.Flatten(y, axis=y_num_col_dims))
    return g.Reshape(product, g.Concat(g.Shape(x, end=x_num_col_dims), g.Shape(y, start=y_num_col_dims), axis=0))


@maps("linear_v2", "")
def linear(g: GraphBuilder, x: Value, weight: Value, bias: Value, *, transpose_weight: bool = False) -> Value:
    return matmul(g, x, weight, transpose_y=transpose_weight) + bias


@maps("addmm", inputs="Input X Y", renames={"Alpha": "alpha", "Beta": "beta"})
def add_product(g: GraphBuilder, addend: Value, x: Value, y: Value, *, alpha: float = 1, beta: float = 1) -> Value:
    return g.Gemm(x, y, addend, alpha=alpha, beta=beta)


@maps("bilinear", "bilinear_tensor_product", inputs="X Y Weight Bias")
def bilinear(g: GraphBuilder, x: Value, y: Value, weight: Value, bias: Value | None = None) -> Value:
    product = g.Transpose(dot(g, g.MatMul(x, weight), y), perm=[1, 0])
    return product + bias if bias else product


@maps("dot", inputs="X Y")
def dot(g: GraphBuilder, x: Value, y: Value) -> Value:
    return g.ReduceSum(x * y, [-1], keepdims=0)


@maps("einsum", inputs="Operands*")
def einsum(g: GraphBuilder, operands: list[Value], *, equation: str) -> Value:
    result = g.Einsum(*operands, equation=equation)
    terms, arrow, output = equation.replace(" ", "").partition("->")
    if arrow and "." not in equation:
        # ONNX infers only the rank. A size of 1 may be broadcast, so any other comes first.
        labelled = zip(terms.split(","), operands, strict=True)
        pairs = [pair for term, x in labelled for pair in zip(term, x.dims, strict=True)]
        sizes = dict(sorted(pairs, key=lambda pair: (pair[1] != 1, pair[1] is not None)))
        result.shape = tuple(sizes[letter] for letter in output)
    return result


maps("mv", inputs="X Vec")(lambda g, x, vec: g.MatMul(x, vec))
