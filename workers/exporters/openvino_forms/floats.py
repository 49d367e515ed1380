"""Ops, other than integer arithmetic, that OpenVINO computes otherwise than ONNX defines them."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from ops.library.onnx.windows import slides_over
from workers.exporters.openvino_forms.resizing import ignored_attribute, resize_by_tables
from workers.exporters.recurrence import as_loops, is_beyond_openvino, is_recurrent
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model, attributes, every_node
from workers.graph.rewriting import Rewriter


def with_accurate_ops(model: Model) -> Model:
    if not any(map(_may_need_a_form, every_node(model.nodes))):
        return model
    g = Rewriter(model)
    # A maximum that is only subtracted is a softmax's, which OpenVINO looks for.
    read = {*model.outputs, *(name for node in every_node(model.nodes) if node.op_type != "Sub" for name in node.input)}

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        is_softmax = node.op_type == "ReduceMax" and node.output[0] not in read
        form = _form_for(g, node) if _may_need_a_form(node) and not is_softmax else None
        return g.apply(form, node) if form else [node]

    return g.rewrite(step)


def _may_need_a_form(node: onnx.NodeProto) -> bool:
    if node.op_type == "Resize":
        return bool(ignored_attribute(node))
    if node.op_type == "Cast":
        return not node.domain and attributes(node).get("to") == onnx.TensorProto.BOOL
    is_listed = node.op_type in (*FOR_FLOATS, "Dropout", "NonMaxSuppression", "Range", "Unique")
    return not node.domain and (is_listed or is_recurrent(node) or _rounds_up(node))


def _form_for(g: Rewriter, node: onnx.NodeProto) -> Callable[..., Any] | None:
    if is_recurrent(node):
        return partial(as_loops, op_type=node.op_type) if is_beyond_openvino(g, node) else None
    operands = g.operands(node)
    if any(each and each.dtype is None for each in operands) and node.op_type != "Resize":
        return None
    match node.op_type:
        case "MaxPool" if operands[0].shape and None not in operands[0].shape[2:]:
            return partial(_max_pool_rounding_up, output_count=len(node.output))
        case "Dropout" if node.input[0] in g.model.inputs:
            return partial(_dropout_of_an_input, output_count=len(node.output))
        case "NonMaxSuppression":
            return _suppression
        case "Range" if operands[2].value is not None and "float16" not in operands[2].dtype:
            return _range
        case "Resize":
            return partial(resize_by_tables, ignored=ignored_attribute(node) or "")
        case "Unique" if not attributes(node).get("sorted", 1) and not any(node.output[1:]):
            return _first_occurrences
    return FOR_FLOATS.get(node.op_type) if "float" in str(operands[0].dtype) else None


def _rounds_up(node: onnx.NodeProto) -> bool:
    return node.op_type == "MaxPool" and not node.domain and bool(attributes(node).get("ceil_mode"))


def _max_pool_rounding_up(g: GraphBuilder, x: Value, *, output_count: int, **attrs: Any) -> list[Value]:
    """OpenVINO's keeps a last window that starts in the padding, which ONNX drops."""
    window = {name: value for name, value in attrs.items() if name not in ("kernel_shape", "storage_order")}
    slides = slides_over([1, 1, *map(x.dim, range(2, x.rank))], attrs["kernel_shape"], **window)
    results, axes = g.ops("MaxPool", output_count, x, **attrs), range(2, x.rank)
    if all(s.last >= s.extent + s.after - 1 for s in slides):
        return results
    return [g.Slice(each, [0] * len(slides), [s.steps for s in slides], list(axes)) for each in results]


def _dropout_of_an_input(g: GraphBuilder, x: Value, *others: Value, output_count: int, **attrs: Any) -> list[Value]:
    """OpenVINO drops the node, and the input would lose its name to the output."""
    return g.ops("Dropout", output_count, g.Identity(x), *others, **attrs)


def _keeping_nan(g: GraphBuilder, *operands: Value, op_type: str) -> Value:
    """OpenVINO's Maximum and Minimum give one operand, whichever is NaN."""
    variables = [each for each in operands if each.value is None]
    return reduce(lambda result, each: g.Where(_is_nan(g, each), each, result), variables, g.op(op_type, *operands))


def _is_nan(g: GraphBuilder, x: Value) -> Value:
    """On AVX2, OpenVINO's IsNaN and IsInf spoil their operand for the nodes that are fused with them."""
    return g.Not(g.Equal(x, x))


def _is_infinite(g: GraphBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return g.Equal(g.Abs(x), math.inf)
    if detect_negative or detect_positive:
        return g.Equal(x, math.inf if detect_positive else -math.inf)
    return g.Less(x, x)


def _is_nonzero(g: GraphBuilder, x: Value, **_: Any) -> Value:
    """OpenVINO's cast to bool makes NaN false."""
    return g.Not(g.Equal(x, 0))


def _softplus(g: GraphBuilder, x: Value) -> Value:
    """OpenVINO's takes log(1 + exp(x)) as written, which loses its digits where exp(x) is small."""
    small = g.Exp(x)
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return g.Where(g.Less(x, -4), series, g.Softplus(x))


def _local_response_norm(g: GraphBuilder, x: Value, *, alpha: float = 0.0001, bias: float = 1.0, **attrs: Any) -> Value:
    """OpenVINO's drops the fraction of its bias."""
    if bias.is_integer():
        return g.LRN(x, alpha=alpha, bias=bias, **attrs)
    return g.LRN(x, alpha=alpha / abs(bias), bias=bias / abs(bias), **attrs) * abs(bias) ** -attrs.get("beta", 0.75)


def _lp_normalization(g: GraphBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """OpenVINO's adds an epsilon to the norm, which outweighs small inputs."""
    norm = g.op(f"ReduceL{p}", x, [axis])
    return g.Where(g.Equal(norm, 0), 0, x / norm)


def _extreme(
    g: GraphBuilder, x: Value, axes: Value | None = None, *, op_type: str, infinity: float, **attrs: Any
) -> Value:
    """OpenVINO's starts from the largest finite number, and so never gives that infinity."""
    others = g.cast(g.Not(g.Equal(x, infinity)), x.dtype)
    return g.Where(g.Greater(g.ReduceMax(others, axes, **attrs), 0), g.op(op_type, x, axes, **attrs), infinity)


def _suppression(
    g: GraphBuilder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    **attrs: Any,
) -> Value:
    """OpenVINO's also drops a box whose overlap equals the threshold, which for 0 is every box."""
    overlap, info = overlap or g.constant([0], "float32"), np.finfo("float32")
    above = g.Max(overlap * (1 + info.eps), info.tiny) if overlap.value is None else np.nextafter(overlap.value, np.inf)
    above = above if isinstance(above, Value) else above.clip(info.tiny)
    return g.NonMaxSuppression(boxes, scores, most or [0], above, least_score, **attrs)


def _range(g: GraphBuilder, start: Value, limit: Value, delta: Value) -> Value:
    """OpenVINO's is not empty if it steps away from its limit."""
    return g.Range(start, g.op("Max" if delta.known("delta") > 0 else "Min", start, limit), delta)


def _first_occurrences(g: GraphBuilder, x: Value, *, sorted: int, axis: int | None = None) -> Value:
    """OpenVINO's is wrong when it is not sorted."""
    x = x if axis is not None else g.Reshape(x, [-1])
    _, firsts = g.ops("Unique", 2, x, axis=axis)
    return g.Gather(x, g.Unique(firsts), axis=axis or 0)


def _fourier_transform(
    g: GraphBuilder,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """OpenVINO's is right only for a whole, complex transform along axis 1."""
    order, at = list(range(x.rank)), axis.known("axis").item() if axis else -2
    order[1], order[at] = order[at], order[1]
    x = g.Transpose(x, perm=order)
    x = x if x.dim(-1) == 2 else g.Pad(x, [0] * (2 * x.rank - 1) + [1])
    given = g.Shape(x, start=1, end=2)
    size = g.Reshape(length, [1]) if length else 2 * (given - 1) if inverse and onesided else given
    size = g.cast(size, "int64")
    half = size / 2 + 1

    def fitted(signal: Value, count: Value) -> Value:
        signal = g.Slice(signal, [0], count, [1])
        missing = count - g.Shape(signal, start=1, end=2)
        return g.Pad(signal, g.Concat([0] * (x.rank + 1), missing, [0] * (x.rank - 2), axis=0))

    if inverse and onesided:
        x = fitted(x, half)
        mirrored = g.Slice(x, size - half, [0], [1], [-1]) * np.array([1, -1])
        result = g.Slice(g.DFT(g.Concat(x, mirrored, axis=1), None, 1, inverse=1), [0], [1], [-1])
    else:
        result = g.DFT(fitted(x, size) if length else x, None, 1, inverse=inverse)
        result = g.Slice(result, [0], half, [1]) if onesided else result
    return g.Transpose(result, perm=order)


FOR_FLOATS: dict[str, Callable[..., Value]] = {
    "Cast": _is_nonzero,
    "DFT": _fourier_transform,
    "IsInf": _is_infinite,
    "IsNaN": _is_nan,
    "LpNormalization": _lp_normalization,
    "LRN": _local_response_norm,
    "Max": partial(_keeping_nan, op_type="Max"),
    "Min": partial(_keeping_nan, op_type="Min"),
    "ReduceMax": partial(_extreme, op_type="ReduceMax", infinity=-math.inf),
    "ReduceMin": partial(_extreme, op_type="ReduceMin", infinity=math.inf),
    "Softplus": _softplus,
}
