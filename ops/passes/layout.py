"""Choose the order of each stage's axes in memory."""

from ops.ir.expressions import Expr, subexpressions
from ops.ir.module import Module
from ops.ir.stages import Stage


def choose_layouts(module: Module) -> None:
    """A schedule may ask for channels last. Stages that leave axes in place carry that on, so no layer transposes."""
    for stage in module.stages:
        rank = len(stage.shape)
        if stage.combine and stage.schedule:
            stage.order = (0, *range(2, rank), 1) if stage.schedule.channels_last else stage.order
        elif not stage.stored or (stage.pieces and stage.order == tuple(range(rank))):
            orders = [(read.data.size, order) for read in stage.reads if (order := _order_through(read, stage))]
            stage.order = max(orders)[1] if orders else stage.order


def _order_through(read: Expr, reader: Stage) -> tuple[int, ...] | None:
    """The reader's layout in which it follows its source through memory. A transposition then moves nothing."""
    source, rank = read.data, len(reader.shape)
    if _keeps_axes(read, rank):
        return source.order if source.body else None
    axes = [index.data for index in read.args if index.op == "axis"]
    if len(read.args) == rank and sorted(axes) == list(range(rank)) and not source.is_constant:
        return tuple(axes[axis] for axis in source.order)
    return None


def _keeps_axes(read: Expr, rank: int) -> bool:
    return len(read.args) == rank and all(
        leaf.data in (position, *range(rank, leaf.data + 1))
        for position, index in enumerate(read.args)
        for leaf in subexpressions(index)
        if leaf.op == "axis"
    )
