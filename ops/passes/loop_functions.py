"""Lower each stored stage, group of rows and tile to the loop nests of one function."""

import math
from collections.abc import Mapping

from ops.ir.module import LoopFunction, Module
from ops.ir.stages import Stage
from ops.ir.storage import Box, Storage, shape_of_box, whole
from ops.passes.loop_nests import nests_of
from ops.passes.row_fusion import Rows
from ops.passes.tile_buffers import tiles_of


def lower_to_loops(module: Module) -> None:
    rows, wholes = Rows(module), {root: whole(root.shape) for root in module.roots}
    storages = {piece: Storage.own(alias.base).moved(alias.corner) for piece, alias in module.aliases.items()}

    def function(stages: list[Stage], boxes: Mapping[Stage, Box], places: Mapping[Stage, Storage]) -> LoopFunction:
        first = stages[0]
        if len(stages) > 1:
            nests = rows.nests(stages, boxes, places)
        else:
            nests = [] if first.extern else nests_of(first, module.roots[first], boxes[first], places)
        return LoopFunction(stages, nests, math.prod(shape_of_box(boxes[first])))

    tiled = {stage: group for group in module.tile_groups for stage in group.stages}
    by_rows = {stage: group for group in module.row_groups for stage in group}
    for root in module.roots:
        if root not in tiled and root is (stages := by_rows.get(root, [root]))[0]:
            module.regions.append([[function(stages, wholes, storages)]])
        elif root in tiled and root is (group := tiled[root]).stages[0]:
            if group.repeats is not None:
                module.repeats[len(module.regions)] = group.repeats
            module.regions.append(
                [
                    [function(stages, tile.boxes, tile.storages) for stages in rows.groups(group.stages, tile.boxes)]
                    for tile in tiles_of(group, module.aliases, storages)
                ]
            )
