"""Non-maximum suppression."""

from dataclasses import replace

import numpy as np

from workers.converters.common import detections
from workers.converters.common.boxes import upright
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import FAR, positions, size_of, vector
from workers.graph.builder import GraphBuilder, Value
from workers.graph.unrolling import check_passes


def _selected(
    g: GraphBuilder, boxes: Value, scores: Value, limit: Value, iou_threshold: Value, score_threshold: Value | None
) -> Value:
    overlap = g.cast(iou_threshold, "float32")
    if overlap.value is not None:
        overlap = g.constant(detections.strict_threshold(overlap.value))
    least = g.cast(score_threshold, "float32") if score_threshold else g.constant(-np.inf, "float32")
    batch, classes = g.Unsqueeze(g.cast(boxes, "float32"), [0]), g.Unsqueeze(g.cast(scores, "float32"), [0, 1])
    triples = g.NonMaxSuppression(batch, classes, vector(g, [limit]), g.Reshape(overlap, [1]), g.Reshape(least, [1]))
    return g.cast(g.Gather(triples, 2, axis=1), "int32")


def padded(g: GraphBuilder, x: Value, axis: int, size: Value) -> Value:
    """With zeros at the end of the axis, up to the size."""
    if size.value is not None and x.dims[axis] == size.value.item():
        return x
    missing = vector(g, [size]) - size_of(g, x, axis)
    result = g.Pad(x, vector(g, [0] * (x.rank + axis) + [missing] + [0] * (x.rank - axis - 1)))
    if result.value is None:
        result.shape = (*x.dims[:axis], None if size.value is None else size.value.item(), *x.dims[axis + 1 :])
    return result


@maps("NonMaxSuppression")
def suppress_v1(g: GraphBuilder, boxes: Value, scores: Value, limit: Value, *, iou_threshold: float = 0.5) -> Value:
    return _selected(g, boxes, scores, limit, g.constant(iou_threshold, "float32"), None)


@maps("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4", ignores=["T_threshold"])
def suppress(
    g: GraphBuilder,
    boxes: Value,
    scores: Value,
    limit: Value,
    iou_threshold: Value,
    score_threshold: Value | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    indices = _selected(g, boxes, scores, limit, iou_threshold, score_threshold)
    return [padded(g, indices, 0, limit) if pad_to_max_output_size else indices, g.cast(g.Size(indices), "int32")]


def _soft_suppression(
    g: GraphBuilder, boxes: Value, scores: Value, limit: Value, least: Value, sigma: float
) -> list[Value]:
    """Each pass takes the best box, and lowers the others' scores by their overlap with it, however large that is."""
    passes = min(limit.known("max_output_size").item(), scores.dims[0] or FAR)
    check_passes(passes)
    # One more box that is never selected, since there may be none.
    near, far = upright(g, g.Pad(g.cast(boxes, "float32"), [0, 0, 1, 0]))
    least = g.Max(g.cast(least, "float32"), detections.VACANT)
    left = g.Pad(g.cast(scores, "float32"), [0, 1], detections.VACANT)
    areas, numbers = g.ReduceProd(far - near, [1], keepdims=0), positions(g, g.Size(left))
    indices, best = [], []
    for _ in range(passes):
        index = g.ArgMax(left)
        indices.append(index)
        best.append(g.Gather(left, index))
        sides = g.Min(far, g.Gather(far, index)) - g.Max(near, g.Gather(near, index))
        shared = g.ReduceProd(g.Relu(sides), [1], keepdims=0)
        overlap = g.Where(g.Greater(shared, 0), shared / (areas + g.Gather(areas, index) - shared), 0)
        is_out = g.Or(g.Equal(numbers, index), g.LessOrEqual(left, least))
        left = g.Where(is_out, detections.VACANT, left * g.Exp(overlap * overlap * (-0.5 / sigma)))
    found = g.Squeeze(g.NonZero(g.Greater(g.Concat(*best, axis=0), least)), [0])
    columns = ((indices, "int32"), (best, scores.dtype))
    results = [g.cast(g.Gather(g.Concat(*column, axis=0), found), dtype) for column, dtype in columns]
    return [*results, g.cast(g.Size(found), "int32")]


@maps("NonMaxSuppressionV5")
def suppress_with_scores(
    g: GraphBuilder, boxes: Value, scores: Value, *settings: Value, pad_to_max_output_size: bool = False
) -> list[Value]:
    limit, iou_threshold, score_threshold, soft_nms_sigma = settings
    if sigma := soft_nms_sigma.known("soft_nms_sigma").item():
        *results, count = _soft_suppression(g, boxes, scores, limit, score_threshold, sigma)
    else:
        indices, count = suppress(g, boxes, scores, limit, iou_threshold, score_threshold)
        results = [indices, g.Gather(scores, indices)]
    return [*(padded(g, each, 0, limit) if pad_to_max_output_size else each for each in results), count]


@maps("CombinedNonMaxSuppression")
def suppress_by_class(
    g: GraphBuilder, boxes: Value, scores: Value, *settings: Value, pad_per_class: bool = False, clip_boxes: bool = True
) -> list[Value]:
    limit_per_class, limit, iou_threshold, score_threshold = settings
    per_class, total = limit_per_class.known("max_output_size_per_class").item(), limit.known("max_total_size").item()
    if pad_per_class:
        total = min(total, per_class * scores.dim(2))
    boxes = g.Squeeze(boxes, [2]) if boxes.dim(2) == 1 else g.Transpose(boxes, perm=[0, 2, 1, 3])
    scores = g.Transpose(scores, perm=[0, 2, 1])
    least = max(score_threshold.known("score_threshold").item(), detections.VACANT / 2)
    candidates = detections.best_per_class(g, boxes, scores, score_threshold=least, top_k=-1, background=-1)
    turned = replace(candidates, boxes=g.Concat(*upright(g, candidates.boxes), axis=-1))
    overlap = iou_threshold.known("iou_threshold").item()
    survivors = detections.suppress(g, turned, iou_threshold=overlap, max_per_class=per_class)
    best = detections.best_overall(g, replace(survivors, boxes=candidates.boxes), keep_top_k=total, by_label=False)
    columns = (g.Clip(best.boxes, 0, 1) if clip_boxes else best.boxes, best.scores, g.cast(best.labels, "float32"))
    return [*(padded(g, best.or_zero(g, column), 1, g.constant(total)) for column in columns), best.counts(g)]
