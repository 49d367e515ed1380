"""ONNX's Resize, an axis at a time, from tables of positions and weights that are made when compiling."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.dtypes import DType
from ops.ir.dimensions import Dim, NotStatic, exact_quotient, is_static, most, scaled
from ops.library import computes
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, elementwise, number, replaced, shape_of, widen
from ops.library.onnx import Operand, listed, listed_sizes, onnx_op, unsupported
from ops.library.onnx.dynamic_resize import Coordinates, blended, nearest
from ops.library.onnx.movement import repeated, take

MAX_UNROLLED_TAPS = 8
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def source_coordinates(mode: str, extent: int, size: int, scale: np.float32, roi: tuple[float, float]) -> np.ndarray:
    """Where each output lies in the input. In float32, as exporters' runtimes have it, so that ties fall their way."""
    out = np.arange(size, dtype="float32")
    centred = (out + 0.5) / scale - 0.5
    if mode == "half_pixel" or (mode == "pytorch_half_pixel" and size > 1):
        return centred
    if mode == "half_pixel_symmetric":
        return centred + extent / 2 * (1 - size / (scale * extent))
    if mode in ("align_corners", "pytorch_half_pixel"):
        return out * (extent - 1) / max(size - 1, 1)
    if mode in ("asymmetric", "tf_half_pixel_for_nn"):
        return (out if mode == "asymmetric" else out + 0.5) / scale
    if mode == "tf_crop_and_resize":
        start, end = roi
        steps = out * (end - start) * (extent - 1) / (size - 1) if size > 1 else out + (end - start) * (extent - 1) / 2
        return start * (extent - 1) + steps
    raise unsupported(f'the coordinate_transformation_mode "{mode}"')


def filter_taps(
    at: np.ndarray, extent: int, cubic_a: float | None, stretch: float, exclude_outside: int
) -> tuple[np.ndarray, np.ndarray]:
    """The taps and their weights, one row a tap."""
    radius = int(np.ceil((1 if cubic_a is None else 2) * stretch))
    taps = np.floor(at) + np.arange(1 - radius, radius + 1)[:, None]
    d = np.abs(taps - at) / stretch
    if cubic_a is None:
        weights = np.maximum(1 - d, 0)
    else:
        near, far = ((cubic_a + 2) * d - cubic_a - 3) * d * d + 1, cubic_a * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < extent))
    return taps.clip(0, extent - 1).astype("int64"), weights / weights.sum(0)


def _blend(x: te.Tensor, axis: int, taps: np.ndarray, weights: np.ndarray) -> te.Tensor:
    positions = computes.constant(taps)
    factors = computes.constant(weights.astype(np.result_type(dtype_of(x), "float32")))

    def element(i: Indices) -> PrimExpr:
        def tap(n: PrimExpr) -> PrimExpr:
            return widen(x(*replaced(i, axis, positions(n, i[axis])))) * factors(n, i[axis])

        if len(taps) <= MAX_UNROLLED_TAPS:
            return sum(map(tap, range(len(taps))))
        (n,) = computes.reduce_axes([len(taps)])
        return te.sum(tap(n.var), axis=n)

    return compute(replaced(shape_of(x), axis, taps.shape[1]), element)


def _fill_outside(x: te.Tensor, axis: int, outside: np.ndarray, value: float) -> te.Tensor:
    mask = computes.constant(outside)
    return compute(shape_of(x), lambda i: tirx.Select(mask(i[axis]), number(value, dtype_of(x)), x(*i)))


def sizes_and_scales(
    extents: np.ndarray, scales: list[float], sizes: list[int], policy: str
) -> tuple[np.ndarray, np.ndarray]:
    if not sizes:
        return (extents.astype("float32") * np.array(scales, "float32")).astype("int64"), np.array(scales, "float32")
    ratios = np.array(sizes, "float32") / extents.astype("float32")
    if policy == "stretch":
        return np.array(sizes), ratios
    ratios[:] = ratios.min() if policy == "not_larger" else ratios.max()
    return np.floor(ratios * extents + 0.5).astype("int64"), ratios


def _sizes_and_scales(
    extents: list[Dim], scales: list[float], sizes: list[Dim], policy: str
) -> tuple[list[Any], list[Any]]:
    """Of symbolic sizes too. A scale is None if only a run knows it."""
    if is_static(*extents, *sizes):
        new_sizes, factors = sizes_and_scales(np.array(extents), scales, sizes, policy)  # type: ignore[arg-type]
        return new_sizes.tolist(), list(factors)
    if not sizes:
        return [scaled(*pair) for pair in zip(extents, scales, strict=True)], list(np.array(scales, "float32"))
    if policy != "stretch":
        raise NotStatic(next(size for size in (*extents, *sizes) if not is_static(size)))
    return sizes, list(map(_ratio, sizes, extents))


def _ratio(size: Dim, extent: Dim) -> np.float32 | None:
    if is_static(size, extent):
        return np.float32(int(size)) / np.float32(int(extent))
    whole = exact_quotient(size, extent) if extent else None
    return np.float32(whole) if isinstance(whole, int) else None


def _repeats(at: Coordinates, rounding: str) -> int:
    """How often the nearest positions repeat each element, if that is all that they do at any size."""
    count = exact_quotient(at.size, at.extent) if at.extent and at.scale is not None else None
    if not isinstance(count, int) or count != at.scale or at.mode in ("align_corners", "half_pixel_symmetric"):
        return 0
    # One to spare, so that no position is right only for being held at the edge.
    extent = most(at.extent) + 1
    table = ROUNDINGS[rounding](source_coordinates(at.mode, extent, extent * count, at.scale, (0, 1)))
    return count if np.array_equal(table.clip(0), np.arange(extent).repeat(count)) else 0


@onnx_op("Resize", sizing=(3,))
def resize(
    x: te.Tensor,
    roi: Operand = None,
    scales: Operand = None,
    sizes: Operand = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
) -> te.Tensor:
    dtype, transformation = dtype_of(x), coordinate_transformation_mode
    if opset < 11:
        roi, scales, transformation = None, roi, "asymmetric"
    if mode not in ("nearest", "linear", "cubic") or (mode != "nearest" and not DType(dtype).is_float):
        raise unsupported(f'the mode "{mode}" on {dtype}')
    axes = [computes.normalize_axis(axis, x.ndim, "axes") for axis in axes or range(x.ndim)]
    crops = transformation == "tf_crop_and_resize"
    regions = np.reshape(listed(roi, "roi") if crops else [0] * len(axes) + [1] * len(axes), (2, -1)).T.tolist()
    extents, given = [shape_of(x)[axis] for axis in axes], (listed(scales, "scales"), listed_sizes(sizes, "sizes"))
    new_sizes, factors = _sizes_and_scales(extents, *given, keep_aspect_ratio_policy)
    compute(new_sizes, lambda _: number(0, dtype))  # Refuses absurd sizes before any table is made.

    outside = {}
    by_axis = zip(axes, extents, new_sizes, factors, regions, strict=True)
    for axis, extent, size, scale, region in by_axis:
        if scale == 1 and region == [0, 1]:
            continue
        rounding = nearest_mode if opset >= 11 else "floor" if scale is None or scale > 1 else "ceil"
        if not is_static(extent, size):
            if crops or (antialias and mode != "nearest" and (scale is None or scale < 1)):
                raise NotStatic(size if is_static(extent) else extent)
            axis_at = Coordinates(transformation, extent, size, scale)
            if mode != "nearest":
                x = blended(x, axis, axis_at, cubic_coeff_a if mode == "cubic" else None, exclude_outside)
            elif repeats := _repeats(axis_at, rounding):
                x = repeated(x, axis, repeats)
            else:
                x = nearest(x, axis, axis_at, rounding)
            continue
        at = source_coordinates(transformation, extent, size, scale, region)
        outside[axis] = (at < 0) | (at > extent - 1)
        if mode == "nearest":
            x = take(x, axis, ROUNDINGS[rounding](at).clip(0, extent - 1))
        else:
            stretch = 1 / min(float(scale), 1) if antialias else 1
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            x = _blend(x, axis, *filter_taps(at, extent, cubic_a, stretch, exclude_outside))
    for axis in outside if crops else ():
        x = _fill_outside(x, axis, outside[axis], extrapolation_value)
    return elementwise(lambda value: value.astype(dtype), x)


@onnx_op("Upsample")
def upsample(x: te.Tensor, scales: Operand, *, mode: str = "nearest") -> te.Tensor:
    return resize(x, scales, mode="linear" if mode == "bilinear" else mode, opset=10)
