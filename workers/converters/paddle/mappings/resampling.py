"""Sampling on a grid, and moves between channels and pixels."""

from workers.converters.emitter import Emitter, Value
from workers.converters.paddle.operands import (
    Integers,
    channels_first,
    chosen,
    in_format,
    positions,
    sliced,
    vector,
)
from workers.converters.paddle.spellings import maps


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
