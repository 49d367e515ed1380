"""Layers that sample images at other places than their pixels. None is in stock Caffe."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, NonPositiveInt, PositiveInt

from workers.converters.caffe.bottoms import check_images, check_made_size, misshapen, sizes_of
from workers.converters.caffe.parameters import layer, malformed
from workers.graph.builder import GraphBuilder, Value


@layer("Upsample")
def upsample(g: GraphBuilder, x: Value, *, scale: PositiveInt) -> Value:
    """The nearest-neighbour layer of YOLO ports. Forks disagree on its default scale."""
    return custom_upsample(g, x, scale=scale)


@layer("custom_Upsample")
def custom_upsample(
    g: GraphBuilder,
    x: Value,
    *,
    scale: PositiveInt = 1,
    data_format: Literal["channels_first", "channels_last"] = "channels_first",
) -> Value:
    check_images(x)
    factors = np.array([1, 1, scale, scale] if data_format == "channels_first" else [1, scale, scale, 1], "float32")
    result = g.Resize(x, None, factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return g.same_as(result, "caffe.upsample", x, scale=scale, data_format=data_format)


@layer("Interp")
def interp(
    g: GraphBuilder,
    x: Value,
    like: Value | None = None,
    /,
    *,
    height: PositiveInt | None = None,
    width: PositiveInt | None = None,
    zoom_factor: PositiveInt | None = None,
    shrink_factor: PositiveInt | None = None,
    pad_beg: NonPositiveInt = 0,
    pad_end: NonPositiveInt = 0,
) -> Value:
    """DeepLab's and PSPNet's bilinear layer. Its factors scale the gaps between pixels, and its padding only crops."""
    has_factor = bool(zoom_factor or shrink_factor)
    if (like is not None) + bool(height or width) + has_factor != 1 or bool(height) != bool(width):
        raise malformed('its size must come from one of: a second bottom, "height" with "width", or the factors')
    check_images(x)
    if pad_beg or pad_end:
        x = g.Slice(x, [-pad_beg] * 2, g.Shape(x, start=2) + pad_end, [2, 3])
    if has_factor:
        sizes = (g.Shape(x, start=2) - 1) / (shrink_factor or 1) * (zoom_factor or 1) + 1
    else:
        sizes = g.Shape(like, start=2) if like else g.constant([height, width])
    shape = g.Concat(g.Shape(x, end=2), sizes, axis=0)
    return g.Resize(x, None, None, shape, mode="linear", coordinate_transformation_mode="align_corners")


@layer("ROIPooling")
def roi_pooling(
    g: GraphBuilder, x: Value, regions: Value, *, pooled_h: PositiveInt, pooled_w: PositiveInt, spatial_scale: float = 1
) -> Value:
    check_images(x)
    return g.MaxRoiPool(x, g.Flatten(regions), pooled_shape=[pooled_h, pooled_w], spatial_scale=spatial_scale)


@layer("SpatialTransformer")
def spatial_transformer(
    g: GraphBuilder, x: Value, theta: Value, *, output_H: NonNegativeInt = 0, output_W: NonNegativeInt = 0
) -> Value:
    """The TE samples' layer. Its result jumps to 0 at the image's edge, so the grid is in float64."""
    check_images(x)
    height, width = sizes_of(x, 2)
    rows, columns = output_H or height, output_W or width
    check_made_size([rows, columns])
    theta = g.Flatten(theta)
    if theta.dim(1) != 6:
        raise misshapen(f"its second bottom has {theta.dim(1)} numbers for each image, not 6")
    matrices = g.Reshape(g.cast(theta, "float64"), [-1, 1, 1, 2, 3])
    per_column, per_row, shift = (g.Gather(matrices, at, axis=4) for at in range(3))
    places = per_column * np.linspace(-1, 1, columns)[:, None] + per_row * np.linspace(-1, 1, rows)[:, None, None]
    extents = np.array([width, height], "float64")
    pixels = (places + shift + 1) * (extents / 2)
    is_within = g.And(g.GreaterOrEqual(pixels, 0), g.Less(pixels, extents - 1))
    is_inside = g.And(g.Gather(is_within, 0, axis=3), g.Gather(is_within, 1, axis=3))
    sampled = g.GridSample(x, g.cast((pixels * 2 + 1) / extents - 1, "float32"))
    result = g.Where(g.Unsqueeze(is_inside, [1]), sampled, 0)
    return g.same_as(result, "caffe.spatial_transformer", x, theta, output_h=output_H, output_w=output_W)
