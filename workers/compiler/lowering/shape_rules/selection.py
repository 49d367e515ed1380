"""Ops that choose elements by their values. Most bounded tensors start here."""

import math
from typing import Any

import numpy as np

from opforge.graph import Tensor
from ops.ir.dimensions import Dim, at_most, clamped, element, minimum, most, total
from ops.library.computes import normalize_axis, replaced
from workers.compiler.lowering.bounded import tensors
from workers.compiler.lowering.bounded.tensors import Value, bounded, masked, padded, sizes_of
from workers.compiler.lowering.shape_rules import Site, no_shape_rule, shape_rule


def _counted(site: Site, outputs: int, *operands: Tensor | None, **attrs: Any) -> list[Tensor]:
    """The padded outputs of the node's op, and last the number that it chose."""
    names = [f"{site.g.node_name}#{position}" for position in range(outputs + 1)]
    return site.g.call(f"onnx.{site.node.op_type}", operands, attrs, names)


def _up_to(count: Tensor, limit: int) -> Dim:
    return element(count, 0, 0, limit)


@shape_rule("NonZero", deciding=[0])
def non_zero(site: Site, x: Value) -> Value:
    coordinates, count = _counted(site, 1, masked(site.g, x, 0))
    return bounded(site.g, coordinates, (coordinates.shape[0], _up_to(count, coordinates.shape[1])))


@shape_rule("Compress", deciding=[0, 1])
def compress(site: Site, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    g = site.g
    if axis is None:
        x, axis = tensors.reshaped(g, x, [total(sizes_of(x))]), 0
    own = sizes_of(x)
    axis = normalize_axis(axis, len(own))
    length = minimum(own[axis], sizes_of(condition)[0])
    mask = masked(g, bounded(g, padded(condition), [length]), False)
    if mask.value is not None:
        return g.Gather(x, np.flatnonzero(mask.value), axis=axis)
    chosen, count = _counted(site, 1, padded(x), mask, axis=axis)
    return bounded(g, chosen, replaced(own, axis, _up_to(count, most(length))))


@shape_rule("Unique", deciding=[0])
def unique(site: Site, x: Value, **attrs: Any) -> list[Value]:
    if not isinstance(x, Tensor):
        raise no_shape_rule("the size of its input")
    values, firsts, inverse, counts, count = _counted(site, 4, x, **attrs)
    axis = normalize_axis(attrs.get("axis", 0), len(values.shape))
    size = element(count, 0, min(inverse.size, 1), inverse.size)
    distinct = bounded(site.g, values, replaced(values.shape, axis, size))
    return [distinct, bounded(site.g, firsts, [size]), inverse, bounded(site.g, counts, [size])]


@shape_rule("NonMaxSuppression", deciding=range(5))
def non_max_suppression(
    site: Site, boxes: Value, scores: Value, limit: Tensor | None = None, *thresholds: Tensor | None, **attrs: Any
) -> Value:
    g, (images, classes, candidates) = site.g, sizes_of(scores)
    corners = tensors.conformed(g, boxes, (images, candidates, 4))
    # The op passes over a score that is NaN.
    rows, count = _counted(site, 1, corners, masked(g, scores, math.nan), limit, *thresholds, **attrs)
    (per_class,) = site.numbers(limit, "max_output_boxes_per_class") or [0]
    return bounded(g, rows, (_up_to(count, most(total([images, classes, clamped(per_class, 0, candidates)]))), 3))


@shape_rule("TopK", deciding=[1])
def top_k(site: Site, x: Value, k: Any, *, axis: int = -1, largest: int = 1, **_: Any) -> list[Value]:
    g, own, (wanted,) = site.g, sizes_of(x), site.numbers(k, "k")
    axis = normalize_axis(axis, len(own))
    # A tie goes to the earlier element, so padding with the value that sorts last is never chosen.
    lowest, highest = tensors.extremes(x.dtype)
    last = lowest if largest else math.nan if x.dtype.is_float else highest
    source = tensors.guarded(g, masked(g, x, last, [axis]), at_most(0, wanted), at_most(wanted, own[axis]))
    count = clamped(wanted, 0, most(own[axis]))
    results = g.ops("TopK", 2, source, [most(count)], axis=axis, largest=largest)
    return [bounded(g, each, replaced(own, axis, count)) for each in results]
