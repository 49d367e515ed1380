"""Buffer aliasing: a piece of a padded or joined tensor is written in place, and never copied."""

from collections.abc import Iterator

from ops.ir.module import Module
from ops.ir.stages import Stage, storage_order
from ops.ir.storage import Alias, Corner, added


def alias_buffers(module: Module) -> None:
    """A stage that is a piece of several lies in the last, and is copied to the others."""
    aliases = module.aliases
    for root in reversed(module.roots):
        outer = aliases.get(root) or Alias(root, (0,) * len(root.shape))
        for piece, corner in () if root.plain else _stored_pieces(root, outer.corner):
            movable = piece.body is not None and not (piece.stored or piece.plain) and piece.dtype == root.dtype
            if movable and _is_laid_out_alike(piece, outer.base):
                aliases.setdefault(piece, Alias(outer.base, corner))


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
