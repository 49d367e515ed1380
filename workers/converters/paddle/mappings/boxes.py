"""Prior boxes, and the coding of boxes against them. A box is (left, top, right, bottom)."""

from collections.abc import Sequence

import numpy as np

from opforge.errors import InputError
from workers.converters.common.boxes import centre_and_size, decoded, distinct_ratios, halves, prior_sizes
from workers.converters.paddle.operands import chosen, positions, size_of, sliced
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value

ENCODES = {"encode_center_size": True, "decode_center_size": False}


def _encoded(g: GraphBuilder, priors: Value, boxes: Value, pixel: int) -> Value:
    (centre, size), (near, far) = centre_and_size(g, priors, pixel), halves(g, g.Unsqueeze(boxes, [1]))
    return g.Concat(((far + near) / 2 - centre) / size, g.Log(g.Abs((far - near + pixel) / size)), axis=-1)


@maps("box_coder", inputs="PriorBox PriorBoxVar TargetBox", outputs="OutputBox")
def box_coder(
    g: GraphBuilder,
    prior_box: Value,
    prior_box_var: Value | None = None,
    target_box: Value | None = None,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Sequence[float] = (),
) -> Value:
    encodes, pixel = chosen(ENCODES, "code_type", code_type), int(not box_normalized)
    if target_box is None or (prior_box.rank, target_box.rank) != (2, 2 if encodes else 3) or axis not in (0, 1):
        raise InputError("bad_shape", "it takes priors [M, 4], an axis of 0 or 1, and boxes [N, 4] or codes [N, M, 4]")
    scales = prior_box_var or g.constant([variance or [1] * 4], prior_box.dtype)
    if encodes:
        result = _encoded(g, prior_box, target_box, pixel) / scales
    else:
        centre, size = centre_and_size(g, g.Unsqueeze(prior_box, [axis]), pixel)
        result = decoded(g, target_box * g.Unsqueeze(scales, [axis]), centre, size, pixel)
    operands = filter(None, (prior_box, target_box, prior_box_var))
    attrs = {"box_normalized": box_normalized, "axis": axis, "variance": [] if prior_box_var else list(variance)}
    return g.same_as(result, "paddle.box_coder", *operands, code_type=code_type, **attrs)


def _width_and_height(g: GraphBuilder, x: Value, dtype: str | None) -> Value:
    return g.cast(g.Gather(g.Shape(x), [3, 2]), dtype)


def _cells(g: GraphBuilder, x: Value) -> Value:
    """The (column, row) of each pixel: [H, W, 2]."""
    rows, columns = (positions(g, size_of(g, x, axis), x.dtype) for axis in (2, 3))
    return g.Reshape(columns, [1, -1, 1]) * [1, 0] + g.Reshape(rows, [-1, 1, 1]) * [0, 1]


def _priors(
    g: GraphBuilder, x: Value, image: Value, edges: np.ndarray, steps: Sequence[float], offset: float, clip: bool
) -> Value:
    """[H, W, boxes, 4], from each box's edges in pixels from its cell's centre."""
    extent = _width_and_height(g, image, x.dtype)
    centres = (_cells(g, x) + offset) * (steps if all(steps) else extent / _width_and_height(g, x, x.dtype))
    boxes = (g.Unsqueeze(g.Concat(centres, centres, axis=2), [2]) + edges) / g.Concat(extent, extent, axis=0)
    return g.Clip(boxes, 0, 1) if clip else boxes


@maps("prior_box", inputs="Input Image", outputs="Boxes Variances")
def prior_box(
    g: GraphBuilder,
    x: Value,
    image: Value,
    *,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0,
    step_h: float = 0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> list[Value]:
    sizes = prior_sizes(min_sizes, max_sizes, distinct_ratios(aspect_ratios, flip), min_max_aspect_ratios_order)
    edges = np.tile(sizes, 2) * [-0.5, -0.5, 0.5, 0.5]
    boxes = _priors(g, x, image, edges, (step_w, step_h), offset, clip)
    return [boxes, g.Expand(g.constant(variances, boxes.dtype), g.Shape(boxes))]


@maps("yolo_box", inputs="X ImgSize", outputs="Boxes Scores")
def yolo_box(
    g: GraphBuilder,
    x: Value,
    img_size: Value,
    *,
    anchors: Sequence[int],
    class_num: int,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> list[Value]:
    """With `iou_aware`, a channel for each anchor comes before all the others."""
    count = len(anchors) // 2

    def by_anchor(channels: Value, width: int) -> Value:
        """[N, anchors, cells, width]"""
        cells = g.ReduceProd(g.Shape(x, start=2))
        return g.Transpose(g.Reshape(channels, g.Concat([0, count, width], cells, axis=0)), perm=[0, 1, 3, 2])

    entries = by_anchor(sliced(g, x, 1, count) if iou_aware else x, 5 + class_num)
    shift, stretch, objectness, classes = g.ops("Split", 4, entries, [2, 2, 1, class_num], axis=3)
    confidence = g.Sigmoid(objectness)
    if iou_aware:
        overlap = g.Sigmoid(by_anchor(sliced(g, x, 1, 0, count), 1))
        powers = (g.constant(each, x.dtype) for each in (1 - iou_aware_factor, iou_aware_factor))
        confidence = g.Mul(*map(g.Pow, (confidence, overlap), powers))
    grid = _width_and_height(g, x, x.dtype)
    image = g.Unsqueeze(g.cast(g.Gather(img_size, [1, 0], axis=1), x.dtype), [1, 2])
    middle = (g.Reshape(_cells(g, x), [-1, 2]) + g.Sigmoid(shift) * scale_x_y - (scale_x_y - 1) / 2) * image / grid
    half = g.Exp(stretch) * np.reshape(anchors, (count, 1, 2)) * image / (grid * downsample_ratio) / 2
    near, far = middle - half, middle + half
    boxes = g.Concat(*((g.Max(near, 0), g.Min(far, image - 1)) if clip_bbox else (near, far)), axis=3)
    is_faint = g.Less(confidence, conf_thresh)
    results = ((boxes, 4), (g.Sigmoid(classes) * confidence, class_num))
    return [g.Reshape(g.Where(is_faint, 0, each), [0, -1, width]) for each, width in results]
