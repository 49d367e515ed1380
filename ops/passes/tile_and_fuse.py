"""Tile-and-fuse: choose runs of stages to compute tile by tile, so that what lies between them stays in the cache."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ops.ir.dimensions import Dim, is_static, least, typical
from ops.ir.module import Module, TileGroup
from ops.ir.sizes import follows_from_dims
from ops.ir.stages import Stage, storage_order
from ops.ir.storage import Box, Span, hull, shape_of_box, whole
from ops.passes.bounds_inference import boxes_read
from ops.passes.costs import cost_of
from ops.passes.row_fusion import Rows
from ops.passes.sliding_tiles import can_slide, sliding_tile

MAX_STAGES, MAX_TILES = 16, 256
# In vector instructions: for a byte that leaves the second cache and comes back, and for one that is only read.
SPILL_COST, FETCH_COST = 0.5, 0.15
STEP_COST = 1500
# Shares of the second cache: what one tile may use, and the sizes at which a tensor starts and ends spilling.
TILE_SHARE, SPILL_SHARES = 0.6, (0.3, 0.8)


def tile_and_fuse(module: Module) -> None:
    """No group splits one of rows."""
    roots, planner = module.roots, _Planner(module)
    cannot_start = {stage for rows in module.row_groups for stage in rows[1:]}
    cannot_end = {stage for rows in module.row_groups for stage in rows[:-1]}
    # For the first n roots: the most that can be gained, and the last group that does so.
    best: list[tuple[float, TileGroup]] = [(0, TileGroup(()))]
    for end, last in enumerate(roots, 1):
        tiled = () if last in cannot_end else planner.groups_ending_at(end - 1)
        options = [
            (0.0, TileGroup((last,))),
            *((gain, group) for gain, group in tiled if group.stages[0] not in cannot_start),
        ]
        totals = sorted(((best[end - len(x.stages)][0] + gain, x) for gain, x in options), key=lambda each: -each[0])
        best.append(next(each for each in totals if each[1].repeats is None or can_slide(each[1])))
    groups, end = [], len(roots)
    while end:
        groups.append(best[end][1])
        end -= len(groups[-1].stages)
    module.tile_groups = [group for group in reversed(groups) if group.tiles]


def _bytes(stage: Stage, box: Box) -> int:
    return typical(math.prod(shape_of_box(box))) * stage.dtype.itemsize


def _inner_tile(group: TileGroup) -> Box:
    """It has a neighbour on each side along every axis that is cut, where there is such a tile."""
    along_axes = (list(dict.fromkeys(spans)) for spans in zip(*group.tiles, strict=True))
    return tuple(spans[len(spans) > 2] for spans in along_axes)


def _sizes_around(root: Stage, module: Module) -> list[Dim]:
    stages = [root, *boxes_read(root, whole(root.shape)), *filter(None, [module.roots[root]])]
    stages += [alias.base for each in stages if (alias := module.aliases.get(each))]
    return [size for each in stages for size in (*each.shape, *each.reduce_shape)]


class _Planner:
    def __init__(self, module: Module) -> None:
        self.roots, self.order, self.target, rows = module.roots, list(module.roots), module.target, Rows(module)
        self.unspilled = {*module.aliases, *(stage for each in module.row_groups for stage in rows.local_stages(each))}
        sizes = {root: _sizes_around(root, module) for root in self.roots}
        self.dynamic = {root for root in self.roots if not is_static(*sizes[root])}
        # `set_dims` counts the tiles, and each needs an element.
        self.untiled = {*module.effects, *(self.dynamic & {stage for each in module.row_groups for stage in each})}
        self.untiled |= {x for x in self.dynamic if not (follows_from_dims(*sizes[x]) and min(map(least, sizes[x])))}
        self.untiled |= {
            x for x, inner in self.roots.items() if inner and inner.schedule and not inner.schedule.is_tiled
        }
        self.aliased: defaultdict[Stage, set[Stage]] = defaultdict(set)
        for piece, alias in module.aliases.items():
            self.aliased[alias.base].add(piece)
        positions = {root: position for position, root in enumerate(self.order)}
        self.last_reader = {
            root: max(map(positions.__getitem__, each), default=0) for root, each in module.readers.items()
        }
        self.last_reader |= dict.fromkeys(module.outputs, len(self.order))

    def _can_be_tiled(self, root: Stage) -> bool:
        return not (root.extern or root.scan or root.plain or root in self.untiled)

    def _cuts_register_tiles(self, root: Stage, box: Box) -> bool:
        reduction = self.roots[root]
        if not (reduction and reduction.schedule):
            return False
        multiples = reduction.schedule.tile
        # A convolution's vectors lie along its channels, which a reader with another layout would cut first.
        if reduction.schedule.channels_last and len(box) > 1 and box[1].size != root.shape[1]:
            lanes = self.target.vector_bytes // reduction.dtype.itemsize
            if typical(box[1].size) % (2 * lanes):
                return True
        return any(
            part.size != extent and typical(part.size) % size
            for part, size, extent in zip(box, multiples, root.shape, strict=False)
        )

    def groups_ending_at(self, position: int) -> Iterator[tuple[float, TileGroup]]:
        last, earlier = self.order[position], list[Stage]()
        for stage in self.order[max(0, position - MAX_STAGES + 1) : position][::-1]:
            is_alike = (stage in self.dynamic) == (last in self.dynamic)
            if not (is_alike and self._can_be_tiled(stage)) or self.last_reader[stage] > position:
                break
            earlier.append(stage)
        if self._can_be_tiled(last) and not last.pieces and any(map(self._spill_cost, earlier)):
            for alone in _ways_to_cut(last, last in self.dynamic):
                yield from self._gains([last, *earlier], alone)

    def _spill_cost(self, stage: Stage) -> float:
        size, (first, last) = _bytes(stage, whole(stage.shape)), SPILL_SHARES
        spilled = min(max((size / self.target.l2_bytes - first) / (last - first), 0), 1)
        return 0 if stage in self.unspilled else SPILL_COST * size * spilled

    def _work(self, root: Stage) -> float:
        """Vector instructions for one element."""
        reduction = self.roots[root]
        terms = typical(math.prod(reduction.reduce_shape)) if reduction else 0
        return (terms + min(cost_of(root.body), 4)) * root.dtype.itemsize / self.target.vector_bytes

    def _gains(self, backwards: list[Stage], alone: TileGroup) -> Iterator[tuple[float, TileGroup]]:
        """Of ever longer groups, judged by an inner tile."""
        boxes, awaited, tiles = {backwards[0]: _inner_tile(alone)}, set[Stage](), alone.usual_count
        gain, weights, busiest = 0.0, 0, 0
        for count, stage in enumerate(backwards, 1):
            if stage not in boxes or self._cuts_register_tiles(stage, boxes[stage]):
                return
            reads = boxes_read(stage, boxes[stage])
            for source, box in reads.items():
                boxes[source] = hull(boxes.get(source, box), box)
            constants = sum(_bytes(source, box) for source, box in reads.items() if source.is_constant)
            if not self.aliased[stage]:
                used = sum(_bytes(source, box) for source, box in reads.items()) + _bytes(stage, boxes[stage])
                busiest = max(busiest, used - constants)
            reduction = self.roots[stage]
            weights += constants * (reduction.schedule.weight_growth if reduction and reduction.schedule else 1)
            room = self.target.l2_bytes * TILE_SHARE - busiest
            # In a batch of short rows, the weights would be fetched for a few elements each.
            if room < weights * (sum(span.slides for span in alone.tiles[0]) > 1):
                return
            repeated = typical(math.prod(shape_of_box(boxes[stage]))) * tiles - typical(stage.size)
            gain -= STEP_COST * tiles
            if count > 1:
                gain += self._spill_cost(stage) - repeated * self._work(stage)
                awaited = (awaited | self.aliased[stage]) - {stage}
                refetched = FETCH_COST * weights * (tiles - 1) if weights > room else 0
                if not awaited:
                    yield gain - refetched, replace(alone, stages=tuple(reversed(backwards[:count])))


def _ways_to_cut(stage: Stage, is_dynamic: bool) -> Iterator[TileGroup]:
    """Along one axis, with the axes outside it cut into single elements. Even counts divide among threads."""
    axes, shape = storage_order(stage)[:-1], list(map(typical, stage.shape))
    for at, axis in enumerate(axes):
        extent, outer = shape[axis], math.prod(shape[each] for each in axes[:at])
        counts = (count for count in (2, 4, 6, 8, 10, 12, 14, 16, 20, 28, 32, 40, 56, 80, 128) if count < extent)
        for height in sorted({1, *(-(-extent // count) for count in counts)}):
            if outer * -(-extent // height) <= MAX_TILES:
                steps = dict.fromkeys(axes[:at], 1) | {axis: height}
                if not is_dynamic:
                    parts = (_parts(n, steps.get(each, n)) for each, n in enumerate(shape))
                    yield TileGroup((stage,), tuple(product(*parts)))
                elif outer * extent > height:
                    yield sliding_tile(stage, {each: n for each, n in steps.items() if stage.shape[each] != 1})


def _parts(extent: int, size: int) -> list[Span]:
    return [Span(start, min(start + size, extent)) for start in range(0, extent, size)]
