"""Functions that make tensors."""

import math
from typing import Any

import numpy as np

from ops.dsl.arithmetic import apply
from ops.dsl.builder import Builder
from ops.dsl.functions.shapes import broadcast_to
from ops.dsl.functions.table import builtin
from ops.dsl.operands import as_array, from_items
from ops.dsl.refusals import Refusal
from ops.dsl.sequences import items
from ops.dsl.traced import position
from ops.dsl.values import Array, Series, describe, dtype_named, fresh_axes, integer, size, sizes, static
from ops.ir.dimensions import Dim, ceil_divide, is_static, maximum
from ops.ir.indices import Axis


def _or(dtype: Any, default: str | None) -> str | None:
    return default if dtype is None else dtype_named(dtype)


@builtin("compute")
def compute(b: Builder, shape: Any, function: Any, dtype: Any = None, name: Any = None) -> Any:
    """TE gives a tensor a `name`, which means nothing here."""
    extents = sizes(shape, "a size")
    b.check_size(extents, "bool")
    if not callable(function):
        raise Refusal(f"compute takes a shape and a function, not {describe(function)}; write lambda i, j: ...")
    axes = tuple(map(Axis, (maximum(n, 0) for n in extents), function.index_names(len(extents))))
    # An index of an empty axis is never used, so anything may be said of it.
    with b.assuming(*(apply(b, "less", Array((), position(axis)), 0).body for axis in axes if not axis.extent)):
        found = function(*(Array((), position(axis), weak=True) for axis in axes))

    def tensor(value: Any) -> Array:
        array = as_array(b, value, _or(dtype, None))
        if array.ndim:
            fix = "index each of its axes, or reduce it"
            raise Refusal(f"the function must give one element, not {describe(array)}; {fix}", code="bad_shape")
        return b.array(axes, array.body)

    return tuple(map(tensor, found)) if isinstance(found, tuple | list) else tensor(found)


@builtin("array", "asarray", "tensor")
def array(b: Builder, values: Any, dtype: Any = None) -> Array:
    if isinstance(values, tuple | list | Series):
        return from_items(b, list(items(b, values)), _or(dtype, None))
    return as_array(b, values, _or(dtype, None))


@builtin("copy", method=True)
def copy(b: Builder, x: Any) -> Array:
    x = as_array(b, x)
    return Array(x.axes, x.body)


@builtin("full")
def full(b: Builder, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    return broadcast_to(b, as_array(b, fill_value, _or(dtype, None)), shape)


@builtin("full_like")
def full_like(b: Builder, x: Any, fill_value: Any, dtype: Any = None) -> Array:
    return full(b, as_array(b, x).shape, fill_value, _or(dtype, as_array(b, x).dtype))


builtin("zeros")(lambda b, shape, dtype=None: full(b, shape, 0.0, dtype))
builtin("ones")(lambda b, shape, dtype=None: full(b, shape, 1.0, dtype))
builtin("zeros_like")(lambda b, x, dtype=None: full_like(b, x, 0, dtype))
builtin("ones_like")(lambda b, x, dtype=None: full_like(b, x, 1, dtype))


def _counting(b: Builder, count: Dim) -> tuple[tuple[Axis, ...], Array]:
    b.check_size([count], "bool")
    axes = fresh_axes([count])
    return axes, Array((), position(axes[0]), weak=True)


@builtin("arange")
def arange(b: Builder, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    given = (0, start, step) if stop is None else (start, stop, step)
    if any(isinstance(each, Array) and each.body.has_sizes for each in given) or not is_static(*given):
        start, stop, step = *sizes(given[:2], "a range's bound"), integer(step, "a range's step")
        count = step and ceil_divide(stop - start, step)
    else:
        start, stop, step = (static(each, "a range's bound") for each in given)
        count = step and math.ceil((stop - start) / step)
    if not step:
        raise Refusal("a range's step cannot be 0; leave it out")
    axes, i = _counting(b, maximum(count, 0))
    value = apply(b, "add", apply(b, "multiply", i, step), float(start) if isinstance(stop, float) else start)
    return b.array(axes, as_array(b, value, _or(dtype, None)).body)


@builtin("linspace")
def linspace(b: Builder, start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None) -> Array:
    axes, i = _counting(b, count := size(num, "a count"))
    if not is_static(count):
        step = apply(b, "divide", apply(b, "subtract", stop, start), maximum(count - bool(endpoint), 1))
        return b.array(
            axes, as_array(b, apply(b, "add", apply(b, "multiply", i, step), start), _or(dtype, b.float_dtype)).body
        )
    b.spend(count / 100)
    ends = (float(static(each, "a range's bound")) for each in (start, stop))
    return b.constant(np.linspace(*ends, count, bool(endpoint), dtype=_or(dtype, b.float_dtype)))  # type: ignore[call-overload]


@builtin("eye")
def eye(b: Builder, n: Any, m: Any = None, k: Any = 0, dtype: Any = None) -> Array:
    columns = arange(b, size(n if m is None else m, "a size"))
    rows, _ = axes = fresh_axes([size(n, "a size"), 1])
    is_diagonal = apply(b, "equal", apply(b, "add", b.view(axes, position(rows)), k), columns)
    return as_array(b, is_diagonal, _or(dtype, b.float_dtype))
