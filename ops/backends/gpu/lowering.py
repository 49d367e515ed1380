"""Turn a graph into launches, by the same stages, fusion and nests as the CPU's."""

from collections.abc import Collection, Iterator, Mapping

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Kernel
from ops.backends.gpu.code import Code
from ops.backends.gpu.schedules.contraction import contraction
from ops.backends.gpu.schedules.loops import Packer
from ops.backends.gpu.schedules.pointwise import pointwise
from ops.backends.gpu.schedules.reduction import reduction, serial, with_packed_source
from ops.backends.gpu.schedules.rows import by_rows, continues_rows
from ops.backends.gpu.schedules.tiles import as_product
from ops.ir.expressions import loads
from ops.ir.nests import Nest
from ops.ir.stages import Stage
from ops.passes.aliasing import Storage, choose_aliases
from ops.passes.bounds_inference import whole
from ops.passes.fusion import fuse, separate_outputs
from ops.passes.layout import choose_layouts
from ops.passes.loop_nests import nests_of
from ops.passes.stage_lowering import lower_to_stages

MAX_NESTS_A_LAUNCH = 8
# OpenCL promises 1024 bytes of arguments, and a buffer takes up to 12.
MAX_BUFFERS = 72


def launches_of(graph: Graph, kernels: Mapping[Call, Kernel], packer: Packer) -> Iterator[Code]:
    """Each output, which a call must compute, is written to its own tensor."""
    stages, outputs = lower_to_stages(graph, kernels)
    choose_layouts(stages)
    outputs = separate_outputs(stages, outputs)
    roots, given = _fused(stages, outputs), dict(zip(outputs, graph.outputs, strict=True))
    for root in roots:
        root.buffer = given.get(root) or Tensor(root.node, root.shape, root.dtype)
    storages = {piece: Storage.own(each.base).moved(each.corner) for piece, each in choose_aliases(roots).items()}

    waiting: list[Nest] = []
    for root, reduced in roots.items():
        for nest in nests_of(root, reduced, whole(root.shape), storages):
            product = as_product(nest) if reduced and reduced.schedule else None
            if waiting and (product or root.plain or not _can_join(waiting, nest)):
                yield from _launches(waiting, packer)
                waiting = []
            if product:
                yield from contraction(nest, product, packer)
            elif root.plain:
                yield serial(nest) if nest.combine else pointwise([nest])
            else:
                waiting.append(nest)
    yield from _launches(waiting, packer) if waiting else ()


def _can_join(waiting: list[Nest], nest: Nest) -> bool:
    """Nests share a launch where they go through the same rows, or are pointwise and need nothing of each other."""
    if len(waiting) >= MAX_NESTS_A_LAUNCH or len(_read_by(*waiting, nest)) > MAX_BUFFERS:
        return False
    if waiting[0].combine:
        return continues_rows(waiting, nest)
    return not nest.combine and _read_by(nest).isdisjoint(each.output.buffer for each in waiting)


def _launches(nests: list[Nest], packer: Packer) -> list[Code]:
    if not nests[0].combine:
        return [pointwise(nests)]
    return [by_rows(nests)] if len(nests) > 1 else reduction(*with_packed_source(nests[0], packer))


def _read_by(*nests: Nest) -> set[Tensor]:
    return {access.buffer for access in loads(*(term for nest in nests for term in (nest.value, nest.source) if term))}


def _fused(stages: list[Stage], outputs: list[Stage]) -> dict[Stage, Stage | None]:
    """Fusion stops where a kernel would have more arguments than a driver takes."""
    while True:
        roots = fuse(stages, outputs)
        # Each piece of a concatenation is a nest of its own.
        tops = (top for root in roots for top in ([piece for piece, _ in root.pieces if piece not in roots] or [root]))
        crowded = [top for top in tops if len(_stored_sources(top, roots)) > MAX_BUFFERS]
        cuts = [read.data for top in crowded for read in top.reads if read.data.body and not read.data.stored]
        if not cuts:
            return roots
        for stage in cuts:
            stage.stored = True


def _stored_sources(top: Stage, roots: Collection[Stage]) -> set[Stage]:
    seen, pending = set[Stage](), [top]
    while pending:
        new = {read.data for read in pending.pop().reads} - seen
        seen |= new
        pending += (stage for stage in new if stage not in roots)
    return {stage for stage in seen if stage in roots or stage.body is None}
