"""Non-maximum suppression. A detection is the row (label, score, left, top, right, bottom)."""

from dataclasses import replace

from ops.library.onnx import unsupported
from workers.converters.common.detections import VACANT, Detections, best_overall, best_per_class, suppress
from workers.converters.paddle.operands import owners, positions, size_of
from workers.converters.paddle.overlaps import overlap, survivors
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.origins import SourceNode


def check_fixed_threshold(threshold: float, eta: float) -> None:
    if eta < 1 and threshold > 0.5:
        raise unsupported("an overlap threshold that adapts (an eta below 1)")


def counts_of(g: GraphBuilder, found: Detections, images: int | None) -> Value:
    """Loops run over this, and ONNX's inference loses its size where the number of boxes is open."""
    counts = found.counts(g)
    counts.shape = (images,)
    return counts


def _results(g: GraphBuilder, found: Detections, indices: Value, dtype: str | None, images: int | None) -> list[Value]:
    """The detections, the index of each one's box, and each image's count."""
    rows = found.rows(g, g.cast(found.labels, "float32"), found.scores, found.boxes)
    return [g.cast(rows, dtype), found.rows(g, g.cast(indices, "int32")), counts_of(g, found, images)]


def _by_image(g: GraphBuilder, boxes: Value, scores: Value, counts: Value | None) -> tuple[Value, Value]:
    """Regions have a box for each class, [M, C, 4]. Each image gets them all, with the others' scores vacant."""
    if counts is None:
        raise unsupported('suppression among regions without "RoisNum"')
    images = g.Reshape(positions(g, size_of(g, counts, 0)), [-1, 1, 1])
    is_own = g.Equal(owners(g, counts, size_of(g, scores, 0)), images)
    scores = g.Where(is_own, g.Transpose(scores, perm=[1, 0]), VACANT)
    return g.Expand(g.Transpose(boxes, perm=[1, 0, 2]), g.Concat(g.Shape(scores), [4], axis=0)), scores


def _or_minus_one(g: GraphBuilder, rows: Value) -> Value:
    """The first version of the op gives [[-1]] where it finds nothing."""
    count, padded = g.Shape(rows, end=1), g.Concat(rows, g.constant([[-1] * 6], rows.dtype), axis=0)
    return g.Slice(padded, [0, 0], g.Concat(g.Max(count, 1), g.Min(count, 1) * 5 + 1, axis=0), [0, 1])


@maps(
    "multiclass_nms3 multiclass_nms",
    "multiclass_nms multiclass_nms2 multiclass_nms3",
    inputs="BBoxes Scores RoisNum",
    outputs="Out Index NmsRoisNum",
)
def multiclass(
    g: GraphBuilder,
    boxes: Value,
    scores: Value,
    rois_num: Value | None = None,
    *,
    node: SourceNode,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1,
    background_label: int = 0,
) -> list[Value]:
    check_fixed_threshold(nms_threshold, nms_eta)
    if boxes.dims[-1] not in (4, None):
        raise unsupported("suppression among polygons")
    table = _by_image(g, boxes, scores, rois_num) if scores.rank == 2 else (boxes, scores)
    best = best_per_class(g, *table, score_threshold=score_threshold, top_k=nms_top_k, background=background_label)
    kept = survivors(g, best, threshold=nms_threshold, limit=keep_top_k, pixels=not normalized)
    found = best_overall(g, kept, keep_top_k=keep_top_k, by_label=True)
    if scores.rank == 3 or rois_num is None:
        indices = found.images(g) * size_of(g, scores, 2) + found.indices
        rows, *rest = _results(g, found, indices, boxes.dtype, scores.dims[0])
        return [_or_minus_one(g, rows) if node.type == "multiclass_nms" else rows, *rest]
    # Within a label, regions keep their own order.
    keys = found.labels * size_of(g, scores, 0) + found.indices
    found = found.taken(g, g.ops("TopK", 2, keys, g.Shape(keys, start=1), axis=1, largest=0)[1])
    return _results(g, found, found.indices * size_of(g, scores, 1) + found.labels, boxes.dtype, rois_num.dims[0])


@maps("matrix_nms", inputs="BBoxes Scores", outputs="Out Index RoisNum")
def matrix_nms(
    g: GraphBuilder,
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2,
    background_label: int = 0,
    normalized: bool = True,
) -> list[Value]:
    """Each better box lowers a score by their overlap, less so where it is itself overlapped."""
    best = best_per_class(
        g, boxes, scores, score_threshold=score_threshold, top_k=nms_top_k, background=background_label
    )
    ranks = positions(g, size_of(g, best.scores, 2))
    # Row i has the overlaps with the better boxes. The first has none, so no decay comes out above 1.
    pairs = overlap(g, g.Unsqueeze(best.boxes, [3]), g.Unsqueeze(best.boxes, [2]), int(not normalized))
    overlaps = g.Where(g.And(g.Less(ranks, g.Unsqueeze(ranks, [1])), g.Not(g.IsNaN(pairs))), pairs, 0)
    worst = g.Unsqueeze(g.ReduceMax(overlaps, [3], keepdims=0), [2])
    if use_gaussian:
        decays = g.Exp((worst * worst - overlaps * overlaps) * gaussian_sigma)
    else:
        decays = g.Where(g.Less(worst, 1), (1 - overlaps) / (1 - worst), 1)
    decayed = best.scores * g.ReduceMin(decays, [3], keepdims=0)
    kept = replace(best, scores=g.Where(g.And(best.found(g), g.Greater(decayed, post_threshold)), decayed, VACANT))
    found = best_overall(g, kept, keep_top_k=keep_top_k, by_label=False)
    return _results(g, found, found.images(g) * size_of(g, scores, 2) + found.indices, boxes.dtype, scores.dims[0])


@maps("nms", inputs="Boxes", outputs="KeepBoxesIdxs", renames={"iou_threshold": "threshold"})
def nms(g: GraphBuilder, boxes: Value, *, threshold: float = 1) -> Value:
    """The indices of the survivors among boxes that come best first."""
    indices = g.Unsqueeze(positions(g, size_of(g, boxes, 0)), [0, 1])
    ranked = Detections(-g.cast(indices, "float32"), indices, indices, g.Unsqueeze(g.cast(boxes, "float32"), [0, 1]))
    kept = suppress(g, ranked, iou_threshold=threshold, max_per_class=-1)
    return g.Squeeze(g.NonZero(g.Reshape(kept.found(g), [-1])), [0])
