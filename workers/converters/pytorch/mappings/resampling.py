"""Resizes, sampling on a grid, and shuffles between channels and pixels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.plugin import FLOATS
from ops.library.onnx import unsupported
from workers.converters.pytorch.operands import (
    Int,
    along,
    broadcast,
    chosen,
    known,
    positions,
    product,
    quotient,
    reshaped,
    size_of,
    sizes_of,
    swapped,
    tensor,
    transposed,
    vector,
)
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value

Scales = Sequence[float | None]

# A resize's name, and its attributes in ONNX.
FILTERS: dict[str, dict[str, Any]] = {
    "upsample_linear1d": {"mode": "linear"},
    "upsample_bilinear2d": {"mode": "linear"},
    "upsample_trilinear3d": {"mode": "linear"},
    "upsample_bicubic2d": {"mode": "cubic", "cubic_coeff_a": -0.75},
    "_upsample_bilinear2d_aa": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "_upsample_bicubic2d_aa": {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
}


def _sizes_and_scales(
    g: GraphBuilder, x: Value, sizes: Sequence[Int] | None, given: Sequence[Any]
) -> tuple[list[Int], Scales]:
    """The scales are one list, or an argument each. Where there are any, they place the samples."""
    scales = known(list(given[0] if given and isinstance(given[0], list) else given), "scale_factors")
    scales = [each or None for each in scales] + [None] * (x.rank - 2 - len(scales))
    if sizes is not None:
        return list(sizes), scales
    pairs: Any = zip(sizes_of(g, x)[2:], scales, strict=True)
    return [_times(g, size, scale) for size, scale in pairs], scales


def _times(g: GraphBuilder, size: Int, scale: float) -> Int:
    if scale == int(scale):
        return size * int(scale)
    return int(size * scale) if isinstance(size, int) else g.cast(g.cast(size, "float64") * scale, "int64")


def _whole_factors(x: Value, sizes: Sequence[Int], scales: Scales) -> list[float] | None:
    factors: list[Any] = []
    for old, new, scale in zip(x.dims[2:], sizes, scales, strict=True):
        factors.append(scale or (new / old if old and isinstance(new, int) else 0.5))
        if factors[-1] % 1 or (old and isinstance(new, int) and old * factors[-1] != new):
            return None
    return [1, 1, *factors]


def nearest(is_exact: bool, g: GraphBuilder, x: Value, output_size: Sequence[Int] | None, *given: Any) -> Value:
    """Except by whole factors it gathers, since a rounding that differs from PyTorch's would take another pixel."""
    sizes, scales = _sizes_and_scales(g, x, output_size, given)
    if factors := _whole_factors(x, sizes, scales):
        mode = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g.Resize(x, None, np.array(factors, "float32"), **mode)
    for axis, (new, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        old = size_of(g, x, axis)
        if scale and scale % 1 and old != 1 and new in (old, 2 * old):
            raise _disputed(scale, old)
        step = tensor(g, 1 / scale, "float32") if scale else tensor(g, old, "float32") / tensor(g, new, "float32")
        places = (g.cast(positions(g, new), "float32") + 0.5 * is_exact) * step
        x = g.Gather(x, g.Min(g.cast(places, "int64"), old - 1), axis=axis)
    return x


def _disputed(scale: float, size: Int) -> InputError:
    return unsupported(f"the scale factor {scale} on {size} pixels, on which PyTorch's own kernels disagree,")


def filtered(
    attrs: dict[str, Any],
    g: GraphBuilder,
    x: Value,
    output_size: Sequence[Int] | None,
    align_corners: bool,
    *given: Any,
) -> Value:
    sizes, scales = _sizes_and_scales(g, x, output_size, given)
    if "antialias" in attrs and align_corners:
        raise unsupported("antialiasing with align_corners")
    resize = partial(
        g.Resize, x, None, **attrs, coordinate_transformation_mode="align_corners" if align_corners else "half_pixel"
    )
    if factors := _whole_factors(x, sizes, scales):
        return resize(np.array(factors, "float32"))
    if align_corners or not any(scales):
        return resize(None, vector(g, [*sizes_of(g, x)[:2], *sizes]))
    return resize(np.array([1, 1, *map(_keeping_size, x.dims[2:], sizes, scales)], "float32"))


def _keeping_size(old: int | None, new: Int, scale: float | None) -> float:
    """The float32 next to the scale that gives PyTorch's size too."""
    if not scale:
        raise unsupported("a scale for only some of the axes")
    if old == new != 1 and scale != 1:
        raise _disputed(scale, new)
    rounded = np.float32(scale)
    if old is None or not isinstance(new, int):
        if rounded != scale:
            raise unsupported(f"the scale factor {scale}, which float32 cannot hold, on a dynamic size")
        return scale
    for each in (rounded, np.nextafter(rounded, np.float32(np.inf)), np.nextafter(rounded, np.float32(0))):
        if int(old * float(each)) == int(np.float32(old) * each) == new:
            return float(each)
    raise unsupported("a size that does not follow from the scale factor")


for count in (1, 2, 3):
    maps(f"upsample_nearest{count}d upsample_nearest{count}d.vec")(partial(nearest, False))
    maps(f"_upsample_nearest_exact{count}d _upsample_nearest_exact{count}d.vec")(partial(nearest, True))
for name, attrs in FILTERS.items():
    maps(f"{name} {name}.vec", widens=True)(partial(filtered, attrs))


@maps("grid_sampler grid_sampler_2d grid_sampler_3d", widens=True)
def grid_sample(
    g: GraphBuilder, x: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    mode = chosen(dict(enumerate(["linear", "nearest", "cubic"])), "interpolation mode", interpolation_mode)
    padding = chosen(dict(enumerate(["zeros", "border", "reflection"])), "padding mode", padding_mode)
    return g.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


@maps("affine_grid_generator", widens=True)
def affine_grid(g: GraphBuilder, theta: Value, size: Sequence[Int], align_corners: bool) -> Value:
    sides, lines = size[2:], []
    for axis, side in enumerate(sides):
        count = tensor(g, side, theta.dtype)
        centres = g.cast(positions(g, side), theta.dtype) * 2 + 1 - count
        lines.append(along(g, centres / (g.Max(count - 1, 1) if align_corners else count), axis, len(sides)))
    points = g.Concat(
        *(g.Unsqueeze(each, [-1]) for each in broadcast(g, [*lines[::-1], g.constant(1, theta.dtype)])), axis=-1
    )
    moved = g.MatMul(reshaped(g, points, [product(sides), len(sides) + 1]), swapped(g, theta))
    return reshaped(g, moved, [size[0], *sides, len(sides)])


@maps("pixel_shuffle")
def pixel_shuffle(g: GraphBuilder, x: Value, upscale_factor: int) -> Value:
    *batch, channels, height, width = sizes_of(g, x)
    images = x if x.rank == 4 else reshaped(g, x, [product(batch), channels, height, width])
    y = g.DepthToSpace(images if x.dtype in FLOATS else g.cast(images, "float64"), blocksize=upscale_factor, mode="CRD")
    return y if x.rank == 4 else reshaped(g, y, batch + sizes_of(g, y)[1:])


@maps("pixel_unshuffle")
def pixel_unshuffle(g: GraphBuilder, x: Value, downscale_factor: int) -> Value:
    *batch, channels, height, width = sizes_of(g, x)
    side, rows, columns = downscale_factor, quotient(height, downscale_factor), quotient(width, downscale_factor)
    blocks = transposed(g, reshaped(g, x, [product([*batch, channels]), rows, side, columns, side]), [0, 2, 4, 1, 3])
    return reshaped(g, blocks, [*batch, product([channels, side, side]), rows, columns])


@maps("channel_shuffle native_channel_shuffle")
def channel_shuffle(g: GraphBuilder, x: Value, groups: int) -> Value:
    batch, channels, *rest = sizes = sizes_of(g, x)
    return reshaped(g, swapped(g, reshaped(g, x, [batch, groups, quotient(channels, groups), *rest]), 1, 2), sizes)
