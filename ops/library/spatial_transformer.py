"""The spatial transformer of Huawei's TE samples: bilinear sampling on an affine grid.

The result jumps to 0 at the image's edge, so the grid is computed in float64 for every dtype.
"""

import numpy as np
from pydantic import NonNegativeInt
from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import Dim, maximum, most
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, fits, number, primitive, shape_of, widen
from ops.registry import registry


def _sample(x: np.ndarray, theta: np.ndarray, *, output_h: int, output_w: int) -> np.ndarray:
    batch, channels, height, width = x.shape
    grid_x, grid_y = np.meshgrid(np.linspace(-1, 1, output_w or width), np.linspace(-1, 1, output_h or height))
    result = np.zeros((batch, channels, *grid_x.shape))
    for image, (a, b, c, d, e, f), out in zip(x.astype("float64"), theta.astype("float64"), result, strict=True):
        column = (a * grid_x + b * grid_y + c + 1) * width / 2
        row = (d * grid_x + e * grid_y + f + 1) * height / 2
        inside = (column >= 0) & (column < width - 1) & (row >= 0) & (row < height - 1)
        (right, left), (down, top) = np.modf(column[inside]), np.modf(row[inside])
        for dy, row_weight in enumerate((1 - down, down)):
            for dx, column_weight in enumerate((1 - right, right)):
                out[:, inside] += image[:, top.astype(int) + dy, left.astype(int) + dx] * row_weight * column_weight
    return result


def _magnitude(x: np.ndarray, theta: np.ndarray, **attrs: int) -> np.ndarray:
    return np.abs(x).max(axis=(2, 3), keepdims=True, initial=0)


def _linspace(position: PrimExpr, count: Dim) -> PrimExpr:
    """`np.linspace(-1, 1, count)[position]`, to the last bit."""
    if most(count) <= 1:
        return number(-1, "float64")
    last = number(maximum(count - 1, 1), "float64")
    stepped = position.astype("float64") * (number(2, "float64") / last) - 1
    return tirx.Select(position.astype("float64") < last, stepped, number(1, "float64"))


@registry.define(
    "caffe.spatial_transformer", aliases=("SpatialTransformer",), reference=_sample, ulps=16, magnitude=_magnitude
)
def spatial_transformer(
    x: te.Tensor, theta: te.Tensor, *, output_h: NonNegativeInt = 0, output_w: NonNegativeInt = 0
) -> te.Tensor:
    """NCHW images sampled bilinearly on the affine grids `theta` [N, 6]; 0 outside the image"""
    if x.ndim != 4:
        raise invalid("bad_shape", "inputs[0].shape", f"{list(shape_of(x))} is not NCHW; give four sizes")
    batch, channels, height, width = shape_of(x)
    if not fits(shape_of(theta), (batch, 6)):
        raise invalid("bad_shape", "inputs[1].shape", f"theta is {list(shape_of(theta))}; it must be [{batch}, 6]")
    grid = (batch, output_h or height, output_w or width)
    result_shape = (batch, channels, *grid[1:])
    if min(most(height), most(width)) < 2:
        return compute(result_shape, lambda _: number(0, dtype_of(x)))
    work = "float64" if dtype_of(x) == "float64" else "float32"

    def pixel(index: Indices, first: int, extent: int) -> PrimExpr:
        n, i, j = index
        a, b, c = (theta(n, first + k).astype("float64") for k in range(3))
        return (a * _linspace(j, grid[2]) + b * _linspace(i, grid[1]) + c + 1) * extent * 0.5

    def corner(index: Indices) -> PrimExpr:
        """The top left neighbour's place in its image, or -1 outside."""
        column, row = pixel(index, 0, width), pixel(index, 3, height)
        inside = tirx.all(
            column >= 0, column < number(width - 1, "float64"), row >= 0, row < number(height - 1, "float64")
        )
        place = primitive("floor", row) * width + primitive("floor", column)
        return tirx.Select(inside, place, number(-1, "float64")).astype(
            "int32" if most(height * width) < 2**31 else "int64"
        )

    def fraction(position: PrimExpr) -> PrimExpr:
        return (position - primitive("floor", position)).astype(work)

    corners = compute(grid, corner)
    rightward = compute(grid, lambda index: fraction(pixel(index, 0, width)))
    downward = compute(grid, lambda index: fraction(pixel(index, 3, height)))
    planes = compute((batch, channels, height * width), lambda i: x(i[0], i[1], i[2] // width, i[2] % width))

    def element(index: Indices) -> PrimExpr:
        n, c, i, j = index
        place, right, down = corners(n, i, j), rightward(n, i, j), downward(n, i, j)
        top, bottom = (
            widen(planes(n, c, place + start)) * (1 - right) + widen(planes(n, c, place + (start + 1))) * right
            for start in (0, width)
        )
        return tirx.if_then_else(place >= 0, top * (1 - down) + bottom * down, number(0, work)).astype(dtype_of(x))

    return compute(result_shape, element)
