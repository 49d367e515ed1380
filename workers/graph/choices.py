"""A choice that the data makes between tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from ops.library.onnx import unsupported
from workers.graph.builder import GraphBuilder, Value


def cannot_miss(op: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> bool:
    """Whether it is a Gather of constant indices in range. Left unguarded in a branch, that may be a mere view."""
    x, indices = operands[:2]
    size = op == "onnx.Gather" and indices.value is not None and x.shape and x.shape[attrs.get("axis", 0)]
    return bool(size and ((-size <= indices.value) & (indices.value < size)).all())


def where(g: GraphBuilder, condition: Value, x: Value, y: Value) -> Value:
    """ONNX Runtime's Where lacks several types."""
    if x.dtype in ("bool", "int8", "int16", "uint16"):
        return g.cast(g.Where(condition, g.cast(x, "int32"), g.cast(y, "int32")), x.dtype)
    return g.Where(condition, x, y)


def either(g: GraphBuilder, condition: Value, then: Value, otherwise: Value) -> Value:
    """One of two whole tensors, whose sizes may differ, by a scalar condition."""
    if then is otherwise:
        return then
    if not (then.dtype and otherwise.dtype):  # Behind a refused node.
        return g.cast(then, None)
    if then.shape == otherwise.shape and None not in then.dims:
        return where(g, condition, then, otherwise)
    if then.rank != otherwise.rank:
        raise unsupported("a choice by data between tensors of two ranks")
    # Where would broadcast, so the chosen one is cut out of both.
    both, seam = g.Concat(g.Reshape(then, [-1]), g.Reshape(otherwise, [-1]), axis=0), g.Reshape(g.Size(then), [1])
    chosen = g.Slice(both, g.Where(condition, 0, seam), g.Where(condition, seam, g.Shape(both)), [0])
    sizes = []
    for axis, (size, other) in enumerate(zip(then.dims, otherwise.dims, strict=True)):
        if size is not None and size == other:
            sizes.append(g.constant([size], "int64"))
        else:
            sizes.append(g.Where(condition, *(g.Shape(x, start=axis, end=axis + 1) for x in (then, otherwise))))
    return g.Reshape(chosen, g.Concat(*sizes, axis=0), allowzero=1)
