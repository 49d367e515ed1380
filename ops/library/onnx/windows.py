"""How the windows of convolutions and pools move, in any number of dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import Dim, less, maximum, minimum, most, never_exceeds
from ops.library import tensors
from ops.library.computes import Indices, PrimExpr, as_expr, holds
from ops.library.onnx import unsupported

Ints = list[int] | None


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    extent: Dim
    size: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    steps: Dim

    def position(self, step: Any, tap: Any) -> Any:
        return step * self.stride + tap * self.dilation - self.before

    def taps_within(self, first: Dim, end: Dim) -> np.ndarray:
        positions = self.position(np.arange(int(self.steps))[:, None], np.arange(int(self.size)))
        return ((positions >= first) & (positions < end)).sum(1)

    def count_within(self, step: PrimExpr, first: Dim, end: Dim) -> PrimExpr:
        """`taps_within`, for one of a symbolic number of windows."""
        start, reach = self.position(step, 0), self.dilation - 1
        skipped = tirx.Max((as_expr(first) - start + reach) // self.dilation, as_expr(0))
        return tirx.Min((as_expr(end) - start + reach) // self.dilation, as_expr(self.size)) - skipped

    @property
    def last(self) -> Dim:
        return self.position(self.steps - 1, self.size - 1)

    @property
    def leaves_input(self) -> bool:
        return most(self.before) > 0 or not never_exceeds(self.last + 1, self.extent)


def halves(total: Dim, larger_last: bool) -> tuple[Dim, Dim]:
    return (total // 2, total - total // 2) if larger_last else (total - total // 2, total // 2)


def slides_over(
    shape: Sequence[Dim],
    sizes: Sequence[int],
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Slide]:
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise unsupported(f'auto_pad "{auto_pad}"')
    slides, rank = [], len(sizes)
    for axis, (extent, size) in enumerate(zip(shape[2:], sizes, strict=True)):
        stride, dilation = (each[axis] if each else 1 for each in (strides, dilations))
        reach = (size - 1) * dilation + 1
        before: Dim
        after: Dim
        before, after = (pads[axis], pads[axis + rank]) if pads and auto_pad != "VALID" else (0, 0)
        if auto_pad.startswith("SAME"):
            padding = maximum((-(-extent // stride) - 1) * stride + reach - extent, 0)
            before, after = halves(padding, auto_pad == "SAME_UPPER")
        room = extent + before + after - reach
        steps = room // stride + 1
        # Rounding up adds a window, unless it would start in the padding.
        if ceil_mode:
            rounded_up = (room + stride - 1) // stride + 1
            steps = maximum(minimum(rounded_up, (extent + before - 1) // stride + 1), steps)
        if not holds(less(0, steps)):
            problem = f"a window of {reach} does not fit axis {axis + 2} of {list(shape)}; use a larger input"
            raise invalid("bad_shape", "inputs", problem)
        slides.append(Slide(extent, size, stride, dilation, before, after, maximum(steps, 0)))
    return slides


def window_element(
    x: te.Tensor, slides: list[Slide], leading: Indices, steps: Indices, taps: Sequence[Any], fill: float
) -> PrimExpr:
    positions = (slide.position(step, tap.var) for slide, step, tap in zip(slides, steps, taps, strict=True))
    padded_axes = [2 + at for at, slide in enumerate(slides) if slide.leaves_input]
    return tensors.read_padded(x, (*leading, *positions), fill, padded_axes)
