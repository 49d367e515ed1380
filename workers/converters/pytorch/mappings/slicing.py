"""Views of some of a tensor's elements, and the scatters that write through them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.indexing import put
from workers.converters.pytorch.mappings.joining import joined
from workers.converters.pytorch.mappings.shapes import flatten, movedim, view
from workers.converters.pytorch.operands import (
    END,
    Int,
    along,
    axis_of,
    expanded,
    filled,
    is_number,
    known,
    numeric,
    positions,
    product,
    quotient,
    reshaped,
    size_of,
    sizes_of,
    sliced,
    tensor,
    vector,
)
from workers.converters.pytorch.operators import always, maps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where


@view("slice.Tensor")
def slice_(
    g: GraphBuilder, x: Value, dim: int = 0, start: Int | None = None, end: Int | None = None, step: Int = 1
) -> Value:
    start, end = start or 0, END if end is None else end
    if is_number(start, 0) and is_number(step, 1) and isinstance(end, int) and end >= (x.dims[dim] or END):
        return x
    return sliced(g, x, dim, start, end, step)


@view("select.int")
def select(g: GraphBuilder, x: Value, dim: int, index: Int) -> Value:
    return g.Gather(x, index, axis=dim)


@view("narrow narrow.Tensor")
def narrow(g: GraphBuilder, x: Value, dim: int, start: Int, length: Int) -> Value:
    if isinstance(start, Value):
        start = g.cast(start, "int64")
        start = g.Where(g.Less(start, 0), start + size_of(g, x, dim), start)
    elif start < 0:
        start = size_of(g, x, dim) + start
    return sliced(g, x, dim, start, start + length)


@view("split_with_sizes split.sizes unsafe_split_with_sizes")
def split_with_sizes(g: GraphBuilder, x: Value, sizes: Sequence[Int], dim: int = 0) -> list[Value]:
    if len(sizes) > 1 and all(isinstance(each, int) and each for each in sizes):
        return g.ops("Split", len(sizes), x, vector(g, sizes), axis=dim)
    return _between(g, x, dim, [0, *accumulate(sizes)])


def _between(g: GraphBuilder, x: Value, dim: int, bounds: Sequence[Int]) -> list[Value]:
    return [slice_(g, x, dim, start, end) for start, end in pairwise(bounds)]


@view("split.Tensor unsafe_split.Tensor")
def split(g: GraphBuilder, x: Value, split_size: Int, dim: int = 0, *, output_count: int) -> list[Value]:
    sizes = [split_size] * (output_count - 1)
    return split_with_sizes(g, x, [*sizes, size_of(g, x, dim) - split_size * len(sizes)], dim)


@maps("chunk unsafe_chunk", view=always, moves=True)
def chunk(g: GraphBuilder, x: Value, chunks: int, dim: int = 0, *, output_count: int) -> list[Value]:
    return split(g, x, quotient(size_of(g, x, dim) + (chunks - 1), chunks), dim, output_count=output_count)


@maps("tensor_split.sections tensor_split.indices tensor_split.tensor_indices_or_sections", view=always, moves=True)
def tensor_split(g: GraphBuilder, x: Value, parts: Any, dim: int = 0) -> list[Value]:
    if isinstance(parts := known(parts, "indices") if isinstance(parts, Value) else parts, list):
        return _between(g, x, dim, [0, *parts, END])
    size = size_of(g, x, dim)
    return split_with_sizes(g, x, [quotient(size + (parts - 1 - at), parts) for at in range(parts)], dim)


maps("hsplit.int hsplit.array", view=always)(lambda g, x, parts: tensor_split(g, x, parts, int(x.rank > 1)))
maps("vsplit.int vsplit.array", view=always)(lambda g, x, parts: tensor_split(g, x, parts, 0))
maps("dsplit.int dsplit.array", view=always)(lambda g, x, parts: tensor_split(g, x, parts, 2))


@view("unbind.int")
def unbind(g: GraphBuilder, x: Value, dim: int = 0, *, output_count: int) -> list[Value]:
    return [select(g, x, dim, index) for index in range(output_count)]


@view("unfold")
def unfold(g: GraphBuilder, x: Value, dimension: int, size: Int, step: Int) -> Value:
    if not x.rank:
        return sliced(g, flatten(g, x), 0, 0, size)
    starts = positions(g, quotient(size_of(g, x, dimension) - size, step) + 1) * step
    windows = g.Gather(x, g.Unsqueeze(starts, [1]) + positions(g, size), axis=dimension)
    return movedim(g, windows, axis_of(x, dimension) + 1, -1)


@view("diagonal")
def diagonal(g: GraphBuilder, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = movedim(g, x, [dim1, dim2], [-2, -1])
    x = slice_(g, slice_(g, x, -2, max(-offset, 0)), -1, max(offset, 0))
    *batch, rows, columns = sizes_of(g, x)
    count = min(rows, columns) if isinstance(rows, int) and isinstance(columns, int) else g.Min(rows, columns)
    return g.Gather(reshaped(g, x, [*batch, product([rows, columns])]), positions(g, count) * (columns + 1), axis=-1)


maps("linalg_diagonal", view=always)(lambda g, x, *, offset=0, dim1=-2, dim2=-1: diagonal(g, x, offset, dim1, dim2))


@maps("as_strided", view=always, moves=True)
def as_strided(
    g: GraphBuilder, storage: Value, size: Sequence[Int], stride: Sequence[Int], storage_offset: Int | None = 0
) -> Value:
    """The functionalization gives it the whole storage."""
    flat, offset = flatten(g, storage), storage_offset or 0
    dense = (product(size[axis + 1 :]) for axis in range(len(size)))
    is_static = all(isinstance(each, int) for each in (*size, *stride, offset))
    if is_static and all(n == 1 or step == own for n, step, own in zip(size, stride, dense, strict=True)):
        return reshaped(g, slice_(g, flat, 0, offset, offset + product(size)), size)
    places = tensor(g, offset, "int64")
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        places = places + along(g, positions(g, count) * step, axis, len(size))
    return g.Gather(flat, places)


@maps("slice_scatter", moves=True)
def slice_scatter(
    g: GraphBuilder, x: Value, src: Value, dim: int = 0, start: Int | None = None, end: Int | None = None, step: Int = 1
) -> Value:
    src, size = g.cast(src, x.dtype), x.dims[dim]
    if size is not None and is_number(step, 1) and not isinstance(start, Value) and not isinstance(end, Value):
        span = range(size)[start:end]
        src = expanded(g, src, [len(span) if axis == axis_of(x, dim) else n for axis, n in enumerate(sizes_of(g, x))])
        return joined(g, [sliced(g, x, dim, 0, span.start), src, sliced(g, x, dim, span.start + len(span))], dim)
    places = slice_(g, positions(g, size_of(g, x, dim)), 0, start, end, step)
    spread = expanded(g, along(g, places, axis_of(x, dim), x.rank), sizes_of(g, src))
    return g.ScatterElements(x, spread, src, axis=dim)


@maps("select_scatter", moves=True)
def select_scatter(g: GraphBuilder, x: Value, src: Value, dim: int, index: Int) -> Value:
    size = size_of(g, x, dim)
    is_chosen = g.Equal(positions(g, size), g.Mod(tensor(g, index, "int64"), size))
    return where(g, along(g, is_chosen, axis_of(x, dim), x.rank), g.Unsqueeze(g.cast(src, x.dtype), [dim]), x)


def _places(g: GraphBuilder, x: Value) -> Value:
    return reshaped(g, positions(g, product(sizes_of(g, x))), sizes_of(g, x))


@maps("diagonal_scatter")
def diagonal_scatter(g: GraphBuilder, x: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return put(g, x, diagonal(g, _places(g, x), offset, dim1, dim2), src)


@maps("as_strided_scatter")
def as_strided_scatter(
    g: GraphBuilder, x: Value, src: Value, size: Sequence[Int], stride: Sequence[Int], storage_offset: Int | None = 0
) -> Value:
    return put(g, x, as_strided(g, _places(g, x), size, stride, storage_offset), src)


@maps("diag_embed")
def diag_embed(g: GraphBuilder, x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    *batch, size = sizes_of(g, x)
    zeros = filled(g, [*batch, size + abs(offset), size + abs(offset)], 0, x.dtype)
    return movedim(g, diagonal_scatter(g, zeros, x, offset, -2, -1), [-2, -1], [dim1, dim2])


maps("diag")(lambda g, x, offset=0: diag_embed(g, x, offset) if x.rank == 1 else diagonal(g, x, offset))
maps("diagflat")(lambda g, x, offset=0: diag_embed(g, flatten(g, x), offset))


@maps("fill_diagonal")
def fill_diagonal(g: GraphBuilder, x: Value, fill_value: float, wrap: bool = False) -> Value:
    rows, columns, *more = sizes_of(g, x)
    if more or wrap:
        raise unsupported("a diagonal that wraps, or has over two axes")
    return where(
        g, g.Equal(along(g, positions(g, rows), 0, 2), positions(g, columns)), tensor(g, fill_value, x.dtype), x
    )


def _triangle(g: GraphBuilder, x: Value, diagonal: Int, upper: bool) -> Value:
    return g.Trilu(numeric(g, x), tensor(g, diagonal, "int64"), upper=upper)


maps("tril")(lambda g, x, diagonal=0: _triangle(g, x, diagonal, False))
maps("triu")(lambda g, x, diagonal=0: _triangle(g, x, diagonal, True))
