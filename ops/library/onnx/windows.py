"""How the windows of convolutions and pools move, in any number of dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from opforge.errors import invalid
from ops.library import tensors
from ops.library.computes import Indices, PrimExpr
from ops.library.onnx import unsupported

Ints = list[int] | None


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    extent: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int

    def position(self, step: Any, tap: Any) -> Any:
        return step * self.stride + tap * self.dilation - self.before

    def taps_within(self, first: int, end: int) -> np.ndarray:
        positions = self.position(np.arange(self.steps)[:, None], np.arange(self.size))
        return ((positions >= first) & (positions < end)).sum(1)

    @property
    def last(self) -> int:
        return self.position(self.steps - 1, self.size - 1)

    @property
    def leaves_input(self) -> bool:
        return self.before > 0 or self.last >= self.extent


def halves(total: int, larger_last: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if larger_last else (total - total // 2, total // 2)


def slides_over(
    shape: Sequence[int],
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
        before, after = (pads[axis], pads[axis + rank]) if pads and auto_pad != "VALID" else (0, 0)
        if auto_pad.startswith("SAME"):
            padding = max((-(-extent // stride) - 1) * stride + reach - extent, 0)
            before, after = halves(padding, auto_pad == "SAME_UPPER")
        room = extent + before + after - reach
        steps = room // stride + 1
        # Rounding up adds a window, unless it would start in the padding.
        steps += bool(ceil_mode and room % stride and steps * stride < extent + before)
        if steps < 1:
            problem = f"a window of {reach} does not fit axis {axis + 2} of {list(shape)}; use a larger input"
            raise invalid("bad_shape", "inputs", problem)
        slides.append(Slide(extent, size, stride, dilation, before, after, steps))
    return slides


def window_element(
    x: te.Tensor, slides: list[Slide], leading: Indices, steps: Indices, taps: Sequence[Any], fill: float
) -> PrimExpr:
    positions = (slide.position(step, tap.var) for slide, step, tap in zip(slides, steps, taps, strict=True))
    padded_axes = [2 + at for at, slide in enumerate(slides) if slide.leaves_input]
    return tensors.read_padded(x, (*leading, *positions), fill, padded_axes)
