"""The diagonals and bands of matrices."""

from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import ints, positions, reshaped, size_of
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where


def _diagonal_numbers(g: GraphBuilder, rows: Value, columns: Value) -> Value:
    """0 on the main diagonal, and positive above it."""
    return positions(g, columns) - g.Unsqueeze(positions(g, rows), [1])


@maps("MatrixBandPart", ignores=["Tindex"])
def band_part(g: GraphBuilder, x: Value, lower: Value, upper: Value) -> Value:
    diagonals = _diagonal_numbers(g, size_of(g, x, -2), size_of(g, x, -1))

    def is_within(distances: Value, count: Value) -> Value:
        return g.Or(g.Less(count, 0), g.LessOrEqual(distances, g.cast(count, "int64")))

    return where(g, g.And(is_within(-diagonals, lower), is_within(diagonals, upper)), x, g.constant(0, x.dtype))


def _require_main_diagonal(k: Value | None) -> None:
    if k is not None and any(ints(k, "k")):
        raise unsupported("a diagonal other than the main one")


@maps("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", ignores=["align"])
def diagonal_matrix(
    g: GraphBuilder,
    diagonal: Value,
    k: Value | None = None,
    rows: Value | None = None,
    columns: Value | None = None,
    padding: Value | None = None,
) -> Value:
    _require_main_diagonal(k)
    if any(size and ints(size, "num_rows and num_cols") != [-1] for size in (rows, columns)):
        raise unsupported("a diagonal matrix of a given size")
    size = size_of(g, diagonal, -1)
    is_diagonal = g.Equal(_diagonal_numbers(g, size, size), 0)
    return where(g, is_diagonal, g.Unsqueeze(diagonal, [-1]), padding or g.constant(0, diagonal.dtype))


@maps("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", ignores=["align"])
def set_diagonal(g: GraphBuilder, x: Value, diagonal: Value, k: Value | None = None) -> Value:
    _require_main_diagonal(k)
    rows, columns = size_of(g, x, -2), size_of(g, x, -1)
    by_column = g.Gather(diagonal, g.Min(positions(g, columns), rows - 1), axis=-1)
    return where(g, g.Equal(_diagonal_numbers(g, rows, columns), 0), g.Unsqueeze(by_column, [-2]), x)


@maps("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", ignores=["align"])
def diagonal_of(g: GraphBuilder, x: Value, k: Value | None = None, padding: Value | None = None) -> Value:
    _require_main_diagonal(k)
    rows, columns = size_of(g, x, -2), size_of(g, x, -1)
    flat = reshaped(g, x, [g.Shape(x, end=-2), rows * columns])
    return g.Gather(flat, positions(g, g.Min(rows, columns)) * (columns + 1), axis=-1)


@maps("DiagPart")
def diagonal_of_tensor(g: GraphBuilder, x: Value) -> Value:
    shape = g.Shape(x, end=x.rank // 2)
    return reshaped(g, diagonal_of(g, reshaped(g, x, [g.ReduceProd(shape)] * 2)), [shape])


maps("Diag")(lambda g, x: reshaped(g, diagonal_matrix(g, g.Reshape(x, [-1])), [g.Shape(x), g.Shape(x)]))
