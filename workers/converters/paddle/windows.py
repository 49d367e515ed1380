"""The padding of convolutions and pools."""

from collections.abc import Sequence

from ops.library.onnx import unsupported
from workers.graph.builder import Value

Pads = tuple[list[int], list[int]]


def explicit_pads(paddings: Sequence[int], rank: int) -> Pads:
    """Those before and those after, from one number an axis or a pair."""
    if len(paddings) == 2 * rank:
        return list(paddings[::2]), list(paddings[1::2])
    return list(paddings or [0] * rank), list(paddings or [0] * rank)


def window_pads(
    x: Value, kernel: Sequence[int], strides: Sequence[int], paddings: Sequence[int], algorithm: str
) -> Pads:
    if algorithm in ("EXPLICIT", "VALID"):
        return explicit_pads(paddings if algorithm == "EXPLICIT" else (), len(kernel))
    if algorithm != "SAME":
        raise unsupported(f'the padding_algorithm "{algorithm}"')
    totals = [
        extent - 1 if stride == 1 else max(extent - (x.dim(axis) % stride or stride), 0)
        for axis, (extent, stride) in enumerate(zip(kernel, strides, strict=True), 2)
    ]
    return [total // 2 for total in totals], [total - total // 2 for total in totals]


def is_same_on_open_sizes(x: Value, strides: Sequence[int], algorithm: str) -> bool:
    """Whether the padding follows from sizes that only a run knows."""
    return algorithm == "SAME" and None in x.dims[2:] and max(strides) > 1
