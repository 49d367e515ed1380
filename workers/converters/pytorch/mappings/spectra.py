"""Fourier transforms."""

from functools import partial
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.arithmetic import scaled
from workers.converters.pytorch.mappings.complex_numbers import as_complex, as_real, on_parts, to_complex
from workers.converters.pytorch.mappings.joining import flip, joined, pad, roll
from workers.converters.pytorch.mappings.slicing import slice_, unfold
from workers.converters.pytorch.operands import (
    Ints,
    axes_of,
    axis_of,
    chosen,
    filled,
    known,
    product,
    quotient,
    reshaped,
    size_of,
    sizes_of,
    swapped,
)
from workers.converters.pytorch.operators import maps
from workers.converters.tensorflow.complex_numbers import Complex, conjugate
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import TensorType

# The power of the length that a forward transform is divided by. The inverse is divided by the rest.
NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def _fitted(g: GraphBuilder, x: Complex, dim: int, length: int) -> Complex:
    """Cut to this length, or padded with zeros."""
    amounts = [0, 0] * (x.real.rank - 1 - axis_of(x.real, dim)) + [0, length - x.real.dim(dim)]
    return on_parts(x, lambda part: pad(g, part, amounts))


def _transform(g: GraphBuilder, x: Complex, dim: int, length: int, is_inverse: bool, power: float) -> Complex:
    """Divided by that power of the length."""
    x = on_parts(_fitted(g, x, dim, length), lambda part: swapped(g, part, dim, -1))
    signals = reshaped(g, as_real(g, x), [product(sizes_of(g, x.real)[:-1]), length, 2])
    spectra = g.DFT(signals, None, 1, inverse=is_inverse)
    spectra.shape = signals.shape
    y = as_complex(g, reshaped(g, scaled(g, spectra, length ** (is_inverse - power)), [*sizes_of(g, x.real), 2]))
    return on_parts(y, lambda part: swapped(g, part, dim, -1))


def _mirrored(g: GraphBuilder, half: Complex, dim: int, length: int) -> Complex:
    """The whole spectrum of a real signal."""
    half = _fitted(g, half, dim, length // 2 + 1)
    if length <= 2:
        return half
    rest = conjugate(g, on_parts(half, lambda part: flip(g, slice_(g, part, dim, 1, (length + 1) // 2), [dim])))
    return Complex(joined(g, [half.real, rest.real], dim), joined(g, [half.imag, rest.imag], dim))


def _fft(
    g: GraphBuilder, x: Any, lengths: dict[int, int], is_inverse: bool, power: float, kind: str, dtype: str | None
) -> Any:
    """The last of the axes holds half a spectrum: in the result for the kind "r2c", and in the operand for "c2r"."""
    y, (last, length) = to_complex(g, x, dtype), list(lengths.items())[-1]
    for dim in list(lengths)[:-1]:
        y = _transform(g, y, dim, lengths[dim], is_inverse, power)
    if kind == "c2r":
        return _transform(g, _mirrored(g, y, last, length), last, length, is_inverse, power).real
    y = _transform(g, y, last, length, is_inverse, power)
    return _fitted(g, y, last, length // 2 + 1) if kind == "r2c" else y


def _part(x: Any) -> Value:
    return x.real if isinstance(x, Complex) else x


def fftn(
    kind: str,
    is_inverse: bool,
    g: GraphBuilder,
    x: Any,
    s: Ints | None = None,
    dim: Ints | None = None,
    norm: str | None = None,
    *,
    result: TensorType,
) -> Any:
    dims = dim or range(-len(s or _part(x).dims), 0)
    lengths = {
        axis: _part(x).dim(axis) if size == -1 else size
        for axis, size in zip(dims, known(s, "s") or [-1] * len(dims), strict=True)
    }
    if kind == "c2r" and (not s or s[-1] == -1):
        lengths[dims[-1]] = 2 * (lengths[dims[-1]] - 1)
    power = chosen(NORMS, "norm", norm)
    return _fft(g, x, lengths, is_inverse, 1 - power if is_inverse else power, kind, result.dtype)


def _register(name: str, kind: str, is_inverse: bool) -> None:
    many = partial(fftn, kind, is_inverse)
    maps(f"fft_{name}n", takes_complex=True)(many)
    maps(f"fft_{name}2", takes_complex=True)(
        lambda g, x, s=None, dim=(-2, -1), norm=None, *, result: many(g, x, s, dim, norm, result=result)
    )
    maps(f"fft_{name}", takes_complex=True)(
        lambda g, x, n=None, dim=-1, norm=None, *, result: many(g, x, n and [n], [dim], norm, result=result)
    )


for name, kind in (("fft", "c2c"), ("ifft", "c2c"), ("rfft", "r2c"), ("irfft", "c2r")):
    _register(name, kind, name.startswith("i"))


def _lengths(x: Any, dims: Ints) -> dict[int, int]:
    return {dim: _part(x).dim(dim) for dim in dims}


@maps("_fft_c2c", takes_complex=True)
def complex_to_complex(g: GraphBuilder, x: Complex, dim: Ints, normalization: int, forward: bool) -> Complex:
    return _fft(g, x, _lengths(x, dim), not forward, normalization / 2, "c2c", x.real.dtype)


@maps("_fft_r2c", takes_complex=True)
def real_to_complex(g: GraphBuilder, x: Value, dim: Ints, normalization: int, onesided: bool) -> Complex:
    return _fft(g, x, _lengths(x, dim), False, normalization / 2, "r2c" if onesided else "c2c", x.dtype)


@maps("_fft_c2r", takes_complex=True)
def complex_to_real(g: GraphBuilder, x: Complex, dim: Ints, normalization: int, last_dim_size: int) -> Value:
    return _fft(
        g, x, _lengths(x, dim) | {dim[-1]: known(last_dim_size, "n")}, True, normalization / 2, "c2r", x.real.dtype
    )


def _shift(sign: int, g: GraphBuilder, x: Value, dim: Ints | None = None) -> Value:
    axes = axes_of(x, dim)
    return roll(g, x, [sign * quotient(size_of(g, x, axis), 2) for axis in axes], axes) if axes else x


maps("fft_fftshift", moves=True)(partial(_shift, 1))
maps("fft_ifftshift", moves=True)(partial(_shift, -1))


@maps("stft", takes_complex=True)
def stft(
    g: GraphBuilder,
    x: Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if align_to_window:
        raise unsupported("align_to_window")
    width = win_length or n_fft
    window = pad(g, window or filled(g, [width], 1, x.dtype), [(n_fft - width) // 2, (n_fft - width + 1) // 2])
    frames = swapped(g, unfold(g, x, -1, n_fft, hop_length or n_fft // 4) * window)
    y = _fft(g, frames, {-2: n_fft}, False, 0.5 * normalized, "c2c" if onesided is False else "r2c", x.dtype)
    return y if return_complex else as_real(g, y)
