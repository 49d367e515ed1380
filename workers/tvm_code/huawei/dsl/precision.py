"""The dtypes that the DSL computes in.

A call's result is rounded to its operands' dtype, but the next call reads the wider tensor behind it. So a chain of
calls on float16 is computed in float32 and rounded once, as a built-in op is, and int8 does not wrap half-way, just
as it does not on Ascend, which casts it to a float.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from workers.tvm_code.huawei.util import shape_to_list

Scalar = Any  # A Python or NumPy number, or a `tvm.const`.

BYTES = ("int8", "uint8")
# What each dtype is computed in: while its values are whole, and once they may have fractions.
WORKING_DTYPES = {
    "float16": ("float32", "float32"),
    **dict.fromkeys(BYTES, ("int32", "float32")),
    **dict.fromkeys(("int16", "uint16", "int32", "uint32", "int64"), ("int64", "float64")),
    "uint64": ("uint64", "float64"),
}


@dataclass(frozen=True)
class Unrounded:
    tensor: te.Tensor
    dtype: str  # That of the operands that it came from.


# By operation, since tensors of rank 0 refuse `==`.
_behind: dict[te.ComputeOp, Unrounded] = {}


def dtype_of(value: Any) -> str:
    return str(value.expr_ty().dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def shape_of(tensor: te.Tensor) -> list[int]:
    if not isinstance(tensor, te.Tensor):
        raise TypeError(f"the operand {tensor!r} is not a tensor; te.lang.cce.broadcast makes one from a scalar")
    return shape_to_list(tensor.shape)


def number(scalar: Scalar) -> float:
    if isinstance(scalar, tirx.IntImm | tirx.FloatImm):
        return scalar.value
    if isinstance(scalar, np.generic):
        return scalar.item()
    if not isinstance(scalar, int | float):
        raise TypeError(f"the operand {scalar!r} is not a scalar; give a number or a tvm.const")
    return scalar


def constant(scalar: Scalar, dtype: str) -> tirx.Expr:
    value, dtype = number(scalar), str(dtype)
    if not is_float(dtype):
        return tirx.const(bool(value) if dtype == "bool" else int(value), dtype)
    # TVM refuses a literal past the largest finite value.
    if abs(value) > float(np.finfo(dtype).max):
        with np.errstate(over="ignore"):
            value = np.array(value).astype(dtype).item()
    return tirx.const(float(value), dtype)


def convert(value: tirx.Expr, dtype: str) -> tirx.Expr:
    """A cast. From a float, or to 8 bits, it saturates. Fractions are truncated, and NaN gives the integer 0."""
    source = dtype_of(value)
    if dtype == "bool" and source != "bool":
        return tirx.NE(value, constant(0, source))
    if dtype in BYTES and not is_float(source) and source not in (dtype, "bool"):
        # Ascend reaches these only through a float.
        limits = np.iinfo(dtype)
        wide = value if source in ("int32", "int64") else value.astype("int64")
        return te.min(te.max(wide, limits.min), limits.max).astype(dtype)
    if is_float(dtype) or not is_float(source):
        return value.astype(dtype)
    value = value.astype("float32") if source == "float16" else value
    result, limits = value.astype(dtype), np.iinfo(dtype)
    low, high = (constant(limit, dtype_of(value)) for limit in (limits.min, limits.max))
    for outside, replacement in ((value <= low, limits.min), (value >= high, limits.max), (te.isnan(value), 0)):
        result = tirx.Select(outside, constant(replacement, dtype), result)
    return result


def elementwise(function: Callable[..., tirx.Expr], *tensors: te.Tensor) -> te.Tensor:
    shapes = [shape_of(each) for each in tensors]
    if any(shape != shapes[0] for shape in shapes):
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"the operands have the shapes {listed}; make them equal with te.lang.cce.broadcast")
    return te.compute(shapes[0], lambda *index: function(*(each(*index) for each in tensors)))


def cast(tensor: te.Tensor, dtype: str) -> te.Tensor:
    return tensor if dtype_of(tensor) == dtype else elementwise(lambda x: convert(x, dtype), tensor)


def unrounded(tensor: te.Tensor) -> Unrounded:
    shape_of(tensor)
    return _behind.get(tensor.op) or Unrounded(tensor, dtype_of(tensor))


def rounded(tensor: te.Tensor, dtype: str) -> te.Tensor:
    """What a call returns for a result in a working dtype. Fractions of integers stay floats until `cast_back`."""
    result = cast(tensor, "float32" if is_float(dtype_of(tensor)) and not is_float(dtype) else dtype)
    _behind[result.op] = Unrounded(tensor, dtype)
    return result


def cast_back(tensor: te.Tensor) -> te.Tensor:
    """An output in the dtype of the operands that it came from."""
    behind = unrounded(tensor)
    return tensor if dtype_of(tensor) == behind.dtype else cast(behind.tensor, behind.dtype)


def common_dtype(*dtypes: str) -> str:
    floats = [each for each in dtypes if is_float(each)]
    return np.result_type(*(floats or dtypes)).name


def _is_integer_of(dtype: str, value: float) -> bool:
    return not is_float(dtype) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)


def dtypes_for(*operands: te.Tensor | Scalar, fractional: bool = False) -> tuple[str, str]:
    """The dtype of a call's result, and the one that it is computed in."""
    tensors = [unrounded(each) for each in operands if isinstance(each, te.Tensor)]
    numbers = [number(each) for each in operands if not isinstance(each, te.Tensor)]
    dtype = common_dtype(*(each.dtype for each in tensors)).replace("bool", "int8")
    fractional |= any(is_float(dtype_of(each.tensor)) for each in tensors)
    fractional = fractional or not all(_is_integer_of(dtype, each) for each in numbers)
    return dtype, WORKING_DTYPES.get(dtype, (dtype, dtype))[fractional]


def apply(function: Callable[..., tirx.Expr], *operands: te.Tensor | Scalar, fractional: bool = False) -> te.Tensor:
    """`function` of the operands' elements, in their working dtype. `fractional` says that it needs floats."""
    dtype, working = dtypes_for(*operands, fractional=fractional)

    def element(*values: tirx.Expr) -> tirx.Expr:
        read = (value.astype(working) for value in values)
        return function(*(next(read) if isinstance(each, te.Tensor) else constant(each, working) for each in operands))

    tensors = [unrounded(each).tensor for each in operands if isinstance(each, te.Tensor)]
    return rounded(elementwise(element, *tensors), dtype)
