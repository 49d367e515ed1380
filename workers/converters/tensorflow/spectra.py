"""Fourier transforms and the audio features of speech models. A transform is a product with a constant matrix."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ops.library import reproducible
from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.complex_numbers import Complex, conjugate, power_of, product
from workers.converters.tensorflow.elementwise import atan2
from workers.converters.tensorflow.operands import ints, malformed, moved, positions, size_of, sliced
from workers.converters.tensorflow.shapes import broadcast_to
from workers.graph.builder import GraphBuilder, Value

MAX_TRANSFORM_LENGTH = 4096
LEAST_BAND_ENERGY = 1e-12


def _rotations(length: int, samples: int, bins: int) -> np.ndarray:
    """[samples, bins] of the forward transform."""
    if not 0 < length <= MAX_TRANSFORM_LENGTH:
        raise unsupported(f"a Fourier transform of {length} points, since {MAX_TRANSFORM_LENGTH} is the most")
    cosines, sines = reproducible.unit_circle(length)
    circle = (cosines - 1j * sines).round(15)
    return circle[np.outer(np.arange(samples), np.arange(bins)) % length]


def _first(g: GraphBuilder, x: Value, count: int, axis: int = -1) -> Value:
    if x.dims[axis] == count:
        return x
    first, axis = sliced(g, x, [0], [count], [axis % x.rank]), axis % x.rank
    # TensorFlow takes no fewer.
    if first.shape and first.shape[axis] is None:
        first.shape = (*first.shape[:axis], count, *first.shape[axis + 1 :])
    return first


@maps("RFFT", ignores=["Treal", "Tcomplex"])
def real_transform(g: GraphBuilder, x: Value, fft_length: Value) -> Complex:
    length = ints(fft_length, "fft_length")[-1]
    matrix, x = _rotations(length, length, length // 2 + 1), _first(g, x, length)
    return Complex(g.MatMul(x, matrix.real), g.MatMul(x, matrix.imag))


def transform(axes: Sequence[int], is_inverse: bool, g: GraphBuilder, x: Complex) -> Complex:
    """Along the last axis, the one before it, or both."""
    for axis in axes:
        if (length := x.real.dim(axis)) != 1:
            matrix = _rotations(length, length, length)
            matrix = matrix.conj() / length if is_inverse else matrix
            x = product(g.MatMul, x, matrix) if axis == -1 else product(g.MatMul, matrix, x)
    return x


for node_type, axes in (("FFT", [-1]), ("FFT2D", [-1, -2])):
    maps(node_type, ignores=["Tcomplex"])(partial(transform, axes, False))
    maps(f"I{node_type}", ignores=["Tcomplex"])(partial(transform, axes, True))


@maps("RFFT2D", ignores=["Treal", "Tcomplex"])
def real_transform_2d(g: GraphBuilder, x: Value, fft_length: Value) -> Complex:
    height, _ = ints(fft_length, "fft_length")
    return transform([-2], False, g, real_transform(g, _first(g, x, height, -2), fft_length))


@maps("IRFFT", ignores=["Treal", "Tcomplex"])
def inverse_real_transform(g: GraphBuilder, x: Complex, fft_length: Value) -> Value:
    length = ints(fft_length, "fft_length")[-1]
    bins = length // 2 + 1
    matrix = _rotations(length, bins, length) / length
    # The other bins stand for their mirror images too.
    matrix[1 : (length + 1) // 2] *= 2
    return g.MatMul(_first(g, x.real, bins), matrix.real) + g.MatMul(_first(g, x.imag, bins), matrix.imag)


@maps("IRFFT2D", ignores=["Treal", "Tcomplex"])
def inverse_real_transform_2d(g: GraphBuilder, x: Complex, fft_length: Value) -> Value:
    height, _ = ints(fft_length, "fft_length")
    rows = Complex(_first(g, x.real, height, -2), _first(g, x.imag, height, -2))
    return inverse_real_transform(g, transform([-2], True, g, rows), fft_length)


def _complex(g: GraphBuilder, real: Value, imag: Value) -> Complex:
    shape = g.Shape(real + imag)
    return Complex(broadcast_to(g, real, shape), broadcast_to(g, imag, shape))


maps("Complex")(_complex)
maps("Real")(lambda g, x: x.real)
maps("Imag")(lambda g, x: x.imag)
maps("Conj")(conjugate)
maps("Angle")(lambda g, x: atan2(g, x.imag, x.real))
maps("ComplexAbs")(lambda g, x: g.Sqrt(power_of(x)))


@maps("AudioSpectrogram")
def spectrogram(
    g: GraphBuilder, audio: Value, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Value:
    """From [samples, channels] to [channels, frames, bins], under a periodic Hann window."""
    if window_size < 2 or stride < 1:
        raise malformed(f"it has a window of {window_size} samples and a stride of {stride}")
    length = 2 ** (window_size - 1).bit_length()
    hann = 0.5 - 0.5 * reproducible.unit_circle(window_size)[0]
    matrix = _rotations(length, window_size, length // 2 + 1)
    starts = positions(g, g.Max(size_of(g, audio, 0) - window_size + stride, 0) / stride) * stride
    frames = g.Gather(moved(g, audio, 1, 0), g.Unsqueeze(starts, [1]) + np.arange(window_size), axis=1)
    power = power_of(Complex(*(g.MatMul(frames, part * hann[:, None]) for part in (matrix.real, matrix.imag))))
    return power if magnitude_squared else g.Sqrt(power)


def _mel_bands(bins: int, rate: int, lower: float, upper: float, count: int) -> np.ndarray:
    """[bins, count] triangles, evenly spaced on the mel scale."""
    bin_width, numbers = rate / 2 / (bins - 1), np.arange(bins)[:, None]
    lowest, highest = reproducible.log1p([lower / 700, upper / 700])
    places = (reproducible.log1p(numbers * bin_width / 700) - lowest) / (highest - lowest) * (count + 1)
    is_used = (int(1.5 + lower / bin_width) <= numbers) & (numbers <= int(upper / bin_width))
    return is_used * np.maximum(1 - np.abs(places - np.arange(1, count + 1)), 0)


@maps("Mfcc")
def cepstrum(
    g: GraphBuilder,
    power: Value,
    sample_rate: Value,
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Value:
    (rate,), count = ints(sample_rate, "sample_rate"), filterbank_channel_count
    if not 0 < dct_coefficient_count <= count <= MAX_TRANSFORM_LENGTH:
        raise malformed(f"it takes {dct_coefficient_count} coefficients of {count} bands")
    bands = _mel_bands(power.dim(2), rate, lower_frequency_limit, upper_frequency_limit, count)
    cosines = reproducible.cos(np.outer(np.arange(count) + 0.5, np.arange(dct_coefficient_count)) * np.pi / count)
    energies = g.Max(g.MatMul(g.Sqrt(power), bands), LEAST_BAND_ENERGY)
    return g.MatMul(g.Log(energies), cosines * math.sqrt(2 / count))
