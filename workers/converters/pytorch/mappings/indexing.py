"""Gathers and scatters by tensors of indices, and by masks."""

from collections.abc import Sequence
from typing import Any

from opforge.plugin import FLOATS
from workers.converters.pytorch.mappings.arithmetic import compare, scaled
from workers.converters.pytorch.mappings.shapes import at_least, copy, flatten
from workers.converters.pytorch.operands import (
    Int,
    Number,
    along,
    axis_of,
    broadcast,
    chosen,
    expanded,
    filled,
    numeric,
    positions,
    reshaped,
    size_of,
    sizes_of,
    sliced,
    tensor,
    transposed,
)
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where

Indices = Sequence[Value | None]

REDUCTIONS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


@maps("embedding")
def embedding(
    g: GraphBuilder,
    weight: Value,
    indices: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    """The other arguments are for the gradient."""
    return g.Gather(weight, indices)


@maps("index_select", moves=True)
def index_select(g: GraphBuilder, x: Value, dim: int, index: Value) -> Value:
    return g.Gather(x, flatten(g, index), axis=dim) if x.rank else x


maps("take")(lambda g, x, index: g.Gather(flatten(g, x), index))


def _cropped(g: GraphBuilder, x: Value, index: Value, but: int | None = None) -> Value:
    """PyTorch lets a tensor be larger than the indices that go with it."""
    for axis in range(x.rank):
        if axis != but and (x.dims[axis] != index.dims[axis] or x.dims[axis] is None):
            x = sliced(g, x, axis, 0, size_of(g, index, axis))
    return x


@maps("gather", moves=True)
def gather(g: GraphBuilder, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    x, places = at_least(g, [x, index], 1)
    y = g.GatherElements(_cropped(g, x, places, axis_of(x, dim)), places, axis=dim)
    return y if index.rank else reshaped(g, y, [])


@maps("take_along_dim")
def take_along_dim(g: GraphBuilder, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return g.Gather(flatten(g, x), flatten(g, indices))
    axis = axis_of(x, dim)
    x, indices = (
        expanded(g, a, [size_of(g, b if at != axis and a.dims[at] == 1 else a, at) for at in range(a.rank)])
        for a, b in ((x, indices), (indices, x))
    )
    return g.GatherElements(x, indices, axis=axis)


@maps("nonzero argwhere")
def nonzero(g: GraphBuilder, x: Value) -> Value:
    found = g.Transpose(g.NonZero(at_least(g, g.cast(x, "bool"), 1)), perm=[1, 0])
    return found if x.rank else sliced(g, found, 1, 0, 0)


@maps("nonzero_numpy where")
def nonzero_by_axis(g: GraphBuilder, x: Value) -> list[Value]:
    found = g.NonZero(at_least(g, g.cast(x, "bool"), 1))
    return [g.Gather(found, axis) for axis in range(max(x.rank, 1))]


@maps("masked_select")
def masked_select(g: GraphBuilder, x: Value, mask: Value) -> Value:
    x, mask = (flatten(g, each) for each in broadcast(g, [x, mask]))
    return g.Gather(x, *nonzero_by_axis(g, mask))


@maps("masked_scatter")
def masked_scatter(g: GraphBuilder, x: Value, mask: Value, source: Value) -> Value:
    x, mask = broadcast(g, [x, mask])
    flags = g.cast(flatten(g, mask), "int64")
    # An element that is not written reads a spare one, since the source may be empty.
    values = g.Concat(g.constant([0], x.dtype), flatten(g, source), axis=0)
    return where(g, mask, reshaped(g, g.Gather(values, g.CumSum(flags, 0) * flags), sizes_of(g, x)), x)


def _by_axis(g: GraphBuilder, indices: Indices) -> dict[int, Value]:
    """A mask stands for the positions where it holds, on as many axes as it has."""
    flat = list[Value | None]()
    for each in indices:
        is_mask = each and each.dtype in ("bool", "uint8")
        flat += nonzero_by_axis(g, each) if each and is_mask else [each and g.cast(each, "int64")]
    return {axis: each for axis, each in enumerate(flat) if each}


def _coordinates(g: GraphBuilder, x: Value, by_axis: dict[int, Value]) -> tuple[list[int], Value, list[int]]:
    """The order with the indexed axes first, the coordinates on those, and the order from that gather to PyTorch's."""
    axes, spread = list(by_axis), broadcast(g, list(by_axis.values()))
    rest, rank = [axis for axis in range(x.rank) if axis not in axes], spread[0].rank
    # The indices' own axes stay in place if the indexed ones are adjacent.
    lead = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    placed = [*range(rank, rank + lead), *range(rank), *range(rank + lead, rank + len(rest))]
    return axes + rest, g.Concat(*(g.Unsqueeze(each, [-1]) for each in spread), axis=-1), placed


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@maps("index.Tensor _unsafe_index.Tensor", moves=True)
def index(g: GraphBuilder, x: Value, indices: Indices) -> Value:
    by_axis = _by_axis(g, indices)
    if len(by_axis) == 1:
        return g.Gather(x, *by_axis.values(), axis=min(by_axis))
    order, coordinates, placed = _coordinates(g, x, by_axis)
    return transposed(g, g.GatherND(transposed(g, x, order), coordinates), placed)


@maps("index_put _unsafe_index_put")
def index_put(g: GraphBuilder, x: Value, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    given, values = [(axis, each) for axis, each in enumerate(indices) if each], g.cast(values, x.dtype)
    (first, mask), is_single = given[0], all(size == 1 for size in values.dims)
    if len(given) == 1 and mask.dtype == "bool" and is_single and not accumulate:  # No size then depends on the data.
        trailing = list(range(mask.rank, x.rank - first))
        return where(g, g.Unsqueeze(mask, trailing) if trailing else mask, reshaped(g, values, []), x)
    order, coordinates, placed = _coordinates(g, x, _by_axis(g, indices))
    moved = numeric(g, transposed(g, x, order))
    sizes = sizes_of(g, coordinates)[:-1] + sizes_of(g, moved)[coordinates.dim(-1) :]
    updates = copy(g, filled(g, [sizes[axis] for axis in placed], 0, moved.dtype), values)
    written = g.ScatterND(
        moved, coordinates, transposed(g, updates, _inverse(placed)), reduction="add" if accumulate else None
    )
    return transposed(g, written, _inverse(order))


@maps("put", moves=True)
def put(g: GraphBuilder, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    return reshaped(g, index_put(g, flatten(g, x), [flatten(g, index)], flatten(g, source), accumulate), sizes_of(g, x))


def _on_axis(g: GraphBuilder, x: Value, dim: int, index: Value, values: Value, accumulate: bool = False) -> Value:
    indices = [*[None] * axis_of(x, dim), flatten(g, index)]
    return reshaped(g, index_put(g, at_least(g, x, 1), indices, values, accumulate), sizes_of(g, x))


maps("index_copy")(lambda g, x, dim, index, source: _on_axis(g, x, dim, index, source))
maps("index_fill.int_Scalar index_fill.int_Tensor")(
    lambda g, x, dim, index, value: _on_axis(g, x, dim, index, tensor(g, value, x.dtype))
)


@maps("index_add")
def index_add(g: GraphBuilder, x: Value, dim: int, index: Value, source: Value, *, alpha: Number = 1) -> Value:
    return _on_axis(g, x, dim, index, scaled(g, numeric(g, source), alpha), accumulate=True)


@maps("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(g: GraphBuilder, x: Value, dim: int, index: Value, src: Any, *, reduce: str | None = None) -> Value:
    target, index = at_least(g, [numeric(g, x), index], 1)
    src = tensor(g, tensor(g, src, x.dtype), target.dtype)
    updates = _cropped(g, src, index) if src.rank else expanded(g, src, sizes_of(g, index))
    y = g.ScatterElements(
        target, index, updates, axis=dim, reduction=reduce and chosen(REDUCTIONS, "reduction", reduce)
    )
    return y if x.rank else reshaped(g, y, [])


maps("scatter_add")(lambda g, x, dim, index, src: scatter(g, x, dim, index, src, reduce="sum"))


@maps("scatter_reduce.two")
def scatter_reduce(
    g: GraphBuilder, x: Value, dim: int, index: Value, src: Value, reduce: str, *, include_self: bool = True
) -> Value:
    # In place of an element that is left out, an extreme starts from any of those that are scattered to it.
    neutral = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, src)
    y = scatter(g, x if include_self else scatter(g, x, dim, index, neutral), dim, index, src, reduce=reduce)
    if reduce != "mean":
        return y
    counts = g.Max(scatter(g, filled(g, sizes_of(g, x), include_self, y.dtype), dim, index, 1, reduce="sum"), 1)
    return y / counts if y.dtype in FLOATS else (y - g.Mod(y, counts)) / counts


@maps("index_reduce")
def index_reduce(
    g: GraphBuilder, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    source = at_least(g, source, 1)
    spread = expanded(g, along(g, flatten(g, index), axis_of(x, dim), source.rank), sizes_of(g, source))
    return scatter_reduce(g, x, dim, spread, source, reduce, include_self=include_self)


@maps("embedding_bag embedding_bag.padding_idx _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    g: GraphBuilder,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    reduce, indices = chosen(dict(enumerate(["sum", "mean", "amax"])), "mode", mode), g.cast(indices, "int64")
    rows, count = g.Gather(weight, indices), size_of(g, offsets, 0) - int(include_last_offset)
    rows = rows * g.Unsqueeze(per_sample_weights, [1]) if per_sample_weights else rows
    has_begun = g.GreaterOrEqual(along(g, positions(g, size_of(g, indices, 0)), 0, 2), g.cast(offsets, "int64"))
    bags = g.ReduceSum(g.cast(has_begun, "int64"), [1], keepdims=0) - 1
    if padding_idx is not None and padding_idx >= 0:  # Those go to a spare bag.
        bags = g.Where(g.Equal(indices, padding_idx), count, bags)
    empty = filled(g, [count + 1, size_of(g, weight, 1)], 0, weight.dtype)
    return sliced(g, index_reduce(g, empty, 0, bags, rows, reduce, include_self=False), 0, 0, count)


@maps("one_hot")
def one_hot(g: GraphBuilder, x: Value, num_classes: Int = -1) -> Value:
    count = g.ReduceMax(x, keepdims=0) + 1 if num_classes == -1 else num_classes
    return g.Equal(g.Unsqueeze(x, [-1]), positions(g, count))


@maps("isin.Tensor_Tensor isin.Tensor_Scalar")
def is_in(g: GraphBuilder, x: Value, tests: Any, *, assume_unique: bool = False, invert: bool = False) -> Value:
    matches = compare("Equal", g, g.Unsqueeze(x, [-1]), flatten(g, tests) if isinstance(tests, Value) else tests)
    counts = g.ReduceSum(g.cast(matches, "int32"), [-1], keepdims=0)
    return g.Equal(counts, 0) if invert else g.Greater(counts, 0)


@maps("bincount")
def bincount(g: GraphBuilder, x: Value, weights: Value | None = None, minlength: Int = 0) -> Value:
    x = g.cast(x, "int64")
    count = g.ReduceMax(g.Concat(x + 1, g.Unsqueeze(tensor(g, minlength, "int64"), [0]), axis=0), keepdims=0)
    return scatter(g, filled(g, [count], 0, weights.dtype if weights else "int64"), 0, x, weights or 1, reduce="sum")
