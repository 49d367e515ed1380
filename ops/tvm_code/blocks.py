"""The computation that a PrimFunc's blocks state, whatever loops are around them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm_ffi import structural_equal

from ops.tvm_code.expressions import Unreadable


@dataclass(frozen=True)
class Formula:
    """`buffer[variables] = body`, for every element. The body may be a `Reduce`."""

    buffer: Any
    variables: list[Any]
    body: Any


def formulas_of(statement: Any) -> Iterator[Formula]:
    """In running order. Raises `Unreadable` for what depends on its loops."""
    kind = type(statement).__name__
    if kind == "SeqStmt":
        for each in statement.seq:
            yield from formulas_of(each)
    elif kind == "For" and isinstance(statement.extent, tirx.IntImm):
        yield from formulas_of(statement.body)
    elif kind != "SBlockRealize" or statement.block.match_buffers:
        raise Unreadable("a statement outside the blocks")
    elif isinstance(statement.block.body, tirx.BufferStore):
        yield _formula(statement)
    elif statement.block.iter_vars or not _only_trims_tails(statement):
        raise Unreadable("a block that is no single formula")
    else:
        yield from formulas_of(statement.block.body)


def _only_trims_tails(realize: Any) -> bool:
    """Whether its predicate says no more than its axes' ranges do."""
    ends = [(value, axis.dom.extent) for value, axis in zip(realize.iter_values, realize.block.iter_vars, strict=True)]

    def holds_anyway(part: Any) -> bool:
        if isinstance(part, tirx.And):
            return holds_anyway(part.a) and holds_anyway(part.b)
        if isinstance(part, tirx.LT):
            return any(structural_equal([part.a, part.b], list(end)) for end in ends)
        return isinstance(part, tirx.IntImm) and bool(part.value)

    return holds_anyway(realize.predicate)


def _formula(realize: Any) -> Formula:
    block, store = realize.block, realize.block.body
    reduced = [each for each in block.iter_vars if each.iter_type == tirx.IterVar.CommReduce]
    spatial = {each.var: each.dom for each in block.iter_vars if each.iter_type == tirx.IterVar.DataPar}
    if len(reduced) + len(spatial) < len(block.iter_vars) or not _only_trims_tails(realize):
        raise Unreadable("a block that skips some of its points")
    variables = []
    for index, size in zip(store.indices, map(int, store.buffer.shape), strict=True):
        domain = spatial.pop(index, None)
        is_whole = domain is not None and _is(domain.min, 0) and _is(domain.extent, size)
        if not (is_whole or (size == 1 and _is(index, 0))):
            raise Unreadable("a block that writes a part of its buffer")
        variables.append(index if is_whole else tirx.Var("unit", "int64"))
    if any(not _is(domain.extent, 1) for domain in spatial.values()) or bool(reduced) != bool(block.init):
        raise Unreadable("a block that writes an element several times")
    return Formula(store.buffer, variables, _reduction(block, reduced) if reduced else store.value)


def _is(value: Any, number: int) -> bool:
    return isinstance(value, tirx.IntImm) and value.value == number


def _reduction(block: Any, axes: list[Any]) -> Any:
    store, start = block.body, block.init
    own, sides = tirx.BufferLoad(store.buffer, store.indices), [getattr(store.value, x, None) for x in "ab"]
    terms = [term for total, term in (sides, sides[::-1]) if total is not None and structural_equal(total, own)]
    starts_it = isinstance(start, tirx.BufferStore) and structural_equal(
        tirx.BufferLoad(start.buffer, start.indices), own
    )
    if not terms or not starts_it:
        raise Unreadable("a reduction other than a sum, a product, a maximum or a minimum")
    left, right = (tirx.Var(name, own.ty) for name in ("left", "right"))
    combiner = tirx.CommReducer([left], [right], [type(store.value)(left, right)], [start.value])
    return tirx.Reduce(combiner, terms[:1], axes, tirx.const(True, "bool"), 0)
