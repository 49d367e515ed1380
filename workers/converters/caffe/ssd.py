"""The prior boxes and the detections of SSD's fork."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from ops.library.onnx import unsupported
from workers.converters.caffe.bottoms import check_images, check_made_size, misshapen, sizes_of
from workers.converters.caffe.parameters import Fields, Repeated, layer, malformed, numbered
from workers.converters.common.boxes import decoded, distinct_ratios, halves, prior_sizes
from workers.converters.common.detections import VACANT, Detections, multiclass_nms
from workers.graph.builder import GraphBuilder, Value

CodeType = Annotated[
    Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"], numbered("CORNER", "CENTER_SIZE", "CORNER_SIZE", first=1)
]


def _box_sizes(
    min_sizes: Sequence[float], max_sizes: Sequence[float], aspect_ratios: Sequence[float], flip: bool
) -> np.ndarray:
    """The width and height of each box at one place, in pixels."""
    if max_sizes and len(max_sizes) != len(min_sizes):
        raise malformed('"max_size" must be given as often as "min_size", or not at all')
    ratios = distinct_ratios(aspect_ratios, flip)
    check_made_size([len(min_sizes), len(ratios)])
    # SSD reads both sizes into integers.
    return np.array(prior_sizes(list(map(int, min_sizes)), list(map(int, max_sizes)), ratios, squares_first=True))


def _pair(field: str, both: float | None, width: float | None, height: float | None) -> np.ndarray | None:
    if (width is None) != (height is None) or (both and width):
        raise malformed(f'"{field}_h" and "{field}_w" go together, and without the field for both')
    return np.array([width or both, height or both]) if width or both else None


@layer("PriorBox")
def prior_box(
    g: GraphBuilder,
    features: Value,
    image: Value,
    *,
    min_size: Repeated[PositiveFloat],
    max_size: Repeated[PositiveFloat] = (),
    aspect_ratio: Repeated[PositiveFloat] = (),
    flip: bool = True,
    clip: bool = False,
    variance: Repeated[PositiveFloat] = (0.1,),
    img_size: PositiveInt | None = None,
    img_h: PositiveInt | None = None,
    img_w: PositiveInt | None = None,
    step: PositiveFloat | None = None,
    step_h: PositiveFloat | None = None,
    step_w: PositiveFloat | None = None,
    offset: float = 0.5,
) -> Value:
    if len(variance) not in (1, 4):
        raise malformed('"variance" must be given once or four times')
    radii = _box_sizes(min_size, max_size, aspect_ratio, flip) / 2
    extents, steps = _pair("img", img_size, img_w, img_h), _pair("step", step, step_w, step_h)
    check_images(features)
    rows, columns = sizes_of(features, 2)
    check_made_size([rows, columns, len(radii), 8])
    if extents is None:
        check_images(image)
        extents = np.array([image.dim(3), image.dim(2)])
    if steps is None:
        steps = extents / [columns, rows]
    centres = (np.stack(np.meshgrid(range(columns), range(rows)), axis=2)[:, :, None] + offset) * steps
    corners = np.concatenate([(centres - radii) / extents, (centres + radii) / extents], axis=3)
    table = np.stack([corners.clip(0, 1) if clip else corners, np.broadcast_to(variance, corners.shape)])
    return g.constant(table.reshape(1, 2, -1), "float32")


class Suppression(Fields):
    nms_threshold: NonNegativeFloat = 0.3
    top_k: int = -1
    eta: float = 1


def _decoded(g: GraphBuilder, offsets: Value, corners: Value, code_type: str) -> Value:
    if code_type == "CORNER":
        return corners + offsets
    near, far = halves(g, corners)
    size = far - near
    if code_type == "CORNER_SIZE":
        return corners + offsets * g.Concat(size, size, axis=-1)
    return decoded(g, offsets, (near + far) / 2, size)


@layer("DetectionOutput", ignores=["save_output_param", "visualize", "visualize_threshold", "save_file"])
def detection_output(
    g: GraphBuilder,
    offsets: Value,
    confidences: Value,
    priors: Value,
    image_to_draw_on: Value | None = None,
    /,
    *,
    num_classes: PositiveInt,
    share_location: bool = True,
    background_label_id: int = 0,
    nms_param: Suppression | None = None,
    code_type: CodeType = "CORNER",
    variance_encoded_in_target: bool = False,
    keep_top_k: int = -1,
    confidence_threshold: float = VACANT,
    clip: bool = False,
) -> Value:
    """Rows of image, label, score and corners. `clip` is from OpenCV's models."""
    nms = nms_param or Suppression()
    if nms.eta != 1 and nms.nms_threshold > 0.5:
        raise unsupported('a threshold that adapts ("eta" below 1)')
    count, box_classes = priors.dim(2) // 4, 1 if share_location else num_classes
    widths = [math.prod(sizes_of(each, 1)) for each in (offsets, confidences, priors)]
    if widths != [count * box_classes * 4, count * num_classes, count * 8]:
        given = f"{widths[0]} offsets and {widths[1]} scores"
        raise misshapen(f"{given} are not for {count} priors of {num_classes} classes")
    corners, variances = (g.Reshape(g.Gather(g.Gather(priors, 0), row), [count, 4]) for row in range(2))
    if share_location:
        offsets = g.Reshape(offsets, [0, count, 4])
    else:
        offsets = g.Transpose(g.Reshape(offsets, [0, count, num_classes, 4]), perm=[0, 2, 1, 3])
    boxes = _decoded(g, offsets if variance_encoded_in_target else offsets * variances, corners, code_type)
    boxes = g.Clip(boxes, 0, 1) if clip else boxes
    scores = g.Transpose(g.Reshape(confidences, [0, count, num_classes]), perm=[0, 2, 1])
    thresholds: dict[str, Any] = {"score_threshold": confidence_threshold, "iou_threshold": nms.nms_threshold}
    limits: dict[str, Any] = {"top_k": nms.top_k, "keep_top_k": keep_top_k}
    found = multiclass_nms(g, boxes, scores, **thresholds, **limits, background=background_label_id)
    return g.Unsqueeze(_rows(g, found), [0, 1])


def _rows(g: GraphBuilder, found: Detections) -> Value:
    """Where the whole batch has no detection, each image gets one row of -1 after its number."""
    is_empty = g.Equal(g.ReduceSum(found.counts(g), keepdims=0), 0)
    first_slots = np.arange(found.scores.dim(1)) == 0
    scores = g.Where(g.And(is_empty, first_slots), np.float32(-1), found.scores)
    labels = g.Where(is_empty, np.float32(-1), g.cast(found.labels, "float32"))
    boxes = g.Where(is_empty, np.float32(-1), found.boxes)
    return replace(found, scores=scores).rows(g, g.cast(found.images(g), "float32"), labels, scores, boxes)
