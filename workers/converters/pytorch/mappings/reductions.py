"""Sums, extremes, moments, norms and scans."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from opforge.plugin import FLOATS
from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.arithmetic import log_of_sum, subtract
from workers.converters.pytorch.mappings.joining import joined
from workers.converters.pytorch.mappings.shapes import flatten, squeeze
from workers.converters.pytorch.mappings.slicing import diagonal
from workers.converters.pytorch.mappings.unary import is_nan
from workers.converters.pytorch.operands import (
    Axes,
    Ints,
    along,
    axes_of,
    axis_of,
    count_of,
    expanded,
    numeric,
    positions,
    promoted,
    reshaped,
    size_of,
    sizes_of,
    sliced,
    tensor,
)
from workers.converters.pytorch.operators import maps
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import where


def reduced(op_type: str, g: GraphBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return g.op(op_type, numeric(g, x), axes_of(x, dim), keepdims=keepdim) if x.rank else x


summed = partial(reduced, "ReduceSum")
maps("sum sum.dim_IntList", widens=True)(summed)
maps("mean mean.dim", widens=True)(partial(reduced, "ReduceMean"))
maps("prod prod.dim_int", widens=True)(partial(reduced, "ReduceProd"))
maps("count_nonzero count_nonzero.dim_IntList")(
    lambda g, x, dim=None: summed(g, g.cast(g.cast(x, "bool"), "int64"), dim)
)
maps("trace", widens=True)(lambda g, x: summed(g, diagonal(g, x)))


def extreme(op_type: str, g: GraphBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    """A NaN wins, which ONNX leaves open. Adding the NaNs back keeps the reduction itself a plain one."""
    y = reduced(op_type, g, x, dim, keepdim)
    return y + summed(g, g.Where(g.IsNaN(x), x, 0), dim, keepdim) if x.dtype in FLOATS else y


maps("amax max")(partial(extreme, "ReduceMax"))
maps("amin min")(partial(extreme, "ReduceMin"))


@maps("aminmax")
def both_extremes(g: GraphBuilder, x: Value, *, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    return [extreme(op_type, g, x, dim, keepdim) for op_type in ("ReduceMin", "ReduceMax")]


def _place_of(side: str, g: GraphBuilder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first NaN wins here too."""
    if dim is None or not x.rank:
        return reshaped(g, _place_of(side, g, flatten(g, x), 0), [1] * x.rank * keepdim)
    place = g.op(f"Arg{side}", numeric(g, x), axis=dim, keepdims=keepdim)
    if x.dtype not in FLOATS:
        return place
    nans = g.cast(g.IsNaN(x), "int32")
    return g.Where(
        g.Greater(reduced("ReduceMax", g, nans, dim, keepdim), 0), g.ArgMax(nans, axis=dim, keepdims=keepdim), place
    )


def extreme_and_place(side: str, g: GraphBuilder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [extreme(f"Reduce{side}", g, x, dim, keepdim), _place_of(side, g, x, dim, keepdim)]


for side in ("Max", "Min"):
    maps(f"arg{side.lower()}")(partial(_place_of, side))
    maps(f"{side.lower()}.dim")(partial(extreme_and_place, side))


@maps("any any.dim any.dims")
def any_(g: GraphBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    """Here an empty list means no axes."""
    flags = g.cast(x, "bool")
    if dim == [] or not x.rank:
        return flags
    # The largest of no unsigned numbers is 0.
    return g.cast(g.ReduceMax(g.cast(flags, "uint8"), axes_of(x, dim), keepdims=keepdim), "bool")


@maps("all all.dim all.dims")
def all_(g: GraphBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return g.Not(any_(g, g.Not(g.cast(x, "bool")), dim, keepdim))


@maps("nansum", widens=True)
def nansum(g: GraphBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return summed(g, where(g, is_nan(g, x), tensor(g, 0, x.dtype), x), dim, keepdim)


@maps("nanmean", widens=True)
def nanmean(g: GraphBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return nansum(g, x, dim, keepdim) / summed(g, g.cast(g.Not(g.IsNaN(x)), x.dtype), dim, keepdim)


@maps("logsumexp special_logsumexp", widens=True)
def logsumexp(g: GraphBuilder, x: Value, dim: Axes, keepdim: bool = False) -> Value:
    largest = reduced("ReduceMax", g, x, dim, True)
    shift = g.Where(g.IsInf(largest), 0, largest)
    return squeeze(g, g.Log(summed(g, g.Exp(x - shift), dim, True)) + shift, [] if keepdim else axes_of(x, dim))


def moments(
    g: GraphBuilder, x: Value, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    """The variance and the mean."""
    axes, mean = axes_of(x, dim), reduced("ReduceMean", g, x, dim, True)
    deviation, count = x - mean, tensor(g, count_of(g, x, axes), x.dtype)
    variance = reduced("ReduceMean", g, deviation * deviation, dim, keepdim)
    if correction != 0:
        variance = variance * (count / g.Max(count - (1 if correction is None else correction), 0))
    return [variance, squeeze(g, mean, [] if keepdim else axes)]


def _register_moments(name: str, has_root: bool) -> None:
    def corrected(
        g: GraphBuilder, x: Value, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
    ) -> list[Value]:
        variance, mean = moments(g, x, dim, correction=correction, keepdim=keepdim)
        return [g.Sqrt(variance) if has_root else variance, mean]

    def on_axes(g: GraphBuilder, x: Value, dim: Axes, unbiased: bool = True, keepdim: bool = False) -> list[Value]:
        return corrected(g, x, dim, correction=int(unbiased), keepdim=keepdim)

    maps(f"{name}.correction {name}_mean.correction", widens=True)(corrected)
    maps(f"{name}.dim {name}_mean.dim", widens=True)(on_axes)
    maps(f"{name} {name}_mean", widens=True)(lambda g, x, unbiased=True: on_axes(g, x, None, unbiased))


_register_moments("var", has_root=False)
_register_moments("std", has_root=True)


@maps("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", widens=True)
def vector_norm(g: GraphBuilder, x: Value, ord: float | None = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    if ord == 0:
        return summed(g, g.cast(g.cast(x, "bool"), x.dtype), dim, keepdim)
    if not x.rank:
        return g.Abs(x)
    if ord is None or ord in (1, 2):
        return reduced(f"ReduceL{int(ord or 2)}", g, x, dim, keepdim)
    if math.isinf(ord):
        return extreme("ReduceMax" if ord > 0 else "ReduceMin", g, g.Abs(x), dim, keepdim)
    return g.Pow(summed(g, g.Pow(g.Abs(x), ord), dim, keepdim), 1 / ord)


@maps("linalg_matrix_norm linalg_matrix_norm.str_ord", widens=True)
def matrix_norm(g: GraphBuilder, x: Value, ord: Any = "fro", dim: Ints = (-2, -1), keepdim: bool = False) -> Value:
    if ord == "fro":
        return vector_norm(g, x, 2, dim, keepdim)
    if ord not in (1, -1, math.inf, -math.inf):
        raise unsupported(f"the matrix norm {ord}, which needs singular values,")
    sums = summed(g, g.Abs(x), dim[abs(ord) != 1], True)
    return extreme("ReduceMax" if ord > 0 else "ReduceMin", g, sums, dim, keepdim)


@maps("linalg_norm linalg_norm.ord_str", widens=True)
def norm(g: GraphBuilder, x: Value, ord: Any = None, dim: Ints | None = None, keepdim: bool = False) -> Value:
    if ord is not None and len(axes_of(x, dim)) == 2:
        return matrix_norm(g, x, ord, dim or (0, 1), keepdim)
    return vector_norm(g, x, ord, dim, keepdim)


maps("frobenius_norm.dim", widens=True)(lambda g, x, dim, keepdim=False: vector_norm(g, x, 2, dim, keepdim))
maps("cumsum", widens=True)(lambda g, x, dim: g.CumSum(numeric(g, x), dim) if x.rank else x)
maps("cumprod", widens=True)(lambda g, x, dim: composites.cumprod(g, numeric(g, x), dim, False, False) if x.rank else x)


@maps("diff")
def diff(
    g: GraphBuilder, x: Value, n: int = 1, dim: int = -1, prepend: Value | None = None, append: Value | None = None
) -> Value:
    y = joined(g, promoted(g, *(each for each in (prepend, x, append) if each)), dim) if n else x
    for _ in range(n):
        later, earlier = sliced(g, y, dim, 1), sliced(g, y, dim, 0, -1)
        y = g.Xor(later, earlier) if y.dtype == "bool" else subtract(g, later, earlier)
    return y


def _scanned(g: GraphBuilder, operands: list[Value], dim: int, combine: Callable[..., list[Value]]) -> list[Value]:
    """Each round combines with the results twice as far back."""
    for doubling in range(max(operands[0].dim(dim) - 1, 0).bit_length() if operands[0].rank else 0):
        step = 2**doubling
        results = combine(
            *(sliced(g, x, dim, 0, -step) for x in operands), *(sliced(g, x, dim, step) for x in operands)
        )
        operands = [joined(g, [sliced(g, x, dim, 0, step), y], dim) for x, y in zip(operands, results, strict=True)]
    return operands


def _running_extreme(comparison: str, g: GraphBuilder, x: Value, dim: int) -> list[Value]:
    """Of equal values the last one wins, and so does a NaN."""

    def combine(earlier: Value, its_place: Value, later: Value, place: Value) -> list[Value]:
        wins = g.Or(g.op(comparison, later, earlier), is_nan(g, later))
        return [g.Where(wins, later, earlier), g.Where(wins, place, its_place)]

    places = along(g, positions(g, size_of(g, x, dim)), axis_of(x, dim), x.rank) if x.rank else g.constant(0)
    return _scanned(g, [numeric(g, x), expanded(g, places, sizes_of(g, x))], dim, combine)


maps("cummax")(partial(_running_extreme, "GreaterOrEqual"))
maps("cummin")(partial(_running_extreme, "LessOrEqual"))
maps("logcumsumexp", widens=True)(lambda g, x, dim: _scanned(g, [x], dim, lambda a, b: [log_of_sum(g, a, b)]))
