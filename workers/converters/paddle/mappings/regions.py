"""The regions of two-stage detectors. All images' are rows of one tensor, and another has each image's count."""

import math
from dataclasses import replace

from ops.library.onnx import unsupported
from workers.converters.common.boxes import centre_and_size, decoded, halves
from workers.converters.common.detections import VACANT, Detections, best_overall, suppress
from workers.converters.paddle.mappings.suppression import check_fixed_threshold, counts_of
from workers.converters.paddle.operands import owners, positions, size_of
from workers.converters.paddle.overlaps import survivors
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value

# A proposal is at most this many times the size of its anchor.
MAX_STRETCH = math.log(1000 / 16)


def _images(g: GraphBuilder, x: Value, regions: Value, counts: Value | None) -> Value:
    if counts is not None:
        return owners(g, counts, size_of(g, regions, 0))
    if x.dim(0) != 1:
        raise unsupported('pooling from several images without "RoisNum"')
    return positions(g, size_of(g, regions, 0)) * 0


@maps("roi_align", inputs="X ROIs RoisNum")
def roi_align(
    g: GraphBuilder,
    x: Value,
    boxes: Value,
    boxes_num: Value | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Value:
    rois = g.Reshape(boxes, [0, 4])  # OpenVINO must know the width.
    bins = {"output_height": pooled_height, "output_width": pooled_width, "spatial_scale": spatial_scale}
    mode = {"coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel"}
    return g.RoiAlign(x, rois, _images(g, x, boxes, boxes_num), **bins, sampling_ratio=max(sampling_ratio, 0), **mode)


@maps("roi_pool", inputs="X ROIs RoisNum")
def roi_pool(
    g: GraphBuilder,
    x: Value,
    boxes: Value,
    boxes_num: Value | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1,
) -> Value:
    regions = g.Concat(g.Unsqueeze(g.cast(_images(g, x, boxes, boxes_num), x.dtype), [1]), boxes, axis=1)
    return g.MaxRoiPool(x, regions, pooled_shape=[pooled_height, pooled_width], spatial_scale=spatial_scale)


@maps(
    "generate_proposals",
    "generate_proposals_v2",
    inputs="Scores BboxDeltas ImShape Anchors Variances",
    outputs="RpnRois RpnRoiProbs RpnRoisNum",
    renames={"pre_nms_topN": "pre_nms_top_n", "post_nms_topN": "post_nms_top_n"},
)
def proposals(
    g: GraphBuilder,
    scores: Value,
    deltas: Value,
    im_shape: Value,
    anchors: Value,
    variances: Value,
    *,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float = 1,
    pixel_offset: bool = True,
) -> list[Value]:
    """Scores are [N, anchors, H, W]. An image without proposals gets one of zeros."""
    check_fixed_threshold(nms_thresh, eta)
    if nms_thresh <= 0:
        raise unsupported("an nms_thresh of 0, which leaves the proposals in no fixed order")
    pixel = int(pixel_offset)
    scores = g.Flatten(g.Transpose(scores, perm=[0, 2, 3, 1]))
    count = g.Shape(scores, start=1)
    best, indices = g.ops("TopK", 2, scores, g.Min(count, [pre_nms_top_n]) if pre_nms_top_n > 0 else count, axis=1)
    deltas = g.Reshape(g.Transpose(deltas, perm=[0, 2, 3, 1]), [0, -1, 4])
    priors, scales = (g.Gather(g.Reshape(each, [-1, 4]), indices) for each in (anchors, variances))
    shift, stretch = halves(g, g.GatherND(deltas, g.Unsqueeze(indices, [2]), batch_dims=1) * scales)
    boxes = decoded(g, g.Concat(shift, g.Min(stretch, MAX_STRETCH), axis=2), *centre_and_size(g, priors, pixel), pixel)
    boxes = g.Max(g.Min(boxes, g.Unsqueeze(g.Gather(im_shape, [1, 0, 1, 0], axis=1), [1]) - pixel), 0)
    near, far = halves(g, boxes)
    is_large = g.GreaterOrEqual(g.ReduceMin(far - near, [2], keepdims=0) + pixel, max(min_size, 1))
    columns = (g.Where(is_large, g.cast(best, "float32"), VACANT), indices, indices, g.cast(boxes, "float32"))
    candidates = Detections(*(g.Unsqueeze(each, [1]) for each in columns))
    limit = post_nms_top_n if post_nms_top_n > 0 else -1
    # No box is without area here, as each has its least size.
    if pixel_offset:
        kept = survivors(g, candidates, threshold=nms_thresh, limit=limit, pixels=True)
    else:
        kept = suppress(g, candidates, iou_threshold=nms_thresh, max_per_class=limit)
    found = _never_empty(g, best_overall(g, kept, keep_top_k=limit, by_label=False))
    rows = (g.cast(found.rows(g, each), scores.dtype) for each in (found.boxes, found.scores))
    return [*rows, counts_of(g, found, im_shape.dims[0])]


def _never_empty(g: GraphBuilder, found: Detections) -> Detections:
    is_filler = g.And(g.Not(found.found(g)), g.Equal(positions(g, size_of(g, found.scores, 1)), 0))
    boxes = g.Where(g.Unsqueeze(is_filler, [2]), 0, found.boxes)
    return replace(found, scores=g.Where(is_filler, 0, found.scores), boxes=boxes)


@maps("distribute_fpn_proposals", inputs="FpnRois RoisNum", outputs="MultiFpnRois MultiLevelRoIsNum RestoreIndex")
def by_level(
    g: GraphBuilder,
    regions: Value,
    rois_num: Value | None = None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
    output_count: int,
) -> list[Value | None]:
    """Each level's regions, each level's counts, and where each region is once the levels are joined."""
    near, far = halves(g, regions)
    width, height = (g.Gather(far - near, side, axis=1) for side in (0, 1))
    area = g.Where(g.Less(g.Min(width, height), 0), 0, (width + pixel_offset) * (height + pixel_offset))
    ratio = g.Sqrt(area) / refer_scale + 1e-6
    bounds = [[2.0 ** (level - refer_level)] for level in range(min_level + 1, max_level + 1)]
    levels = g.ReduceSum(g.cast(g.GreaterOrEqual(ratio, [[0], *bounds]), "int32"), [0], keepdims=0)
    members = [g.Equal(levels, level + 1) for level in range(len(bounds) + 1)]
    groups = [g.Gather(regions, g.Squeeze(g.NonZero(each), [0])) for each in members]

    flags = [g.cast(each, "int32") for each in members]
    earlier, places = g.constant(-1, "int32"), []
    for each in flags:
        places.append(each * (g.CumSum(each, 0) + earlier))
        earlier = earlier + g.ReduceSum(each, keepdims=0)
    counts: list[Value | None] = [None] * (output_count - len(groups) - 1)
    if rois_num is not None:
        images = g.Unsqueeze(positions(g, size_of(g, rois_num, 0)), [1])
        is_own = g.cast(g.Equal(owners(g, rois_num, size_of(g, regions, 0)), images), "int32")
        counts = [g.ReduceSum(is_own * each, [1], keepdims=0) for each in flags]
    return [*groups, *counts, g.Unsqueeze(sum(places[1:], places[0]), [1])]
