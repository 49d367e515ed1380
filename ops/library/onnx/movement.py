"""ONNX ops that move elements without changing them."""

import math
from itertools import accumulate

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.library import computes, tensors
from ops.library.computes import Indices, PrimExpr, compute, constant, normalize_axis, replaced, shape_of
from ops.library.onnx import Operand, listed, one_of, onnx_op, scalar


@onnx_op("Reshape")
def reshape(x: te.Tensor, shape: Operand, *, allowzero: int = 0) -> te.Tensor:
    source = shape_of(x)
    wanted = [source[axis] if n == 0 and not allowzero else n for axis, n in enumerate(listed(shape, "shape"))]
    known = math.prod(n for n in wanted if n != -1)
    return tensors.reshape(x, [math.prod(source) // max(known, 1) if n == -1 else n for n in wanted])


@onnx_op("Flatten")
def flatten(x: te.Tensor, *, axis: int = 1) -> te.Tensor:
    return tensors.reshape(x, [math.prod(shape_of(x)[:axis]), math.prod(shape_of(x)[axis:])])


@onnx_op("Squeeze")
def squeeze(x: te.Tensor, axes: Operand = None) -> te.Tensor:
    dropped = {normalize_axis(axis, x.ndim) for axis in listed(axes, "axes")}
    return tensors.reshape(x, [n for axis, n in enumerate(shape_of(x)) if (axis not in dropped if dropped else n != 1)])


@onnx_op("Unsqueeze")
def unsqueeze(x: te.Tensor, axes: Operand) -> te.Tensor:
    shape, added = list(shape_of(x)), listed(axes, "axes")
    for axis in sorted(normalize_axis(axis, x.ndim + len(added)) for axis in added):
        shape.insert(axis, 1)
    return tensors.reshape(x, shape)


@onnx_op("DepthToSpace")
def depth_to_space(x: te.Tensor, *, blocksize: int, mode: str = "DCR") -> te.Tensor:
    batch, channels, height, width = shape_of(x)
    depth = channels // blocksize**2
    if one_of("mode", mode, "DCR", "CRD") == "DCR":
        split, order = (blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)
    else:
        split, order = (depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    blocks = tensors.transpose(tensors.reshape(x, (batch, *split, height, width)), order)
    return tensors.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: te.Tensor, *, blocksize: int, mode: str = "DCR") -> te.Tensor:
    batch, channels, height, width = shape_of(x)
    rows, columns = height // blocksize, width // blocksize
    order = (0, 3, 5, 1, 2, 4) if one_of("mode", mode, "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = tensors.transpose(tensors.reshape(x, (batch, channels, rows, blocksize, columns, blocksize)), order)
    return tensors.reshape(blocks, (batch, channels * blocksize**2, rows, columns))


@onnx_op("Expand", fails_on={1: "negative_size"})
def expand(x: te.Tensor, shape: Operand) -> te.Tensor:
    wider = computes.broadcast_shape(shape_of(x), listed(shape, "shape"))
    return compute(wider, lambda i: x(*computes.broadcast_index(shape_of(x), i)))


def _take_ranges(x: te.Tensor, ranges: dict[int, range]) -> te.Tensor:
    taken = [ranges.get(axis, range(extent)) for axis, extent in enumerate(shape_of(x))]
    steps = [each.step if len(each) > 1 else 1 for each in taken]
    return compute(list(map(len, taken)), lambda i: x(*(r.start + i[at] * steps[at] for at, r in enumerate(taken))))


@onnx_op("Slice")
def slice_(x: te.Tensor, starts: Operand, ends: Operand, axes: Operand = None, steps: Operand = None) -> te.Tensor:
    starts, ranges = listed(starts, "starts"), {}
    axes, steps = listed(axes, "axes") or range(len(starts)), listed(steps, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, listed(ends, "ends"), steps, strict=True):
        extent = shape_of(x)[axis]
        # Unlike Python, ONNX takes a start before the first element as the first, in either direction.
        ranges[normalize_axis(axis, x.ndim)] = range(extent)[max(start, -extent) : end : step]
    return _take_ranges(x, ranges)


@onnx_op("Split")
def split(
    x: te.Tensor, split: Operand = None, *, axis: int = 0, num_outputs: int = 0, output_count: int
) -> list[te.Tensor]:
    axis = normalize_axis(axis, x.ndim)
    whole = range(shape_of(x)[axis])
    sizes = listed(split, "split") or [-(-len(whole) // (num_outputs or output_count))] * output_count
    parts = (whole[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True))
    return [_take_ranges(x, {axis: part}) for part in parts]


def take(x: te.Tensor, axis: int, table: np.ndarray) -> te.Tensor:
    """The elements at these known positions along an axis."""
    extent = shape_of(x)[axis]
    repeats = len(table) // max(extent, 1)
    shape = replaced(shape_of(x), axis, len(table))
    if repeats and np.array_equal(table, np.arange(extent).repeat(repeats)):
        return x if repeats == 1 else compute(shape, lambda i: x(*replaced(i, axis, i[axis] // repeats)))
    positions = constant(table.astype("int64"))
    return compute(shape, lambda i: x(*replaced(i, axis, positions(i[axis]))))


@onnx_op("Pad")
def pad(
    x: te.Tensor, pads: Operand, value: Operand = None, axes: Operand = None, *, mode: str = "constant"
) -> te.Tensor:
    one_of("mode", mode, "constant", "edge", "reflect", "wrap")
    widths, padded_axes = np.zeros((2, x.ndim), "int64"), listed(axes, "axes") or list(range(x.ndim))
    widths[:, padded_axes] = np.reshape(listed(pads, "pads"), (2, -1))
    before, after = widths.tolist()
    if mode == "constant":
        if not isinstance(value, te.Tensor):
            return tensors.pad(x, before, after, value or 0)
        inside = tensors.pad(compute(shape_of(x), lambda _: tirx.const(True, "bool")), before, after)
        zero_padded = tensors.pad(x, before, after)

        def element(index: Indices) -> PrimExpr:
            return tirx.if_then_else(inside(*index), zero_padded(*index), scalar(value))

        return compute(shape_of(zero_padded), element)
    for axis, (extent, first, last) in enumerate(zip(shape_of(x), before, after, strict=True)):
        kept = np.arange(max(-first, 0), extent - max(-last, 0))
        if not len(kept) and max(first, last) > 0:
            raise invalid("bad_shape", "pads", f"axis {axis} is empty, so there is nothing to repeat")
        x = take(x, axis, np.pad(kept, (max(first, 0), max(last, 0)), mode))  # type: ignore[call-overload]
    return x


onnx_op("Transpose")(lambda x, *, perm=None: tensors.transpose(x, perm or range(x.ndim)[::-1]))
onnx_op("Concat")(lambda *x, axis: tensors.concat(x, axis))
onnx_op("Tile", fails_on={1: "negative_size"})(lambda x, repeats: tensors.tile(x, listed(repeats, "repeats")))
