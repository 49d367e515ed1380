"""Reductions of tensors, of generators, and of plain tuples."""

import ast
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from tvm import te

from opforge.dtypes import DType
from opforge.plugin import NUMBERS, Definition
from ops.dsl.arithmetic import apply
from ops.dsl.builder import Builder
from ops.dsl.conditions import truth, where
from ops.dsl.folds import Reduction, identity, reduce_axes
from ops.dsl.functions.registered import call_definition
from ops.dsl.functions.shapes import ravel, reshape
from ops.dsl.functions.table import builtin
from ops.dsl.operands import as_array, common_dtype, operand
from ops.dsl.operators import operate
from ops.dsl.refusals import Refusal
from ops.dsl.sequences import Generator, items
from ops.dsl.traced import position
from ops.dsl.values import Array, as_value, axis_number, axis_numbers, dtype_named, fresh_axes, is_number
from ops.ir.dimensions import less
from ops.ir.indices import Axis
from ops.library import computes, tensors
from ops.library.references import widened


def _axes(x: Array, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else axis_numbers(axis, x.ndim)


def _of_tensor(b: Builder, combine: str, x: Array, axis: Any, keepdims: Any) -> Array:
    chosen = _axes(x, axis)
    if combine in ("maximum", "minimum") and not computes.holds(*(less(0, x.shape[n]) for n in chosen)):
        raise Refusal(f"the shape {list(x.shape)} has no elements to take the {combine} of; test the size first")
    axes = fresh_axes(x.shape)
    body = reduce_axes(b, combine, x.at([position(each) for each in axes]), tuple(axes[n] for n in sorted(chosen)))
    kept = tuple(Axis(1) if n in chosen else each for n, each in enumerate(axes) if keepdims or n not in chosen)
    return b.array(kept, body)


def _total_dtype(x: Array) -> str:
    return {"f": x.dtype, "u": "uint64"}.get(np.dtype(x.dtype).kind, "int64")


def _of_items(b: Builder, reduction: Reduction, values: Any) -> Any:
    return values.reduced(reduction) if isinstance(values, Generator) else reduction.of_each(items(b, values))


def _total(
    combine: str, b: Builder, x: Any, axis: Any = None, dtype: Any = None, keepdims: Any = False, *, start: Any = None
) -> Any:
    if isinstance(x, Array):
        terms = as_array(b, x, _total_dtype(x) if dtype is None else dtype_named(dtype))
        found = _of_tensor(b, combine, terms, axis, keepdims)
    else:
        # Python's second argument is the start.
        found, start = _of_items(b, Reduction(b, combine), x), axis if start is None else start
        found = identity(combine, "int64") if found is None else found
    return found if start is None else Reduction(b, combine).of_each([start, found])


def _python_extreme(combine: str, b: Builder, first: Any, second: Any) -> Any:
    """Python keeps the first of two numbers unless the second beats it, which NaN never does."""
    pair = [operand(b, first), operand(b, second)]
    has_tensor = any(getattr(each, "ndim", 0) for each in pair)
    if all(map(is_number, pair)) or not DType(common_dtype(pair)).is_float or has_tensor:
        return Reduction(b, combine).joined(pair)
    return where(b, apply(b, "greater" if combine == "maximum" else "less", second, first), second, first)


def _extreme(
    combine: str, b: Builder, x: Any, *others: Any, axis: Any = None, keepdims: Any = False, default: Any = None
) -> Any:
    if len(others) == 1 and isinstance(x, Array) and x.ndim and isinstance(others[0], int | tuple | None):
        name = combine[:3]
        raise Refusal(f"{name}(x, n) on a tensor is ambiguous; write {combine}(x, n), or {name}(x, axis=n)")
    if isinstance(x, Array) and not others:
        return _of_tensor(b, combine, x, axis, keepdims)
    if axis is not None:
        raise Refusal(f"only one tensor can be reduced along an axis; use {combine}, or stack the tensors")
    if others:
        return reduce(partial(_python_extreme, combine, b), others, x)
    found = _of_items(b, Reduction(b, combine), x)
    if default is not None and isinstance(x, Generator) and found is not None:
        return where(b, x.reduced(Reduction(b, "maximum", lambda _: True)), found, default)
    if found is None and default is None:
        raise Refusal(f"there is nothing to take the {combine} of; test the size first, or give a default")
    return default if found is None else found


def _logical(combine: str, b: Builder, x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    def as_bool(value: Any) -> Any:
        return holds if isinstance(holds := truth(b, value), bool) else Array((), holds, weak=True)

    if isinstance(x, Array):
        # These are never empty: a product is `and`, and a sum `or`.
        return _of_tensor(b, "add" if combine == "maximum" else "multiply", as_array(b, x, "bool"), axis, keepdims)
    found = _of_items(b, Reduction(b, combine, as_bool), x)
    return combine == "minimum" if found is None else found


builtin("sum", method=True)(partial(_total, "add"))
builtin("prod", method=True)(partial(_total, "multiply"))
builtin("any", method=True)(partial(_logical, "maximum"))
builtin("all", method=True)(partial(_logical, "minimum"))


def _extreme_method(combine: str) -> Callable[..., Any]:
    return lambda b, x, axis=None, *, keepdims=False: _of_tensor(b, combine, as_array(b, x), axis, keepdims)


for _combine in ("maximum", "minimum"):
    builtin(f"a{_combine[:3]}", _combine[:3], method=True)(_extreme_method(_combine))
    builtin(_combine[:3])(partial(_extreme, _combine))


def _as_floats(b: Builder, x: Any) -> tuple[Array, str]:
    """In the dtype to sum in, with the dtype of the result."""
    dtype = x.dtype if (x := as_array(b, x)).dtype.is_float else "float64"
    return as_array(b, x, np.result_type(dtype, "float32").name), dtype


@builtin("mean", method=True)
def mean(b: Builder, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if not isinstance(x, Array) and axis is None:
        values = x if isinstance(x, Generator) else list(items(b, x))
        count = _of_items(b, Reduction(b, "add", lambda _: 1), values)
        return operate(b, ast.Div, _total("add", b, values), count or 0)
    x, dtype = _as_floats(b, x)
    count = math.prod(x.shape[n] for n in _axes(x, axis))
    return as_array(b, apply(b, "divide", _of_tensor(b, "add", x, axis, keepdims), count), dtype)


@builtin("var", method=True)
def var(b: Builder, x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Array:
    x, dtype = _as_floats(b, x)
    centred = apply(b, "subtract", x, mean(b, x, axis, keepdims=True))
    total = _of_tensor(b, "add", apply(b, "multiply", centred, centred), axis, keepdims)
    count = _python_extreme(
        "maximum", b, operate(b, ast.Sub, as_value(math.prod(x.shape[n] for n in _axes(x, axis))), ddof), 0
    )
    return as_array(b, apply(b, "divide", total, count), dtype)


@builtin("std", method=True)
def std(b: Builder, x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Array:
    return apply(b, "sqrt", var(b, x, axis, ddof=ddof, keepdims=keepdims))


@builtin("norm")
def norm(b: Builder, x: Any, *, axis: Any = None, keepdims: Any = False) -> Array:
    x, dtype = _as_floats(b, x)
    return as_array(b, apply(b, "sqrt", _of_tensor(b, "add", apply(b, "multiply", x, x), axis, keepdims)), dtype)


def _below_peak(b: Builder, x: Any, axis: Any) -> tuple[Array, Array, str]:
    x, dtype = _as_floats(b, x)
    peak = _of_tensor(b, "maximum", x, axis, True)
    return apply(b, "subtract", x, peak), peak, dtype


@builtin("softmax", method=True)
def softmax(b: Builder, x: Any, axis: Any = -1) -> Array:
    below, _, dtype = _below_peak(b, x, axis)
    weights = apply(b, "exp", below)
    return as_array(b, apply(b, "divide", weights, _of_tensor(b, "add", weights, axis, True)), dtype)


@builtin("log_softmax")
def log_softmax(b: Builder, x: Any, axis: Any = -1) -> Array:
    below, _, dtype = _below_peak(b, x, axis)
    total = _of_tensor(b, "add", apply(b, "exp", below), axis, True)
    return as_array(b, apply(b, "subtract", below, apply(b, "log", total)), dtype)


@builtin("logsumexp")
def logsumexp(b: Builder, x: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    x, dtype = _as_floats(b, x)
    peak = _of_tensor(b, "maximum", x, axis, True)
    shift = where(b, apply(b, "less", apply(b, "abs", peak), math.inf), peak, 0)
    total = _of_tensor(b, "add", apply(b, "exp", apply(b, "subtract", x, shift)), axis, keepdims)
    return as_array(b, apply(b, "add", apply(b, "log", total), reshape(b, shift, total.shape)), dtype)


def _position_of(combine: str, b: Builder, x: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    """The first, and NaN counts as the extreme."""
    x = as_array(b, x)
    if axis is None:
        return reshape(b, _position_of(combine, b, ravel(b, x), 0), [1] * x.ndim if keepdims else [])
    along = axis_number(axis, x.ndim)
    hits = apply(b, "equal", x, _of_tensor(b, combine, x, along, True))
    hits = apply(b, "logical_or", hits, apply(b, "isnan", x)) if x.dtype.is_float else hits
    axes = fresh_axes(x.shape)
    places = where(b, hits, Array(axes, position(axes[along])), x.shape[along] - 1)
    return _of_tensor(b, "minimum", places, along, keepdims)


builtin("argmax", method=True)(partial(_position_of, "maximum"))
builtin("argmin", method=True)(partial(_position_of, "minimum"))


def _running_sum(x: te.Tensor, *, axis: int) -> te.Tensor:
    return tensors.scan(x, "add", axis, exclusive=False, reverse=False)


CUMSUM = Definition("cumsum", _running_sum, dtypes=NUMBERS, reference=lambda x, axis: np.cumsum(widened(x), axis))


@builtin("cumsum", method=True)
def cumsum(b: Builder, x: Any, axis: Any = None) -> Array:
    x = ravel(b, x) if axis is None else as_array(b, x)
    return call_definition(b, CUMSUM, [as_array(b, x, _total_dtype(x))], {"axis": axis_number(axis or 0, x.ndim)})
