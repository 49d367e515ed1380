"""Interpolation, sampling on a grid, and moves between channels and pixels."""

from collections.abc import Sequence

from workers.converters.emitter import Emitter, Value
from workers.converters.paddle.operands import (
    Integers,
    channels_first,
    chosen,
    in_format,
    positions,
    size_of,
    sliced,
    vector,
)
from workers.converters.paddle.spellings import maps
from workers.converters.source import SourceNode

MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
INTERPOLATIONS = " ".join(f"{method}_interp" for method in MODES)
# Up to this whole factor, every runtime's float arithmetic picks the same nearest pixel.
MAX_PLAIN_FACTOR = 32


def _whole_factors(x: Value, sizes: Value, factors: Value | None) -> list[float] | None:
    if factors is not None and factors.value is not None:
        found = factors.value.tolist()
    elif factors is None and sizes.value is not None and all(x.dims[2:]):
        found = (sizes.value / x.dims[2:]).tolist()
    else:
        return None
    return found if all(each in range(1, MAX_PLAIN_FACTOR + 1) for each in found) else None


def _nearest(g: Emitter, x: Value, sizes: Value, factors: Value | None, align_corners: bool) -> Value:
    if not align_corners and (whole := _whole_factors(x, sizes, factors)):
        plain = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return g.Resize(x, None, [1, 1, *whole], **plain)
    # Runtimes round ties differently, so the places are worked out in Paddle's own float32 steps.
    for axis in range(2, x.rank):
        count, size = g.Gather(sizes, axis - 2), size_of(g, x, axis)
        old, new = g.cast(size, "float32"), g.cast(count, "float32")
        if align_corners:
            places = positions(g, count, "float32") * ((old - 1) / g.Max(new - 1, 1)) + 0.5
        else:
            places = positions(g, count, "float32") * (
                old / new if factors is None else 1 / g.Gather(factors, axis - 2)
            )
        x = g.Gather(x, g.Min(g.cast(places, "int64"), size - 1), axis=axis)
    return x


@maps(
    INTERPOLATIONS,
    INTERPOLATIONS + " " + INTERPOLATIONS.replace("interp", "interp_v2"),
    inputs="X OutSize SizeTensor* Scale",
)
def interpolate(
    g: Emitter,
    x: Value,
    out_size: Value | None = None,
    size_tensor: list[Value] | None = None,
    scale_tensor: Value | None = None,
    *,
    node: SourceNode,
    scale: Sequence[float] | float = (),
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    interp_method: str = "bilinear",
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Value:
    mode, x = chosen(MODES, "interp_method", interp_method), channels_first(g, x, data_format)
    rank, listed = x.rank - 2, list(scale) if isinstance(scale, Sequence) else [scale]
    sizes, factors = vector(g, size_tensor or out_size or [out_d, out_h, out_w][-rank:]), None
    if not size_tensor and not out_size and (scale_tensor or min(listed, default=0) > 0):
        factors = g.Expand(g.cast(scale_tensor or g.constant(listed), "float32"), [rank])
        sizes = g.cast(g.cast(g.Shape(x, start=2), "float32") * factors, "int64")
    # The first version of these ops takes its step from the sizes, even where a scale gave those.
    is_first_version = node.type in INTERPOLATIONS.split()
    if factors is not None and (align_corners or is_first_version) and not _whole_factors(x, sizes, factors):
        factors = None
    if mode == "nearest":
        return in_format(g, _nearest(g, x, sizes, factors, align_corners), data_format)
    is_centred = mode == "cubic" or align_mode == 0
    coordinates = "align_corners" if align_corners else "pytorch_half_pixel" if is_centred else "asymmetric"
    if factors is None:
        target = (None, g.Concat(g.Shape(x, end=2), sizes, axis=0))
    else:
        target = (g.Concat([1, 1], factors, axis=0), None)  # type: ignore[assignment]
    return in_format(g, g.Resize(x, None, *target, mode=mode, coordinate_transformation_mode=coordinates), data_format)


@maps("grid_sample", "grid_sampler", inputs="X Grid", outputs="Output")
def grid_sample(
    g: Emitter,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Value:
    mode = chosen({"bilinear": "linear", "nearest": "nearest"}, "mode", mode)
    return g.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@maps("affine_grid", inputs="Theta OutputShape", outputs="Output")
def affine_grid(g: Emitter, theta: Value, output_shape: Integers, *, align_corners: bool = True) -> Value:
    rank, shape = theta.dim(1), vector(g, output_shape)
    columns = g.Unsqueeze(theta, list(range(1, rank + 1)))
    grid = g.Gather(columns, rank, axis=-1)
    # Theta's columns go with x, y and z, which are the last axis, the one before, and so on.
    for column in range(rank):
        count = g.Gather(shape, rank + 1 - column)
        steps, extent = positions(g, count, theta.dtype) * 2, g.cast(count, theta.dtype)
        line = (steps / g.Max(extent - 1, 1) if align_corners else (steps + 1) / extent) - 1
        grid = grid + g.Reshape(line, [-1] + [1] * (column + 1)) * g.Gather(columns, column, axis=-1)
    return grid


@maps("pixel_shuffle")
def pixel_shuffle(g: Emitter, x: Value, *, upscale_factor: int = 1, data_format: str = "NCHW") -> Value:
    result = g.DepthToSpace(channels_first(g, x, data_format), blocksize=upscale_factor, mode="CRD")
    return in_format(g, result, data_format)


def _interleaved(g: Emitter, x: Value, groups: int) -> Value:
    grouped = g.Reshape(x, g.Concat([0, groups, -1], g.Shape(x, start=2), axis=0))
    return g.Reshape(g.Transpose(grouped, perm=[0, 2, 1, 3, 4]), g.Shape(x))


@maps("pixel_unshuffle")
def pixel_unshuffle(g: Emitter, x: Value, *, downscale_factor: int = 1, data_format: str = "NCHW") -> Value:
    stacked = g.SpaceToDepth(channels_first(g, x, data_format), blocksize=downscale_factor)
    return in_format(g, _interleaved(g, stacked, downscale_factor**2), data_format)


@maps("channel_shuffle shuffle_channel", renames={"group": "groups"})
def channel_shuffle(g: Emitter, x: Value, *, groups: int = 1, data_format: str = "NCHW") -> Value:
    return in_format(g, _interleaved(g, channels_first(g, x, data_format), groups), data_format)


@maps("temporal_shift")
def temporal_shift(
    g: Emitter, x: Value, *, seg_num: int, shift_ratio: float = 0.25, data_format: str = "NCHW"
) -> Value:
    """The first channels come from the frame before, and as many more from the frame after."""
    x = channels_first(g, x, data_format)
    clips = g.Pad(g.Reshape(x, g.Concat([-1, seg_num], g.Shape(x, start=1), axis=0)), [1, 1], None, [1])
    bounds = [0, int(x.dim(1) * shift_ratio), int(x.dim(1) * 2 * shift_ratio), x.dim(1)]
    parts = (
        sliced(g, sliced(g, clips, 1, first, first + seg_num), 2, start, end)
        for first, start, end in zip((0, 2, 1), bounds, bounds[1:], strict=False)
    )
    return in_format(g, g.Reshape(g.Concat(*parts, axis=2), g.Shape(x)), data_format)
