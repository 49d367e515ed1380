"""Ops that make a tensor from its shape, or from nothing."""

from collections.abc import Sequence

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.paddle import operands
from workers.converters.paddle.operands import Integers, Number, positions, scalar, vector
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value

SHAPE = "ShapeTensor|ShapeTensorList*"
VALUE_LISTS = ("bool_values", "fp16_values", "fp32_values", "fp64_values", "int32_values", "int64_values")


def listed_values(lists: dict[str, Sequence[float]]) -> Sequence[float]:
    """A .pdmodel has one attribute for each dtype, and fills one."""
    if unknown := sorted(lists.keys() - {"values", *VALUE_LISTS}):
        raise unsupported(f'the attribute "{unknown[0]}"')
    return next(filter(None, lists.values()), ())


@maps("full full_with_tensor", "fill_constant", inputs=f"ValueTensor {SHAPE}")
def full(
    g: GraphBuilder, value: Number = 0, shape: Integers = (), *, dtype: str = "float32", str_value: str = ""
) -> Value:
    """The text has digits that the float attribute lacks."""
    if str_value and dtype != "bool" and not isinstance(value, Value):
        value = int(str_value) if str_value.removeprefix("-").isdecimal() else float(str_value)
    return g.Expand(scalar(g, value, operands.checked_dtype(dtype)), vector(g, shape))


@maps("full_like empty_like", "fill_any_like fill_zeros_like")
def full_like(g: GraphBuilder, x: Value, value: Number = 0, *, dtype: str | None = None) -> Value:
    return g.Expand(scalar(g, value, operands.checked_dtype(dtype) or x.dtype), g.Shape(x))


@maps("full_batch_size_like", "fill_constant_batch_size_like", inputs="Input")
def full_batch(
    g: GraphBuilder,
    x: Value,
    *,
    shape: list[int],
    value: float = 0,
    dtype: str = "float32",
    str_value: str = "",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Value:
    batch = g.Gather(g.Shape(x), [input_dim_idx])
    sizes = g.Concat(*(batch if axis == output_dim_idx else [size] for axis, size in enumerate(shape)), axis=0)
    return full(g, value, sizes, dtype=dtype, str_value=str_value)


@maps("uniform", "uniform_random", inputs=SHAPE, ignores=["seed", "diag_step", "diag_val"])
def uniform(
    g: GraphBuilder,
    shape: Integers = (),
    min: Number = -1,
    max: Number = 1,
    *,
    dtype: str = "float32",
    diag_num: int = 0,
) -> Value:
    if diag_num:
        raise unsupported("a fixed diagonal")
    low, high = (scalar(g, each, dtype) for each in (min, max))
    return g.Add(low, g.Mul(g.RandomUniformLike(full(g, 0, shape, dtype=dtype)), g.Sub(high, low)))


@maps("gaussian", "gaussian_random", inputs=SHAPE, ignores=["seed"])
def gaussian(
    g: GraphBuilder, shape: Integers = (), *, mean: float = 0, std: float = 1, dtype: str = "float32"
) -> Value:
    return g.RandomNormalLike(full(g, 0, shape, dtype=dtype), mean=float(mean), scale=float(std))


@maps("assign_value", inputs="")
def assign_value(
    g: GraphBuilder, overwritten: Value | None = None, *, shape: list[int], dtype: str, **lists: Sequence[float]
) -> Value:
    return g.constant(np.array(listed_values(lists), operands.checked_dtype(dtype)).reshape(shape))


@maps("arange", "range", inputs="Start End Step")
def arange(g: GraphBuilder, start: Value, end: Value, step: Value, *, dtype: str | None = None) -> Value:
    dtype = operands.checked_dtype(dtype) or start.dtype
    # With float bounds, the count follows from them even where the result is whole.
    bounds = operands.promoted(g, start, end, step)
    return g.cast(g.Range(*(scalar(g, each, bounds[0].dtype) for each in bounds)), dtype)


@maps("linspace", inputs="Start Stop Num")
def linspace(g: GraphBuilder, start: Value, stop: Value, number: Value, *, dtype: str = "float32") -> Value:
    first, last = (g.cast(scalar(g, each, operands.checked_dtype(dtype)), "float64") for each in (start, stop))
    count = scalar(g, number, "int64")
    steps = positions(g, count, "float64") * (last - first) / g.cast(g.Max(count - 1, 1), "float64")
    return g.cast(first + steps, dtype)


@maps("eye", inputs="")
def eye(g: GraphBuilder, num_rows: Number, num_columns: Number = -1, *, dtype: str = "float32") -> Value:
    rows, columns = scalar(g, num_rows, "int64"), scalar(g, num_columns, "int64")
    columns = g.Where(g.Less(columns, 0), rows, columns)
    return g.cast(g.Equal(g.Unsqueeze(positions(g, rows), [1]), positions(g, columns)), operands.checked_dtype(dtype))


@maps("one_hot", "one_hot_v2", inputs="X depth_tensor|depth", ignores=["allow_out_of_range"])
def one_hot(g: GraphBuilder, x: Value, num_classes: Number, *, dtype: str = "float32") -> Value:
    classes = positions(g, scalar(g, num_classes, "int64"), x.dtype)
    return g.cast(g.Equal(g.Unsqueeze(x, [-1]), classes), operands.checked_dtype(dtype))


@maps("sequence_mask", inputs="X MaxLenTensor|maxlen", outputs="Y")
def sequence_mask(g: GraphBuilder, x: Value, max_len: Number = -1, *, out_dtype: str = "int64") -> Value:
    length = scalar(g, max_len, "int64")
    if length.value is not None and length.value < 0:
        length = g.cast(g.ReduceMax(x, keepdims=0), "int64")
    return g.cast(g.Less(positions(g, length, x.dtype), g.Unsqueeze(x, [-1])), operands.checked_dtype(out_dtype))


@maps("meshgrid", inputs="X*")
def meshgrid(g: GraphBuilder, lines: list[Value]) -> list[Value]:
    lines = [g.Reshape(line, [-1]) for line in lines]
    shape = g.Concat(*map(g.Shape, lines), axis=0)
    return [g.Expand(operands.along(g, line, axis, len(lines)), shape) for axis, line in enumerate(lines)]


maps("empty", inputs=SHAPE)(lambda g, shape=(), *, dtype="float32": full(g, 0, shape, dtype=dtype))
maps("full_int_array", "")(lambda g, *, value, dtype="int64": g.constant(value, operands.checked_dtype(dtype)))
maps("shape", inputs="Input")(lambda g, x: g.cast(g.Shape(x), "int32"))
maps("shape64", "")(lambda g, x: g.Shape(x))
maps("numel", "size", inputs="Input")(lambda g, x: g.Size(x))
