"""Choose the order of each stage's axes in memory."""

import math

from ops.ir.dimensions import most, typical
from ops.ir.expressions import Expr, subexpressions
from ops.ir.indices import Axis, Index, flat_address
from ops.ir.module import Module
from ops.ir.stages import Stage, storage_order
from ops.passes.fusion_budgets import reads_at


def choose_layouts(module: Module) -> None:
    """A schedule may ask for channels last. Stages that leave axes in place carry that on, so no layer transposes."""
    for stage in module.stages:
        rank = len(stage.shape)
        if stage.combine and stage.schedule:
            stage.order = (0, *range(2, rank), 1) if stage.schedule.channels_last else stage.order
        elif stage.asks_order and not stage.stored:
            stage.stored = storage_order(stage.reads[0].data)[-1:] != storage_order(stage)[-1:]
        elif not stage.stored or (stage.pieces and stage.order == tuple(range(rank))):
            orders = [
                (typical(read.data.size), order) for read in stage.reads if (order := _order_through(read, stage))
            ]
            stage.order = max(orders)[1] if orders else stage.order


def _order_through(read: Expr, reader: Stage) -> tuple[int, ...] | None:
    """The reader's layout in which it follows its source through memory. A transposition then moves nothing."""
    source, rank = read.data, len(reader.shape)
    if _keeps_axes(read, rank):
        return source.order if source.body else None
    axes = [index.data for index in read.args if index.op == "axis"]
    if len(read.args) == rank and sorted(axes) == list(range(rank)) and not source.is_constant:
        return tuple(axes[axis] for axis in source.order)
    return _order_of_view(reader) if reader.is_view and storage_order(source) != sorted(storage_order(source)) else None


def _order_of_view(view: Stage) -> tuple[int, ...] | None:
    """By the strides in its source, where a reshape leaves it any, as when it makes tokens of an image's pixels."""
    axes = [Axis(extent or 1) for extent in view.shape]
    ((source, point),) = reads_at(view, tuple(map(Index.of, axes)))
    address = flat_address(list(point), source.shape, source.order)
    strides = [most(address.stride(axis)) if axis.extent != 1 else math.inf for axis in axes]
    return (
        tuple(sorted(range(len(axes)), key=lambda at: -strides[at]))
        if address.is_affine and min(strides, default=0) > 0
        else None
    )


def _keeps_axes(read: Expr, rank: int) -> bool:
    return len(read.args) == rank and all(
        leaf.data in (position, *range(rank, leaf.data + 1))
        for position, index in enumerate(read.args)
        for leaf in subexpressions(index)
        if leaf.op == "axis"
    )
