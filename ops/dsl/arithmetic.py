"""Primitives on arrays and numbers, in the dtypes that NumPy would use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.dtypes import DType
from ops.dsl.bounds import limits_of, numeric
from ops.dsl.builder import Builder
from ops.dsl.indices import MAX_POINTS_TRIED, reach, tried
from ops.dsl.operands import Operand, broadcast_axes, common_dtype, dtype_of, element, fits, is_weak, operand
from ops.dsl.primitives import grid_over, values_of
from ops.dsl.refusals import Refusal
from ops.dsl.sizes import as_size, is_open
from ops.dsl.traced import COMPARISONS, OF_BOOLS, ROUNDINGS, cast, constant, in_order, points
from ops.dsl.values import Array, as_value
from ops.ir.affine import interval
from ops.ir.expressions import Expr, expr, subexpressions
from ops.ir.indices import Axis
from ops.library.computes import holds

ON_BOOLS = {"add": "logical_or", "maximum": "logical_or", "bitwise_or": "logical_or", "invert": "logical_not"}
ON_BOOLS |= dict.fromkeys(("multiply", "minimum", "bitwise_and"), "logical_and") | {"bitwise_xor": "not_equal"}
DIVISIONS = {"divide", "floor_divide", "mod"}
CAN_OVERFLOW = {"add", "subtract", "multiply", "power", "left_shift"}


def result(b: Builder, axes: tuple[Axis, ...], body: Expr, weak: bool) -> Any:
    """A Python number, where it is one that is known already."""
    if weak and not body.axes and body.is_known:
        return values_of(body, {}).item()
    if weak and not axes and body.dtype == "int64" and (size := as_size(body)) is not None:
        return as_value(size)
    return b.array(axes, body, weak)


def apply(b: Builder, op: str, *values: Any) -> Any:
    b.spend(8)
    operands = [operand(b, value) for value in values]
    axes, weak = broadcast_axes(operands), all(map(is_weak, operands))
    dtype = _working_dtype(b, op, operands, weak)
    elements = [element(b, each, dtype, axes) for each in operands]
    if (op in ROUNDINGS and not DType(dtype).is_float) or (op, dtype) == ("abs", "bool"):
        return result(b, axes, elements[0], weak)
    if op == "power" and elements[1] is constant(2, dtype):
        op, elements = "multiply", [elements[0]] * 2
    op = ON_BOOLS.get(op, op) if dtype == "bool" else op
    if op in COMPARISONS and dtype == "bool":
        elements = [cast(each, "uint8") for each in elements]
    body = expr(op, "bool" if op in COMPARISONS | {"isnan"} else dtype, *elements)
    if weak and dtype == "int64" and op in CAN_OVERFLOW and not body.reads_data:
        _check_no_overflow(b, body)
    if weak and op in DIVISIONS and body.has_sizes and not body.axes:
        _require_a_divisor(b, elements[1])
    return result(b, axes, _as_index(b, body) if weak and op in ROUNDINGS else body, weak)


def _require_a_divisor(b: Builder, divisor: Expr) -> None:
    """Python raises for 0, so the library refuses the sizes that give it."""
    is_zero = as_size(b.all_of([*b.guards, expr("equal", "bool", divisor, constant(0, divisor.dtype))]))
    if is_zero is not None and not holds(1 - is_zero):
        raise Refusal("this divides by zero; test the divisor first")


def _as_index(b: Builder, whole: Expr) -> Expr:
    """A rounded Python float is an integer, as `math.floor` has it, if int64 is seen to hold it."""
    if whole.has_sizes and not whole.reads_data:
        return cast(whole, "int64")
    if whole.reads_data or points(whole.axes) > MAX_POINTS_TRIED:
        return whole
    fits = np.abs(tried(b, whole, grid_over(in_order(whole.axes)))) < 2**62
    return cast(whole, "int64") if fits.all() else whole


def _check_no_overflow(b: Builder, body: Expr) -> None:
    if any(is_open(node.data.extent if node.op == "axis" else node.data) for node in subexpressions(body)):
        return
    least, most = limits_of("int64")
    low, high = numeric(b.bounds().before_wrapping(body) or (0, 0))
    if low < least or high > most:
        found = [reach(b, arg) for arg in body.args]
        low, high = interval(body.op, *((each.low, each.high) for each in found)) or (0, 0)
    if low < least or high > most:
        raise Refusal("this integer may need more than 64 bits; compute it as a float, as in 2.0 ** i")


def _working_dtype(b: Builder, op: str, operands: Sequence[Operand], weak: bool) -> str:
    dtype = common_dtype(operands)
    if op in OF_BOOLS:
        return "bool"
    if op in COMPARISONS:
        if dtype == "float64" and not any(DType(dtype_of(each)).is_float for each in operands):
            raise Refusal("uint64 and a signed integer have no common dtype; cast one of them", code="bad_dtype")
        return dtype if all(fits(b, each, dtype) for each in operands) else "int64" if dtype != "uint64" else "float64"
    if weak and dtype == "bool" and not op.startswith("bitwise") and op not in ("maximum", "minimum"):
        dtype = "int64"
    if op == "power" and DType(dtype).is_integer and is_weak(exponent := operands[1]):
        least = b.bounds().of(cast(exponent.body, "int64"))[0] if isinstance(exponent, Array) else exponent
        if least < 0 and not weak and not isinstance(exponent, Array):
            raise Refusal(f"{dtype} has no negative powers; cast the base to a float", code="bad_dtype")
        dtype = "float64" if weak and least < 0 else dtype
    ufunc = np.exp if op in ("erf", "sigmoid", "isnan") else getattr(np, op)
    try:
        return dtype if op in ROUNDINGS else ufunc.resolve_dtypes((*[np.dtype(dtype)] * ufunc.nin, None))[0].name
    except TypeError:
        fix = "use ~ or ^, or cast to an integer" if dtype == "bool" else "compare first, or cast to an integer"
        raise Refusal(f"{op} does not take {dtype}; {fix}", code="bad_dtype") from None
