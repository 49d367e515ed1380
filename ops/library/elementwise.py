"""Elementwise ops with NumPy's meaning: one row an op."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te

from opforge.plugin import DTYPES, FLOATS, NUMBERS, Definition
from ops.library.computes import elementwise, primitive
from ops.library.references import in_float64, widened
from ops.registry import registry

BOOL = ("bool",)
PREDICATES = {"equal", "greater_equal"}
# The ONNX ops that mean the same.
ONNX_NAMES = {
    name: name.title() for name in ("abs", "ceil", "equal", "exp", "expm1", "floor", "log", "round", "sign", "sqrt")
}
ONNX_NAMES |= {"greater_equal": "GreaterOrEqual", "logical_and": "And", "logical_not": "Not", "negative": "Neg"}
ONNX_NAMES |= {"log1p": "Log1p", "subtract": "Sub"}


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        # On a broadcast exponent NumPy takes shortcuts, such as sqrt for 0.5, that differ from pow at -0 and -inf.
        return np.power(*(np.array(array, "float64", order="C", ndmin=1) for array in np.broadcast_arrays(x, y)))
    # NumPy refuses negative integer exponents. The exact fraction truncates to 0 unless the base is 1 or -1.
    return np.where(y < 0, np.where(np.abs(x) == 1, np.power(x, y & 1), 0), np.power(x, np.maximum(y, 0)))


def _squared_difference(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.square(widened(x) - widened(y))


def _extremum(pick: np.ufunc) -> Callable[..., np.ndarray]:
    # Between +0 and -0, NumPy's pick depends on its build. Ours is the second operand, as NumPy's is on x86.
    return lambda x, y: np.where(x == y, y, pick(x, y))


# name: primitive, reference, dtypes, ULPs, summary
UNARY: dict[str, tuple[str, Callable[..., Any], tuple[str, ...], int, str]] = {
    "abs": ("abs", np.abs, NUMBERS, 0, "|x|"),
    "ceil": ("ceil", np.ceil, FLOATS, 0, "The least integer at or above x"),
    "exp": ("exp", in_float64(np.exp), FLOATS, 4, "e to the power x"),
    "expm1": ("expm1", in_float64(np.expm1), FLOATS, 4, "exp(x) - 1, accurate near 0"),
    "floor": ("floor", np.floor, FLOATS, 0, "The greatest integer at or below x"),
    "log": ("log", in_float64(np.log), FLOATS, 4, "The natural logarithm"),
    "log1p": ("log1p", in_float64(np.log1p), FLOATS, 4, "log(1 + x), accurate near 0"),
    "logical_not": ("logical_not", np.logical_not, BOOL, 0, "not x"),
    "negative": ("negative", np.negative, NUMBERS, 0, "-x"),
    "rint": ("rint", np.rint, FLOATS, 0, "The nearest integer; ties go to the even one"),
    "round": ("rint", np.round, NUMBERS, 0, "The nearest integer; ties go to the even one"),
    "sign": ("sign", np.sign, NUMBERS, 0, "-1, 0 or 1; NaN stays NaN"),
    "sqrt": ("sqrt", np.sqrt, FLOATS, 0, "The square root"),
    "square": ("square", np.square, NUMBERS, 0, "x * x"),
}
BINARY: dict[str, tuple[str, Callable[..., Any], tuple[str, ...], int, str]] = {
    "equal": ("equal", np.equal, DTYPES, 0, "x == y"),
    "greater_equal": ("greater_equal", np.greater_equal, NUMBERS, 0, "x >= y"),
    "logical_and": ("logical_and", np.logical_and, BOOL, 0, "x and y"),
    "maximum": ("maximum", _extremum(np.maximum), NUMBERS, 0, "The greater of x and y; NaN passes through"),
    "minimum": ("minimum", _extremum(np.minimum), NUMBERS, 0, "The lesser of x and y; NaN passes through"),
    "mod": ("mod", np.mod, NUMBERS, 0, "The remainder with the sign of y; an integer zero divisor gives 0"),
    "pow": ("power", _power, NUMBERS, 4, "x to the power y; a negative integer exponent truncates toward 0"),
    "squared_difference": ("squared_difference", _squared_difference, NUMBERS, 0, "(x - y) squared"),
    "subtract": ("subtract", np.subtract, NUMBERS, 0, "x - y"),
    "truncatemod": ("fmod", np.fmod, NUMBERS, 0, "The remainder with the sign of x; an integer zero divisor gives 0"),
}


def unary(operation: str, dtype: str | None = None) -> Callable[..., te.Tensor]:
    return lambda x: elementwise(lambda a: primitive(operation, a, dtype=dtype), x)


def binary(operation: str, dtype: str | None = None) -> Callable[..., te.Tensor]:
    return lambda x, y: elementwise(lambda a, b: primitive(operation, a, b, dtype=dtype), x, y)


for make, table in ((unary, UNARY), (binary, BINARY)):
    for name, (operation, reference, dtypes, ulps, summary) in table.items():
        compute = make(operation, "bool" if name in PREDICATES else None)
        aliases = (f"custom_{name}", *([f"onnx.{ONNX_NAMES[name]}"] if name in ONNX_NAMES else []))
        registry.add(Definition(name, compute, summary, aliases, dtypes, reference, ulps, elementwise=True))
