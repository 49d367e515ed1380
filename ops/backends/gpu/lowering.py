"""Turn a module's loop nests into launches."""

from collections.abc import Iterator

from opforge.graph import Tensor
from ops.backends.gpu.code import Code
from ops.backends.gpu.schedules.contraction import contraction
from ops.backends.gpu.schedules.loops import Packer
from ops.backends.gpu.schedules.pointwise import pointwise
from ops.backends.gpu.schedules.reduction import reduction, serial, with_packed_source
from ops.backends.gpu.schedules.rows import by_rows, continues_rows
from ops.backends.gpu.schedules.tiles import as_product
from ops.ir.expressions import loads
from ops.ir.module import Module
from ops.ir.nests import Nest

MAX_NESTS_A_LAUNCH = 8
# OpenCL promises 1024 bytes of arguments, and a buffer takes up to 12.
MAX_BUFFERS = 72


def launches_of(module: Module, packer: Packer) -> Iterator[Code]:
    waiting: list[Nest] = []
    for function in module.functions():
        (root,) = function.stages
        reduced = module.roots[root]
        for nest in function.nests:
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
