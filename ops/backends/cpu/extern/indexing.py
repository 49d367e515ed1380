"""Extern kernels that write where the data says."""

from ops.backends.cpu.code import Code
from ops.backends.cpu.extern.arrays import Array
from ops.backends.cpu.maths.primitives import PRIMITIVES
from ops.ir.size_scope import OUT_OF_RANGE


def true_positions(code: Code, positions: Array, mask: Array) -> None:
    (length,) = mask.shape
    found = code.register("int64", 1, 0)
    with code.loop(length) as position:
        # The next one overwrites a position that is not kept, so there is no branch to mispredict.
        positions[found.get()] = position
        found.set(found.get() + mask[position].where(code.as_value(1, "int64"), 0))
    with code.loop(length, found.get()) as rest:
        positions[rest] = 0


def scatter(code: Code, result: Array, rows: Array, targets: Array, updates: Array, *, combine: str | None) -> None:
    height, width = rows.shape
    with code.loop(height * width) as position:
        result[position] = rows[position]
    with code.loop(targets.shape[0]) as number:
        target = targets[number]
        inside = (target >= 0) & (target < height)
        code.fail_when(~inside, OUT_OF_RANGE)
        with code.when(inside), code.loop(width) as column:
            row, update = result.row(target, width), updates.row(number, width)[column]
            row[column] = PRIMITIVES[combine](row[column], update) if combine else update
