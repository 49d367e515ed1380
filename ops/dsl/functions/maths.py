"""Elementwise functions, on whole tensors, elements and numbers alike."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opforge.dtypes import DType
from ops.dsl.arithmetic import apply
from ops.dsl.builder import Builder
from ops.dsl.conditions import where
from ops.dsl.functions.table import builtin
from ops.dsl.operands import as_array, is_weak, operand
from ops.dsl.refusals import Refusal
from ops.dsl.traced import COMPARISONS, OF_BOOLS, OF_FLOATS, OF_INTEGERS, OF_NUMBERS, ROUNDINGS
from ops.dsl.values import Namespace, dtype_named, integer
from ops.library import reproducible

ALIASES = {"abs": ("absolute", "fabs"), "divide": ("true_divide",), "mod": ("remainder",), "fmod": ("truncatemod",)}
ALIASES |= {"power": ("pow",), "invert": ("bitwise_not",), "sigmoid": ("expit",)}
ALIASES |= {name: (f"arc{name[1:]}",) for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")}


def _primitive(name: str) -> Callable[..., Any]:
    if name in ("erf", "sigmoid") or getattr(np, name).nin == 1:
        return lambda b, x: apply(b, name, x)
    return lambda b, x, y: apply(b, name, x, y)


builtin("where")(lambda b, condition, x, y: where(b, condition, x, y))
for _name in OF_FLOATS | OF_NUMBERS | OF_INTEGERS | OF_BOOLS | ROUNDINGS | COMPARISONS | {"isnan"}:
    builtin(_name, *ALIASES.get(_name, ()), method=True)(_primitive(_name))


@builtin("clip", "clamp", method=True)
def clip(b: Builder, x: Any, min: Any = None, max: Any = None) -> Any:
    raised = x if min is None else apply(b, "maximum", x, min)
    return raised if max is None else apply(b, "minimum", raised, max)


@builtin("round", method=True)
def round_(b: Builder, x: Any, decimals: Any = None) -> Any:
    if decimals is None:
        return apply(b, "rint", x)
    if abs(digits := integer(decimals, "decimals")) > 300:
        raise Refusal("a float has no such digit; use up to 300 decimals")
    if isinstance(x, int | float):
        return round(x, digits)
    x = as_array(b, x, "float64" if is_weak(operand(b, x)) else None)
    if not x.dtype.is_float and digits >= 0:
        return x
    there, back = ("multiply", "divide") if digits >= 0 else ("divide", "multiply")
    scale = 10.0 ** abs(digits)
    return as_array(b, apply(b, back, apply(b, "rint", apply(b, there, x, scale)), scale), x.dtype)


@builtin("square", method=True)
def square(b: Builder, x: Any) -> Any:
    return apply(b, "multiply", x, x)


@builtin("reciprocal", method=True)
def reciprocal(b: Builder, x: Any) -> Any:
    return apply(b, "divide", 1, x)


def _logarithm(base: int, b: Builder, x: Any) -> Any:
    """In float64, and exact at the base's powers, so that `floor(log2(x))` is right."""
    if isinstance(x, int | float) and x > 0:
        return float(reproducible.FUNCTIONS[f"log{base}"](float(x)))
    like = apply(b, "log", x)
    wide = x if is_weak(like) else as_array(b, x, "float64")
    found = apply(b, "divide", apply(b, "log", wide), math.log(base))
    if is_weak(like) or like.dtype == "float64":
        whole = apply(b, "rint", found)
        return where(b, apply(b, "equal", apply(b, "power", float(base), whole), wide), whole, found)
    return as_array(b, found, like.dtype)


builtin("log2")(partial(_logarithm, 2))
builtin("log10")(partial(_logarithm, 10))


@builtin("hypot")
def hypot(b: Builder, x: Any, y: Any) -> Any:
    like = apply(b, "atan2", x, y)
    x, y = (each if is_weak(like) else as_array(b, each, "float64") for each in (x, y))
    found = apply(b, "sqrt", apply(b, "add", square(b, x), square(b, y)))
    return found if is_weak(like) else as_array(b, found, like.dtype)


@builtin("logaddexp")
def logaddexp(b: Builder, x: Any, y: Any) -> Any:
    # Equal infinities are 0 apart.
    are_equal, least, top = (apply(b, name, x, y) for name in ("equal", "minimum", "maximum"))
    gap = where(b, are_equal, 0, apply(b, "subtract", least, top))
    return apply(b, "add", top, apply(b, "log1p", apply(b, "exp", gap)))


@builtin("softplus")
def softplus(b: Builder, x: Any) -> Any:
    return apply(b, "add", relu(b, x), apply(b, "log1p", apply(b, "exp", apply(b, "negative", apply(b, "abs", x)))))


@builtin("relu", method=True)
def relu(b: Builder, x: Any) -> Any:
    return apply(b, "maximum", x, 0)


@builtin("finfo", "iinfo")
def limits(b: Builder, dtype: Any) -> Namespace:
    name = dtype_named(dtype)
    if name == "bool":
        raise Refusal("bool has no limits; give a dtype of numbers", code="bad_dtype")
    info = np.finfo(name) if DType(name).is_float else np.iinfo(name)
    members = ("min", "max", "eps", "tiny") if DType(name).is_float else ("min", "max")

    def member(wanted: str) -> Any:
        if wanted not in members:
            raise Refusal(f'the limits of {name} have no "{wanted[:100]}"; use one of {", ".join(members)}')
        return np.array(getattr(info, wanted), name).item()

    return Namespace("finfo", member)


builtin("astype", "cast", method=True)(lambda b, x, dtype, copy=True: as_array(b, x, dtype_named(dtype)))
builtin("squared_difference")(lambda b, x, y: square(b, apply(b, "subtract", x, y)))
builtin("rsqrt", method=True)(lambda b, x: reciprocal(b, apply(b, "sqrt", x)))
builtin("exp2")(lambda b, x: apply(b, "power", 2.0, x))
builtin("isinf")(lambda b, x: apply(b, "equal", apply(b, "abs", x), math.inf))
builtin("isfinite")(lambda b, x: apply(b, "less", apply(b, "abs", x), math.inf))
builtin("logical_xor")(lambda b, x, y: apply(b, "not_equal", apply(b, "logical_not", x), apply(b, "logical_not", y)))
