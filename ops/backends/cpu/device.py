"""The CPU device."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from opforge.graph import Call, Graph, ParallelRegion, Program, Step, Tensor
from opforge.plugin import Device, Kernel, Target
from ops.backends.cpu.steps import Functions
from ops.backends.cpu.targets import TARGETS
from ops.ir.stages import Stage
from ops.passes.aliasing import Storage, choose_aliases
from ops.passes.attention import with_fused_attention
from ops.passes.bounds_inference import Box, whole
from ops.passes.fusion import fuse, separate_outputs
from ops.passes.layout import choose_layouts
from ops.passes.row_fusion import Rows
from ops.passes.stage_lowering import lower_to_stages
from ops.passes.tile_and_fuse import choose_tile_groups
from ops.passes.tile_buffers import tiles_of
from ops.registry import registry


def build(graph: Graph, kernels: Mapping[Call, Kernel], target: Target, prefix: str) -> Program:
    stages, outputs = lower_to_stages(*with_fused_attention(graph, kernels))
    choose_layouts(stages)
    outputs = separate_outputs(stages, outputs)
    roots = fuse(stages, outputs)
    real_shapes = outputs[len(graph.outputs) :]
    for stage in real_shapes:
        stage.buffer = Tensor(stage.node, stage.shape, stage.dtype)
    for stage, tensor in zip(outputs, graph.outputs, strict=False):
        real_shape = real_shapes.pop(0).buffer if tensor.real_shape else None
        stage.buffer = Tensor(tensor.name, tensor.shape, tensor.dtype, real_shape=real_shape)
    for stage in roots:
        stage.buffer = stage.buffer or Tensor(stage.node, stage.shape, stage.dtype)

    aliases = choose_aliases(roots)
    storages = {piece: Storage.own(each.base).moved(each.corner) for piece, each in aliases.items()}
    functions, steps = Functions(target, prefix), list[Step | ParallelRegion]()
    rows = Rows(roots, [*outputs, *aliases], target)

    def task(members: Sequence[Stage], boxes: Mapping[Stage, Box], places: Mapping[Stage, Storage]) -> Iterator[Step]:
        for row_group in rows.groups(members, boxes):
            if len(row_group) > 1:
                yield from functions.fused_steps(row_group, rows.nests(row_group, boxes, places))
            else:
                yield from functions.steps(row_group[0], roots[row_group[0]], boxes[row_group[0]], places)

    chosen = choose_tile_groups(roots, outputs, aliases, rows, target)
    for is_tiled, groups in groupby(chosen, lambda group: bool(group.tiles)):
        if is_tiled:
            for group in groups:
                tiles = tiles_of(group, aliases, storages)
                steps.append(
                    ParallelRegion(tuple(tuple(task(group.stages, tile.boxes, tile.storages)) for tile in tiles))
                )
        else:
            untiled = [root for group in groups for root in group.stages]
            steps += task(untiled, {root: whole(root.shape) for root in untiled}, storages)
    buffers = tuple(stage.buffer for stage in outputs[: len(graph.outputs)] if stage.buffer)
    return Program((functions.compile(),), tuple(steps), graph.inputs, buffers, functions.scratch_bytes)


registry.add(Device("cpu", TARGETS, build))
