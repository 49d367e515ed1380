"""Greedy suppression by Paddle's own measure of overlap, which ONNX's NonMaxSuppression has for most boxes only."""

from dataclasses import replace

from workers.converters.common.boxes import halves
from workers.converters.common.detections import VACANT, Detections, suppress
from workers.converters.paddle.operands import positions, size_of
from workers.graph.builder import GraphBuilder, Value
from workers.graph.loops import STAYS_A_LOOP, loop

# What a box of no area grows by, of its coordinate and at least: enough to share an area with those that it touches.
GROWTH, LEAST_GROWTH = 2.0**-23, 1e-12


def survivors(g: GraphBuilder, candidates: Detections, *, threshold: float, limit: int, pixels: bool) -> Detections:
    """Vacate the slots whose boxes overlap a better one of their class. In `pixels` the far corner is part of a box."""
    return (_in_pixels if pixels else _in_fractions)(g, candidates, threshold, limit)


def _thickness(g: GraphBuilder, near: Value, far: Value) -> Value:
    """The shorter side."""
    return g.Min(*(g.Gather(far, side, axis=-1) - g.Gather(near, side, axis=-1) for side in (0, 1)))


def _only(g: GraphBuilder, candidates: Detections, wanted: Value) -> Detections:
    return replace(candidates, scores=g.Where(wanted, candidates.scores, VACANT))


def _in_fractions(g: GraphBuilder, candidates: Detections, threshold: float, limit: int) -> Detections:
    """Two boxes of no area that touch overlap by 0 / 0, which suppresses. They have a limit of their own."""
    near, far = halves(g, candidates.boxes)
    is_flat = g.Equal(_thickness(g, near, far), 0)
    grown = g.Concat(near, far + g.Max(g.Abs(far) * GROWTH, LEAST_GROWTH), axis=-1)
    flat = suppress(g, replace(_only(g, candidates, is_flat), boxes=grown), iou_threshold=0, max_per_class=limit)
    others = suppress(g, _only(g, candidates, g.Not(is_flat)), iou_threshold=threshold, max_per_class=limit)
    return replace(candidates, scores=g.Max(flat.scores, others.scores))


def _in_pixels(g: GraphBuilder, candidates: Detections, threshold: float, limit: int) -> Detections:
    """Boxes less than a pixel apart share a sliver once they have their last pixel, and in Paddle nothing.

    A sliver passes the threshold only between two boxes that are thinner than its inverse. So a class in which the
    runtime's own kernel suppresses one of those takes a loop.
    """
    boxes, scores = candidates.boxes, candidates.scores
    near, far = halves(g, boxes)
    whole = replace(candidates, boxes=g.Concat(near, far + 1, axis=-1))
    usual = suppress(g, whole, iou_threshold=threshold, max_per_class=limit).found(g)
    is_found, thickness = candidates.found(g), _thickness(g, near, far)
    is_suppressed = g.Not(usual)
    if limit >= 0:
        is_suppressed = g.And(is_suppressed, g.Less(g.CumSum(g.cast(usual, "int32"), 2), limit))
    is_doubtful = g.Or(g.And(is_suppressed, g.Less((thickness + 1) * threshold, 1)), g.Less(thickness, 0))
    is_unusual = g.Greater(g.ReduceSum(g.cast(g.And(is_found, is_doubtful), "int32"), [2]), 0)
    looped = _one_by_one(g, boxes, g.And(is_found, is_unusual), threshold, limit)
    kept = g.Or(looped, g.And(usual, g.Not(is_unusual)))
    g.same_as(kept, "paddle.pixel_nms", boxes, scores, threshold=threshold, score_threshold=VACANT / 2, limit=limit)
    return _only(g, candidates, kept)


def _any(g: GraphBuilder, flags: Value) -> Value:
    return g.Greater(g.ReduceSum(g.cast(flags, "int32"), keepdims=0), 0)


def _one_by_one(g: GraphBuilder, boxes: Value, waiting: Value, threshold: float, limit: int) -> Value:
    passes = size_of(g, waiting, 2) if limit < 0 else g.constant(limit, "int64")
    if passes.value is not None and waiting.dims[2] is not None:
        passes = g.Min(passes, waiting.dims[2])
    count = size_of(g, waiting, 2)
    slots = positions(g, count)

    def one_pass(_: Value, waiting: Value, kept: Value) -> list[Value]:
        """Keep each class's first box that still waits, and drop those that it overlaps."""
        first = g.ReduceMin(g.Where(waiting, slots, count), [2])
        is_first = g.Equal(slots, first)
        best = g.GatherND(boxes, g.Unsqueeze(g.Min(first, count - 1), [3]), batch_dims=2)
        left = g.And(g.And(waiting, g.Not(is_first)), g.LessOrEqual(overlap(g, boxes, best, 1), threshold))
        return [left, g.Or(kept, is_first)]

    states = [waiting, g.And(waiting, False)]
    return loop(g, passes, states, one_pass, goes_on=lambda left, _: _any(g, left), note=STAYS_A_LOOP)[1]


def overlap(g: GraphBuilder, boxes: Value, others: Value, pixel: int) -> Value:
    """Intersection over union of boxes that broadcast. It is NaN for two of no area that touch."""

    def product(sides: Value) -> Value:
        return g.Gather(sides, 0, axis=-1) * g.Gather(sides, 1, axis=-1)

    def area(near: Value, far: Value) -> Value:
        return g.Where(g.Less(_thickness(g, near, far), 0), 0, product(far - near + pixel))

    (near, far), (other_near, other_far) = halves(g, boxes), halves(g, others)
    are_apart = g.Less(g.Min(_thickness(g, near, other_far), _thickness(g, other_near, far)), 0)
    shared = product(g.Min(far, other_far) - g.Max(near, other_near) + pixel)
    return g.Where(are_apart, 0, shared / (area(near, far) + area(other_near, other_far) - shared))
