"""Limits on what is inlined into one function. They bound its size, the time to compile it, and our own recursion."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import islice

from ops.ir.dimensions import Dim
from ops.ir.expressions import Expr, subexpressions
from ops.ir.indices import Axis, Index, linear_form
from ops.ir.stages import Stage

MAX_DEPTH = 24
MAX_HEIGHT = 160
MAX_TERMS = 2048
# Each reshape behind a transposition repeats the whole index in several quotients, so a chain grows exponentially.
MAX_INDEX_ATOMS = 128


@dataclass(frozen=True)
class _Site:
    """The worst place to inline a stage at: below this many stages and expressions, and read at this index."""

    depth: int
    height: int
    point: tuple[Index, ...]

    def worse(self, other: _Site) -> _Site:
        point = max(self.point, other.point, key=_atom_count)
        return _Site(max(self.depth, other.depth), max(self.height, other.height), point)


class Budgets:
    """Stages are given to it readers first."""

    def __init__(self) -> None:
        self._sites: dict[Stage, _Site] = {}
        # The stages whose functions a stage would be inlined into, and the expressions that each has so far.
        self._owners: defaultdict[Stage, set[Stage]] = defaultdict(set)
        self._terms: defaultdict[Stage, int] = defaultdict(int)

    def has_room_for(self, stage: Stage) -> bool:
        site, terms = self._sites[stage], _term_count(stage)
        return (
            site.depth < MAX_DEPTH
            and site.height + _height(stage) <= MAX_HEIGHT
            and all(self._terms[owner] + terms <= MAX_TERMS for owner in self._owners[stage])
            and all(_atom_count(point) <= MAX_INDEX_ATOMS for _, point in reads_at(stage, site.point))
        )

    def place(self, stage: Stage, is_stored: bool) -> None:
        site = _Site(0, 0, _any_point(stage.shape)) if is_stored else self._sites[stage]
        owners, terms, height = {stage} if is_stored else self._owners[stage], _term_count(stage), _height(stage)
        for owner in owners:
            self._terms[owner] += terms
        for source, point in reads_at(stage, site.point):
            below = _Site(site.depth + 1, site.height + height, point)
            self._sites[source] = below.worse(self._sites.get(source, below))
            # Each piece of a stored concatenation is a nest of its own.
            self._owners[source] |= {source} if is_stored and stage.pieces else owners


def _any_point(shape: tuple[Dim, ...]) -> tuple[Index, ...]:
    return tuple(Index.of(Axis(extent or 1)) for extent in shape)


def _atom_count(point: tuple[Index, ...]) -> int:
    """It stops soon after the limit."""
    return sum(1 for index in point for _ in islice(index.atoms(), MAX_INDEX_ATOMS + 1))


def _term_count(stage: Stage) -> int:
    return sum(1 for _ in subexpressions(stage.body)) if stage.body else 0


def _height(stage: Stage) -> int:
    return stage.body.depth if stage.body else 0


def reads_at(stage: Stage, point: tuple[Index, ...]) -> list[tuple[Stage, tuple[Index, ...]]]:
    """What the stage reads to give its element at this point."""
    axes = point + _any_point(stage.reduce_shape)

    @cache
    def index_of(node: Expr) -> Index | None:
        if node.op in ("axis", "constant", "size") and node.dtype.is_integer:
            return axes[node.data] if node.op == "axis" else Index.of(node.data)
        if node.op == "cast":
            return index_of(node.args[0])
        if node.op not in ("add", "subtract", "multiply", "floor_divide", "mod", "in_range"):
            return None
        a, b = map(index_of, node.args)
        return a and b and linear_form(node.op, a, b)

    def position(node: Expr, extent: Dim) -> Index:
        # An index that is no linear form is computed once, and counts as a new variable.
        return (index_of(node) or Index.of(Axis(extent or 1))).within(0, extent - 1)

    return [(read.data, tuple(map(position, read.args, read.data.shape))) for read in stage.reads]
