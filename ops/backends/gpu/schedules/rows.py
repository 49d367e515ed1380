"""Softmax and the normalisations in one launch: a work-group takes a row through each of their nests in turn."""

from collections.abc import Sequence

from ops.backends.gpu.code import GROUP_SIZE, Code
from ops.backends.gpu.schedules.loops import finish, next_power_of_two, unravel
from ops.backends.gpu.schedules.reduction import WARP, lies_along_terms, strided_total
from ops.ir.expressions import loads
from ops.ir.nests import Nest

MIN_ROW = 16
# A few longer rows would leave most of the GPU idle.
MAX_ROW, MAX_ROW_AMONG_MANY, MANY_ROWS = 1 << 13, 1 << 17, 64


def continues_rows(chain: Sequence[Nest], nest: Nest) -> bool:
    """Whether the nest reads what the chain writes, and each of its rows only the same row of that."""
    first, rows = chain[0], int(chain[0].points)
    if not (_reduces_rows(first, rows) and _fills_buffer(nest)) or nest.scan:
        return False
    if not (_reduces_rows(nest, rows) if nest.combine else nest.points == rows * first.depth):
        return False
    written, row = {each.output.buffer for each in chain}, nest.output.address // (nest.points // rows)
    reads = [each for each in loads(nest.value, *filter(None, [nest.source])) if each.buffer in written]
    return bool(reads) and all(each.address // (each.buffer.size // rows) == row for each in reads)


def _reduces_rows(nest: Nest, rows: int) -> bool:
    longest = MAX_ROW_AMONG_MANY if rows >= MANY_ROWS else MAX_ROW
    return nest.points == rows and MIN_ROW <= nest.depth <= longest and _fills_buffer(nest) and lies_along_terms(nest)


def _fills_buffer(nest: Nest) -> bool:
    """Then a point's number is its address."""
    return nest.points == nest.output.buffer.size


def by_rows(chain: Sequence[Nest]) -> Code:
    width = int(chain[0].depth)
    code = Code(int(chain[0].points), min(max(next_power_of_two(width // 2), WARP), GROUP_SIZE))
    for nest in chain:
        if nest.combine:
            places = unravel(code, "group", nest.loops)
            total = strided_total(code, nest, places.copy, "item", code.items)
            total.join("item", code.items, 1)
            with code.each_item(), code.block("if (item == 0)"):
                finish(code, nest, places, total.value)
        else:
            with code.each_item(), code.loop(width, "item", code.items) as column:
                finish(code, nest, unravel(code, f"group * {width} + {column}", nest.loops))
        if nest is not chain[-1]:
            code.line("GLOBAL_BARRIER;")
    return code
