"""What a mixture of experts routes its tokens with."""

from itertools import pairwise

from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.joining import joined
from workers.converters.pytorch.mappings.reductions import summed
from workers.converters.pytorch.mappings.shapes import flatten
from workers.converters.pytorch.operands import Int, filled, positions, reshaped, size_of, sliced
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value


@maps("histc")
def histogram(g: GraphBuilder, x: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    if min == max:
        raise unsupported("a histogram whose range follows from the data")
    x = g.cast(flatten(g, x), "float64" if x.dtype == "float64" else "float32")
    is_inside = g.And(g.GreaterOrEqual(x, min), g.LessOrEqual(x, max))
    places = g.Where(is_inside, g.Min(g.Floor((x - min) * bins / (max - min)), bins - 1), -1)
    return summed(g, g.Equal(g.Unsqueeze(g.cast(places, "int64"), [1]), positions(g, bins)), 0)


@maps("_grouped_mm", casts=True)
@maps("grouped_mm_fallback", "transformers", casts=True)
def grouped_matmul(
    g: GraphBuilder,
    x: Value,
    weights: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: str | None = None,
) -> Value:
    """Each expert takes the rows up to its offset, so the work follows the routing. Any further rows are zeros."""
    if not offs or bias or (x.rank, weights.rank) != (2, 3):
        raise unsupported("a grouped product other than of rows with a matrix for each group")
    bounds: list[Int] = [0, *(g.Gather(offs, expert) for expert in range(weights.dim(0)))]
    shape = [size_of(g, x, 0), weights.dim(2)]
    parts = [g.MatMul(sliced(g, x, 0, *span), g.Gather(weights, at)) for at, span in enumerate(pairwise(bounds))]
    return reshaped(g, sliced(g, joined(g, [*parts, filled(g, shape, 0, x.dtype)], 0), 0, 0, shape[0]), shape)
