"""Tensors that are made from sizes and numbers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opforge.plugin import FLOATS
from workers.converters.pytorch.operands import Int, Number, along, filled, known, positions, sizes_of, tensor, widened
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import TensorType


@maps("full")
def full(g: GraphBuilder, size: Sequence[Int], fill_value: Number, *, result: TensorType) -> Value:
    return filled(g, size, fill_value, result.dtype)


@maps("full_like fill.Scalar fill.Tensor")
def full_like(g: GraphBuilder, x: Value, fill_value: Number, *, result: TensorType) -> Value:
    return filled(g, sizes_of(g, x), fill_value, result.dtype)


def _register_constant(name: str, value: int, sized: str) -> None:
    maps(sized)(lambda g, size, *, result: full(g, size, value, result=result))
    maps(f"{name}_like")(lambda g, x, *, result: full_like(g, x, value, result=result))
    maps(f"new_{name}")(lambda g, x, size, *, result: full(g, size, value, result=result))


_register_constant("zeros", 0, "zeros")
_register_constant("ones", 1, "ones")
# PyTorch leaves these undefined.
_register_constant("empty", 0, "empty.memory_format")
maps("empty_strided empty_permuted")(lambda g, size, strides, *, result: full(g, size, 0, result=result))
maps("new_empty_strided")(lambda g, x, size, strides, *, result: full(g, size, 0, result=result))
maps("new_full")(lambda g, x, size, fill_value, *, result: full(g, size, fill_value, result=result))
maps("zero")(lambda g, x, *, result: full_like(g, x, 0, result=result))
maps("scalar_tensor")(lambda g, value, *, result: tensor(g, value, result.dtype))


@maps("arange.start arange.start_step")
def arange(g: GraphBuilder, start: Number, end: Number, step: Number = 1, *, result: TensorType) -> Value:
    """Floats are computed in float64, so that no error builds up."""
    bounds: list[Any] = [start, end, step]
    if not any(isinstance(each, float) or getattr(each, "dtype", None) in FLOATS for each in bounds):
        return g.Range(*(tensor(g, each, "int64") for each in bounds))
    first, last, stride = (tensor(g, each, "float64") for each in bounds)
    (count,) = result.shape or ()
    steps = positions(g, g.cast(g.Ceil((last - first) / stride), "int64") if count is None else count)
    if result.dtype == "int64":
        return steps * g.cast(stride, "int64") + g.cast(first, "int64")
    return g.cast(steps, "float64") * stride + first


maps("arange")(lambda g, end, *, result: arange(g, 0, end, result=result))


@maps("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(g: GraphBuilder, start: Number, end: Number, steps: Int, *, result: TensorType) -> Value:
    """The second half counts back from the end, so that both ends are exact."""
    first, last = (g.cast(tensor(g, each, result.dtype), "float64") for each in (start, end))
    index, count = g.cast(positions(g, steps), "float64"), tensor(g, steps, "float64")
    step = (last - first) / g.Max(count - 1, 1)
    return g.Where(g.Less(index, g.Max(g.Floor(count / 2), 1)), first + step * index, last - step * (count - 1 - index))


@maps("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor")
def logspace(
    g: GraphBuilder, start: Number, end: Number, steps: Int, base: float = 10.0, *, result: TensorType
) -> Value:
    return g.Pow(g.constant(base, "float64"), linspace(g, start, end, steps, result=result))


@maps("eye eye.m")
def eye(g: GraphBuilder, n: Int, m: Int | None = None) -> Value:
    return g.Equal(along(g, positions(g, n), 0, 2), positions(g, n if m is None else m))


maps("tril_indices")(lambda g, *sizes: _indices(g, np.tril_indices, *known(sizes, "sizes")))
maps("triu_indices")(lambda g, *sizes: _indices(g, np.triu_indices, *known(sizes, "sizes")))


def _indices(g: GraphBuilder, of_triangle: Any, row: int, col: int, offset: int = 0) -> Value:
    return g.constant(np.stack(of_triangle(row, offset, col)))


@maps("hamming_window hamming_window.periodic hamming_window.periodic_alpha hamming_window.periodic_alpha_beta")
def cosine_window(
    g: GraphBuilder, length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46
) -> Value:
    if known(length, "window_length") == 1:
        return g.constant([1.0])
    return (
        alpha - g.Cos(g.cast(positions(g, length), "float64") * (2 * math.pi / max(length - (not periodic), 1))) * beta
    )


maps("hann_window hann_window.periodic")(lambda g, length, periodic=True: cosine_window(g, length, periodic, 0.5, 0.5))


def _random(op_type: str, g: GraphBuilder, size: Value | Sequence[Int], *, result: TensorType) -> Value:
    """They follow the seed that the artifact is given, and not PyTorch's."""
    return g.op(op_type, filled(g, sizes_of(g, size) if isinstance(size, Value) else size, 0, widened(result.dtype)))


maps("rand rand_like")(partial(_random, "RandomUniformLike"))
maps("randn randn_like")(partial(_random, "RandomNormalLike"))
