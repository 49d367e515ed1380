"""Compare outputs with an oracle's."""

from dataclasses import dataclass

import numpy as np
from ml_dtypes import finfo

from opforge.dtypes import DType

CHUNK = 1 << 18


@dataclass(frozen=True)
class Expected:
    """An output may be `rtol * |value| + atol` from `values`. With no tolerance, even a zero's sign must agree."""

    values: np.ndarray
    rtol: float = 0
    atol: float | np.ndarray = 0


@dataclass(frozen=True)
class Comparison:
    wrong: int
    first_wrong: int
    tolerance_used: float


def has_floats(array: np.ndarray) -> bool:
    """To NumPy, bfloat16 is of no kind."""
    return DType(array.dtype.name).is_float


def compare(got: np.ndarray, expected: Expected) -> Comparison:
    """With no value `wrong` if the output is as expected. It goes in chunks, so a large one needs little memory."""
    if (got.shape, got.dtype) != (expected.values.shape, expected.values.dtype):
        return Comparison(max(got.size, expected.values.size, 1), 0, 0)
    ours, theirs = got.ravel(), expected.values.ravel()
    atol = np.broadcast_to(expected.atol, got.shape).reshape(-1)
    wrong, first_wrong, used = 0, 0, 0.0
    for start in range(0, got.size, CHUNK):
        part = slice(start, start + CHUNK)
        shares = _shares_of_tolerance(ours[part], theirs[part], expected.rtol, atol[part])
        outside = shares > 1
        if not wrong:
            first_wrong = start + int(outside.argmax())
        wrong += int(outside.sum())
        used = max(used, float(shares.max(where=~outside, initial=0)))
    return Comparison(wrong, first_wrong, used)


@np.errstate(all="ignore")
def _shares_of_tolerance(ours: np.ndarray, theirs: np.ndarray, rtol: float, atol: np.ndarray) -> np.ndarray:
    same = ours == theirs
    if has_floats(ours):
        if not rtol and not atol.any():
            same &= np.signbit(ours) == np.signbit(theirs)
        same |= np.isnan(ours) & np.isnan(theirs)
    if same.all():
        return np.zeros(same.shape)
    a, b = ours.astype("float64"), theirs.astype("float64")
    if has_floats(ours):
        # Infinity is one rounding step past the largest number.
        a, b = (each.clip(-float(finfo(ours.dtype).max), float(finfo(ours.dtype).max)) for each in (a, b))
    shares = np.abs(a - b) / (rtol * np.abs(b) + atol)
    return np.where(same | (atol == np.inf), 0, np.nan_to_num(shares, nan=np.inf))
