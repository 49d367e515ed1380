"""Decide which stages are stored. The rest are computed inside their readers."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ops.ir.dimensions import exact_quotient, is_static, least, most, typical
from ops.ir.expressions import Expr, subexpressions
from ops.ir.module import Module
from ops.ir.stages import Stage, storage_order
from ops.passes.costs import COSTS
from ops.passes.fusion_budgets import Budgets

MIN_SPREAD, MAX_MASK_COST = 8, 24


@dataclass(frozen=True)
class Use:
    """How often a stored `root` would evaluate a stage, by the reads in `path` that move or repeat elements."""

    root: Stage
    path: tuple[Expr, ...]
    count: int


def is_aligned(read: Expr, reader: Stage) -> bool:
    """Whether each element of the reader takes the element at its own index."""
    return (
        reader.combine is None
        and read.data.shape == reader.shape
        and all(
            n == 1 or (i.op, i.data) == ("axis", axis)
            for axis, (i, n) in enumerate(zip(read.args, reader.shape, strict=True))
        )
    )


def fuse(module: Module) -> None:
    module.roots = _roots(module.stages, [*module.outputs, *module.effects])
    while module.max_buffers and (cuts := _crowding(module.roots, module.max_buffers)):
        for stage in cuts:
            stage.stored = True
        module.roots = _roots(module.stages, [*module.outputs, *module.effects])


def _crowding(roots: Collection[Stage], max_buffers: int) -> list[Stage]:
    """The fused stages to store, where a function would read more buffers than this."""
    # Each piece of a concatenation is a nest of its own.
    tops = (top for root in roots for top in ([piece for piece, _ in root.pieces if piece not in roots] or [root]))
    crowded = [top for top in tops if len(_stored_sources(top, roots)) > max_buffers]
    return [read.data for top in crowded for read in top.reads if read.data.body and not read.data.stored]


def _stored_sources(top: Stage, roots: Collection[Stage]) -> set[Stage]:
    seen, pending = set[Stage](), [top]
    while pending:
        new = {read.data for read in pending.pop().reads} - seen
        seen |= new
        pending += (stage for stage in new if stage not in roots)
    return {stage for stage in seen if stage in roots or stage.body is None}


def _roots(stages: list[Stage], outputs: list[Stage]) -> dict[Stage, Stage | None]:
    follows_reduction = set()
    for stage in stages:
        if stage.combine or any(read.data in follows_reduction and is_aligned(read, stage) for read in stage.reads):
            follows_reduction.add(stage)

    uses: defaultdict[Stage, set[Use]] = defaultdict(set)
    masks = _spread_stages(stages)
    budgets = Budgets()
    roots: dict[Stage, Stage | None] = {}
    wanted = set(outputs)
    for stage in reversed(stages):
        if not stage.size or not (uses[stage] or stage in wanted):
            continue
        wanted.update(stage.operands)
        mine = uses[stage]
        is_mask = stage in masks and any(_inlines_operands(roots[use.root]) for use in mine)
        if (
            stage.stored
            or not (is_mask or _can_inline(stage, mine, roots, stage in follows_reduction))
            or not budgets.has_room_for(stage)
        ):
            roots[stage], mine = None, {Use(stage, (), typical(stage.size))}
        budgets.place(stage, is_stored=stage in roots)
        if stage.combine:
            roots[next(iter(mine)).root] = stage
        for read in stage.reads:
            # An index that is clamped into an empty stage must end in a buffer, and not lead on to other indices.
            read.data.stored |= bool(read.data.body) and _may_read_nothing(stage, read.data)
            uses[read.data] |= {_through(use, read, stage) for use in mine}
    return dict(reversed(roots.items()))


def _inlines_operands(reduction: Stage | None) -> bool:
    return getattr(reduction and reduction.schedule, "inlines_operands", False)


def _spread_stages(stages: list[Stage]) -> set[Stage]:
    """Those that a few instructions make of far smaller ones, as a mask is made of positions."""
    if not any(map(_inlines_operands, stages)):
        return set()
    # The elements that each is made of, and the cost of one of its own.
    spread = dict[Stage, tuple[int, int]]()
    for stage in stages:
        if stage.body and not (stage.combine or stage.stored or stage.plain):
            sources = [spread.get(read.data) or (most(read.data.size), 0) for read in stage.reads]
            size = sum(size for size, _ in sources)
            cost = (0 if stage.is_view else COSTS.get(stage.body.op, 1)) + sum(cost for _, cost in sources)
            if size * MIN_SPREAD <= most(stage.size) and cost <= MAX_MASK_COST:
                spread[stage] = size, cost
    return set(spread)


def _may_read_nothing(reader: Stage, source: Stage) -> bool:
    points = reader.size * math.prod(reader.reduce_shape)
    return any(not is_static(n) and least(n) == 0 and exact_quotient(points, n) is None for n in source.shape)


def _through(use: Use, read: Expr, reader: Stage) -> Use:
    if is_aligned(read, reader):
        return use
    count = use.count * typical(math.prod(reader.reduce_shape))
    if reader.combine is None and reader.body and reader.body.op == "where":
        # A concatenation or padding takes each element once, though it is larger than what it reads.
        count = count * min(typical(read.data.size), typical(reader.size)) // typical(reader.size)
    return Use(use.root, (*use.path, read), count)


def _can_inline(stage: Stage, uses: set[Use], roots: dict[Stage, Stage | None], follows_reduction: bool) -> bool:
    if stage.plain or any(use.root.plain for use in uses):
        return False
    if stage.is_view:
        # Computing an address is free unless it divides within a loop that comes back to the same elements.
        divides = any(node.op in ("floor_divide", "mod") for node in subexpressions(*stage.reads))
        repeats = (roots[use.root] for use in uses if use.count > typical(stage.size))
        return not (divides and any(inner and not _inlines_operands(inner) for inner in repeats))
    if stage.recomputed:
        # A product packs its weights, but would compute its other operand in its innermost loop.
        in_product = any(
            (inner := roots[use.root]) and inner.schedule and use.count > typical(stage.size) for use in uses
        )
        return not in_product or all(read.data.is_constant for read in stage.reads)
    if len(uses) > 1:
        return False
    (use,) = uses
    if len(stage.pieces) > 1 and roots[use.root]:
        # Stored, its pieces are written in place. In a reduction, each term would choose among them.
        return False
    if not follows_reduction:
        return use.count <= typical(stage.size)
    # What follows a reduction belongs in its epilogue, so it does not move into a reader that would pull it away.
    fits = not use.path and use.root.scan is None and storage_order(use.root) == storage_order(stage)
    # A kernel finishes one reduction. Of another's, it reads the quantised result sooner than the wide sums.
    return fits and not ((stage.combine or stage.dtype in ("int8", "uint8")) and roots[use.root])
