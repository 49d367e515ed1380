"""The kinds of Resize whose attributes OpenVINO ignores, from the tables of a native build."""

from typing import Any

import numpy as np
import onnx

from ops.library.onnx.resize import ROUNDINGS, filter_taps, sizes_and_scales, source_coordinates
from workers.exporters.openvino_forms.widths import lacks
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import attributes


def ignored_attribute(node: onnx.NodeProto) -> str | None:
    attrs = attributes(node)
    if attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None  # OpenVINO refuses it.
    if attrs.get("antialias") and attrs.get("mode", "nearest") != "nearest":
        return "antialias"
    if attrs.get("exclude_outside") and attrs.get("mode") == "cubic":
        return "exclude_outside"
    keeps_ratio = attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch" and any(node.input[3:])
    return "keep_aspect_ratio_policy" if keeps_ratio else None


def resize_by_tables(
    g: GraphBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    ignored: str,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> Value:
    given, axes = sizes or scales, [axis % x.rank for axis in axes or range(x.rank)]
    if given is None or given.value is None:
        raise lacks(f'has no "{ignored}" for a Resize whose size is computed', 'give the model\'s shapes in "inputs"')
    wanted = {axis: n for axis, n in zip(axes, given.value.tolist(), strict=True) if sizes or n != 1}
    if any(x.dims[axis] is None for axis in wanted) or not (mode == "nearest" or "float" in str(x.dtype)):
        raise lacks(f'has no "{ignored}" for integers or dynamic sizes', 'give the model\'s shapes in "inputs"')
    extents, numbers = [x.dim(axis) for axis in wanted], list(wanted.values())
    scales_and_sizes = ([], numbers) if sizes else (numbers, [])
    new_sizes, factors = sizes_and_scales(np.array(extents), *scales_and_sizes, keep_aspect_ratio_policy)
    for axis, extent, size, scale in zip(wanted, extents, new_sizes.tolist(), factors, strict=True):
        if scale == 1:
            continue
        at = source_coordinates(coordinate_transformation_mode, extent, size, scale, (0, 1))
        if mode == "nearest":
            x = g.Gather(x, ROUNDINGS[nearest_mode](at).clip(0, extent - 1).astype("int64"), axis=axis)
            continue
        stretch = 1 / min(float(scale), 1) if antialias else 1
        taps, weights = filter_taps(at, extent, cubic_coeff_a if mode == "cubic" else None, stretch, exclude_outside)
        weights = weights.reshape(*weights.shape, *[1] * (x.rank - 1 - axis))
        x = g.ReduceSum(g.Gather(x, taps, axis=axis) * weights, [axis], keepdims=0)
    return x
