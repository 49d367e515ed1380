"""A strided transposed convolution as a small one for each phase: an output's place between two strides."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.ir.dimensions import Dim, ceil_divide, maximum
from ops.library.onnx.convolutions import transposed_cuts


class Phases:
    """Along each axis, an output reads `reach` inputs, of an image that is padded `before` and `after`."""

    def __init__(self, extents: Sequence[Dim], sizes: Sequence[int], **attrs: Any) -> None:
        self.strides = attrs.get("strides") or [1] * len(sizes)
        self.cuts, self.extents = transposed_cuts(extents, sizes, **attrs)
        self.reaches = [int(ceil_divide(size, stride)) for size, stride in zip(sizes, self.strides, strict=True)]
        axes = list(zip(self.cuts, self.strides, self.reaches, self.extents, extents, strict=True))
        self.before = [max(reach - 1 - cut // stride, 0) for cut, stride, reach, *_ in axes]
        self.after = [maximum((made - 1 + cut) // stride + 1 - given, 0) for cut, stride, _, made, given in axes]

    def filters(self, values: np.ndarray) -> np.ndarray:
        """With a phase and a tap in place of each axis of the window. A tap that the filter lacks is 0."""
        for axis, (cut, stride, reach) in enumerate(zip(self.cuts, self.strides, self.reaches, strict=True)):
            missing = [(0, 0)] * values.ndim
            missing[2 + 2 * axis] = (0, stride * reach - values.shape[2 + 2 * axis])
            taps = np.add.outer((np.arange(stride) + cut) % stride, np.arange(reach) * stride)
            values = np.pad(values, missing).take(taps, 2 + 2 * axis)
        return values

    def sources(self, outputs: Sequence[Any], taps: Sequence[Any]) -> list[Any]:
        """The place in the padded image that these taps of an output read."""
        axes = zip(outputs, self.cuts, self.strides, taps, self.before, strict=True)
        return [(at + cut) // stride - tap + margin for at, cut, stride, tap, margin in axes]
