"""Numbers, lists and arrays as operands, with NumPy's broadcasting and promotion."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.dtypes import DType
from opforge.errors import InputError
from ops.dsl.bounds import limits_of
from ops.dsl.builder import Builder
from ops.dsl.refusals import Refusal
from ops.dsl.traced import cast, constant, position
from ops.dsl.values import Array, Series, as_value, describe, fresh_axes, is_number
from ops.ir.dimensions import Dim, SymbolicDim
from ops.ir.expressions import Expr, expr
from ops.ir.indices import Axis
from ops.library import computes
from ops.library.computes import broadcast_shape

Operand = Array | float


def operand(b: Builder, value: Any) -> Operand:
    if isinstance(value, Array | int | float | SymbolicDim):
        return as_value(value) if isinstance(value, SymbolicDim) else value
    if isinstance(value, tuple | list):
        return from_items(b, value)
    fix = "call it" if callable(value) else "use arange" if isinstance(value, Series) else "give one"
    raise Refusal(f"a number or a tensor is needed here, not {describe(value)}; {fix}")


def as_array(b: Builder, value: Any, dtype: str | None = None) -> Array:
    """With a dtype of its own."""
    value = operand(b, value)
    if is_weak(value):
        dtype = dtype or (b.float_dtype if dtype_of(value) == "float64" else dtype_of(value))
    if not isinstance(value, Array):
        number = value if DType(dtype).is_float else _whole_number(value, dtype)
        return Array((), element(b, number, str(dtype)))
    if dtype in (None, value.dtype):
        return Array(value.axes, value.body) if value.weak else value
    return b.array(value.axes, _converted(value.body, dtype))


def _whole_number(value: float, dtype: str | None) -> float:
    if dtype != "bool" and not np.isfinite(float(value)):
        raise Refusal(f"{dtype} cannot hold {value}; use a float dtype", code="bad_dtype")
    return bool(value) if dtype == "bool" else int(value)


def from_items(b: Builder, items: Sequence[Any], dtype: str | None = None, depth: int = 0) -> Array:
    """Nested lists as a tensor."""
    b.spend(10 + len(items) / 2)
    b.check_size([0] * (depth + 1), "bool")
    parts = [
        from_items(b, item, dtype, depth + 1) if isinstance(item, tuple | list) else operand(b, item) for item in items
    ]
    dtype = dtype or (strengthened(b, common_dtype(parts), all(map(is_weak, parts))) if parts else b.float_dtype)
    if all(map(is_number, parts)):
        numbers = parts if DType(dtype).is_float else [as_array(b, part, dtype).body.data for part in parts]
        with np.errstate(over="ignore"):
            return b.constant(np.array(numbers, dtype))
    arrays = [as_array(b, part, dtype) for part in parts]
    if len(shapes := {array.shape for array in arrays}) > 1:
        problem = f"the items have the shapes {sorted(map(list, shapes))[:4]}; give them one shape"
        raise Refusal(problem, code="bad_shape")
    first, *rest = axes = fresh_axes([len(arrays), *arrays[0].shape])
    options = [array.broadcast_at(rest) for array in arrays]
    return b.array(axes, choose(b, position(first), range(len(arrays)), options))


def choose(b: Builder, index: Expr, starts: Sequence[Dim], options: Sequence[Expr]) -> Expr:
    """The last option whose start is at or before the index, as a balanced tree."""
    if not (middle := len(options) // 2):
        return options[0]
    sides = choose(b, index, starts[:middle], options[:middle]), choose(b, index, starts[middle:], options[middle:])
    return b.bounded(expr("where", sides[0].dtype, expr("less", "bool", index, constant(starts[middle])), *sides))


def is_weak(value: Operand) -> bool:
    return not isinstance(value, Array) or value.weak


def dtype_of(value: Operand) -> str:
    return value.dtype if isinstance(value, Array) else {bool: "bool", int: "int64", float: "float64"}[type(value)]


def strengthened(b: Builder, dtype: str, was_weak: bool) -> str:
    return b.float_dtype if was_weak and dtype == "float64" else dtype


def common_dtype(values: Sequence[Operand]) -> str:
    kinds = {(dtype_of(value), is_weak(value)) for value in values}
    return np.result_type(*(np.zeros((), dtype).item() if weak else dtype for dtype, weak in kinds)).name


def _converted(body: Expr, dtype: str) -> Expr:
    """A choice between literals stays one, so it never runs in float64."""
    if body.op == "constant" and DType(dtype).is_float:
        return constant(body.data, dtype)
    if body.op == "where" and "constant" in (body.args[1].op, body.args[2].op) and DType(dtype).is_float:
        return expr("where", dtype, body.args[0], *(_converted(side, dtype) for side in body.args[1:]))
    return cast(body, dtype)


def fits(b: Builder, value: Operand, dtype: str) -> bool:
    """NumPy refuses a Python integer that the dtype cannot hold."""
    if not is_weak(value) or not DType(dtype).is_integer or dtype_of(value) != "int64":
        return True
    if isinstance(value, Array) and value.body.reads_data:
        return True
    low, high = b.bounds().of(value.body) if isinstance(value, Array) else (value, value)
    return limits_of(dtype)[0] <= low and high <= limits_of(dtype)[1]


def element(b: Builder, value: Operand, dtype: str, axes: Sequence[Axis] = ()) -> Expr:
    if not fits(b, value, dtype):
        what = "this index" if isinstance(value, Array) else str(value)
        raise Refusal(f'{dtype} cannot hold {what}; cast to a wider dtype, as in x.astype("float64")', code="bad_dtype")
    return _converted(value.broadcast_at(axes), dtype) if isinstance(value, Array) else constant(value, dtype)


def broadcast_axes(values: Sequence[Operand]) -> tuple[Axis, ...]:
    """A symbolic size is never stretched: a run needs it to be the other one."""
    shapes = [value.shape for value in values if isinstance(value, Array)]
    for at in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[at] for shape in shapes if len(shape) >= -at and shape[at] != 1]
        if len(set(sizes)) > 1 and computes.fits(sizes, [size := computes.agreed(*sizes)] * len(sizes)):
            shapes = [tuple(size if n == len(x) + at and own != 1 else own for n, own in enumerate(x)) for x in shapes]
    try:
        return fresh_axes(broadcast_shape((), *shapes))
    except InputError as error:
        raise Refusal(error.message.removeprefix("inputs: "), code="bad_shape") from None
