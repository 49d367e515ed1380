"""Joining, repeating, flipping and padding."""

from collections.abc import Sequence

from workers.converters.pytorch.mappings.shapes import at_least, flatten
from workers.converters.pytorch.operands import (
    END,
    Int,
    Ints,
    Number,
    axis_of,
    chosen,
    expanded,
    known,
    numeric,
    positions,
    product,
    reshaped,
    size_of,
    sizes_of,
    sliced,
    swapped,
    tensor,
    vector,
)
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import TensorType

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def joined(g: GraphBuilder, parts: Sequence[Value], axis: int) -> Value:
    """An empty vector may stand among tensors of any rank."""
    kept = [x for x in parts if x.dims != (0,)] or parts[:1]
    kept = [x for x in kept if x.dims[axis] != 0] or kept[:1] if kept[0].dims != (0,) else kept
    return g.Concat(*kept, axis=axis) if len(kept) > 1 else kept[0]


@maps("cat concat concatenate", moves=True)
def cat(g: GraphBuilder, tensors: Sequence[Value], dim: int = 0, *, result: TensorType) -> Value:
    return joined(g, [g.cast(x, result.dtype) for x in tensors], dim)


@maps("stack", moves=True)
def stack(g: GraphBuilder, tensors: Sequence[Value], dim: int = 0, *, result: TensorType) -> Value:
    return cat(g, [g.Unsqueeze(x, [dim]) for x in tensors], dim, result=result)


maps("vstack row_stack")(lambda g, tensors, *, result: cat(g, at_least(g, tensors, 2), 0, result=result))
maps("dstack")(lambda g, tensors, *, result: cat(g, at_least(g, tensors, 3), 2, result=result))
maps("hstack")(lambda g, tensors, *, result: cat(g, at_least(g, tensors, 1), int(tensors[0].rank > 1), result=result))


@maps("column_stack")
def column_stack(g: GraphBuilder, tensors: Sequence[Value], *, result: TensorType) -> Value:
    return cat(g, [x if x.rank > 1 else reshaped(g, x, [size_of(g, x, 0), 1]) for x in tensors], 1, result=result)


@maps("repeat tile", moves=True)
def repeat(g: GraphBuilder, x: Value, repeats: Sequence[Int]) -> Value:
    x = g.Unsqueeze(x, list(range(len(repeats) - x.rank))) if len(repeats) > x.rank else x
    if not x.rank:
        return x
    y = g.Tile(x, vector(g, [1] * (x.rank - len(repeats)) + list(repeats)))
    y.shape = y.shape or (None,) * x.rank
    return y


@maps("repeat_interleave.self_int", moves=True)
def repeat_each(
    g: GraphBuilder, x: Value, repeats: Int, dim: int | None = None, *, output_size: object = None
) -> Value:
    x = flatten(g, x) if dim is None or not x.rank else x
    sizes, axis = sizes_of(g, x), axis_of(x, dim or 0)
    copies = expanded(g, g.Unsqueeze(x, [axis + 1]), [*sizes[: axis + 1], repeats, *sizes[axis + 1 :]])
    return reshaped(g, copies, [*sizes[:axis], product([sizes[axis], repeats]), *sizes[axis + 1 :]])


@maps("repeat_interleave.Tensor")
def repeated_positions(g: GraphBuilder, repeats: Value, *, output_size: Int | None = None) -> Value:
    repeats = g.cast(repeats, "int64")
    places = positions(g, g.ReduceSum(repeats, keepdims=0) if output_size is None else output_size)
    is_past = g.GreaterOrEqual(g.Unsqueeze(places, [1]), g.CumSum(repeats, 0))
    return g.ReduceSum(g.cast(is_past, "int64"), [1], keepdims=0)


@maps("repeat_interleave.self_Tensor")
def repeat_by(
    g: GraphBuilder, x: Value, repeats: Value, dim: int | None = None, *, output_size: Int | None = None
) -> Value:
    x = flatten(g, x) if dim is None else x
    repeats = expanded(g, repeats, [size_of(g, x, dim or 0)])
    return g.Gather(x, repeated_positions(g, repeats, output_size=output_size), axis=dim or 0)


@maps("flip", moves=True)
def flip(g: GraphBuilder, x: Value, dims: Ints) -> Value:
    for dim in dims if x.rank else ():
        x = sliced(g, x, dim, -1, -END, -1)
    return x


maps("fliplr")(lambda g, x: flip(g, x, [1]))
maps("flipud")(lambda g, x: flip(g, x, [0]))


@maps("rot90")
def rotate(g: GraphBuilder, x: Value, k: int = 1, dims: Ints = (0, 1)) -> Value:
    flipped = flip(g, x, [[], dims[1:], dims, dims[:1]][k % 4])
    return swapped(g, flipped, *dims) if k % 2 else flipped


@maps("roll", moves=True)
def roll(g: GraphBuilder, x: Value, shifts: Sequence[Int], dims: Ints = ()) -> Value:
    if not dims:
        return reshaped(g, roll(g, flatten(g, x), shifts, [0]), sizes_of(g, x))
    for shift, dim in zip(shifts, dims, strict=True):
        size = size_of(g, x, dim)
        if isinstance(shift, int) and isinstance(size, int):
            seam = -shift % max(size, 1)
            x = joined(g, [sliced(g, x, dim, seam), sliced(g, x, dim, 0, seam)], dim) if seam else x
        else:
            x = g.Gather(x, g.Mod(positions(g, size) - shift, size), axis=dim)
    return x


@maps("pad")
def pad(g: GraphBuilder, x: Value, pad: Sequence[Int], mode: str = "constant", value: Number | None = None) -> Value:
    """The amounts come in pairs from the last axis, and a negative one crops."""
    starts, ends = ([0] * (x.rank - len(pad) // 2) + list(pad[side::2])[::-1] for side in (0, 1))
    if mode == "circular":
        return _wrapped(g, x, known(starts, "pad"), known(ends, "pad"))
    onnx_mode = chosen(PAD_MODES, "padding mode", mode)
    # Cropping comes last, since a reflection reads what is cropped.
    grown = [n if isinstance(n, Value) else max(n, 0) for n in (*starts, *ends)]
    if any(isinstance(n, Value) or n for n in grown):
        x, rank = numeric(g, x), x.rank
        filling = tensor(g, value or 0, x.dtype) if mode == "constant" else None
        x, before = g.Pad(x, vector(g, grown), filling, mode=onnx_mode), x.dims
        sizes = zip(before, grown[:rank], grown[rank:], strict=True)
        x.shape = tuple(sum(each) if all(isinstance(n, int) for n in each) else None for each in sizes)  # type: ignore[arg-type]
    for axis, amounts in enumerate(zip(starts, ends, strict=True)):
        first, last = (min(n, 0) if isinstance(n, int) else 0 for n in amounts)
        x = sliced(g, x, axis, -first, last or END) if first or last else x
    return x


def _wrapped(g: GraphBuilder, x: Value, starts: Ints, ends: Ints) -> Value:
    """OpenVINO lacks ONNX's mode for this. What is cropped does not come round."""
    for axis, (start, end) in enumerate(zip(starts, ends, strict=True)):
        x = sliced(g, x, axis, max(-start, 0), min(end, 0) or END) if min(start, end) < 0 else x
        before = [sliced(g, x, axis, -start)] if start > 0 else []
        x = joined(g, [*before, x, *([sliced(g, x, axis, 0, end)] if end > 0 else [])], axis)
    return x


maps("constant_pad_nd")(lambda g, x, amounts, value=0: pad(g, x, amounts, "constant", value))
maps("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda g, x, amounts: pad(g, x, amounts, "reflect"))
maps("replication_pad1d replication_pad2d replication_pad3d")(lambda g, x, amounts: pad(g, x, amounts, "replicate"))
