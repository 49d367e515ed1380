"""The operators of torchvision's detectors."""

import numpy as np

from workers.converters.pytorch.operands import size_of, sliced, vector
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value


@maps("roi_align", "torchvision", widens=True)
def roi_align(
    g: GraphBuilder,
    x: Value,
    rois: Value,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    boxes, images = sliced(g, rois, 1, 1), g.cast(g.Gather(rois, 0, axis=1), "int64")
    bins = {"output_height": pooled_height, "output_width": pooled_width, "sampling_ratio": max(sampling_ratio, 0)}
    mode = "half_pixel" if aligned else "output_half_pixel"
    return g.RoiAlign(x, boxes, images, **bins, spatial_scale=spatial_scale, coordinate_transformation_mode=mode)


@maps("roi_pool", "torchvision", widens=True)
def roi_pool(
    g: GraphBuilder, x: Value, rois: Value, spatial_scale: float, pooled_height: int, pooled_width: int
) -> Value:
    return g.MaxRoiPool(x, rois, pooled_shape=[pooled_height, pooled_width], spatial_scale=spatial_scale)


@maps("nms", "torchvision")
def nms(g: GraphBuilder, boxes: Value, scores: Value, iou_threshold: float) -> Value:
    boxes, scores = g.Unsqueeze(g.cast(boxes, "float32"), [0]), g.Unsqueeze(g.cast(scores, "float32"), [0, 1])
    kept = g.NonMaxSuppression(boxes, scores, vector(g, [size_of(g, boxes, 1)]), np.array([iou_threshold], "float32"))
    return g.Gather(kept, 2, axis=1)


@maps("deform_conv2d", "torchvision", widens=True)
def deform_conv(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Value:
    window = {"strides": [stride_h, stride_w], "pads": [pad_h, pad_w] * 2, "dilations": [dilation_h, dilation_w]}
    return g.DeformConv(
        x, weight, offset, bias, mask if use_mask else None, group=groups, offset_group=offset_groups, **window
    )
