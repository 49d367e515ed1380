"""ONNX ops that move elements without changing them."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import (
    Dim,
    at_most,
    ceil_divide,
    clamped,
    elements_of,
    equal,
    is_static,
    least,
    less,
    maximum,
    minimum,
    most,
    select,
)
from ops.ir.size_scope import OUT_OF_RANGE, PAST_LIMIT
from ops.library import computes, tensors
from ops.library.computes import Indices, PrimExpr, compute, constant, holds, normalize_axis, replaced, shape_of
from ops.library.onnx import UNBOUNDED, Operand, limited, listed, listed_sizes, one_of, onnx_op, scalar


@onnx_op("Reshape", sizing=(1,))
def reshape(x: te.Tensor, shape: Operand, *, allowzero: int = 0) -> te.Tensor:
    source, numbers = shape_of(x), listed(shape, "shape")
    if not allowzero:
        numbers[: len(source)] = (_or_copied(n, own, source) for n, own in zip(numbers, source, strict=False))
    if -1 not in numbers and any(least(n) < 0 for n in numbers if not is_static(n)):
        # Only a run can tell which size is left to the others.
        left = math.prod(source) // math.prod(select(equal(n, -1), 1, n) for n in _within(numbers, shape, source))
        numbers = [select(equal(n, -1), left, n) for n in numbers]
    wanted = [n if n == -1 else maximum(n, 0) if not is_static(n) and holds(less(-1, n)) else n for n in numbers]
    wanted = _within(wanted, shape, source)
    rest = math.prod(source) // (math.prod(n for n in wanted if n != -1) or 1)
    return tensors.reshape(x, [rest if n == -1 else n for n in wanted])


def _or_copied(number: Dim, own: Dim, source: tuple[Dim, ...]) -> Dim:
    """A size that the model has read off this tensor means itself, even where it comes to 0."""
    is_meant = not is_static(number) and set(elements_of(number)) <= set(elements_of(*source))
    return number if is_meant else select(equal(number, 0), own, number)


def _within(numbers: list[Dim], operand: Operand, source: tuple[Dim, ...]) -> list[Dim]:
    """No size is past the count of elements, or past the limit of one that nothing bounds."""
    sizes, count = computes.notes_of(operand).sizes if not is_static(*numbers) else None, most(math.prod(source))
    if sizes is None:
        return numbers
    top = min(count, max(sizes.limit, *map(most, source), 0))
    holds(
        *(at_most(n, top) for n in numbers if most(n) >= UNBOUNDED), code=OUT_OF_RANGE if top == count else PAST_LIMIT
    )
    return [n if most(n) < UNBOUNDED else clamped(n, -1, top) for n in numbers]


@onnx_op("Flatten")
def flatten(x: te.Tensor, *, axis: int = 1) -> te.Tensor:
    return tensors.reshape(x, [math.prod(shape_of(x)[:axis]), math.prod(shape_of(x)[axis:])])


@onnx_op("Squeeze")
def squeeze(x: te.Tensor, axes: Operand = None) -> te.Tensor:
    dropped = {normalize_axis(axis, x.ndim) for axis in listed(axes, "axes")}
    # Without axes the rank would follow the sizes, so a symbolic one must not be 1.
    holds(*(equal(shape_of(x)[axis], 1) for axis in dropped))
    holds(*(1 - equal(n, 1) for n in shape_of(x) if not (dropped or is_static(n))))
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


@onnx_op("Expand", fails_on={1: "negative_size"}, sizing=(1,))
def expand(x: te.Tensor, shape: Operand) -> te.Tensor:
    wider = computes.broadcast_shape(shape_of(x), listed_sizes(shape, "shape"))
    return compute(wider, lambda i: x(*computes.broadcast_index(shape_of(x), i, wider)))


class Run(NamedTuple):
    """The positions `first + n * step` of an axis, for n up to `length`."""

    first: Dim
    length: Dim
    step: int = 1


def _take_runs(x: te.Tensor, runs: dict[int, Run]) -> te.Tensor:
    def position(axis: int, i: PrimExpr) -> PrimExpr:
        if axis not in runs:
            return i
        (first, count, step), extent = runs[axis], shape_of(x)[axis]
        at = first + i * (step if most(count) > 1 else 1)
        return at if is_static(first, count, extent) else computes.in_range(at, extent)

    shape = [runs[axis].length if axis in runs else extent for axis, extent in enumerate(shape_of(x))]
    return compute(shape, lambda index: x(*map(position, range(x.ndim), index)))


def _from_either_end(position: Dim, extent: Dim) -> Dim:
    return select(less(position, 0), position + extent, position)


@onnx_op("Slice", sizing=(1, 2))
def slice_(x: te.Tensor, starts: Operand, ends: Operand, axes: Operand = None, steps: Operand = None) -> te.Tensor:
    starts, runs = listed(starts, "starts"), {}
    axes, steps = listed(axes, "axes") or range(len(starts)), listed(steps, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, listed(ends, "ends"), steps, strict=True):
        if not step:
            raise invalid("bad_attr", "steps", "holds a 0; give a step forward or back")
        extent, backward = shape_of(x)[axis], int(step < 0)
        # Unlike Python, ONNX takes a start before the first element as the first, in either direction.
        first = clamped(_from_either_end(start, extent), 0, extent - backward)
        last = clamped(_from_either_end(end, extent), -backward, extent - backward)
        stride = min(abs(step), most(extent) + 1)
        count = ceil_divide(maximum(first - last if backward else last - first, 0), stride)
        runs[normalize_axis(axis, x.ndim)] = Run(first, minimum(count, extent), -stride if backward else stride)
    return _take_runs(x, runs)


@onnx_op("Split", sizing=(1,))
def split(
    x: te.Tensor, split: Operand = None, *, axis: int = 0, num_outputs: int = 0, output_count: int
) -> list[te.Tensor]:
    axis = normalize_axis(axis, x.ndim)
    extent, given = shape_of(x)[axis], listed(split, "split")
    holds(*(less(-1, size) for size in given), *[equal(sum(given), extent)] * bool(given))
    # Only `num_outputs` lets the last part be shorter.
    holds(1 if given or num_outputs else equal(extent % output_count, 0))
    sizes = [clamped(size, 0, most(extent)) for size in given]
    sizes = sizes or [ceil_divide(extent, num_outputs or output_count)] * output_count
    ends = [minimum(end, extent) for end in accumulate(sizes, initial=0)]
    counts = sizes if given and not is_static(extent, *given) else [b - a for a, b in pairwise(ends)]
    return [_take_runs(x, {axis: Run(first, count)}) for first, count in zip(ends, counts, strict=False)]


def repeated(x: te.Tensor, axis: int, count: int) -> te.Tensor:
    shape = replaced(shape_of(x), axis, shape_of(x)[axis] * count)
    return x if count == 1 else compute(shape, lambda i: x(*replaced(i, axis, i[axis] // count)))


def take(x: te.Tensor, axis: int, table: np.ndarray) -> te.Tensor:
    """The elements at these known positions along an axis."""
    extent = shape_of(x)[axis]
    repeats = len(table) // max(extent, 1)
    shape = replaced(shape_of(x), axis, len(table))
    if repeats and np.array_equal(table, np.arange(extent).repeat(repeats)):
        return repeated(x, axis, repeats)
    positions = constant(table.astype("int64"))
    return compute(shape, lambda i: x(*replaced(i, axis, positions(i[axis]))))


@onnx_op("Pad", sizing=(1,))
def pad(
    x: te.Tensor, pads: Operand, value: Operand = None, axes: Operand = None, *, mode: str = "constant"
) -> te.Tensor:
    one_of("mode", mode, "constant", "edge", "reflect", "wrap")
    widths, padded_axes = np.zeros((2, x.ndim), object), listed(axes, "axes") or list(range(x.ndim))
    widths[:, padded_axes] = np.array(listed(pads, "pads"), object).reshape(2, -1)
    before, after = ([_width(n, pads, size) for n, size in zip(side, shape_of(x), strict=True)] for side in widths)
    if mode == "constant":
        if not isinstance(value, te.Tensor):
            return tensors.pad(x, before, after, value or 0)
        inside = tensors.pad(compute(shape_of(x), lambda _: tirx.const(True, "bool")), before, after)
        zero_padded = tensors.pad(x, before, after)

        def element(index: Indices) -> PrimExpr:
            return tirx.if_then_else(inside(*index), zero_padded(*index), scalar(value))

        return compute(shape_of(zero_padded), element)
    for axis, (extent, first, last) in enumerate(zip(shape_of(x), before, after, strict=True)):
        if not is_static(extent, first, last):
            x = _repeating(x, axis, first, last, mode) if first or last else x
            continue
        kept = np.arange(max(-int(first), 0), int(extent) - max(-int(last), 0))
        if not len(kept) and max(first, last) > 0:
            raise invalid("bad_shape", "pads", f"axis {axis} is empty, so there is nothing to repeat")
        x = take(x, axis, np.pad(kept, (max(first, 0), max(last, 0)), mode))  # type: ignore[call-overload]
    return x


def _width(width: Dim, pads: Operand, extent: Dim) -> Dim:
    """It may be negative."""
    return width if most(abs(width)) < UNBOUNDED else limited(width + most(extent), pads, most(extent)) - most(extent)


def _repeating(x: te.Tensor, axis: int, before: Dim, after: Dim, mode: str) -> te.Tensor:
    extent = shape_of(x)[axis]
    first, count = maximum(-before, 0), extent - maximum(-before, 0) - maximum(-after, 0)
    holds(less(0, count))
    count = maximum(count, 1)

    def element(i: Indices) -> PrimExpr:
        at = i[axis] - maximum(before, 0)
        if mode == "edge":
            outside = tirx.Select(at < 0, computes.as_expr(0), computes.as_expr(count - 1))
        elif mode == "wrap":
            outside = at % count
        else:
            phase = at % maximum(2 * count - 2, 1)
            outside = tirx.Select(phase < count, phase, (2 * count - 2) - phase)
        inner, outer = (x(*replaced(i, axis, each + first)) for each in (at, outside))
        return tirx.if_then_else(tirx.all(at >= 0, at < count), inner, outer)

    return compute(replaced(shape_of(x), axis, before + extent + after), element)


onnx_op("Transpose")(lambda x, *, perm=None: tensors.transpose(x, perm or range(x.ndim)[::-1]))
onnx_op("Concat")(lambda *x, axis: tensors.concat(x, axis))
onnx_op("Tile", fails_on={1: "negative_size"}, sizing=(1,))(
    lambda x, repeats: tensors.tile(x, listed_sizes(repeats, "repeats"))
)
