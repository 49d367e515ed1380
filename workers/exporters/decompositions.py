"""Ops whose meaning changed between opsets, or that an opset or a runtime lacks, written out in other ops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from ops.library.onnx import unsupported
from ops.library.onnx.windows import slides_over
from workers.compiler.lowering.decompositions.recurrent import steps_first
from workers.exporters.recurrence import has_batch_first
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import attributes, is_dilated_and_padded_to_same


def lowering_for(node: onnx.NodeProto, operands: Sequence[Any], source: int, target: int) -> Callable[..., Any] | None:
    attrs = attributes(node)
    match node.op_type:
        case "Softmax" | "LogSoftmax" | "Hardmax" if (source < 13) != (target < 13):
            last_axes = (-1, len(operands[0].shape or ()) - 1)
            if attrs.get("axis", 1 if source < 13 else -1) not in last_axes:
                return partial(_over_the_last_axes if source < 13 else _over_one_axis, op_type=node.op_type)
        case "Upsample" if target >= 10:
            return _upsample
        case "Resize" if source == 10 and target > 10 and attrs.get("mode", "nearest") == "nearest":
            return _first_nearest_resize
        case "GroupNormalization" if min(source, target) < 21:
            return partial(_group_normalization, per_group=source < 21)
        case "LayerNormalization" if target < 17:
            return _layer_normalization
        case "Expm1" | "Log1p" if target < 29:
            return composites.expm1 if node.op_type == "Expm1" else composites.log1p
        case "MeanVarianceNormalization" if target < 29 <= source:
            return _mean_variance_normalization
        case "CumProd" if target < 26:
            return _cumprod
        case "HammingWindow" if target < 29 <= source:
            return _hamming_window
        case "HammingWindow" if source < 29 <= target:
            return partial(_hamming_window, alpha=25 / 46, beta=21 / 46)
        case "Mod" if target < 28 <= source and "float" in str(operands[0].dtype) and not attrs.get("fmod"):
            return lambda g, x, y, **_: composites.floor_mod(g, x, y)
        case "TensorScatter" if target < 24:
            return _tensor_scatter
        case "Shape" if target < 15 and attrs:
            return lambda g, x, start=0, end=2**31: g.Slice(g.Shape(x), [start], [end])
        case "CastLike" if target < 15:
            return lambda g, x, like, **_: g.cast(x, like.dtype)
        case "Gemm" if target < 11 and not any(node.input[2:]):
            return lambda g, a, b, _=None, **attrs: g.Gemm(a, b, [0], **attrs)
    return None


def restatement_for(node: onnx.NodeProto) -> Callable[..., Any] | None:
    """For what ONNX Runtime lacks in every opset."""
    if has_batch_first(node):
        return partial(steps_first, op_type=node.op_type)
    if is_dilated_and_padded_to_same(node):
        return partial(_with_explicit_pads, op_type=node.op_type, output_count=len(node.output))
    return None


def _with_explicit_pads(
    g: GraphBuilder, x: Value, *others: Value, op_type: str, output_count: int, auto_pad: str, **attrs: Any
) -> list[Value]:
    sizes = attrs.get("kernel_shape") or [others[0].dim(axis) for axis in range(2, others[0].rank)]
    strides = attrs.get("strides", [1] * len(sizes))
    # With a stride of 1 the pads are the same for every size, which may then stay open.
    shape = [1, 1, *(1 if stride == 1 else x.dim(axis) for axis, stride in enumerate(strides, 2))]
    slides = slides_over(shape, sizes, strides=strides, dilations=attrs["dilations"], auto_pad=auto_pad)
    pads = [slide.before for slide in slides] + [slide.after for slide in slides]
    return g.ops(op_type, output_count, x, *others, **attrs | {"pads": pads})


def _hamming_window(
    g: GraphBuilder, size: Value, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, **attrs: Any
) -> Value:
    """Opset 29 changed its coefficients."""
    return g.Cast(alpha - beta + 2 * beta * g.HannWindow(size, **attrs), to=output_datatype)


def _tensor_scatter(
    g: GraphBuilder, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis %= cache.rank
    places = g.Reshape(g.Range(0, g.Gather(g.Shape(update), axis), 1), [-1] + [1] * (cache.rank - 1 - axis))
    places = places + g.Reshape(starts, [-1] + [1] * (cache.rank - 1)) if starts else places
    places = g.Mod(places, g.Gather(g.Shape(cache), axis)) if mode == "circular" else places
    return g.ScatterElements(cache, g.Expand(places, g.Shape(update)), update, axis=axis)


def _cumprod(g: GraphBuilder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return composites.cumprod(g, x, axis.known("axis").item(), bool(exclusive), bool(reverse))


def _mean_variance_normalization(
    g: GraphBuilder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    """Before opset 29 it has no epsilon, and ONNX Runtime's gives NaN where the variance is 0."""
    wide = g.cast(x, "float32") if x.dtype == "float16" else x
    centred = wide - g.ReduceMean(wide, list(axes) or None)
    return g.cast(centred / (g.Sqrt(g.ReduceMean(centred * centred, list(axes) or None)) + epsilon), x.dtype)


def _over_the_last_axes(g: GraphBuilder, x: Value, *, op_type: str, axis: int = 1) -> Value:
    return g.Reshape(g.op(op_type, g.Flatten(x, axis=axis), axis=-1), g.Shape(x))


def _over_one_axis(g: GraphBuilder, x: Value, *, op_type: str, axis: int) -> Value:
    swap = list(range(x.rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return g.Transpose(g.op(op_type, g.Transpose(x, perm=swap), axis=-1), perm=swap)


def _upsample(g: GraphBuilder, x: Value, scales: Any, *, mode: str = "nearest", rounding: str = "floor") -> Value:
    mode = mode.removeprefix("bi")
    return g.Resize(x, None, scales, mode=mode, nearest_mode=rounding, coordinate_transformation_mode="asymmetric")


def _first_nearest_resize(g: GraphBuilder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """It rounds up along the axes that shrink."""
    for rounding, part in (("ceil", g.Min(scales, 1)), ("floor", g.Max(scales, 1))):
        if part.value is None or (part.value != 1).any():
            x = _upsample(g, x, part, mode=mode, rounding=rounding)
    return x


def _group_normalization(
    g: GraphBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    per_group: bool,
    num_groups: int,
    epsilon: float = 1e-5,
    **_: Any,
) -> Value:
    groups = g.Reshape(x, [0, num_groups, -1])
    if per_group:
        return g.Reshape(g.InstanceNormalization(groups, scale, bias, epsilon=epsilon), g.Shape(x))
    normal = g.InstanceNormalization(groups, np.ones(num_groups), np.zeros(num_groups), epsilon=epsilon)
    by_channel = [-1] + [1] * (x.rank - 2)
    return g.Reshape(normal, g.Shape(x)) * g.Reshape(scale, by_channel) + g.Reshape(bias, by_channel)


def _layer_normalization(
    g: GraphBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    **attrs: Any,
) -> list[Value]:
    """ONNX's own definition takes the variance as a difference of squares, which loses its digits."""
    if attrs.get("stash_type", onnx.TensorProto.FLOAT) != onnx.TensorProto.FLOAT:
        raise unsupported('this "stash_type" in an older opset')
    wide, axes = g.cast(x, "float32") if x.dtype == "float16" else x, list(range(axis, 0 if axis < 0 else x.rank))
    mean = g.ReduceMean(wide, axes)
    centred = wide - mean
    deviation = g.Sqrt(g.ReduceMean(g.Pow(centred, g.constant(2, wide.dtype)), axes) + epsilon)
    scaled = g.cast(centred / deviation, x.dtype) * scale
    return [scaled + bias if bias else scaled, g.cast(mean, "float32"), g.cast(g.Reciprocal(deviation), "float32")]
