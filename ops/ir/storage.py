"""Parts of stages, and where their elements lie."""

from dataclasses import dataclass, replace

from opforge.graph import Tensor
from ops.ir.indices import Index, flat_address
from ops.ir.stages import Stage

# A range along each axis.
Box = tuple[range, ...]


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(map(range, shape))


def shape_of_box(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def hull(first: Box, second: Box) -> Box:
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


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


ALIGNMENT = 64


@dataclass(frozen=True)
class Arena:
    """Each thread has a block of its own for the `local` buffers, which live within one task."""

    offsets: dict[Tensor, int]
    local: dict[Tensor, int]

    @property
    def size(self) -> int:
        return _end(self.offsets)

    @property
    def local_size(self) -> int:
        return _end(self.local)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _end(offsets: dict[Tensor, int]) -> int:
    return max((aligned(offset + buffer.nbytes) for buffer, offset in offsets.items()), default=0)
