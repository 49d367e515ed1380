"""TensorFlow's ops on whole tensors."""

import numpy as np
from pydantic import NonNegativeInt
from tvm import te

from opforge.errors import invalid
from opforge.plugin import DTYPES, NUMBERS
from ops.library import tensors
from ops.library.computes import compute, dtype_of
from ops.library.references import in_float64, of_magnitudes, widened
from ops.registry import registry


@in_float64
def _batch_matmul(x: np.ndarray, y: np.ndarray, *, adj_x: bool, adj_y: bool) -> np.ndarray:
    return np.matmul(x.mT if adj_x else x, y.mT if adj_y else y)


@registry.define(
    "batch_matmul",
    aliases=("custom_batch_matmul",),
    dtypes=NUMBERS,
    reference=_batch_matmul,
    ulps=64,
    magnitude=of_magnitudes(_batch_matmul),
)
def batch_matmul(x: te.Tensor, y: te.Tensor, *, adj_x: bool = False, adj_y: bool = False) -> te.Tensor:
    """Matrix products over the last two axes; the other axes broadcast"""
    return tensors.matmul(x, y, adj_x, adj_y)


def _cumprod(x: np.ndarray, *, axis: int, exclusive: bool, reverse: bool) -> np.ndarray:
    factors = np.flip(widened(x), axis) if reverse else widened(x)
    running = np.cumulative_prod(factors, axis=axis, dtype=factors.dtype, include_initial=True)
    running = np.delete(running, -1 if exclusive else 0, axis)
    return np.flip(running, axis) if reverse else running


@registry.define("cumprod", aliases=("custom_cumprod",), dtypes=NUMBERS, reference=_cumprod)
def cumprod(x: te.Tensor, *, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> te.Tensor:
    """The running product along an axis"""
    return tensors.scan(x, "multiply", axis, exclusive, reverse)


@in_float64
def _l2_loss(x: np.ndarray) -> np.ndarray:
    return np.sum(x * x) / 2


@registry.define("l2_loss", aliases=("custom_l2_loss",), reference=_l2_loss, ulps=16, magnitude=_l2_loss)
def l2_loss(x: te.Tensor) -> te.Tensor:
    """sum(x * x) / 2"""
    total = tensors.reduce(x, "add", range(x.ndim), lambda value: value * value)
    return compute((), lambda _: (total(*[0] * x.ndim) / 2).astype(dtype_of(x)))


@registry.define("tile", aliases=("custom_tile",), dtypes=DTYPES, reference=lambda x, multiples: np.tile(x, multiples))
def tile(x: te.Tensor, *, multiples: list[NonNegativeInt]) -> te.Tensor:
    """The tensor repeated `multiples[axis]` times along each axis"""
    if len(multiples) != x.ndim:
        problem = f"has {len(multiples)} entries for an input of rank {x.ndim}; give one for each axis"
        raise invalid("bad_attr", "attrs.multiples", problem)
    return tensors.tile(x, multiples)
