"""ONNX's Fourier transforms, as matrix products. A last axis of 1 holds real numbers, and one of 2 complex ones."""

import numpy as np
from tvm import te

from opforge.errors import invalid
from ops import tensors
from ops.definitions.onnx import Operand, listed, onnx_op, unsupported
from ops.expr import (
    Expr,
    Indices,
    compute,
    constant,
    dtype_of,
    elementwise,
    normalize_axis,
    reduce_axes,
    shape_of,
    widen,
)

# The time grows with the square of the length.
MAX_LENGTH = 1 << 14


def _rotations(length: int, inverse: bool, dtype: str) -> te.Tensor:
    """For each root of unity, the real 2 x 2 matrix that multiplies by it."""
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length) / (length if inverse else 1)
    matrices = np.array([[roots.real, -roots.imag], [roots.imag, roots.real]])
    return constant(matrices.astype(np.result_type(dtype, "float32")))


def _transform(x: te.Tensor, axis: int, length: int, inverse: bool, onesided: bool) -> te.Tensor:
    *extents, parts = shape_of(x)
    if parts not in (1, 2) or axis >= len(extents) or length < 1:
        problem = f"axis {axis} of {list(shape_of(x))} has no transform of length {length}"
        raise invalid("bad_shape", "inputs", f"{problem}; the last axis must be another one, of size 1 or 2")
    if length > MAX_LENGTH:
        raise unsupported(f"a transform of more than {MAX_LENGTH} points")
    half, gives_real = length // 2 + 1, inverse and onesided
    given = extents.pop(axis)
    rotations = _rotations(length, inverse, dtype_of(x))
    step, part = reduce_axes([min(given, half if gives_real else length), parts])
    if gives_real:
        # Each frequency also stands for its mirror image, unless it is its own.
        copies = np.where(2 * np.arange(given) % length, 2, 1).astype(dtype_of(x))
        x = elementwise(lambda value, count: value * count, x, constant(copies.reshape(-1, *[1] * (x.ndim - axis - 1))))

    def element(i: Indices) -> Expr:
        *others, out_part, out_step = i
        value = widen(x(*others[:axis], step.var, *others[axis:], part.var))
        return te.sum(value * rotations(out_part, part.var, step.var * out_step % length), axis=[step, part])

    # The transformed axis comes last, where kernels want a product's columns.
    sums = compute((*extents, 1 if gives_real else 2, half if onesided and not inverse else length), element)
    order = [*range(axis), x.ndim - 1, *range(axis, x.ndim - 1)]
    return tensors.cast(tensors.transpose(sums, order), dtype_of(x))


@onnx_op("DFT")
def dft(
    x: te.Tensor, dft_length: Operand = None, axis: Operand = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> te.Tensor:
    (axis,) = listed(axis, "axis") or [-2 if opset >= 20 else 1]
    axis = normalize_axis(axis, x.ndim)
    given = shape_of(x)[axis]
    (length,) = listed(dft_length, "dft_length") or [2 * (given - 1) if inverse and onesided else given]
    return _transform(x, axis, length, bool(inverse), bool(onesided))


@onnx_op("STFT")
def stft(
    x: te.Tensor,
    frame_step: Operand,
    window: te.Tensor | None = None,
    frame_length: Operand = None,
    *,
    onesided: int = 1,
) -> te.Tensor:
    batch, samples, parts = shape_of(x)
    (hop,) = listed(frame_step, "frame_step")
    (length,) = listed(frame_length, "frame_length") or ([samples] if window is None else shape_of(window))
    if hop < 1 or length > samples:
        problem = f"frames of {length} in steps of {hop} do not fit {samples} samples"
        raise invalid("bad_shape", "inputs", f"{problem}; use a longer signal, and a step of 1 or more")
    frames = compute((batch, (samples - length) // hop + 1, length, parts), lambda i: x(i[0], i[1] * hop + i[2], i[3]))
    if window is not None:
        frames = elementwise(lambda value, weight: value * weight, frames, tensors.reshape(window, (length, 1)))
    return _transform(frames, 2, length, inverse=False, onesided=bool(onesided))
