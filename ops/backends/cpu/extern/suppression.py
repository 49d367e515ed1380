"""Non-maximum suppression. Candidates leave a heap one by one, so those that the limit cuts off are never sorted."""

from collections.abc import Callable, Sequence

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.extern.arrays import Array
from ops.backends.cpu.extern.sorting import ITEMS_PER_TASK, Heap, order_by
from ops.backends.cpu.maths.arithmetic import multiply
from ops.backends.cpu.maths.bits import is_nan
from ops.backends.cpu.schedules.loops import grid
from ops.ir.dimensions import Dim

# The two coordinates of the low corner, and then of the high one.
Box = Sequence[Value]


def _area(box: Box) -> Value:
    return multiply(box[2] - box[0], box[3] - box[1])


def _overlaps(a: Box, b: Box, threshold: Value) -> Value:
    """Each step rounds as ONNX Runtime's does, so a ratio right at the threshold falls the same way."""
    shared = [a[0].at_least(b[0]), a[1].at_least(b[1]), a[2].at_most(b[2]), a[3].at_most(b[3])]
    union = _area(a) + _area(b) - _area(shared)
    return (shared[2] > shared[0]) & (shared[3] > shared[1]) & (_area(shared) / union > threshold)


def _pixels_overlap(a: Box, b: Box, threshold: Value) -> Value:
    """As in Paddle, where a ratio that is NaN suppresses."""

    def pixels(box: Box) -> Value:
        return multiply(box[2] - box[0] + 1, box[3] - box[1] + 1)

    def area(box: Box) -> Value:
        return ((box[2] < box[0]) | (box[3] < box[1])).where(0, pixels(box))

    are_apart = (b[0] > a[2]) | (b[2] < a[0]) | (b[1] > a[3]) | (b[3] < a[1])
    shared = pixels([a[0].at_least(b[0]), a[1].at_least(b[1]), a[2].at_most(b[2]), a[3].at_most(b[3])])
    return ~(are_apart.where(0, shared / (area(a) + area(b) - shared)) <= threshold)


class _KeptBoxes:
    """An array for each coordinate, so that a vector holds several boxes."""

    def __init__(self, code: Code, room: Dim, overlaps: Callable[[Box, Box, Value], Value]) -> None:
        self.code, self.lanes, self.overlaps = code, code.lanes("float32"), overlaps
        self.count = code.register("int64", 1, 0)
        self.coordinates = [Array.scratch(code, "float32", room + self.lanes) for _ in range(4)]

    def add(self, box: Box) -> None:
        # The lanes past the last box repeat it, so a vector needs no mask.
        for array, coordinate in zip(self.coordinates, box, strict=True):
            array[self.count.get()] = coordinate.spread(self.lanes)
        self.count.set(self.count.get() + 1)

    def overlap(self, box: Box, threshold: Value) -> Value:
        start, found = self.code.register("int64", 1, 0), self.code.register("bool", 1, False)
        with self.code.as_long_as(lambda: ~found.get() & (start.get() < self.count.get())):
            others = [array.vector(start.get(), self.lanes) for array in self.coordinates]
            found.set(self.overlaps(others, box, threshold).any())
            start.set(start.get() + self.lanes)
        return found.get()


def suppress(code: Code, chosen: Array, corners: Array, scores: Array, overlap: Array, limit: Array) -> None:
    (images, classes, boxes), room = scores.shape, chosen.shape[2]
    with grid(code, [images * classes], images * classes * boxes // ITEMS_PER_TASK) as (group,):
        own_scores, own_chosen = scores.row(group, boxes), chosen.row(group, room)
        own_corners = corners.row(group / classes, boxes * 4)
        candidates = Heap(code, Array.scratch(code, "int64", boxes), order_by(code, own_scores, 1, descending=True))
        waiting = code.register("int64", 1, 0)
        with code.loop(boxes) as number, code.when(~is_nan(own_scores[number])):
            candidates.items[waiting.get()] = number
            waiting.set(waiting.get() + 1)
        candidates.arrange(waiting.get())

        kept, most = _KeptBoxes(code, room, _overlaps), limit[0].at_most(room)
        with code.as_long_as(lambda: (waiting.get() > 0) & (kept.count.get() < most)):
            best = candidates.pop(waiting.get())
            waiting.set(waiting.get() - 1)
            box = [own_corners.row(best, 4)[coordinate] for coordinate in range(4)]
            with code.when(~kept.overlap(box, overlap[0])):
                own_chosen[kept.count.get()] = best
                kept.add(box)
        with code.loop(room, kept.count.get()) as rest:
            own_chosen[rest] = -1


def suppress_pixels(code: Code, stays: Array, corners: Array, takes_part: Array, overlap: Array, *, limit: Dim) -> None:
    rows, boxes = takes_part.shape
    with grid(code, [rows], rows * boxes // ITEMS_PER_TASK) as (row,):
        own_stays, own_corners = stays.row(row, boxes), corners.row(row, boxes * 4)
        kept = _KeptBoxes(code, limit, _pixels_overlap)
        with code.loop(boxes) as number:
            own_stays[number] = False
            with code.when(takes_part.row(row, boxes)[number] & (kept.count.get() < limit)):
                box = [own_corners.row(number, 4)[coordinate] for coordinate in range(4)]
                with code.when(~kept.overlap(box, overlap[0])):
                    own_stays[number] = True
                    kept.add(box)
