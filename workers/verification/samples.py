"""Inputs to verify on."""

from collections.abc import Sequence

import numpy as np

# A prime, so that a large sample repeats at a distance that no wrong stride is likely to have.
POOL_SIZE = 65_537
# Far above float32's rounding, and far below a network's tolerance.
NUDGE = 2.0**-17


def _special_values(dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return np.array(
            [n for n in (0, 1, -1, 2, -2, 7, -7, limits.min, limits.min + 1, limits.max) if n >= limits.min], dtype
        )
    info = np.finfo(dtype)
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
    elif "int" in dtype:
        pool = random.integers(*integers, count, endpoint=True)
    elif kind == "signed":
        pool = random.standard_normal(count)
    elif kind == "positive":
        pool = random.lognormal(0, 0.5, count)
    else:
        pool = random.uniform(0, 255 if kind == "pixel" else 1, count)
    return np.resize(pool.astype(dtype), shape)


def nudged(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Almost the same input: what another order of rounding might have made of it."""
    if array.dtype.kind == "f":
        step = max(NUDGE, float(np.finfo(array.dtype).eps))
        return np.asarray(array * (1 + step * random.standard_normal(array.shape))).astype(array.dtype)
    if array.dtype.name in ("int8", "uint8"):
        return np.asarray(array ^ (random.random(array.shape) < 1e-3))
    return array
