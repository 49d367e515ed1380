"""ONNX ops that choose elements by their values.

Where the data decides how many are chosen, the outputs have room for the most, and one more result gives the number.
"""

import math
from functools import partial

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import at_most, clamped, minimum, most
from ops.library import computes, extern, tensors
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, elementwise, number, primitive, shape_of
from ops.library.onnx import Operand, listed, onnx_op


def _flat(x: te.Tensor) -> te.Tensor:
    return tensors.reshape(x, [math.prod(shape_of(x))])


def _compacted(mask: te.Tensor) -> tuple[te.Tensor, te.Tensor]:
    """The positions at which a vector is true, and their number."""
    count = tensors.reduce(mask, "add", [0], lambda flag: flag.astype("int64"))
    return extern.true_positions(mask), tensors.reshape(count, [])


def _taken(x: te.Tensor, axis: int, positions: te.Tensor) -> te.Tensor:
    shape = computes.replaced(shape_of(x), axis, shape_of(positions)[0])
    return compute(shape, lambda i: x(*computes.replaced(i, axis, positions(i[axis]))))


def _is_nan(value: PrimExpr) -> PrimExpr:
    return primitive("isnan", value, dtype="bool")


@onnx_op("TopK", fails_on={1: "excess_count"}, sizing=(1,))
def top_k(x: te.Tensor, k: Operand, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[te.Tensor]:
    """The results are always sorted, which `sorted` of 0 allows."""
    axis, (count,) = computes.normalize_axis(axis, x.ndim), listed(k, "k")
    extent, others = shape_of(x)[axis], [each for each in range(x.ndim) if each != axis]
    if not computes.holds(at_most(0, count), at_most(count, extent)):
        raise invalid("bad_shape", "k", f"{count} of the {extent} values on axis {axis} are asked for; ask for fewer")
    count = clamped(count, 0, most(extent))
    row_shape = [shape_of(x)[each] for each in others]
    keys = tensors.reshape(tensors.transpose(x, [*others, axis]), [math.prod(row_shape), extent, 1])
    by_row = tensors.reshape(extern.first_in_order(keys, count, bool(largest)), [*row_shape, count])
    positions = tensors.transpose(by_row, np.argsort([*others, axis]).tolist())
    return [compute(shape_of(positions), lambda i: x(*computes.replaced(i, axis, positions(*i)))), positions]


@onnx_op("NonZero")
def non_zero(x: te.Tensor) -> list[te.Tensor]:
    # As in ONNX Runtime, a scalar counts as a vector.
    shape = shape_of(x) or (1,)
    positions, count = _compacted(_flat(elementwise(lambda value: tirx.Cast("bool", value), x)))

    def coordinate(place: PrimExpr, axis: int) -> PrimExpr:
        return primitive("fmod", primitive("divide", place, math.prod(shape[axis + 1 :])), shape[axis])

    def element(i: Indices) -> PrimExpr:
        return computes.choose(i[0], range(len(shape)), partial(coordinate, positions(i[1])))

    return [compute([len(shape), *shape_of(positions)], element), count]


@onnx_op("Compress")
def compress(x: te.Tensor, condition: te.Tensor, *, axis: int | None = None) -> list[te.Tensor]:
    x, axis = (_flat(x), 0) if axis is None else (x, computes.normalize_axis(axis, x.ndim))
    shared = minimum(shape_of(x)[axis], *shape_of(condition))
    positions, count = _compacted(compute([shared], lambda i: condition(*i)))
    return [_taken(x, axis, positions), count]


def _starts_of_runs(rows: te.Tensor) -> te.Tensor:
    """Whether each row of a matrix differs from the one before it."""

    def differs(index: Indices) -> PrimExpr:
        mine, previous = rows(*index), rows(tirx.Max(index[0] - 1, number(0, "int64")), index[1])
        differs = primitive("not_equal", mine, previous, dtype="bool")
        return tirx.all(differs, tirx.Not(tirx.all(_is_nan(mine), _is_nan(previous))))

    changes = tensors.reduce(compute(shape_of(rows), differs), "maximum", [1])
    return compute(shape_of(rows)[:1], lambda i: tirx.any(i[0] < 1, changes(i[0], 0) > 0))


def _sorting_order(rows: te.Tensor) -> te.Tensor:
    return _flat(extern.first_in_order(tensors.reshape(rows, [1, *shape_of(rows)]), shape_of(rows)[0], False))


def _inverted(order: te.Tensor) -> te.Tensor:
    column = compute([*shape_of(order), 1], lambda i: i[0])
    return _flat(extern.scatter(column, order, column, None))


@onnx_op("Unique")
def unique(x: te.Tensor, *, axis: int | None = None, sorted: int = 1) -> list[te.Tensor]:
    x, axis = (_flat(x), 0) if axis is None else (x, computes.normalize_axis(axis, x.ndim))
    length, others = shape_of(x)[axis], [each for each in range(x.ndim) if each != axis]
    width = math.prod(shape_of(x)[each] for each in others)
    rows = tensors.reshape(tensors.transpose(x, [axis, *others]), [length, width])
    order = _sorting_order(rows)
    is_start = _starts_of_runs(_taken(rows, 0, order))
    starts, count = _compacted(is_start)

    # The sort is stable, so a run of equal rows starts with their first occurrence.
    firsts = _taken(order, 0, starts)
    ends = compute([length], lambda i: tirx.if_then_else(i[0] + 1 < count(), starts(i[0] + 1), number(length, "int64")))
    counts = elementwise(lambda start, end: end - start, starts, ends)
    runs_so_far = tensors.scan(elementwise(lambda flag: flag.astype("int64"), is_start), "add", 0, False, False)
    inverse = _taken(elementwise(lambda runs: runs - 1, runs_so_far), 0, _inverted(order))
    if not sorted:
        keys = compute([length, 1], lambda i: tirx.Select(i[0] < count(), firsts(i[0]), number(length, "int64")))
        by_occurrence = _sorting_order(keys)
        firsts, counts = _taken(firsts, 0, by_occurrence), _taken(counts, 0, by_occurrence)
        inverse = _taken(_inverted(by_occurrence), 0, inverse)
    return [_taken(x, axis, firsts), firsts, inverse, counts, count]


def _corners(boxes: te.Tensor, centred: bool) -> te.Tensor:
    def corner(index: Indices) -> PrimExpr:
        a, b = (boxes(*index[:2], index[2] % 2 + offset) for offset in (0, 2))
        if centred:
            half = primitive("multiply", b, 0.5)
            return tirx.Select(index[2] < 2, a - half, a + half)
        return tirx.Select(index[2] < 2, primitive("minimum", a, b), primitive("maximum", a, b))

    return compute(shape_of(boxes), corner)


def _scalar_or_zero(x: te.Tensor | None, dtype: str) -> te.Tensor:
    return computes.constant(np.zeros((), dtype)) if x is None else x if x.ndim == 0 else tensors.reshape(x, [])


@onnx_op("NonMaxSuppression")
def non_max_suppression(
    boxes: te.Tensor,
    scores: te.Tensor,
    limit: te.Tensor | None = None,
    iou_threshold: te.Tensor | None = None,
    score_threshold: te.Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> list[te.Tensor]:
    if scores.ndim != 3 or not computes.fits(shape_of(boxes), (shape_of(scores)[0], shape_of(scores)[2], 4)):
        problem = f"the boxes are {list(shape_of(boxes))} and the scores {list(shape_of(scores))}"
        raise invalid("bad_shape", "inputs", f"{problem}; give [images, boxes, 4] and [images, classes, boxes]")
    if center_point_box not in (0, 1):
        raise invalid("bad_attr", "attrs.center_point_box", f"{center_point_box} names no box format; use 0 or 1")
    images, classes, room = shape_of(scores)
    boxes = tensors.conformed(boxes, (images, room, 4))
    known_limit = 0 if limit is None else computes.notes_of(limit).value
    if known_limit is not None:
        room = clamped(int(np.asarray(known_limit).item()), 0, room)
    if score_threshold is not None:
        floor, never = _scalar_or_zero(score_threshold, "float32"), number(math.nan, dtype_of(scores))
        scores = elementwise(lambda score, least: tirx.Select(score > least, score, never), scores, floor)
    settings = _scalar_or_zero(iou_threshold, "float32"), _scalar_or_zero(limit, "int64")
    chosen = _flat(extern.suppress(_corners(boxes, bool(center_point_box)), scores, *settings, room))
    slots, count = _compacted(elementwise(lambda box: box >= 0, chosen))

    def entry(index: Indices) -> PrimExpr:
        slot, column = slots(index[0]), index[1]
        group = primitive("divide", slot, room)
        image, label = primitive("divide", group, classes), primitive("fmod", group, classes)
        return tirx.Select(column < 1, image, tirx.Select(column < 2, label, chosen(slot)))

    return [compute([*shape_of(slots), 3], entry), count]
