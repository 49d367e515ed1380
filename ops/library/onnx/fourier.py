"""ONNX's Fourier transforms, as matrix products. A last axis of 1 holds real numbers, and one of 2 complex ones."""

import math

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import at_most
from ops.library import computes, reproducible, tensors
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, elementwise, replaced, shape_of, widen
from ops.library.onnx import Operand, listed, onnx_op, unsupported

# The time of one product grows with the square of the length, so a longer transform is made of shorter ones.
MAX_DIRECT_LENGTH = 4096
# The tables of roots grow with the length.
MAX_LENGTH = 1 << 22


def _rotations(length: int, inverse: bool, dtype: str) -> te.Tensor:
    """For each root of unity, the real 2 x 2 matrix that multiplies by it."""
    real, imaginary = _roots(length, inverse).T / (length if inverse else 1)
    return computes.constant(np.array([[real, -imaginary], [imaginary, real]]).astype(np.result_type(dtype, "float32")))


def _roots(length: int, inverse: bool) -> np.ndarray:
    cosines, sines = reproducible.unit_circle(length)
    return np.stack([cosines, sines if inverse else -sines], -1)


def _times(x: te.Tensor, y: te.Tensor | np.ndarray) -> te.Tensor:
    """A complex product. `x` may be real, and `y` lacks its first axis."""
    factors = computes.constant(y.astype(dtype_of(x))) if isinstance(y, np.ndarray) else y

    def element(i: Indices) -> PrimExpr:
        *at, part = i
        straight = x(*at, 0) * factors(*at[1:], part)
        if shape_of(x)[-1] == 1:
            return straight
        crossed = x(*at, 1) * factors(*at[1:], 1 - part)
        return tirx.if_then_else(part < 1, straight - crossed, straight + crossed)

    return compute((*shape_of(x)[:-1], 2), element)


def _fitted(x: te.Tensor, axis: int, size: int) -> te.Tensor:
    """Cut, or padded with zeros, at the end of an axis."""
    return tensors.pad(x, [0] * x.ndim, replaced([0] * x.ndim, axis, size - shape_of(x)[axis]))


def _cooley_tukey(x: te.Tensor, height: int, inverse: bool) -> te.Tensor:
    """Each row of `x`, laid out as a matrix, is transformed down its columns and then along its rows."""
    rows, length, parts = shape_of(x)
    width = length // height
    columns = _transform(tensors.reshape(x, (rows, height, width, parts)), 1, height, inverse, onesided=False)
    turned = _times(columns, _roots(length, inverse)[np.outer(range(height), range(width))])
    both = _transform(turned, 2, width, inverse, onesided=False)
    return tensors.reshape(tensors.transpose(both, (0, 2, 1, 3)), (rows, length, 2))


def _bluestein(x: te.Tensor, inverse: bool) -> te.Tensor:
    """For a prime length: a convolution with a chirp, by transforms of a power of two."""
    length = shape_of(x)[1]
    size, steps = 1 << (2 * length - 2).bit_length(), np.arange(length)
    chirp = _roots(2 * length, inverse)[steps * steps % (2 * length)]
    kernel = np.zeros((size, 2), dtype_of(x))
    kernel[steps] = kernel[-steps] = chirp * [1, -1]
    response = _transform(computes.constant(kernel), 0, size, inverse=False, onesided=False)
    spectrum = _transform(_times(x, chirp), 1, size, inverse=False, onesided=False)
    convolved = _transform(_times(spectrum, response), 1, size, inverse=True, onesided=False)
    return _times(_fitted(convolved, 1, length), chirp / (length if inverse else 1))


def _long_transform(x: te.Tensor, axis: int, length: int, inverse: bool) -> te.Tensor:
    order = [*range(axis), *range(axis + 1, x.ndim - 1), axis, x.ndim - 1]
    moved = tensors.transpose(_fitted(x, axis, length), order)
    *others, _, parts = shape_of(moved)
    rows = tensors.reshape(moved, (math.prod(others), length, parts))
    height = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    result = _cooley_tukey(rows, height, inverse) if height > 1 else _bluestein(rows, inverse)
    return tensors.transpose(tensors.reshape(result, (*others, length, 2)), np.argsort(order).tolist())


def _transform(x: te.Tensor, axis: int, length: int, inverse: bool, onesided: bool) -> te.Tensor:
    *extents, parts = shape_of(x)
    if parts not in (1, 2) or axis >= len(extents) or length < 1:
        problem = f"axis {axis} of {list(shape_of(x))} has no transform of length {length}"
        raise invalid("bad_shape", "inputs", f"{problem}; the last axis must be another one, of size 1 or 2")
    if length > MAX_LENGTH:
        raise unsupported(f"a transform of more than {MAX_LENGTH} points")
    half, gives_real = length // 2 + 1, inverse and onesided
    given = extents.pop(axis)
    used, bins = min(given, half if gives_real else length), half if onesided and not inverse else length
    if gives_real:
        # Each frequency also stands for its mirror image, unless it is its own.
        copies = np.where(2 * np.arange(given) % length, 2, 1).astype(dtype_of(x))
        counts = computes.constant(copies.reshape(-1, *[1] * (x.ndim - axis - 1)))
        x = elementwise(lambda value, count: value * count, x, counts)
    if length > MAX_DIRECT_LENGTH:
        wide = tensors.cast(_fitted(x, axis, used), np.result_type(dtype_of(x), "float32").name)
        result = _fitted(_long_transform(wide, axis, length, inverse), axis, bins)
        return tensors.cast(_fitted(result, x.ndim - 1, 1 if gives_real else 2), dtype_of(x))
    rotations = _rotations(length, inverse, dtype_of(x))
    step, part = computes.reduce_axes([used, parts])

    def element(i: Indices) -> PrimExpr:
        *others, out_part, out_step = i
        value = widen(x(*others[:axis], step.var, *others[axis:], part.var))
        return te.sum(value * rotations(out_part, part.var, step.var * out_step % length), axis=[step, part])

    # The transformed axis comes last, where kernels want a product's columns.
    sums = compute((*extents, 1 if gives_real else 2, bins), element)
    order = [*range(axis), x.ndim - 1, *range(axis, x.ndim - 1)]
    return tensors.cast(tensors.transpose(sums, order), dtype_of(x))


@onnx_op("DFT")
def dft(
    x: te.Tensor, dft_length: Operand = None, axis: Operand = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> te.Tensor:
    (axis,) = listed(axis, "axis") or [-2 if opset >= 20 else 1]
    axis = computes.normalize_axis(axis, x.ndim)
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
    if x.ndim == 2:  # A real signal, as PyTorch's TorchScript exporter writes it.
        x = tensors.reshape(x, (*shape_of(x), 1))
    batch, samples, parts = shape_of(x)
    (hop,) = listed(frame_step, "frame_step")
    (length,) = listed(frame_length, "frame_length") or ([samples] if window is None else shape_of(window))
    if hop < 1 or not computes.holds(at_most(length, samples)):
        problem = f"frames of {length} in steps of {hop} do not fit {samples} samples"
        raise invalid("bad_shape", "inputs", f"{problem}; use a longer signal, and a step of 1 or more")
    frames = compute((batch, (samples - length) // hop + 1, length, parts), lambda i: x(i[0], i[1] * hop + i[2], i[3]))
    if window is not None:
        frames = elementwise(lambda value, weight: value * weight, frames, tensors.reshape(window, (length, 1)))
    return _transform(frames, 2, length, inverse=False, onesided=bool(onesided))
