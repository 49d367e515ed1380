"""Resizes that ONNX lacks or defines otherwise. Each axis is one product with a matrix [new size, old size]."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ops.library import reproducible
from ops.library.onnx import unsupported
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import ints, malformed
from workers.converters.tensorflow.windows import channels_first, in_format
from workers.graph.builder import GraphBuilder, Value

# TensorFlow looks its bicubic weights up in a table of so many steps.
BICUBIC_STEPS = 1024
MAX_SIDE = 8192


def _keys_cubic(x: np.ndarray, a: float = -0.5) -> np.ndarray:
    return np.where(x < 1, ((a + 2) * x - a - 3) * x * x + 1, (x < 2) * a * (((x - 5) * x + 8) * x - 4))


def _mitchell_cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (21 * x - 36) * x * x + 16, (x < 2) * (((36 - 7 * x) * x - 60) * x + 32)) / 18


def _sinc(x: np.ndarray) -> np.ndarray:
    angles = np.pi * np.where(x == 0, 1e-20, x)
    return reproducible.sin(angles) / angles


def _lanczos(radius: int, x: np.ndarray) -> np.ndarray:
    return (x <= radius) * _sinc(x) * _sinc(x / radius)


# A pixel's weight by its distance.
KERNELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "box": lambda x: (x < 0.5) + (x == 0.5) / 2,
    "gaussian": lambda x: (x < 1.5) * reproducible.exp(-2 * x * x),
    "keyscubic": _keys_cubic,
    "mitchellcubic": _mitchell_cubic,
    "triangle": lambda x: np.maximum(1 - x, 0),
    **{f"lanczos{radius}": partial(_lanczos, radius) for radius in (1, 3, 5)},
}


def _resampled(g: GraphBuilder, x: Value, size: Value, weights: Callable[[int, int, int], np.ndarray]) -> Value:
    """`weights` is given 0 for the rows or 1 for the columns, the old size and the new."""
    sizes = list(zip((x.dim(1), x.dim(2)), ints(size, "size"), strict=True))
    if np.min(sizes) < 1:
        raise malformed("it resizes from or to an empty image")
    if np.max(sizes) > MAX_SIDE:
        raise unsupported(f"this kind of resize with over {MAX_SIDE} pixels a side")
    rows, columns = (weights(axis, *pair) for axis, pair in enumerate(sizes))
    return in_format(g, g.MatMul(g.MatMul(rows, channels_first(g, g.cast(x, "float32"))), columns.T))


def _scale(old: int, new: int, align_corners: bool) -> np.float32:
    return np.float32((old - 1) / (new - 1) if align_corners and new > 1 else old / new)


def _normalized(weights: np.ndarray) -> np.ndarray:
    totals = weights.sum(1, keepdims=True)
    return np.divide(weights, totals, out=np.zeros_like(weights), where=totals != 0)


def _clamped(weights: np.ndarray, margin: int, old: int) -> np.ndarray:
    """The columns start `margin` pixels before the image. Those outside it go to the nearest edge."""
    inside = weights[:, margin : margin + old].copy()
    inside[:, 0] += weights[:, :margin].sum(1)
    inside[:, -1] += weights[:, margin + old :].sum(1)
    return inside


@maps("ResizeBicubic")
def resize_bicubic(
    g: GraphBuilder, x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    def weights(_: int, old: int, new: int) -> np.ndarray:
        centre = 0.5 * half_pixel_centers
        places = (np.arange(new, dtype="float32") + centre) * _scale(old, new, align_corners) - centre
        places = np.rint(places.astype("float64") * BICUBIC_STEPS)[:, None] / BICUBIC_STEPS
        if half_pixel_centers:
            return _normalized(_keys_cubic(np.abs(places - np.arange(old))))
        return _clamped(_keys_cubic(np.abs(places - np.arange(-2, old + 2)), -0.75), 2, old)

    return _resampled(g, x, size, weights)


@maps("ResizeArea")
def resize_area(g: GraphBuilder, x: Value, size: Value, *, align_corners: bool = False) -> Value:
    def weights(_: int, old: int, new: int) -> np.ndarray:
        scale = _scale(old, new, align_corners)
        edges, pixels = np.arange(new + 1, dtype="float32")[:, None] * scale, np.arange(2 * old)
        overlaps = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
        return _clamped(np.maximum(overlaps, 0) / scale, 0, old)

    return _resampled(g, x, size, weights)


@maps("ScaleAndTranslate")
def scale_and_translate(
    g: GraphBuilder,
    x: Value,
    size: Value,
    scale: Value,
    translation: Value,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Value:
    if kernel_type not in KERNELS:
        raise unsupported(f'the kernel_type "{kernel_type}"')

    def weights(axis: int, old: int, new: int) -> np.ndarray:
        step, shift = 1 / scale.known("scale")[axis], translation.known("translation")[axis]
        places = (np.arange(new, dtype="float32")[:, None] + 0.5) * step - step * shift
        distances = np.abs(np.arange(old, dtype="float32") + 0.5 - places) * (1 / max(step, 1) if antialias else 1)
        return _normalized(KERNELS[kernel_type](distances) * ((places >= 0) & (places <= old)))

    return _resampled(g, x, size, weights)
