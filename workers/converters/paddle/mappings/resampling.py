"""Sampling on a grid, and moves between channels and pixels."""

from functools import reduce

import numpy as np

from workers.converters.paddle.mappings.unary import round_away_from_zero
from workers.converters.paddle.operands import Integers, chosen, is_constant, positions, size_of, sliced, vector
from workers.converters.paddle.spellings import Version, maps
from workers.converters.paddle.windows import in_any_format
from workers.graph.builder import GraphBuilder, Value


@maps("grid_sample", "grid_sampler", inputs="X Grid", outputs="Output")
def grid_sample(
    g: GraphBuilder,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
    saved_by: Version,
) -> Value:
    chosen(dict.fromkeys(("zeros", "border", "reflection")), "padding_mode", padding_mode)
    if chosen({"bilinear": True, "nearest": False}, "mode", mode):
        return g.GridSample(x, grid, mode="linear", padding_mode=padding_mode, align_corners=align_corners)
    # ONNX's own sends every tie to the even pixel, and rounds before it reflects.
    sizes = g.cast(g.Gather(g.Shape(x), list(range(x.rank - 1, 1, -1))), grid.dtype)
    places = _pixel_places(g, grid, sizes, padding_mode, align_corners)
    pixels = g.Round(places) if saved_by >= (3, 2) else round_away_from_zero(g, places)
    # For volumes, the older kernel asks whether the place itself is inside.
    asked = places if x.rank == 5 and saved_by < (3, 2) else pixels
    are_inside = g.And(g.GreaterOrEqual(asked, 0), g.LessOrEqual(asked, sizes - 1))
    indices, offsets = g.cast(g.Where(are_inside, pixels, 0), "int64"), g.constant(0, "int64")
    for axis in range(2, x.rank):
        offsets = offsets * size_of(g, x, axis) + g.Gather(indices, x.rank - 1 - axis, axis=-1)
    is_inside = reduce(g.And, (g.Gather(are_inside, side, axis=-1) for side in range(x.rank - 2)))
    shape = g.Concat(g.Shape(x, end=2), g.Shape(grid, start=1, end=-1), axis=0)
    spread = g.Reshape(g.Expand(g.Unsqueeze(offsets, [1]), shape), [0, 0, -1])
    sampled = g.Reshape(g.GatherElements(g.Reshape(x, [0, 0, -1]), spread, axis=2), shape)
    return g.Where(g.Unsqueeze(is_inside, [1]), sampled, 0)


def _pixel_places(g: GraphBuilder, grid: Value, sizes: Value, padding_mode: str, align_corners: bool) -> Value:
    """Each step rounds as Paddle's does, so that a tie is one here too."""

    def apart(step: Value) -> Value:
        """OpenVINO would merge this step with the next, and round them as one."""
        return g.Max(step, np.finfo(str(grid.dtype)).min)

    spans = sizes - 1 if align_corners else sizes
    places = apart(grid + 1) * (spans * 0.5)
    places = places if align_corners else apart(places) - 0.5
    if padding_mode == "reflection":
        distances, periods = g.Abs(places if align_corners else apart(places) + 0.5), g.Max(spans * 2, 1)
        rest = g.Mod(distances, periods, fmod=1)
        places = g.Min(rest, periods - rest) - (0 if align_corners else 0.5)
    return places if padding_mode == "zeros" else g.Min(g.Max(places, 0), sizes - 1)


@maps("affine_grid", inputs="Theta OutputShape", outputs="Output")
def affine_grid(g: GraphBuilder, theta: Value, output_shape: Integers, *, align_corners: bool = True) -> Value:
    rank, shape = theta.dim(1), vector(g, output_shape)
    columns = g.Unsqueeze(theta, list(range(1, rank + 1)))
    grid = g.Gather(columns, rank, axis=-1)
    # Theta's columns go with x, y and z, which are the last axis, the one before, and so on.
    for column in range(rank):
        count = g.Gather(shape, rank + 1 - column)
        extent = g.cast(count, theta.dtype)
        # In Paddle's own arithmetic, which decides the ties of a nearest sample.
        step = 2 / (extent - 1 if align_corners else extent)
        line = positions(g, count, theta.dtype) * step - (1 if align_corners else (extent - 1) / extent)
        grid = grid + g.Reshape(line, [-1] + [1] * (column + 1)) * g.Gather(columns, column, axis=-1)
    # Both corners on one pixel make the grid NaN, as in Paddle. OpenVINO would drop a product with that constant.
    is_lone = g.Equal(g.ReduceMin(g.Slice(shape, [2], [2 + rank]), keepdims=0), 1)
    return g.Where(is_lone, np.nan, grid) if align_corners and not is_constant(is_lone, False) else grid


@maps("pixel_shuffle")
@in_any_format
def pixel_shuffle(g: GraphBuilder, x: Value, *, upscale_factor: int = 1) -> Value:
    return g.DepthToSpace(x, blocksize=upscale_factor, mode="CRD")


@maps("pixel_unshuffle")
@in_any_format
def pixel_unshuffle(g: GraphBuilder, x: Value, *, downscale_factor: int = 1) -> Value:
    return channel_shuffle(g, g.SpaceToDepth(x, blocksize=downscale_factor), groups=downscale_factor**2)


@maps("channel_shuffle shuffle_channel", renames={"group": "groups"})
@in_any_format
def channel_shuffle(g: GraphBuilder, x: Value, *, groups: int = 1) -> Value:
    grouped = g.Reshape(x, g.Concat([0, groups, -1], g.Shape(x, start=2), axis=0))
    return g.Reshape(g.Transpose(grouped, perm=[0, 2, 1, 3, 4]), g.Shape(x))


@maps("temporal_shift")
@in_any_format
def temporal_shift(g: GraphBuilder, x: Value, *, seg_num: int, shift_ratio: float = 0.25) -> Value:
    """The first channels come from the frame before, and as many more from the frame after."""
    clips = g.Pad(g.Reshape(x, g.Concat([-1, seg_num], g.Shape(x, start=1), axis=0)), [1, 1], None, [1])
    bounds = [0, int(x.dim(1) * shift_ratio), int(x.dim(1) * 2 * shift_ratio), x.dim(1)]
    parts = (
        sliced(g, sliced(g, clips, 1, first, first + seg_num), 2, start, end)
        for first, start, end in zip((0, 2, 1), bounds, bounds[1:], strict=False)
    )
    return g.Reshape(g.Concat(*parts, axis=2), g.Shape(x))
