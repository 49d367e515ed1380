"""Products of operands that are narrower than their sums, laid out so that several terms lie side by side."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te

from ops.ir.dimensions import Dim, ceil_divide, is_static
from ops.library import tensors
from ops.library.computes import Indices, PrimExpr, compute, reduce_axes, replaced, shape_of
from ops.library.onnx.windows import slides_over, window_element

Widen = Callable[[PrimExpr], PrimExpr]
MAX_TERMS_A_STEP = 8


def suits_a_guard(adjacent_terms: Dim) -> bool:
    """Against the saturation of x86's product of bytes, whose narrowest form takes 16 terms, in pairs."""
    return adjacent_terms >= 16 and adjacent_terms % 2 == 0


def dense_along(x: te.Tensor, order: Sequence[int]) -> te.Tensor:
    return compute(shape_of(x), lambda i: x(*i), order=tuple(order))


def in_whole_steps(a: te.Tensor, b: te.Tensor) -> tuple[te.Tensor, te.Tensor]:
    """Two matrices, with zeros that make a symbolic number of terms a multiple of what any instruction takes."""
    if is_static(depth := shape_of(a)[-1]) or is_static(shape_of(b)[-2]) or depth % MAX_TERMS_A_STEP == 0:
        return a, b

    def padded(x: te.Tensor, axis: int) -> te.Tensor:
        size = shape_of(x)[axis]
        after = replaced([0] * x.ndim, axis, ceil_divide(size, MAX_TERMS_A_STEP) * MAX_TERMS_A_STEP - size)
        return tensors.pad(x, [0] * x.ndim, after, stored=True, order=tuple(range(x.ndim)))

    return padded(a, a.ndim - 1), padded(b, b.ndim - 2)


class Windows:
    """Of an image with its channels last, so that a row of a window is one run of terms."""

    def __init__(
        self,
        x: te.Tensor,
        sizes: Sequence[int],
        fill: float | te.Tensor,
        group: int = 1,
        kernel_shape: Any = None,
        **window: Any,
    ) -> None:
        slides, channels_last = slides_over(shape_of(x), sizes, **window), (0, *range(2, x.ndim), 1)
        if math.prod(sizes) > 1 or any(slide.leaves_input for slide in slides):
            before, after = ([0, 0, *(getattr(slide, side) for slide in slides)] for side in ("before", "after"))
            x = tensors.pad(x, before, after, fill, stored=True, order=channels_last)
            slides = slides_over(shape_of(x), sizes, strides=window.get("strides"), dilations=window.get("dilations"))
        else:
            x = dense_along(x, channels_last)
        self.image, self.slides, self.group = x, slides, group

    def sums(self, widen: Widen, filters: te.Tensor | None = None) -> te.Tensor:
        """Against filters with their channels last, or else of each group's own values."""
        (batch, all_channels, *_), group = shape_of(self.image), self.group
        count, channels = group if filters is None else shape_of(filters)[0], all_channels // group
        *taps, channel = axes = reduce_axes([*(slide.size for slide in self.slides), channels])

        def element(i: Indices) -> PrimExpr:
            source = i[1] // (count // group) * channels + channel.var
            term = widen(window_element(self.image, self.slides, (i[0], source), i[2:], taps, 0))
            return te.sum(term if filters is None else term * widen(filters(i[1], *(a.var for a in axes))), axis=axes)

        return compute((batch, count, *(slide.steps for slide in self.slides)), element)
