"""Stages that work row by row, as in a softmax or a layer norm, run as one kernel on a few rows at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opforge.graph import Tensor
from ops.ir.dimensions import Dim, minimum, most, typical
from ops.ir.indices import Axis, Index
from ops.ir.module import Module
from ops.ir.nests import Block, Nest
from ops.ir.stages import Stage, storage_order
from ops.ir.storage import Box, Span, Storage, shape_of_box, whole
from ops.passes.bounds_inference import boxes_read
from ops.passes.loop_nests import nests_of

MAX_STAGES = 12
# Each thread has room for a block of the longest rows.
MAX_ROW_BYTES = 2**20


def fuse_rows(module: Module) -> None:
    module.readers = {root: set() for root in module.roots}
    boxes = {root: whole(root.shape) for root in module.roots}
    for root, box in boxes.items():
        for source in (*root.operands, *boxes_read(root, box)):
            module.readers.get(source, set()).add(root)
    module.row_groups = [group for group in Rows(module).groups(list(boxes), boxes) if len(group) > 1]


class Rows:
    def __init__(self, module: Module) -> None:
        self._roots, self._readers, self._target = module.roots, module.readers, module.target
        # These are stored, whoever reads them.
        self._kept = {*module.outputs, *module.aliases}
        self._effects = module.effects

    def groups(self, stages: Sequence[Stage], boxes: Mapping[Stage, Box]) -> Iterator[list[Stage]]:
        """The stages in order. A group starts with a reduction of rows, and takes in what builds on it."""
        at = 0
        while at < len(stages):
            group = [stages[at]]
            if shape := self._reduced_shape(stages[at], boxes[stages[at]]):
                for stage in stages[at + 1 : at + MAX_STAGES]:
                    if not self._joins(stage, group, shape, boxes):
                        break
                    group.append(stage)
            yield group
            at += len(group)

    def _is_simple(self, root: Stage) -> bool:
        reduction = self._roots[root]
        is_special = root.plain or root.extern or root.scan or root.pieces or root in self._effects
        return not (is_special or (reduction and reduction.schedule))

    def _reduced_shape(self, root: Stage, box: Box) -> tuple[Dim, ...] | None:
        """The shape that it reduces, if that has several rows, each dense, a vector or more long and in the cache."""
        reduction = self._roots[root]
        if reduction is None or not self._is_simple(root):
            return None
        source = max((read.data for read in reduction.reads), key=lambda each: typical(each.size), default=root)
        if len(source.shape) != len(root.shape) or source.size != root.size * math.prod(reduction.reduce_shape):
            return None
        along = [axis for axis, extent in enumerate(source.shape) if extent != root.shape[axis]]
        size = math.prod(reduction.reduce_shape) * source.dtype.arithmetic.itemsize
        is_dense = all(root.shape[axis] == 1 for axis in along) and storage_order(source)[-len(along) :] == along
        fits = self._target.vector_bytes <= most(size) <= MAX_ROW_BYTES and typical(size) <= self._target.l2_bytes // 4
        return source.shape if is_dense and fits and most(math.prod(shape_of_box(box))) > 1 else None

    def _joins(self, stage: Stage, group: list[Stage], shape: tuple[Dim, ...], boxes: Mapping[Stage, Box]) -> bool:
        first, box = group[0], boxes[stage]
        if stage.shape not in (first.shape, shape) or not self._is_simple(stage):
            return False
        if self._roots[stage] and self._reduced_shape(stage, box) != shape:
            return False
        across = [axis for axis, extent in enumerate(first.shape) if extent != 1]
        wanted = tuple(boxes[first][axis] if axis in across else Span(0, n) for axis, n in enumerate(stage.shape))
        rows_lead = storage_order(stage)[: len(across)] == storage_order(first)
        builds_on = any(stage in self._readers[each] for each in group)
        return box == wanted and rows_lead and builds_on and _stays_in_row(stage, set(group), across)

    def local_stages(self, group: list[Stage]) -> list[Stage]:
        """What only the group reads. One block of each lies in the thread's scratch space."""
        inner = (stage for stage in group[:-1] if stage not in self._kept)
        return [stage for stage in inner if self._readers[stage] <= set(group)]

    def nests(self, group: list[Stage], boxes: Mapping[Stage, Box], storages: Mapping[Stage, Storage]) -> list[Nest]:
        """The nests of one block of rows."""
        first, reduction = group[0], self._roots[group[0]]
        assert reduction is not None
        room = self._target.l1_bytes // 2 // (typical(math.prod(reduction.reduce_shape)) * reduction.dtype.itemsize)
        heights, origin, blocks = dict[int, Dim](), [Index.of(0)] * len(first.shape), list[Block]()
        for axis in reversed(storage_order(first)):
            rows = boxes[first][axis]
            is_whole = most(rows.size) <= room
            tallest = most(rows.size) if is_whole else 1 << max(room, 1).bit_length() - 1
            heights[axis] = height = tallest if tallest == 1 else minimum(tallest, rows.size)
            room = room // tallest if is_whole else 0
            blocks.insert(0, Block(Axis(rows.size - height + 1), height))
            origin[axis] = Index.of(blocks[0].first) + Index.of(rows.start)

        parts = {stage: whole(tuple(heights.get(axis, n) for axis, n in enumerate(stage.shape))) for stage in group}
        local = {stage: _one_block(stage, parts[stage], origin) for stage in self.local_stages(group)}
        places = {**storages, **local}
        return [
            replace(nest, blocks=tuple(blocks), is_local=stage in local)
            for stage in group
            for nest in nests_of(stage, self._roots[stage], parts[stage], places, origin)
        ]


def _one_block(stage: Stage, box: Box, origin: list[Index]) -> Storage:
    shape = shape_of_box(box)
    return Storage(Tensor(stage.node, shape, stage.dtype), shape, stage.order, (0,) * len(shape), tuple(origin))


def _stays_in_row(stage: Stage, group: set[Stage], across: list[int], in_row: bool = True) -> bool:
    """Whether each row reads only the same row of the group's stages."""
    for read in stage.reads:
        source = read.data
        same = in_row and len(source.shape) == len(stage.shape)
        same = same and all((read.args[axis].op, read.args[axis].data) == ("axis", axis) for axis in across)
        if source in group and not same:
            return False
        if source.buffer is None and not _stays_in_row(source, group, across, same):
            return False
    return True
