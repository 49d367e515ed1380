"""Caffe's layers, as Huawei's TE samples have them."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import PositiveInt
from tvm import te

from opforge.errors import invalid
from opforge.plugin import DTYPES
from ops.library import computes, reproducible, tensors
from ops.library.computes import PrimExpr, compute, dtype_of, elementwise, primitive, replaced, shape_of, widen
from ops.library.references import in_float64, of_magnitudes, widened
from ops.registry import registry

BASE_E = -1


@registry.define(
    "caffe.concat", aliases=("custom_Concat",), dtypes=DTYPES, reference=lambda *x, axis: np.concatenate(x, axis)
)
def concat(*x: te.Tensor, axis: int = 1) -> te.Tensor:
    """The inputs joined along an axis"""
    return tensors.concat(x, axis)


def _of_affine(x: te.Tensor, scale: float, shift: float, function: Callable[[PrimExpr], PrimExpr]) -> te.Tensor:
    def element(value: PrimExpr) -> PrimExpr:
        return function(primitive("add", primitive("multiply", widen(value), scale), shift)).astype(dtype_of(x))

    return elementwise(element, x)


def _affine(x: np.ndarray, scale: float, shift: float) -> np.ndarray:
    """`shift + scale * x`, rounded at each step as Caffe does, and then in float64."""
    return np.array(widened(x) * scale + shift, "float64", ndmin=1)


def _pow(x: np.ndarray | float, y: np.ndarray | float, like: np.ndarray) -> np.ndarray:
    """Caffe holds its parameters in the dtype of the data."""
    x, y = (np.array(each, widened(like).dtype).astype("float64") for each in np.broadcast_arrays(x, y))
    return np.power(x, y)


def _check_base(base: float) -> None:
    if base != BASE_E and base <= 0:
        raise invalid("bad_attr", "attrs.base", f"{base} is no base; use a positive number, or -1 for e")


def _exp(x: np.ndarray, *, base: float, scale: float, shift: float) -> np.ndarray:
    return np.exp(_affine(x, scale, shift)) if base == BASE_E else _pow(base, _affine(x, scale, shift), x)


@registry.define("caffe.exp", aliases=("custom_Exp",), reference=_exp, ulps=4, elementwise=True)
def exp(x: te.Tensor, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> te.Tensor:
    """`base` to the power `shift + scale * x`; a base of -1 means e"""
    _check_base(base)
    return _of_affine(x, scale, shift, lambda t: primitive("exp", t) if base == BASE_E else primitive("power", base, t))


def _log(x: np.ndarray, *, base: float, scale: float, shift: float) -> np.ndarray:
    return np.log(_affine(x, scale, shift)) / (1 if base == BASE_E else np.log(base))


@registry.define("caffe.log", aliases=("custom_Log",), reference=_log, ulps=6, elementwise=True)
def log(x: te.Tensor, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> te.Tensor:
    """The logarithm of `shift + scale * x`; a base of -1 means e"""
    _check_base(base)
    if base == 1:
        raise invalid("bad_attr", "attrs.base", "there is no logarithm to base 1; use another base, or -1 for e")
    factor = 1.0 if base == BASE_E else 1 / float(reproducible.log(base))
    return _of_affine(x, scale, shift, lambda t: primitive("multiply", primitive("log", t), factor))


def _power(x: np.ndarray, *, power: float, scale: float, shift: float) -> np.ndarray:
    return _pow(_affine(x, scale, shift), power, x)


@registry.define("caffe.power", aliases=("custom_Power",), reference=_power, ulps=4, elementwise=True)
def power(x: te.Tensor, *, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> te.Tensor:
    """`shift + scale * x` to a power"""
    return _of_affine(x, scale, shift, lambda t: primitive("power", t, power))


@in_float64
def _reduction(x: np.ndarray, *, operation: str, axis: int, coeff: float) -> np.ndarray:
    axes = tuple(range(axis % x.ndim, x.ndim))
    total = np.sum(np.abs(x) if operation == "ASUM" else x * x if operation == "SUMSQ" else x, axes)
    return coeff * (total / np.prod(x.shape[axis:]) if operation == "MEAN" else total)


@registry.define(
    "caffe.reduction", aliases=("custom_Reduction",), reference=_reduction, ulps=16, magnitude=of_magnitudes(_reduction)
)
def reduction(
    x: te.Tensor, *, operation: Literal["SUM", "ASUM", "SUMSQ", "MEAN"] = "SUM", axis: int = 0, coeff: float = 1.0
) -> te.Tensor:
    """`coeff` times a sum or mean over `axis` and every later axis"""
    shape = shape_of(x)
    axis = computes.normalize_axis(axis, len(shape))
    term = {"ASUM": lambda value: primitive("abs", value), "SUMSQ": lambda value: value * value}
    total = tensors.reduce(x, "add", range(axis, len(shape)), term.get(operation, lambda value: value))

    def finish(value: PrimExpr) -> PrimExpr:
        if operation == "MEAN":
            value = primitive("divide", value, math.prod(shape[axis:]))
        return primitive("multiply", value, coeff).astype(dtype_of(x))

    return tensors.reshape(elementwise(finish, total), shape[:axis])


def _tile(x: np.ndarray, *, axis: int, tiles: int) -> np.ndarray:
    return np.tile(x, replaced([1] * x.ndim, axis % x.ndim, tiles))


@registry.define("caffe.tile", aliases=("custom_Tile",), dtypes=DTYPES, reference=_tile)
def tile(x: te.Tensor, *, axis: int = 1, tiles: PositiveInt) -> te.Tensor:
    """The tensor repeated along one axis"""
    return tensors.tile(x, replaced([1] * x.ndim, computes.normalize_axis(axis, x.ndim), tiles))


def _upsample(x: np.ndarray, *, scale: int, data_format: str) -> np.ndarray:
    height = 2 if data_format == "channels_first" else 1
    return x.repeat(scale, height).repeat(scale, height + 1)


@registry.define("caffe.upsample", aliases=("custom_Upsample",), dtypes=DTYPES, reference=_upsample)
def upsample(
    x: te.Tensor, *, scale: PositiveInt = 1, data_format: Literal["channels_first", "channels_last"] = "channels_first"
) -> te.Tensor:
    """Each row and column of an image repeated `scale` times"""
    if x.ndim != 4:
        problem = f"{list(shape_of(x))} is no batch of images; give four sizes, as NCHW or NHWC"
        raise invalid("bad_shape", "inputs[0].shape", problem)
    factors = (1, 1, scale, scale) if data_format == "channels_first" else (1, scale, scale, 1)
    shape = [extent * factor for extent, factor in zip(shape_of(x), factors, strict=True)]
    return compute(shape, lambda index: x(*(i // factor for i, factor in zip(index, factors, strict=True))))
