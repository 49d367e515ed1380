"""Casts. Each rounds for good: the next call does not read a wider tensor behind its result."""

from collections.abc import Callable

from tvm import te, tirx

from workers.tvm_code.huawei.dsl.calls import CALLS, call
from workers.tvm_code.huawei.dsl.precision import BYTES, convert, dtype_of, elementwise, is_float, unrounded

Rounding = Callable[[tirx.Expr], tirx.Expr]


def _half_away_from_zero(x: tirx.Expr) -> tirx.Expr:
    # floor(x + 0.5) would round the float just below 0.5 up.
    whole = te.trunc(x)
    return tirx.Select(te.abs(x - whole) >= 0.5, tirx.Select(x < 0, whole - 1, whole + 1), whole)


def _to_integer(rounding: Rounding, tensor: te.Tensor, dtype: str = "int32") -> te.Tensor:
    source = unrounded(tensor).tensor
    return elementwise(lambda x: convert(rounding(x) if is_float(dtype_of(x)) else x, dtype), source)


CALLS.update(
    ceil=lambda raw_tensor: _to_integer(te.ceil, raw_tensor),
    floor=lambda raw_tensor: _to_integer(te.floor, raw_tensor),
    round=lambda raw_tensor: _to_integer(te.nearbyint, raw_tensor),
    trunc=lambda raw_tensor: _to_integer(te.trunc, raw_tensor),
)


@call("round_half_up", "round_d")
def round_half_up(raw_tensor: te.Tensor) -> te.Tensor:
    return _to_integer(_half_away_from_zero, raw_tensor)


@call()
def cast_to(data: te.Tensor, dtype: str, f1628IntegerFlag: bool = True) -> te.Tensor:
    source, dtype = unrounded(data).tensor, dtype.lower()
    # Huawei's subtracts 0.5 before a conversion that rounds to nearest.
    if not f1628IntegerFlag and dtype_of(data) == "float16" and dtype in BYTES:
        return _to_integer(te.floor, data, dtype)
    return elementwise(lambda x: convert(x, dtype), source)
