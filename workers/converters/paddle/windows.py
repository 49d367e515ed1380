"""The layout of images, and the padding of convolutions and pools."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.common.attributes import Ints, forwards_to
from workers.graph.builder import GraphBuilder, Value

Pads = tuple[list[int], list[int]]


def _formatted(
    mapping: Callable[..., Value], g: GraphBuilder, x: Value, *operands: Any, data_format: str = "NCHW", **attrs: Any
) -> Value:
    if not data_format.endswith("C") or x.rank <= 2:
        return mapping(g, x, *operands, **attrs)
    result = mapping(g, g.Transpose(x, perm=[0, x.rank - 1, *range(1, x.rank - 1)]), *operands, **attrs)
    return g.Transpose(result, perm=[0, *range(2, result.rank), 1])


def in_any_format(mapping: Callable[..., Value]) -> Callable[..., Value]:
    """Adds the attribute `data_format` to a mapping whose `x` and result have their channels first."""
    return forwards_to(_formatted)(wraps(mapping)(partial(_formatted, mapping)))


def explicit_pads(paddings: Ints, rank: int) -> Pads:
    """Those before and those after, from one number an axis or a pair."""
    if len(paddings) == 2 * rank:
        return list(paddings[::2]), list(paddings[1::2])
    return list(paddings or [0] * rank), list(paddings or [0] * rank)


def window_pads(x: Value, kernel: Ints, strides: Ints, paddings: Ints, algorithm: str) -> Pads:
    if algorithm in ("EXPLICIT", "VALID"):
        return explicit_pads(paddings if algorithm == "EXPLICIT" else (), len(kernel))
    if algorithm != "SAME":
        raise unsupported(f'the padding_algorithm "{algorithm}"')
    totals = [
        extent - 1 if stride == 1 else max(extent - (x.dim(axis) % stride or stride), 0)
        for axis, (extent, stride) in enumerate(zip(kernel, strides, strict=True), 2)
    ]
    return [total // 2 for total in totals], [total - total // 2 for total in totals]


def is_same_on_open_sizes(x: Value, strides: Ints, algorithm: str) -> bool:
    """Whether the padding follows from sizes that only a run knows."""
    return algorithm == "SAME" and None in x.dims[2:] and max(strides) > 1
