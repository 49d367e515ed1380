"""A transposed convolution of bytes, which ONNX has no op for."""

from typing import Any

import numpy as np
from tvm import te

from opforge.plugin import Definition
from ops.library import tensors
from ops.library.computes import Indices, PrimExpr, compute, constant, reduce_axes, shape_of, value_of
from ops.library.phases import Phases


def _conv_transpose(x: te.Tensor, w: te.Tensor, x_zero: te.Tensor, **attrs: Any) -> te.Tensor:
    """Of one group, with no dilation. The filters are int8 constants with no zero point."""
    channels, count, *sizes = shape_of(w)
    phases, rank = Phases(shape_of(x)[2:], sizes, **attrs), len(sizes)
    # By phase, filter, tap and channel. Reversed, the taps follow the image, so a row of them is one run of terms.
    of_phases, of_taps = (tuple(range(first, 2 + 2 * rank, 2)) for first in (2, 3))
    values = np.flip(phases.filters(value_of(w, "w")), of_taps).transpose(*of_phases, 1, *of_taps, 0)
    filters, zero = constant(np.ascontiguousarray(values)), int(value_of(x_zero, "x_zero"))
    offsets = constant(values.reshape(*values.shape[: rank + 1], -1).sum(-1, "int32") * np.int32(zero))
    before, after, channels_last = [0, 0, *phases.before], [0, 0, *phases.after], (0, *range(2, x.ndim), 1)
    image = tensors.pad(x, before, after, zero, stored=True, order=channels_last)
    *taps, channel = axes = reduce_axes([*phases.reaches, channels])

    def filter_of(i: Indices) -> list[PrimExpr]:
        return [*(at % stride for at, stride in zip(i[2:], phases.strides, strict=True)), i[1]]

    def element(i: Indices) -> PrimExpr:
        backwards = [reach - 1 - tap.var for reach, tap in zip(phases.reaches, taps, strict=True)]
        value = image(i[0], channel.var, *phases.sources(i[2:], backwards))
        weight = filters(*filter_of(i), *(axis.var for axis in axes))
        return te.sum(value.astype("int32") * weight.astype("int32"), axis=axes)

    total = compute((shape_of(x)[0], count, *phases.extents), element)
    return compute(shape_of(total), lambda i: total(*i) - offsets(*filter_of(i)))


CONV_TRANSPOSE = Definition("integer_conv_transpose", _conv_transpose)
