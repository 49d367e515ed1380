"""Extern kernels that write where the data says."""

import math

from ops.backends.cpu.code import Code
from ops.backends.cpu.extern.arrays import Array
from ops.backends.cpu.maths.primitives import PRIMITIVES
from ops.ir.dimensions import Dim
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


def append(code: Code, cache: Array, new: Array, starts: Array | None = None, *, axis: int, length: Dim) -> None:
    lanes, width, rows = code.lanes(cache.memory.dtype), math.prod(new.shape[axis + 1 :]), new.shape[axis]
    size, last = code.as_value(rows * width, "int64"), code.as_value(length - rows, "int64")
    with code.loop(math.prod(new.shape[:axis])) as number:
        start = starts[number / math.prod(new.shape[1:axis])].at_least(0).at_most(last) if starts else last
        source, target = number * size, (number * cache.shape[axis] + start) * width
        with code.loop(size / lanes) as vector:
            cache.memory.store(target + vector * lanes, new.memory.load(source + vector * lanes, lanes))
        with code.loop(size, size / lanes * lanes) as rest:
            cache.memory.store(target + rest, new.memory.load(source + rest))
        with code.loop((last - start) * width) as rest:
            cache[target + size + rest] = 0
