"""Nearest and bilinear resizes and crops of NHWC images. Coordinates are computed in TensorFlow's order, in float32."""

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps, operands
from workers.converters.tensorflow.operands import entry, ints, size_of, vector
from workers.converters.tensorflow.windows import channels_first, in_format
from workers.graph.builder import GraphBuilder, Value


def _resize(g: GraphBuilder, x: Value, size: Value, **attrs: str) -> Value:
    planes = channels_first(g, x)
    size = size if size.shape == (2,) else g.Reshape(size, [2])
    result = g.Resize(planes, None, None, vector(g, [g.Shape(planes, end=2), size]), **attrs)
    if result.shape is None or None in result.shape:
        wanted = [entry(g, size, position) for position in (0, 1)]
        result.shape = (*planes.dims[:2], *(each if isinstance(each, int) else None for each in wanted))
    return in_format(g, result)


@maps("ResizeBilinear")
def resize_bilinear(
    g: GraphBuilder, x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    coordinates = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return _resize(g, g.cast(x, "float32"), size, mode="linear", coordinate_transformation_mode=coordinates)


def _nearest_pixels(g: GraphBuilder, x: Value, size: Value, axis: int, align_corners: bool, is_centred: bool) -> Value:
    old, new = size_of(g, x, axis), vector(g, [entry(g, size, axis - 1)])
    pixels = g.cast(operands.positions(g, new), "float32")
    before, after = g.cast(old, "float32"), g.cast(new, "float32")
    if align_corners:
        places = pixels * ((before - 1) / g.Max(after - 1, 1)) + 0.5
    else:
        places = (pixels + 0.5 if is_centred else pixels) * (before / after)
    return g.Min(g.cast(g.Floor(places), "int64"), old - 1)


def _only_repeats(pixels: Value, size: int | None) -> bool:
    if pixels.value is None or not size:
        return False
    return np.array_equal(pixels.value, np.arange(size).repeat(pixels.value.size // size))


@maps("ResizeNearestNeighbor")
def resize_nearest(
    g: GraphBuilder, x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    """At a fractional scale ONNX's Resize rounds otherwise, and would now and then pick the pixel next door."""
    rows, columns = (_nearest_pixels(g, x, size, axis, align_corners, half_pixel_centers) for axis in (1, 2))
    if x.dtype == "float32" and _only_repeats(rows, x.dims[1]) and _only_repeats(columns, x.dims[2]):
        return _resize(g, x, size, mode="nearest")
    return g.Gather(g.Gather(x, rows, axis=1), columns, axis=2)


def _crop_places(g: GraphBuilder, boxes: Value, side: int, last: Value, count: int) -> Value:
    """[boxes, count] coordinates along one axis of the image, whose last pixel is `last`."""
    low, high = g.Gather(boxes, [side], axis=1), g.Gather(boxes, [side + 2], axis=1)
    if count == 1:
        return 0.5 * (low + high) * last
    return low * last + np.arange(count) * ((high - low) * last / (count - 1))


@maps("CropAndResize")
def crop_and_resize(
    g: GraphBuilder,
    image: Value,
    boxes: Value,
    box_index: Value,
    crop_size: Value,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    if method not in ("bilinear", "nearest"):
        raise unsupported(f'the method "{method}"')
    _, height, width, channels = operands.sizes_of(g, image)
    last_row, last_column = g.cast(height - 1, "float32"), g.cast(width - 1, "float32")
    rows, columns = ints(crop_size, "crop_size")
    wanted_y = g.Unsqueeze(_crop_places(g, boxes, 0, last_row, rows), [2])
    wanted_x = g.Unsqueeze(_crop_places(g, boxes, 1, last_column, columns), [1])
    y, x = g.Min(g.Max(wanted_y, 0), last_row), g.Min(g.Max(wanted_x, 0), last_column)
    pixels = operands.reshaped(g, g.cast(image, "float32"), [-1, channels])
    first_row = g.Unsqueeze(g.cast(box_index, "int64"), [1, 2]) * height

    def pixel(row: Value, column: Value) -> Value:
        return g.Gather(pixels, (first_row + g.cast(row, "int64")) * width + g.cast(column, "int64"))

    def between(low: Value, high: Value, place: Value) -> Value:
        return low + (high - low) * g.Unsqueeze(place - g.Floor(place), [3])

    if method == "nearest":
        crops = pixel(g.Floor(y + 0.5), g.Floor(x + 0.5))
    else:
        top, bottom = (between(pixel(row, g.Floor(x)), pixel(row, g.Ceil(x)), x) for row in (g.Floor(y), g.Ceil(y)))
        crops = between(top, bottom, y)
    is_inside = g.Unsqueeze(g.And(g.Equal(y, wanted_y), g.Equal(x, wanted_x)), [3])
    return operands.keeping_sizes(g.Where(is_inside, crops, extrapolation_value), image, [0, 1, 2])
