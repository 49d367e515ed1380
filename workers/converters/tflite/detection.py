"""The ends of detectors. Their outputs have fixed shapes, with zeros after the count that they give."""

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.common.boxes import decoded, halves, upright
from workers.converters.common.detections import Detections, multiclass_nms
from workers.converters.tensorflow.detection import padded
from workers.converters.tflite import maps
from workers.graph.builder import GraphBuilder, Value

# Hints that TensorFlow's exporter leaves for the converter.
CONVERTER_HINTS = ("_output_quantized", "_support_output_type_float_in_quantized_op")


@maps("TFLite_Detection_PostProcess", ignores=CONVERTER_HINTS)
def detection_postprocess(
    g: GraphBuilder,
    encodings: Value,
    scores: Value,
    anchors: Value,
    *,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    num_classes: int,
    max_detections: int,
    max_classes_per_detection: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    use_regular_nms: bool = False,
    detections_per_class: int = 100,
) -> list[Value]:
    if scores.dims[0] not in (1, None):
        raise unsupported("a batch of more than one image")
    if scores.dim(2) - num_classes not in (0, 1) or min(max_detections, max_classes_per_detection) < 1:
        raise unsupported(f"picking {max_detections} boxes of {num_classes} classes from {scores.dim(2)} scores")
    # An anchor is (y, x, height, width). Key points may follow an encoding.
    centre, size = halves(g, anchors)
    boxes = decoded(g, g.Slice(encodings, [0], [4], [2]) / [y_scale, x_scale, h_scale, w_scale], centre, size)
    scores = g.Slice(scores, [scores.dim(2) - num_classes], [scores.dim(2)], [2])
    # The fast way suppresses across classes, by each box's best score.
    contest = scores if use_regular_nms else g.ReduceMax(scores, [2])
    scores_by_class, least = g.Transpose(contest, perm=[0, 2, 1]), _just_below(nms_score_threshold)
    per_class = min(detections_per_class, max_detections) if use_regular_nms else max_detections
    best = _best(g, boxes, scores_by_class, least, nms_iou_threshold, per_class, max_detections)
    if use_regular_nms:
        columns = [best.or_zero(g, each) for each in (best.boxes, g.cast(best.labels, "float32"), best.scores)]
    else:
        columns = _best_classes(g, best, scores, max_classes_per_detection)
    rows = g.constant(max_detections * max_classes_per_detection)
    return [*(padded(g, column, 1, rows) for column in columns), g.cast(best.counts(g), "float32")]


@maps("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    g: GraphBuilder,
    boxes: Value,
    scores: Value,
    max_output_size: Value,
    iou_threshold: Value,
    score_threshold: Value,
    soft_nms_sigma: Value | None = None,
) -> list[Value]:
    if soft_nms_sigma and soft_nms_sigma.known("soft_nms_sigma").item() != 0:
        raise unsupported("soft suppression")
    size, overlap = max_output_size.known("max_output_size").item(), iou_threshold.known("iou_threshold").item()
    boxes, scores = g.Concat(*upright(g, g.Unsqueeze(boxes, [0])), axis=2), g.Unsqueeze(scores, [0, 1])
    least = score_threshold.known("score_threshold").item()
    # Here an overlap at the threshold suppresses, so with 0 the best box suppresses all others.
    best = _best(g, boxes, scores, least, _just_below(overlap), size if overlap > 0 else 1, size)
    columns = [g.cast(best.indices, "int32"), *([best.scores] if soft_nms_sigma else [])]
    outputs = [*(padded(g, best.or_zero(g, column), 1, max_output_size) for column in columns), best.counts(g)]
    return [g.Squeeze(output, [0]) for output in outputs]


def _best(
    g: GraphBuilder, boxes: Value, scores: Value, least: float, overlap: float, per_class: int, total: int
) -> Detections:
    limits = {"max_per_class": per_class, "keep_top_k": total}
    return multiclass_nms(g, boxes, scores, score_threshold=least, iou_threshold=overlap, **limits, by_label=False)


def _just_below(threshold: float) -> float:
    """Never a subnormal number, which a runtime may take for 0."""
    return float(np.nextafter(np.float32(threshold), -np.inf) if threshold else -np.finfo("float32").tiny)


def _best_classes(g: GraphBuilder, best: Detections, scores: Value, count: int) -> list[Value]:
    """Boxes, classes and scores, with `count` rows for each box."""
    own_scores = g.GatherND(scores, g.Unsqueeze(best.indices, [2]), batch_dims=1)
    taken = min(count, scores.dim(2))
    top_scores, labels = g.ops("TopK", 2, own_scores, [taken], axis=2)
    boxes = g.Tile(g.Unsqueeze(best.boxes, [2]), [1, 1, taken, 1])
    found = (best.or_zero(g, each) for each in (boxes, g.cast(labels, "float32"), top_scores))
    columns = [padded(g, each, 2, g.constant(count)) for each in found]
    return [g.Reshape(column, [1, -1, *column.dims[3:]]) for column in columns]
