"""What a model requires of the dimensions that its caller sets. `set_dims` checks that, and no run does."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from opforge.errors import invalid
from opforge.graph import Call, Graph
from ops.ir.dimensions import SymbolicDim, elements_of
from ops.ir.sizes import Dimension, follows_from_dims
from ops.library.sizes import REQUIRE
from workers.compiler.sizing import Ranges

# Sizes that are tried for one dimension, from either end.
MAX_TRIED = 4096
# By a comparison, its factor and the offset.
RELATIONS = {("equal", 1, 0): "=", ("equal", -1, 1): "!=", ("less", 1, 0): "<", ("less", -1, 1): ">="}


def _constraints(calls: Iterable[Call]) -> list[Call]:
    return [call for call in calls if call.definition is REQUIRE and follows_from_dims(call.attrs["holds"])]


def _first_broken(constraints: Sequence[Call], dims: Sequence[Dimension], sizes: Sequence[int]) -> Call | None:
    at = Ranges(dims).sizes_at(sizes)
    return next((call for call in constraints if not at(call.attrs["holds"])), None)


def _fitting(calls: Sequence[Call], dims: Sequence[Dimension], own: Dimension, order: int) -> int | None:
    """The first size, upward or downward, that meets the constraints which are on this dimension alone."""
    alone = [
        call for call in calls if [each.operands[1] for each in elements_of(call.attrs["holds"])] == [own.position]
    ]
    sizes = islice(range(own.min, own.max + 1, own.step)[::order], MAX_TRIED)
    return next((size for size in sizes if not _first_broken(alone, dims, [size] * len(dims))), None)


def with_least_sizes(dims: Sequence[Dimension], calls: Iterable[Call]) -> list[Dimension]:
    """Each starts at the least size that the calls accept."""
    constraints = _constraints(calls)
    firsts = [_fitting(constraints, dims, each, 1) or each.min for each in dims]
    return [replace(each, min=n, typical=max(each.typical, n)) for each, n in zip(dims, firsts, strict=True)]


def _in_words(truth: SymbolicDim) -> str:
    (symbol, *others), factor = truth.parts[0]
    sign = RELATIONS.get((symbol.op, factor, truth.offset)) if len(truth.parts) == 1 and not others else None
    return f" {sign} ".join(map(repr, symbol.operands)) if sign else f"{truth!r} to be true"


def without_constraints(graph: Graph, ranges: Ranges) -> tuple[Graph, Ranges]:
    """They move to the ranges. A context starts at the largest sizes, so those must meet them, but for a sum."""
    constraints, dims = _constraints(graph.calls), ranges.dims
    ranges = replace(ranges, constraints=[call.attrs["holds"] for call in constraints])
    own = [call for call in constraints if not ranges.has_lengths(call.attrs["holds"])]
    if not ranges.first_run(ranges.at_start) and (broken := _first_broken(own, dims, ranges.at_start)):
        named = [dims[symbol.operands[1]] for symbol in elements_of(broken.attrs["holds"])]
        sizes = " and ".join(f'"{each.name}" at {each.max}' for each in named)
        fitting = _fitting(constraints, dims, named[0], -1) if len(named) == 1 else None
        advice = (
            f"use a max that it takes, such as {fitting}"
            if fitting
            else f"it needs {_in_words(broken.attrs['holds'])}, so change their max"
        )
        raise invalid("bad_shape", "dims", f'the node "{broken.name}" cannot run with {sizes}; {advice}')
    moved = set(constraints)
    rest = tuple(call for call in graph.calls if call not in moved)
    return replace(graph, calls=rest), ranges
