"""Look bytes up in a table of 256, with the target's shuffles."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ops.backends.cpu.code import Memory, Value
from ops.ir.expressions import Access, Expr
from ops.ir.indices import Clamped

ENTRIES = 256


def table_index(access: Access) -> Expr | None:
    """The byte that picks one of 256 adjacent bytes, if that is all of the address."""
    (atom, factor), *others = access.address.parts or [(None, 0)]
    if others or factor != 1 or not isinstance(atom, Clamped) or atom.extent != ENTRIES or atom.expr.op != "cast":
        return None
    (index,) = atom.expr.args
    return index if index.dtype == "uint8" and access.buffer.dtype in ("int8", "uint8") else None


def look_up(table: Memory, start: Value, index: Value) -> Value:
    code = table.code
    if code.target.architecture == "x86_64" and code.target.vector_bytes == 64:
        return _in_parts(index, 32, lambda part: _by_words(table, start, part))
    if code.target.architecture == "x86_64" and code.target.vector_bytes == 32:
        return _in_parts(index, 32, lambda part: _by_sixteens(table, start, part))
    if code.target.architecture == "aarch64":
        return _in_parts(index, 16, lambda part: _by_quarters(table, start, part))
    return table.load(index.cast("int64") + start)


def _in_parts(index: Value, width: int, find: Callable[[Value], Value]) -> Value:
    parts = (np.arange(at, at + width).clip(max=index.lanes - 1).tolist() for at in range(0, index.lanes, width))
    return index.code.shuffle([find(index.pick(lanes)) for lanes in parts], range(index.lanes))


def _entries(table: Memory, start: Value, width: int) -> list[Value]:
    return [
        table.code.once((table, start, at, width), partial(table.load, start + at, width))
        for at in range(0, ENTRIES, width)
    ]


def _by_words(table: Memory, start: Value, index: Value) -> Value:
    """AVX-512 picks from 64 words at a time, and from bytes only with VBMI."""
    code, wide = table.code, index.cast("int16")
    words = [each.view("int16") for each in _entries(table, start, 64)]
    low, high = (
        code.intrinsic("x86.avx512.vpermi2var.hi.512", "int16", 32, a, wide >> 1, b) for a, b in (words[:2], words[2:])
    )
    pair = (wide < 128).where(low, high)
    return (wide & 1).equals(0).where(pair, pair >> 8).cast(table.dtype)


def _by_sixteens(table: Memory, start: Value, index: Value) -> Value:
    """`pshufb` gives 0 for an index from 128 up, where a saturating sum takes all but sixteen."""
    code, found = table.code, table.code.as_value(0, table.dtype)
    for number, entries in enumerate(_entries(table, start, 16)):
        within = (index ^ 16 * number).llvm("uadd.sat", 0x70)
        found = found | code.intrinsic("x86.avx2.pshuf.b", table.dtype, 32, code.join([entries] * 2), within)
    return found


def _by_quarters(table: Memory, start: Value, index: Value) -> Value:
    """`tbl` gives 0 for an index past its 64 entries."""
    code, entries = table.code, _entries(table, start, 16)
    found = code.as_value(0, table.dtype)
    for number in range(4):
        quarter = entries[4 * number : 4 * number + 4]
        found = found | code.intrinsic("aarch64.neon.tbl4", table.dtype, 16, *quarter, index ^ 64 * number)
    return found
