"""The computes that are procedures. Ops arrange their operands around these few, which each device implements."""

from tvm import te

from ops.ir.dimensions import Dim
from ops.library.computes import dtype_of, extern, shape_of


def first_in_order(keys: te.Tensor, count: Dim, descending: bool) -> te.Tensor:
    """For keys of [rows, items, parts], the first `count` items of each row once sorted, as their positions.

    Later parts break ties, and then positions do. NaN is greater than any number.
    """
    return extern("first_in_order", (shape_of(keys)[0], count), "int64", keys, descending=descending)


def true_positions(mask: te.Tensor) -> te.Tensor:
    """Where a vector is true, in order, and then zeros."""
    return extern("true_positions", shape_of(mask), "int64", mask)


def scatter(rows: te.Tensor, targets: te.Tensor, updates: te.Tensor, combine: str | None) -> te.Tensor:
    """A matrix whose row `targets[n]` takes in the row `updates[n]`, for each n in turn.

    `combine` names a primitive; None replaces the row. A target outside the matrix fails the run.
    """
    return extern("scatter", shape_of(rows), dtype_of(rows), rows, targets, updates, combine=combine)


def suppress(corners: te.Tensor, scores: te.Tensor, overlap: te.Tensor, limit: te.Tensor, room: Dim) -> te.Tensor:
    """For scores of [images, classes, boxes], the boxes that greedy suppression keeps, best first, and then -1.

    `corners` is [images, boxes, 4], the low corner and then the high one. A box goes if its score is NaN, or its
    intersection over union with a kept one is above `overlap`. A class keeps at most `limit` boxes, and has `room`.
    """
    return extern("suppress", (*shape_of(scores)[:2], room), "int64", corners, scores, overlap, limit)


def suppress_pixels(corners: te.Tensor, takes_part: te.Tensor, overlap: te.Tensor, limit: Dim) -> te.Tensor:
    """For boxes of whole pixels that come best first, which ones greedy suppression keeps, at most `limit` of a row.

    `corners` is [rows, boxes, 4] and `takes_part` is [rows, boxes]. Boxes that do not touch do not overlap at all.
    """
    return extern("suppress_pixels", shape_of(takes_part), "bool", corners, takes_part, overlap, limit=limit)
