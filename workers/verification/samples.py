"""Inputs to verify on."""

from collections.abc import Sequence

import numpy as np
from ml_dtypes import finfo

from opforge.dtypes import DType

# A prime, so that a large sample repeats at a distance that no wrong stride is likely to have.
POOL_SIZE = 65_537
# An axis that is no longer is taken for colours or a batch.
MAX_CHANNELS = 4
# As pixels less their mean spread. It wakes units that their biases keep dead on smaller inputs.
WIDE = 64


def _special_values(dtype: np.dtype) -> np.ndarray:
    if not DType(dtype.name).is_float:
        limits = np.iinfo(dtype)
        return np.array(
            [n for n in (0, 1, -1, 2, -2, 7, -7, limits.min, limits.min + 1, limits.max) if n >= limits.min], dtype
        )
    info = finfo(dtype)
    denormals = [info.smallest_subnormal, info.tiny / 3]
    sizes = np.array([0, *denormals, info.tiny, 1e-4, 0.5, 1, 1.5, 2, 2.5, 3, 88, 100, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def sample(
    shape: Sequence[int], dtype: str, kind: str, random: np.random.Generator, integers: tuple[int, int]
) -> np.ndarray:
    count = min(int(np.prod(shape)), POOL_SIZE)
    pool: np.ndarray
    if dtype == "bool":
        pool = random.random(count) < 0.5
    elif kind == "special":
        pool = random.choice(_special_values(np.dtype(dtype)), count)
    elif DType(dtype).is_integer:
        pool = random.integers(*integers, count, endpoint=True)
    elif kind in ("signed", "wide"):
        pool = random.standard_normal(count) * (WIDE if kind == "wide" else 1)
    elif kind == "whole":
        pool = random.integers(-2, 2, count, endpoint=True)
    elif kind == "positive":
        pool = random.lognormal(0, 0.5, count)
    else:
        pool = random.uniform(0, 255 if kind == "pixel" else 1, count)
    return np.resize(pool.astype(dtype), shape)


def pattern(shape: Sequence[int], dtype: str, kind: str, random: np.random.Generator) -> np.ndarray:
    """Blobs and edges of every size, as pictures and sounds have. Plain noise leaves many of a network's units dead."""
    field, slope = np.zeros(shape, "float32"), random.uniform(0, 1)
    for octave in range(max(shape).bit_length()):
        field += 2 ** (octave * slope) * _octave(shape, 2**octave, random)
    field = (field - field.mean()) / (field.std() or 1)
    if kind == "signed" and DType(dtype).is_float:
        return field.astype(dtype)
    unit = (random.uniform(0.3, 0.7) + random.uniform(0.15, 0.4) * field).clip(0, 1)
    if DType(dtype).is_integer:
        return np.asarray(np.rint(255 * unit) + np.iinfo(dtype).min).astype(dtype)
    return np.asarray(unit * (255 if kind == "pixel" else 1)).astype(dtype)


def _octave(shape: Sequence[int], cell: int, random: np.random.Generator) -> np.ndarray:
    """Noise that changes once in `cell` elements along the long axes, smoothly or in steps."""
    long_axes = [axis for axis, size in enumerate(shape) if size > MAX_CHANNELS]
    coarse = [size // cell + 3 if axis in long_axes else size for axis, size in enumerate(shape)]
    # Colours mostly change together.
    grey = random.standard_normal([size if axis in long_axes else 1 for axis, size in enumerate(coarse)], "float32")
    noise, is_smooth = grey + random.standard_normal(coarse, "float32") / 3, random.random() < 0.6
    for axis in long_axes:
        cells, within = np.divmod(np.arange(shape[axis]) + random.integers(cell), cell)
        share = (within / cell * is_smooth).astype("float32").reshape(-1, *[1] * (len(shape) - 1 - axis))
        noise = noise.take(cells, axis) * (1 - share) + noise.take(cells + 1, axis) * share
    return noise
