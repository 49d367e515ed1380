"""Multi-class non-maximum suppression in standard ONNX, as the detectors of several formats end.

Detections sit in a fixed number of slots, some of them vacant, so that only `rows` has a size that depends on the data.
"""

from dataclasses import dataclass, replace

import numpy as np

from workers.converters.common.boxes import halves
from workers.graph.builder import GraphBuilder, Value

# The score of a vacant slot. It is finite, since runtimes that lower the precision clamp infinities.
VACANT = -1e30


@dataclass(frozen=True)
class Detections:
    """Slots [images, classes, slots] before `best_overall`, and [images, slots] after it."""

    scores: Value
    labels: Value
    # Which of the image's boxes it is.
    indices: Value
    # With a last axis of 4.
    boxes: Value

    def found(self, g: GraphBuilder) -> Value:
        return g.Greater(self.scores, VACANT / 2)

    def or_zero(self, g: GraphBuilder, column: Value) -> Value:
        """A column [images, slots, ...], with zeros in the vacant slots."""
        found = self.found(g)
        return g.Where(g.Unsqueeze(found, list(range(2, column.rank))) if column.rank > 2 else found, column, 0)

    def counts(self, g: GraphBuilder) -> Value:
        """How many detections each image has, as int32."""
        return g.ReduceSum(g.cast(self.found(g), "int32"), [1], keepdims=0)

    def images(self, g: GraphBuilder) -> Value:
        """The number of each slot's image."""
        return g.Expand(g.Unsqueeze(_positions(g, self.scores, 0), [1]), g.Shape(self.scores))

    def taken(self, g: GraphBuilder, slots: Value) -> "Detections":
        """Each image's slots, in this order."""
        columns = (self.scores, self.labels, self.indices)
        scores, labels, indices = (g.GatherElements(each, slots, axis=1) for each in columns)
        return Detections(scores, labels, indices, g.GatherND(self.boxes, g.Unsqueeze(slots, [2]), batch_dims=1))

    def rows(self, g: GraphBuilder, *columns: Value) -> Value:
        """[detections, width], from columns [images, slots] or [images, slots, n] of one dtype."""
        table = g.Concat(*(each if each.rank == 3 else g.Unsqueeze(each, [2]) for each in columns), axis=2)
        taken = g.Squeeze(g.NonZero(g.Reshape(self.found(g), [-1])), [0])
        return g.Gather(g.Reshape(table, [-1, table.dim(2)]), taken, axis=0)


def multiclass_nms(
    g: GraphBuilder,
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float,
    iou_threshold: float,
    top_k: int = -1,
    keep_top_k: int = -1,
    max_per_class: int = -1,
    background: int = -1,
    by_label: bool = True,
) -> Detections:
    """The best `keep_top_k` of each image, of those that survive among each class's best `top_k`. -1 is no limit.

    Scores are [images, classes, boxes]. Boxes are [images, boxes, 4] or [images, classes, boxes, 4], the near corner
    first. A score must exceed its threshold to count, and an overlap must exceed its own to suppress.
    """
    candidates = best_per_class(g, boxes, scores, score_threshold=score_threshold, top_k=top_k, background=background)
    survivors = suppress(g, candidates, iou_threshold=iou_threshold, max_per_class=max_per_class)
    return best_overall(g, survivors, keep_top_k=keep_top_k, by_label=by_label)


def best_per_class(
    g: GraphBuilder, boxes: Value, scores: Value, *, score_threshold: float, top_k: int, background: int
) -> Detections:
    """Each class's candidates, by falling score and then by index."""
    boxes, scores = g.cast(boxes, "float32"), g.cast(scores, "float32")
    best, indices = g.ops("TopK", 2, scores, _at_most(g, top_k, scores, 2), axis=2)
    labels = g.Unsqueeze(_positions(g, scores, 1), [1])
    counts = g.And(g.Greater(best, score_threshold), g.Not(g.Equal(labels, background)))
    chosen = g.GatherND(boxes, g.Unsqueeze(indices, [3]), batch_dims=boxes.rank - 2)
    return Detections(g.Where(counts, best, VACANT), g.Expand(labels, g.Shape(indices)), indices, chosen)


def suppress(g: GraphBuilder, candidates: Detections, *, iou_threshold: float, max_per_class: int) -> Detections:
    """Vacate the slots whose boxes overlap a better one of their class."""
    # Each class of each image is one batch, since it has boxes of its own by now.
    scores = g.Unsqueeze(g.Flatten(candidates.scores, axis=2), [1])
    boxes = g.Reshape(candidates.boxes, g.Concat([-1], g.Shape(scores, start=2), [4], axis=0))
    near, far = halves(g, boxes)
    # ONNX would turn an inside-out box round; the frameworks give it no area.
    far = g.Where(g.Less(far, near), near, far)
    overlap = strict_threshold(np.float32(iou_threshold))
    limit = _at_most(g, max_per_class, scores, 2)
    selected = g.NonMaxSuppression(g.Concat(near, far, axis=2), scores, limit, [overlap], [VACANT / 2])
    vacant = g.Expand(np.float32(VACANT), g.Shape(scores))
    kept = g.ScatterND(vacant, selected, g.GatherND(scores, selected))
    return replace(candidates, scores=g.Reshape(kept, g.Shape(candidates.scores)))


def strict_threshold(iou_threshold: np.ndarray | np.float32) -> np.ndarray:
    """For NonMaxSuppression. OpenVINO suppresses at the threshold too, which one step up undoes."""
    return np.asarray(np.clip(np.nextafter(iou_threshold, np.float32(2)), np.finfo("float32").tiny, 1))


def best_overall(g: GraphBuilder, candidates: Detections, *, keep_top_k: int, by_label: bool) -> Detections:
    """Each image's best across its classes: by label and then score, or else by score with the vacant slots last."""
    scores = g.Flatten(candidates.scores, axis=1)
    count = _at_most(g, keep_top_k, scores, 1)
    _, slots = g.ops("TopK", 2, scores, count, axis=1)
    if by_label:
        slots, _ = g.ops("TopK", 2, slots, count, axis=1, largest=0)
    boxes = g.Reshape(candidates.boxes, g.Concat(g.Shape(scores), [4], axis=0))
    labels, indices = g.Flatten(candidates.labels, axis=1), g.Flatten(candidates.indices, axis=1)
    return Detections(scores, labels, indices, boxes).taken(g, slots)


def _at_most(g: GraphBuilder, limit: int, x: Value, axis: int) -> Value:
    size = g.Shape(x, start=axis, end=axis + 1)
    return size if limit < 0 else g.Min(size, [limit])


def _positions(g: GraphBuilder, x: Value, axis: int) -> Value:
    return g.Range(0, g.Gather(g.Shape(x), axis), 1)
