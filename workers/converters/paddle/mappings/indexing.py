"""Reading and writing at indices."""

from ops.library.onnx import unsupported
from workers.converters.paddle.operands import Integers, along, axis_of, chosen, integer, positions, size_of
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where

SCATTERS = {"assign": "none", "add": "add", "mul": "mul", "multiply": "mul", "amax": "max", "amin": "min"}
CAPITALISED = {"Axis": "axis", "Reduce": "reduce", "Include_self": "include_self"}
# How an embedding is trained and spread over servers.
TABLE_HINTS = """
    sparse is_sparse is_distributed remote_prefetch trainer_id slot epmap height_sections table_names grad_inplace
    entry entry_config table_class
"""


@maps("gather index_select", inputs="X Index Axis|dim", ignores=["overwrite"], moves=True)
def gather(g: GraphBuilder, x: Value, index: Value, axis: Integers = 0) -> Value:
    return g.Gather(x, g.Reshape(index, [-1]) if index.rank == 2 else index, axis=integer(g, axis, "axis"))


@maps("take_along_axis", inputs="Input Index", outputs="Result", renames={"Axis": "axis"})
def take_along_axis(g: GraphBuilder, x: Value, indices: Value, *, axis: int) -> Value:
    return g.GatherElements(x, indices, axis=axis)


@maps("put_along_axis", inputs="Input Index Value", outputs="Result", renames=CAPITALISED)
def put_along_axis(
    g: GraphBuilder,
    x: Value,
    indices: Value,
    values: Value,
    *,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
) -> Value:
    if not include_self and reduce != "assign":
        raise unsupported("a reduction without include_self")
    updates = g.Slice(values, [0] * x.rank, g.Shape(indices)) if values.shape != indices.shape else values
    return g.ScatterElements(x, indices, updates, axis=axis_of(x, axis), reduction=chosen(SCATTERS, "reduce", reduce))


@maps("embedding", "lookup_table_v2", inputs="Ids W", ignores=TABLE_HINTS.split(), moves=True)
def embedding(g: GraphBuilder, ids: Value, weight: Value, *, padding_idx: int = -1) -> Value:
    rows = g.Gather(weight, ids)
    return rows if padding_idx == -1 else g.Where(g.Unsqueeze(g.Equal(ids, padding_idx), [-1]), 0, rows)


@maps("", "lookup_table", inputs="Ids W", ignores=TABLE_HINTS.split(), moves=True)
def embedding_of_column(g: GraphBuilder, ids: Value, weight: Value, *, padding_idx: int = -1) -> Value:
    return embedding(g, g.Squeeze(ids, [-1]), weight, padding_idx=padding_idx)


@maps("scatter", inputs="X Ids Updates")
def scatter(g: GraphBuilder, x: Value, index: Value, updates: Value, *, overwrite: bool = True) -> Value:
    """Without `overwrite`, a row becomes the sum of its updates."""
    rows = g.Reshape(g.cast(index, "int64"), [-1, 1])
    updates = g.Unsqueeze(updates, [0]) if updates.rank < x.rank else updates
    if overwrite:
        return g.ScatterND(x, rows, updates)
    cleared = g.ScatterND(x, rows, g.Expand(g.constant(0, x.dtype), g.Shape(updates)))
    return g.ScatterND(cleared, rows, updates, reduction="add")


@maps("scatter_nd_add", inputs="X Index Updates")
def scatter_nd_add(g: GraphBuilder, x: Value, index: Value, updates: Value) -> Value:
    return g.ScatterND(x, g.cast(index, "int64"), updates, reduction="add")


@maps("index_add", inputs="X Index AddValue")
def index_add(g: GraphBuilder, x: Value, index: Value, updates: Value, *, axis: int = 0) -> Value:
    axis = axis_of(x, axis)
    places = g.Expand(along(g, index, axis, x.rank), g.Shape(updates))
    return g.ScatterElements(x, places, updates, axis=axis, reduction="add")


@maps("index_put", inputs="x indices* value", outputs="out")
def index_put(g: GraphBuilder, x: Value, indices: list[Value], value: Value, *, accumulate: bool = False) -> Value:
    value, mask = g.cast(value, x.dtype), indices[0]
    if len(indices) == 1 and mask.dtype == "bool" and set(value.dims) <= {1}:
        mask = g.Unsqueeze(mask, list(range(mask.rank, x.rank))) if mask.rank < x.rank else mask
        value = g.Reshape(value, [])
        return where(g, mask, x + value if accumulate else value, x)
    columns: list[Value] = []
    for index in indices:
        columns += _true_places(g, index) if index.dtype == "bool" else [g.cast(index, "int64")]
    shape = g.Shape(sum(columns[1:], columns[0]))
    places = g.Concat(*(g.Unsqueeze(g.Expand(column, shape), [-1]) for column in columns), axis=-1)
    updates = g.Expand(value, g.Concat(shape, g.Shape(x, start=len(columns)), axis=0))
    return g.ScatterND(x, places, updates, reduction="add" if accumulate else "none")


def _true_places(g: GraphBuilder, mask: Value) -> list[Value]:
    places = g.NonZero(mask)
    return [g.Gather(places, axis) for axis in range(mask.rank)]


@maps("masked_select", inputs="X Mask", outputs="Y")
def masked_select(g: GraphBuilder, x: Value, mask: Value) -> Value:
    x, mask = g.Expand(x, g.Shape(mask)), g.Expand(mask, g.Shape(x))
    return g.Gather(g.Reshape(x, [-1]), g.Squeeze(g.NonZero(g.Reshape(mask, [-1])), [0]))


@maps("diagonal", inputs="Input")
def diagonal(g: GraphBuilder, x: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    axes = [axis_of(x, axis1), axis_of(x, axis2)]
    rows, columns = (size_of(g, x, axis) for axis in axes)
    top, left = max(-offset, 0), max(offset, 0)
    places = (positions(g, g.Min(rows - top, columns - left)) + top) * (columns + 1) + offset
    moved = g.Transpose(x, perm=[*(axis for axis in range(x.rank) if axis not in axes), *axes])
    return g.Gather(g.Reshape(moved, [0] * (x.rank - 2) + [-1]), places, axis=-1)


@maps("diag", "diag_v2")
def diag(g: GraphBuilder, x: Value, *, offset: int = 0, padding_value: float = 0) -> Value:
    """A matrix's diagonal, or the matrix that has a vector as its own."""
    if x.rank == 2:
        return diagonal(g, x, offset=offset)
    line = g.Pad(g.Reshape(x, [-1]), [max(offset, 0), max(-offset, 0)])
    places = positions(g, size_of(g, line, 0))
    return g.Where(g.Equal(g.Unsqueeze(places, [1]) + offset, places), line, padding_value)


maps("gather_nd", inputs="X Index")(lambda g, x, index: g.GatherND(x, g.cast(index, "int64")))
maps("index_sample", inputs="X Index")(lambda g, x, index: g.GatherElements(x, index, axis=1))
maps("nonzero", "where_index", inputs="Condition")(lambda g, condition: g.Transpose(g.NonZero(condition), perm=[1, 0]))
