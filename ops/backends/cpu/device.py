"""The CPU device."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from opforge.graph import Call, Fork, Graph, Program, Step, Tensor
from opforge.plugin import Device, Kernel, Target
from ops.backends.cpu.steps import Functions
from ops.backends.cpu.targets import TARGETS
from ops.ir.stages import Stage
from ops.passes.aliasing import Storage, lodge
from ops.passes.attention import with_fused_attention
from ops.passes.bounds_inference import Box, whole
from ops.passes.fusion import fuse, separate_outputs
from ops.passes.layout import choose_layouts
from ops.passes.row_fusion import Rows
from ops.passes.stage_lowering import read_stages
from ops.passes.tile_and_fuse import choose_chains
from ops.passes.tile_buffers import bands_of
from ops.registry import registry


def build(graph: Graph, kernels: Mapping[Call, Kernel], target: Target, prefix: str) -> Program:
    stages, outputs = read_stages(*with_fused_attention(graph, kernels))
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

    lodgings = lodge(roots)
    storages = {guest: Storage.own(each.host).moved(each.corner) for guest, each in lodgings.items()}
    functions, steps = Functions(target, prefix), list[Step | Fork]()
    rows = Rows(roots, [*outputs, *lodgings], target)

    def strand(chained: Sequence[Stage], boxes: Mapping[Stage, Box], places: Mapping[Stage, Storage]) -> Iterator[Step]:
        for group in rows.groups(chained, boxes):
            if len(group) > 1:
                yield from functions.fused_steps(group, rows.nests(group, boxes, places))
            else:
                yield from functions.steps(group[0], roots[group[0]], boxes[group[0]], places)

    chosen = choose_chains(roots, outputs, lodgings, rows, target)
    for is_banded, chains in groupby(chosen, lambda chain: bool(chain.bands)):
        if is_banded:
            for chain in chains:
                bands = bands_of(chain, lodgings, storages)
                steps.append(Fork(tuple(tuple(strand(chain.stages, band.boxes, band.storages)) for band in bands)))
        else:
            unbanded = [root for chain in chains for root in chain.stages]
            steps += strand(unbanded, {root: whole(root.shape) for root in unbanded}, storages)
    buffers = tuple(stage.buffer for stage in outputs[: len(graph.outputs)] if stage.buffer)
    return Program((functions.compile(),), tuple(steps), graph.inputs, buffers, functions.scratch_bytes)


registry.add(Device("cpu", TARGETS, build))
