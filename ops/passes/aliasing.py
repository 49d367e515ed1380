"""Buffer aliasing: a piece of a padded or joined tensor is written in place, and never copied."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from opforge.graph import Tensor
from ops.ir.indices import Index, flat_address
from ops.ir.stages import Stage, storage_order

Corner = tuple[int, ...]


@dataclass(frozen=True)
class Storage:
    """The stage's first element is at `corner` of a tensor of this shape. A part of a stage may start outside it."""

    buffer: Tensor
    shape: tuple[int, ...]
    order: tuple[int, ...]
    corner: Corner
    # For a block whose place is known only at run time: the stage's element that lies at `corner`.
    origin: tuple[Index, ...] = ()

    @classmethod
    def own(cls, stage: Stage) -> "Storage":
        assert stage.buffer is not None
        return cls(stage.buffer, stage.shape, stage.order, (0,) * len(stage.shape))

    def moved(self, by: Corner) -> "Storage":
        return replace(self, corner=added(self.corner, by))

    def address(self, point: list[Index]) -> Index:
        if self.origin:
            point = [index - start for index, start in zip(point, self.origin, strict=True)]
        moved = [index + Index.of(start) for index, start in zip(point, self.corner, strict=True)]
        return flat_address(moved, self.shape, self.order)


@dataclass(frozen=True)
class Alias:
    """A stage lies at `corner` of its `base`, which has a buffer of its own."""

    base: Stage
    corner: Corner


def added(first: Corner, second: Corner) -> Corner:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def choose_aliases(roots: Iterable[Stage]) -> dict[Stage, Alias]:
    """A stage that is a piece of several lies in the last, and is copied to the others."""
    aliases: dict[Stage, Alias] = {}
    for root in reversed(list(roots)):
        outer = aliases.get(root) or Alias(root, (0,) * len(root.shape))
        for piece, corner in () if root.plain else _stored_pieces(root, outer.corner):
            movable = piece.body is not None and not (piece.stored or piece.plain) and piece.dtype == root.dtype
            if movable and _is_laid_out_alike(piece, outer.base):
                aliases.setdefault(piece, Alias(outer.base, corner))
    return aliases


def _stored_pieces(stage: Stage, start: Corner) -> Iterator[tuple[Stage, Corner]]:
    for piece, corner in stage.pieces:
        if piece.buffer is None:
            yield from _stored_pieces(piece, added(start, corner))
        else:
            yield piece, added(start, corner)


def _is_laid_out_alike(piece: Stage, base: Stage) -> bool:
    """With the same densest axis, so that the piece is still written in whole vectors."""
    mine, theirs = storage_order(piece), storage_order(base)
    return mine[-1:] == theirs[-1:] and mine == [axis for axis in theirs if axis in mine]
