"""Parts of stages, and where their elements lie."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opforge.graph import TASK, Tensor
from ops.ir.dimensions import Dim, maximum, minimum, most, tensors_of
from ops.ir.indices import Index, flat_address
from ops.ir.stages import Stage


class Span(NamedTuple):
    """A range whose ends may be symbolic."""

    start: Dim
    stop: Dim

    @property
    def size(self) -> Dim:
        return self.stop - self.start

    @property
    def slides(self) -> bool:
        """Whether it is a part of a repeated tile, which each task has elsewhere."""
        return TASK in tensors_of(*self)


# A span along each axis.
Box = tuple[Span, ...]


def whole(shape: tuple[Dim, ...]) -> Box:
    return tuple(Span(0, size) for size in shape)


def shape_of_box(box: Box) -> tuple[Dim, ...]:
    return tuple(span.size for span in box)


def hull(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple(Span(minimum(a.start, b.start), maximum(a.stop, b.stop)) for a, b in pairs)


Corner = tuple[Dim, ...]


@dataclass(frozen=True)
class Storage:
    """The stage's first element is at `corner` of a tensor of this shape. A part of a stage may start outside it."""

    buffer: Tensor
    shape: tuple[Dim, ...]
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
    """Each thread has a block of its own for the `local` buffers, which live within one task.

    The offsets are for the largest sizes. `lives` has the first and the last region of each buffer that is shared.
    """

    offsets: dict[Tensor, int]
    local: dict[Tensor, int]
    lives: dict[Tensor, tuple[int, int]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return _end(self.offsets)

    @property
    def local_size(self) -> int:
        return _end(self.local)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _end(offsets: dict[Tensor, int]) -> int:
    return max((aligned(offset + most(buffer.nbytes)) for buffer, offset in offsets.items()), default=0)
