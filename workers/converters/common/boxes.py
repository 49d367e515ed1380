"""Prior boxes, and the decoding of boxes against them. A box's last axis has its near corner and then its far one."""

import math
from collections.abc import Sequence

from workers.graph.builder import GraphBuilder, Value


def halves(g: GraphBuilder, boxes: Value) -> list[Value]:
    return g.ops("Split", 2, boxes, [2, 2], axis=-1)


def upright(g: GraphBuilder, boxes: Value) -> list[Value]:
    """The near and far corners of boxes that are given by either pair of opposite corners."""
    corners = halves(g, boxes)
    return [g.Min(*corners), g.Max(*corners)]


def decoded(g: GraphBuilder, codes: Value, centre: Value, size: Value, pixel: int = 0) -> Value:
    """A code has a shift in units of its prior's size, and the logarithm of a stretch.

    `pixel` is 1 where the far corner is part of a box.
    """
    shift, stretch = halves(g, codes)
    middle, half = shift * size + centre, g.Exp(stretch) * (size / 2)
    return g.Concat(middle - half, middle + half - pixel if pixel else middle + half, axis=-1)


def centre_and_size(g: GraphBuilder, boxes: Value, pixel: int = 0) -> tuple[Value, Value]:
    near, far = halves(g, boxes)
    size = far - near + pixel
    return near + size / 2, size


def distinct_ratios(aspect_ratios: Sequence[float], flip: bool) -> list[float]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios


def prior_sizes(
    min_sizes: Sequence[float], max_sizes: Sequence[float], ratios: Sequence[float], squares_first: bool
) -> list[tuple[float, float]]:
    """The width and height of each of SSD's boxes at one place."""
    sizes: list[tuple[float, float]] = []
    for number, least in enumerate(min_sizes):
        shapes = [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios]
        if max_sizes:
            side = math.sqrt(least * max_sizes[number])
            shapes.insert(1 if squares_first else len(shapes), (side, side))
        sizes += shapes
    return sizes
