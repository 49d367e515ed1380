"""One loop over blocks of rows, around the nests of several stages."""

from collections.abc import Sequence

from ops.backends.cpu.code import Code
from ops.backends.cpu.schedules.loops import ceil_div, grid, strip_start, worthwhile_tasks
from ops.backends.cpu.schedules.pointwise import pointwise
from ops.backends.cpu.schedules.reduction import reduction
from ops.ir.nests import Nest


def in_blocks(code: Code, nests: Sequence[Nest]) -> None:
    blocks = nests[0].blocks
    for output in dict.fromkeys(nest.output.buffer for nest in nests if nest.is_local):
        code.keep_in_scratch(output)
    counts = [ceil_div(block.extent, block.height) for block in blocks]
    with grid(code, counts, worthwhile_tasks(code, *nests)) as counters:
        for block, counter in zip(blocks, counters, strict=True):
            code.block_origin[block.first] = strip_start(counter, block.height, block.extent)
        for nest in nests:
            if nest.combine:
                reduction([code], nest)
            else:
                pointwise(code, nest)
