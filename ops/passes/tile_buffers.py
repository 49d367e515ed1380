"""What each tile of a group computes, and where it keeps it."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from opforge.graph import Tensor
from ops.ir.dimensions import Dim
from ops.ir.module import TileGroup
from ops.ir.stages import Stage
from ops.ir.storage import Alias, Box, Span, Storage, hull, shape_of_box
from ops.passes.bounds_inference import boxes_read
from ops.passes.sliding_tiles import clipped


@dataclass(frozen=True)
class Tile:
    boxes: dict[Stage, Box]
    storages: ChainMap[Stage, Storage]


def tiles_of(group: TileGroup, aliases: Mapping[Stage, Alias], storages: dict[Stage, Storage]) -> list[Tile]:
    """The tiles' boxes and buffers have the same shapes, also at the edges, so that they share their code."""
    *inner, last = group.stages
    tiles = [Tile({last: box}, ChainMap({}, storages)) for box in group.tiles]
    for stage in reversed(group.stages):
        shape = _largest([tile.boxes[stage] for tile in tiles])
        for boxes in (tile.boxes for tile in tiles):
            if stage is not last and group.repeats is None:
                boxes[stage] = _grown(boxes[stage], shape, stage.shape)
            for source, box in boxes_read(stage, boxes[stage]).items():
                boxes[source] = hull(boxes.get(source, box), box)
    for base in (stage for stage in inner if stage not in aliases):
        corners = {piece: aliases[piece].corner for piece in inner if piece in aliases and aliases[piece].base is base}
        rooms = [_room(base, corners, tile.boxes) for tile in tiles]
        shape = _largest(rooms)
        for tile, room in zip(tiles, rooms, strict=True):
            storage = Storage(Tensor(base.node, shape, base.dtype), shape, base.order, tuple(-r.start for r in room))
            tile.storages.update({base: storage} | {piece: storage.moved(at) for piece, at in corners.items()})
    for tile in tiles if group.repeats is not None else ():
        tile.boxes.update(clipped(group, tile.boxes))
    return tiles


def _largest(boxes: list[Box]) -> tuple[Dim, ...]:
    return tuple(map(max, zip(*map(shape_of_box, boxes), strict=True)))


def _grown(box: Box, shape: tuple[Dim, ...], limits: tuple[Dim, ...]) -> Box:
    starts = (min(part.start, limit - size) for part, size, limit in zip(box, shape, limits, strict=True))
    return tuple(Span(start, start + size) for start, size in zip(starts, shape, strict=True))


def _room(base: Stage, corners: Mapping[Stage, tuple[Dim, ...]], boxes: Mapping[Stage, Box]) -> Box:
    room = boxes[base]
    for piece, corner in corners.items():
        room = hull(room, tuple(Span(r.start + at, r.stop + at) for r, at in zip(boxes[piece], corner, strict=True)))
    return room
