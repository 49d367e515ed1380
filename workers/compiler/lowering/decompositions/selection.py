"""Ops whose sizes their data decides. Their definitions give padded results and a count, and these cut them to it."""

from collections.abc import Sequence
from typing import Any

import onnx

from opforge.graph import Tensor
from ops.ir.dimensions import Dim, clamped, element, is_static, least, minimum, most
from ops.library.computes import normalize_axis
from workers.compiler.lowering.decompositions.blocks import cast, like, reshape
from workers.compiler.lowering.nodes import Lowering
from workers.graph.folding import can_fold
from workers.registry import registry


def _counted(g: Lowering, node: onnx.NodeProto, count: int, operands: Sequence[Any], **attrs: Any) -> list[Tensor]:
    return g.call(f"onnx.{node.op_type}", operands, attrs, [g.new_name() for _ in range(count + 1)])


def _up_to(count: Tensor, room: Dim, fewest: int = 0) -> Dim:
    return minimum(element(count, 0, fewest, most(room)), room)


def _first(g: Lowering, x: Tensor, size: Dim, axis: int = 0) -> Tensor:
    return g.Slice(x, [0], [size], [axis])


@registry.maps("onnx", "NonZero")
def non_zero(g: Lowering, x: Tensor, *, node: onnx.NodeProto, opset: int, **_: Any) -> Any:
    if x.value is not None:
        return g.as_defined(node, [x], opset)
    coordinates, count = _counted(g, node, 1, [x])
    return _first(g, coordinates, _up_to(count, coordinates.shape[1]), 1)


@registry.maps("onnx", "Compress")
def compress(g: Lowering, x: Tensor, condition: Tensor, *, node: onnx.NodeProto, opset: int, **attrs: Any) -> Any:
    if can_fold(node, [x, condition]):
        return g.as_defined(node, [x, condition], opset)
    x, axis = (x, normalize_axis(attrs["axis"], len(x.shape))) if "axis" in attrs else (reshape(g, x, x.size), 0)
    if condition.value is not None and is_static(x.shape[axis]):
        return g.Gather(x, condition.value[: x.shape[axis]].nonzero()[0], axis=axis)
    chosen, count = _counted(g, node, 1, [x, condition], axis=axis)
    return _first(g, chosen, _up_to(count, chosen.shape[axis]), axis)


@registry.maps("onnx", "Unique")
def unique(g: Lowering, x: Tensor, *, node: onnx.NodeProto, opset: int, **attrs: Any) -> list[Tensor]:
    if x.value is not None:
        return g.as_defined(node, [x], opset)
    values, firsts, inverse, counts, count = _counted(g, node, 4, [x], **attrs)
    size = _up_to(count, inverse.size, min(least(inverse.size), 1))
    axis = normalize_axis(attrs.get("axis", 0), len(values.shape))
    return [_first(g, values, size, axis), _first(g, firsts, size), inverse, _first(g, counts, size)]


@registry.maps("onnx", "NonMaxSuppression")
def non_max_suppression(g: Lowering, *inputs: Any, node: onnx.NodeProto, opset: int, **attrs: Any) -> Any:
    if can_fold(node, inputs):
        return g.as_defined(node, inputs, opset)
    rows, count = _counted(g, node, 1, inputs, **attrs)
    room, limit = rows.shape[0], g.numbers.elements(inputs[2]) if len(inputs) > 2 else None
    if limit is not None:
        images, classes, boxes = inputs[1].shape
        room = minimum(room, most(images * classes * clamped(most(limit.item()), 0, boxes)))
    return _first(g, rows, _up_to(count, room))


@registry.maps("onnx", "Range")
def range_(
    g: Lowering, start: Tensor, limit: Tensor, delta: Tensor, *, node: onnx.NodeProto, opset: int, **_: Any
) -> Any:
    """Where the ends are fractions or the step varies, the run computes the count."""
    operands = [start, limit, delta]
    is_followed = delta.value is not None and all(g.numbers.elements(x) is not None for x in operands)
    if is_followed or can_fold(node, operands):
        return g.as_defined(node, operands, opset)
    first, end, step = (cast(g, reshape(g, x), "float64") for x in operands)
    span = (
        cast(g, g.Sub(reshape(g, limit), reshape(g, start)), "float64") if start.dtype.is_float else g.Sub(end, first)
    )
    steps = g.Ceil(g.Div(span, step))
    # NaN and the infinities of a step of 0 are past any limit.
    count = g.Where(g.Less(g.Abs(steps), like(steps, 2**30)), steps, like(steps, 2**30))
    places = g.Range(0, cast(g, count, "int64"), 1)
    work = "float64" if start.dtype.is_float else "int64"
    origin, stride = (cast(g, reshape(g, x), work) for x in (start, delta))
    return cast(g, g.Add(g.Mul(cast(g, places, work), stride), origin), start.dtype)
