"""Arithmetic for the constants of a build, with the same bits on every CPU.

NumPy, its BLAS and the C library each pick their code by the CPU, and the last bits of a result depend on the pick.
Addition, multiplication, division, square roots and `np.sum` do not, so they need nothing from here.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mpmath
import numpy as np
from numpy.typing import ArrayLike

# No estimate is further than this from the true value, in steps of its own dtype.
ESTIMATE_ULPS = 16
EXACT_BITS = 256
NAMED_ALIKE = "acos acosh asin asinh atan atan2 atanh cos cosh exp expm1 log log10 log1p power sin sinh tan tanh"

Function = Callable[..., np.ndarray]


@np.errstate(all="ignore")
def _correctly_rounded(estimate: Function, exact: Callable[..., Any], *operands: ArrayLike) -> np.ndarray:
    """Ziv's method: a wider estimate settles nearly every element, and mpmath those that lie close to a tie."""
    arrays = np.broadcast_arrays(*operands)
    dtype = arrays[0].dtype if arrays[0].dtype.kind == "f" else np.dtype("float64")
    is_double = dtype == "float64"
    wide = [each.astype("longdouble" if is_double else "float64").ravel() for each in arrays]
    estimates = estimate(*wide)
    margin = ESTIMATE_ULPS * np.finfo(estimates.dtype).eps
    results = estimates.astype(dtype)
    is_doubtful = (estimates * (1 - margin)).astype(dtype) != (estimates * (1 + margin)).astype(dtype)
    with mpmath.workprec(EXACT_BITS):
        for at in np.flatnonzero(is_doubtful & ~np.isnan(estimates)):
            results[at] = float(mpmath.re(exact(*(mpmath.mpf(float(each[at])) for each in wide))))
    return with_one_nan(results.reshape(arrays[0].shape))


def with_one_nan(array: np.ndarray) -> np.ndarray:
    """The sign of a NaN that arithmetic makes depends on the CPU."""
    is_nan = np.isnan(array) if array.dtype.kind == "f" else np.False_
    return np.where(is_nan, array.dtype.type("nan"), array) if is_nan.any() else array


def _function(estimate: Function, exact: Callable[..., Any]) -> Function:
    return partial(_correctly_rounded, estimate, exact)


# By the names of our primitives. Each gives the dtype of its first operand, or float64 for integers.
FUNCTIONS: dict[str, Function] = {
    **{name: _function(getattr(np, name), getattr(mpmath, name)) for name in NAMED_ALIKE.split()},
    "erf": _function(np.vectorize(math.erf, otypes=["float64"]), mpmath.erf),
    "log2": _function(np.log2, lambda x: mpmath.log(x, 2)),
    "sigmoid": _function(lambda x: 1 / (1 + np.exp(-x)), mpmath.sigmoid),
    "softplus": _function(partial(np.logaddexp, 0), lambda x: mpmath.log1p(mpmath.exp(x))),
}
cos, exp, expm1, log, log1p, sin = (FUNCTIONS[name] for name in ("cos", "exp", "expm1", "log", "log1p", "sin"))


def unit_circle(points: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines of a whole turn, in this many equal steps."""
    angles = 2 * np.pi * np.arange(points) / points
    return cos(angles), sin(angles)


def einsum(equation: str, *operands: np.ndarray) -> np.ndarray:
    """NumPy's own loops, which unlike the BLAS have one order of summation. Floats are summed in float64."""
    dtype = np.result_type(*operands)
    wide = [np.asarray(each, "float64" if dtype.kind == "f" else dtype, order="C") for each in operands]
    return np.asarray(np.einsum(equation, *wide, optimize=False)).astype(dtype, copy=False)


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)
