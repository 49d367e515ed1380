"""Gathers, scatters and masks."""

from functools import partial

from ops.library.onnx import unsupported
from workers.converters.common.attributes import forwards_to
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.complex_numbers import partwise
from workers.converters.tensorflow.operands import along, axis_of, is_float, moved, positions, size_of, transposed
from workers.converters.tensorflow.shapes import broadcast_to, fill
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where

SCATTERS = {"Update": "none", "Add": "add", "Min": "min", "Max": "max"}


@maps("Gather", "GatherV2", "ResourceGather", ignores=["validate_indices", "dtype"])
@partwise
def gather(g: GraphBuilder, x: Value, indices: Value, axis: Value | None = None, *, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    gathered = batch_dims if axis is None else axis_of(axis, x.rank)
    if not batch_dims:
        return g.Gather(x, indices if indices.dtype == "int32" else g.cast(indices, "int64"), axis=gathered)
    paths = g.Unsqueeze(g.cast(indices, "int64"), [-1])
    result = g.GatherND(moved(g, x, gathered, batch_dims), paths, batch_dims=batch_dims)
    # The axes between the batch and the gathered one go back in front of those of the indices.
    skipped = range(indices.rank, indices.rank + gathered - batch_dims)
    order = [*range(batch_dims), *skipped, *range(batch_dims, indices.rank), *range(skipped.stop, result.rank)]
    return transposed(g, result, order)


@maps("GatherNd", "ResourceGatherNd", ignores=["dtype"])
def gather_nd(g: GraphBuilder, x: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    _require_good_indices(bad_indices_policy)
    return g.GatherND(x, g.cast(indices, "int64"))


def _require_good_indices(policy: str) -> None:
    if policy not in ("", "DEFAULT", "ERROR"):
        raise unsupported(f'the bad_indices_policy "{policy}"')


def scatter(
    reduction: str, g: GraphBuilder, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = ""
) -> Value:
    _require_good_indices(bad_indices_policy)
    return g.ScatterND(x, g.cast(indices, "int64"), updates, reduction=reduction)


for ending, reduction in SCATTERS.items():
    maps(f"TensorScatter{ending}")(partial(scatter, reduction))


@maps("TensorScatterSub")
@forwards_to(scatter)
def scatter_subtract(g: GraphBuilder, x: Value, indices: Value, updates: Value, **attrs: str) -> Value:
    return scatter("add", g, x, indices, -updates, **attrs)


@maps("ScatterNd")
def scatter_nd(g: GraphBuilder, indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str = "") -> Value:
    zeros = fill(g, shape, g.constant(0, updates.dtype))
    return scatter("add", g, zeros, indices, updates, bad_indices_policy=bad_indices_policy)


@maps("SparseToDense", ignores=["validate_indices"])
def sparse_to_dense(g: GraphBuilder, indices: Value, shape: Value, values: Value, default: Value) -> Value:
    paths = indices if indices.rank == 2 else g.Reshape(indices, [-1, 1])
    values = values if values.rank else g.Expand(values, size_of(g, paths, 0))
    return scatter("none", g, fill(g, shape, default), paths, values)


@maps("OneHot", ignores=["TI"])
def one_hot(g: GraphBuilder, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    """ONNX's own counts a negative index from the end, where TensorFlow has it match nothing."""
    classes = along(g, positions(g, depth), axis, indices.rank + 1)
    return where(g, g.Equal(g.Unsqueeze(g.cast(indices, "int64"), [axis]), classes), on, off)


@maps("Unique", "UniqueWithCounts")
def unique(g: GraphBuilder, x: Value, *, out_idx: str = "int32") -> list[Value]:
    """ONNX Runtime's lacks the narrower integers."""
    values, _, places, counts = g.ops("Unique", 4, x if is_float(x) else g.cast(x, "int64"), sorted=0)
    places.shape = x.shape
    return [g.cast(values, x.dtype), g.cast(places, out_idx), g.cast(counts, out_idx)]


@maps("UnravelIndex")
def unravel_index(g: GraphBuilder, indices: Value, sizes: Value) -> Value:
    strides = composites.cumprod(g, sizes, 0, True, True)
    return g.Mod(indices / along(g, strides, 0, indices.rank + 1), along(g, sizes, 0, indices.rank + 1))


@maps("ReverseSequence")
def reverse_sequence(g: GraphBuilder, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Value:
    steps = along(g, positions(g, size_of(g, x, seq_dim)), seq_dim, x.rank)
    ends = along(g, g.cast(lengths, "int64"), batch_dim, x.rank)
    sources = g.Where(g.Less(steps, ends), ends - 1 - steps, steps)
    return g.GatherElements(x, broadcast_to(g, sources, g.Shape(x)), axis=seq_dim)


def search_sorted(comparison: str, g: GraphBuilder, rows: Value, values: Value, *, out_type: str = "int32") -> Value:
    is_before = g.op(comparison, g.Unsqueeze(rows, [1]), g.Unsqueeze(values, [2]))
    return g.ReduceSum(g.cast(is_before, out_type), [2], keepdims=0)


maps("LowerBound")(partial(search_sorted, "Less"))
maps("UpperBound")(partial(search_sorted, "LessOrEqual"))
maps("Where")(lambda g, condition: g.Transpose(g.NonZero(g.cast(condition, "bool")), perm=[1, 0]))
