"""Helpers for NumPy references."""

from collections.abc import Callable
from typing import Any

import numpy as np


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a reference on floats in float64, so that its own rounding does not count. Integers stay as they are."""

    def reference(*arrays: np.ndarray, **attrs: Any) -> Any:
        return function(*(a.astype("float64") if a.dtype.kind == "f" else a for a in arrays), **attrs)

    return reference


def of_magnitudes(reference: Callable[..., Any]) -> Callable[..., Any]:
    """What a sum would be if none of its terms cancelled."""
    return lambda *arrays, **attrs: np.abs(reference(*map(np.abs, arrays), **attrs))


def widened(array: np.ndarray) -> np.ndarray:
    """float16 ops are carried in float32 and rounded once."""
    return array.astype("float32") if array.dtype == "float16" else array
