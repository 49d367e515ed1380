"""What each band of a chain computes, and where it keeps it."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from opforge.graph import Tensor
from ops.ir.stages import Stage
from ops.passes.aliasing import Lodging, Storage
from ops.passes.bounds_inference import Box, boxes_read, hull, shape_of_box
from ops.passes.tile_and_fuse import Chain


@dataclass(frozen=True)
class Band:
    boxes: dict[Stage, Box]
    storages: ChainMap[Stage, Storage]


def bands_of(chain: Chain, lodgings: Mapping[Stage, Lodging], storages: dict[Stage, Storage]) -> list[Band]:
    """The bands' boxes and buffers have the same shapes, also at the edges, so that they share their code."""
    *inner, last = chain.stages
    bands = [Band({last: box}, ChainMap({}, storages)) for box in chain.bands]
    for stage in reversed(chain.stages):
        shape = _largest([band.boxes[stage] for band in bands])
        for boxes in (band.boxes for band in bands):
            if stage is not last:
                boxes[stage] = _grown(boxes[stage], shape, stage.shape)
            for source, box in boxes_read(stage, boxes[stage]).items():
                boxes[source] = hull(boxes.get(source, box), box)
    for host in (stage for stage in inner if stage not in lodgings):
        corners = {
            guest: lodgings[guest].corner for guest in inner if guest in lodgings and lodgings[guest].host is host
        }
        rooms = [_room(host, corners, band.boxes) for band in bands]
        shape = _largest(rooms)
        for band, room in zip(bands, rooms, strict=True):
            storage = Storage(Tensor(host.node, shape, host.dtype), shape, host.order, tuple(-r.start for r in room))
            band.storages.update({host: storage} | {guest: storage.moved(at) for guest, at in corners.items()})
    return bands


def _largest(boxes: list[Box]) -> tuple[int, ...]:
    return tuple(map(max, zip(*map(shape_of_box, boxes), strict=True)))


def _grown(box: Box, shape: tuple[int, ...], limits: tuple[int, ...]) -> Box:
    starts = (min(part.start, limit - size) for part, size, limit in zip(box, shape, limits, strict=True))
    return tuple(range(start, start + size) for start, size in zip(starts, shape, strict=True))


def _room(host: Stage, corners: Mapping[Stage, tuple[int, ...]], boxes: Mapping[Stage, Box]) -> Box:
    room = boxes[host]
    for guest, corner in corners.items():
        room = hull(room, tuple(range(r.start + at, r.stop + at) for r, at in zip(boxes[guest], corner, strict=True)))
    return room
