"""ONNX's pools over regions of interest.

Loops have fixed lengths. So where a region's size decides how many pixels a bin takes, each bin weighs a whole axis.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import Dim
from ops.library import computes, tensors
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, elementwise, number, primitive, shape_of, widen
from ops.library.onnx import one_of, onnx_op, unsupported
from ops.library.onnx.elementwise import clamp
from ops.library.onnx.sampling import Taps, blend, linear_weight

# Adaptive samples are over half a pixel apart, so this many in a row include all that touch one pixel.
SAMPLES_NEAR_A_PIXEL = 6


@dataclass(frozen=True)
class Bins:
    """How the regions divide one axis of the image. `starts` and `sizes` have an element a region."""

    extent: Dim
    count: int
    starts: te.Tensor
    sizes: te.Tensor

    def sample(self, region: PrimExpr, bin_number: PrimExpr, sample_number: PrimExpr, samples: PrimExpr) -> PrimExpr:
        size, dtype = self.sizes(region), dtype_of(self.sizes)
        return self.starts(region) + bin_number.astype(dtype) * size + (sample_number + 0.5) * size / samples

    def weight(self, sample: PrimExpr, pixel: PrimExpr) -> PrimExpr:
        """A sample up to a pixel outside the image moves onto its edge. One further out counts as 0."""
        weight = linear_weight(clamp(sample, 0, self.extent - 1) - pixel)
        return tirx.Select(
            tirx.all(sample >= -1, sample <= number(self.extent, dtype_of(sample))), weight, number(0, dtype_of(weight))
        )


def _check_regions(x: te.Tensor, rois: te.Tensor, columns: int) -> None:
    if x.ndim != 4 or shape_of(rois)[1:] != (columns,):
        problem = f"the regions {list(shape_of(rois))} do not fit the images {list(shape_of(x))}"
        raise invalid("bad_shape", "inputs", f"{problem}; give [N, C, H, W] and [regions, {columns}]")


def _image_numbers(x: te.Tensor, regions: Dim, wanted: Callable[[PrimExpr], PrimExpr]) -> te.Tensor:
    """Looked up in a stage of their own, so that one out of range fails the run."""
    numbers = compute(shape_of(x)[:1], lambda i: i[0])
    return compute([regions], lambda i: numbers(wanted(i[0]).astype("int64")), stored=True)


def _fixed_taps(bins: Bins, samples: int, share: float) -> Taps:
    """Two pixels for each sample."""
    dtype = dtype_of(bins.sizes)

    def sample(i: Indices) -> PrimExpr:
        return bins.sample(i[1], i[2], (i[0] // 2).astype(dtype), samples)

    def pixel(i: Indices) -> PrimExpr:
        return primitive("floor", clamp(sample(i), 0, bins.extent - 1)) + (i[0] % 2).astype(dtype)

    shape = (2 * samples, *shape_of(bins.sizes), bins.count)
    pixels = compute(shape, lambda i: pixel(i).astype("int64"))
    return Taps(pixels, compute(shape, lambda i: primitive("multiply", bins.weight(sample(i), pixel(i)), share)))


def _adaptive_weights(bins: Bins) -> te.Tensor:
    """What each pixel adds to the mean of each bin, which has a sample for each pixel that it spans."""
    dtype, (nearby,) = dtype_of(bins.sizes), computes.reduce_axes([SAMPLES_NEAR_A_PIXEL])

    def element(i: Indices) -> PrimExpr:
        region, bin_number, pixel = i[0], i[1], i[2].astype(dtype)
        samples = primitive("ceil", bins.sizes(region))
        distance = pixel - 1 - bins.sample(region, bin_number, number(0, dtype), samples)
        first = clamp(primitive("floor", distance * samples / bins.sizes(region)), 0, samples - 1)
        sample_number = first + nearby.var.astype(dtype)
        weight = bins.weight(bins.sample(region, bin_number, sample_number, samples), pixel) / samples
        counts = tirx.all(sample_number >= 0, sample_number < samples)
        return te.sum(tirx.Select(counts, weight, number(0, dtype)), axis=nearby)

    return compute((*shape_of(bins.sizes), bins.count, bins.extent), element)


def _over_whole_axes(
    x: te.Tensor, images: te.Tensor, tables: list[te.Tensor], combine: str, term: Callable[..., PrimExpr]
) -> te.Tensor:
    """Combine `term(pixel, entry)` down the rows, then along the columns. A table is [regions, bins, pixels]."""
    rows, columns = tables
    (_, channels, height, width), reducer = shape_of(x), tensors.REDUCERS[combine]
    row, column = computes.reduce_axes([height, width])
    outer = (*shape_of(images), channels, shape_of(rows)[1])
    bands = compute(
        (*outer, width),
        lambda i: reducer(term(widen(x(images(i[0]), i[1], row.var, i[3])), rows(i[0], i[2], row.var)), axis=row),
    )
    return compute(
        (*outer, shape_of(columns)[1]),
        lambda i: reducer(term(bands(*i[:3], column.var), columns(i[0], i[3], column.var)), axis=column),
    )


@onnx_op("RoiAlign", fails_on={2: "bad_index"})
def roi_align(
    x: te.Tensor,
    rois: te.Tensor,
    batch_indices: te.Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> te.Tensor:
    _check_regions(x, rois, 4)
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    averages = one_of("mode", mode, "avg", "max") == "avg"
    centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    regions = shape_of(rois)[0]
    corners = elementwise(lambda v: primitive("multiply", widen(v), spatial_scale) - (0.5 if centred else 0), rois)

    def bins_along(column: int, extent: int, count: int) -> Bins:
        def size(i: Indices) -> PrimExpr:
            whole = corners(i[0], column + 2) - corners(i[0], column)
            return (whole if centred else primitive("maximum", whole, 1)) / count

        return Bins(extent, count, compute([regions], lambda i: corners(i[0], column)), compute([regions], size))

    _, channels, height, width = shape_of(x)
    both = [bins_along(1, height, output_height), bins_along(0, width, output_width)]
    if not computes.fits(shape_of(batch_indices), [regions]):
        raise invalid("bad_shape", "inputs[2].shape", f"{list(shape_of(batch_indices))} must be [{regions}]")
    images = _image_numbers(x, regions, batch_indices)
    if sampling_ratio > 0:
        taps = [_fixed_taps(bins, sampling_ratio, 1 / sampling_ratio if averages else 1) for bins in both]
        shape, combine = (regions, channels, output_height, output_width), "add" if averages else "maximum"
        return blend(x, shape, taps, lambda i: ((images(i[0]), i[1]), [(i[0], i[2]), (i[0], i[3])]), combine)
    if not averages:
        raise unsupported('the mode "max" without a sampling_ratio')
    means = _over_whole_axes(x, images, [_adaptive_weights(bins) for bins in both], "add", tirx.Mul)
    return tensors.cast(means, dtype_of(x))


def _round_half_away(value: PrimExpr) -> PrimExpr:
    whole = primitive("trunc", value)
    return whole + primitive("trunc", (value - whole) * 2)


@onnx_op("MaxRoiPool")
def max_roi_pool(x: te.Tensor, rois: te.Tensor, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> te.Tensor:
    _check_regions(x, rois, 5)
    corners = elementwise(lambda value: _round_half_away(primitive("multiply", widen(value), spatial_scale)), rois)
    regions, dtype = shape_of(rois)[0], dtype_of(corners)

    def membership(column: int, extent: int, count: int) -> te.Tensor:
        def element(i: Indices) -> PrimExpr:
            start, bin_number = corners(i[0], column), i[1].astype(dtype)
            size = primitive("maximum", corners(i[0], column + 2) - start + 1, 1) / count
            pixel = i[2].astype(dtype) - start
            first, end = primitive("floor", bin_number * size), primitive("ceil", (bin_number + 1) * size)
            return tirx.all(pixel >= first, pixel < end)

        return compute((regions, count, extent), element)

    tables = list(map(membership, (2, 1), shape_of(x)[2:], pooled_shape))
    images, nothing = _image_numbers(x, regions, lambda region: rois(region, 0)), number(-math.inf, dtype)
    peaks = _over_whole_axes(x, images, tables, "maximum", lambda value, inside: tirx.Select(inside, value, nothing))
    # A bin that lies outside the image gives 0.
    return elementwise(lambda peak: tirx.Select(peak <= nothing, number(0, dtype), peak).astype(dtype_of(x)), peaks)
