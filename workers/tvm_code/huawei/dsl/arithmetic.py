"""Elementwise arithmetic. `priority_flag` and `impl_mode` trade accuracy for speed on Ascend, and are ignored."""

import operator
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from workers.tvm_code.huawei.dsl.calls import CALLS, call
from workers.tvm_code.huawei.dsl.precision import (
    Scalar,
    apply,
    constant,
    dtype_of,
    elementwise,
    is_float,
    number,
    shape_of,
)

Formula = Callable[..., tirx.Expr]


def _relu(x: tirx.Expr) -> tirx.Expr:
    return te.max(x, constant(0, dtype_of(x)))


def _floor_mod(x: tirx.Expr, y: tirx.Expr) -> tirx.Expr:
    if not is_float(dtype_of(x)):
        return tirx.if_then_else(y == 0, y, te.floormod(x, y))
    rest = tirx.Mod(x, y)  # Exact, which x - floor(x / y) * y is not.
    return tirx.Select(te.any(te.all(rest < 0, y > 0), te.all(rest > 0, y < 0)), rest + y, rest)


def _tensors(*operands: te.Tensor) -> tuple[te.Tensor, ...]:
    for each in operands:
        shape_of(each)
    return operands


def _unary(formula: Formula, fractional: bool = False) -> Callable[..., te.Tensor]:
    def unary(raw_tensor: te.Tensor, priority_flag: Any = None, impl_mode: Any = None) -> te.Tensor:
        return apply(formula, *_tensors(raw_tensor), fractional=fractional)

    return unary


def _binary(formula: Formula, fractional: bool = False) -> Callable[..., te.Tensor]:
    return lambda lhs, rhs: apply(formula, *_tensors(lhs, rhs), fractional=fractional)


def _with_scalar(formula: Formula) -> Callable[..., te.Tensor]:
    return lambda raw_tensor, scalar: apply(formula, *_tensors(raw_tensor), number(scalar))


def _ternary(formula: Formula) -> Callable[..., te.Tensor]:
    return lambda tensor_0, tensor_1, tensor_2: apply(formula, *_tensors(tensor_0, tensor_1, tensor_2))


def _bitwise(formula: Formula, *operands: te.Tensor) -> te.Tensor:
    dtypes = {dtype_of(each) for each in _tensors(*operands)}
    if len(dtypes) > 1 or any(map(is_float, dtypes)):
        raise TypeError(f"a bitwise call was given {' and '.join(sorted(dtypes))}; cast to one integer dtype first")
    return elementwise(formula, *operands)


CALLS.update(
    vabs=_unary(te.abs),
    vrelu=_unary(_relu),
    vexp=_unary(te.exp, fractional=True),
    vlog=_unary(te.log, fractional=True),
    vrec=_unary(lambda x: 1 / x, fractional=True),
    vsqrt=_unary(te.sqrt, fractional=True),
    vrsqrt=_unary(lambda x: 1 / te.sqrt(x), fractional=True),
    vadd=_binary(operator.add),
    vsub=_binary(operator.sub),
    vmul=_binary(operator.mul),
    vdiv=_binary(operator.truediv, fractional=True),
    vmod=_binary(_floor_mod),
    vmax=_binary(te.max),
    vmin=_binary(te.min),
    vaddrelu=_binary(lambda x, y: _relu(x + y)),
    vsubrelu=_binary(lambda x, y: _relu(x - y)),
    vadds=_with_scalar(operator.add),
    vmuls=_with_scalar(operator.mul),
    vmaxs=_with_scalar(te.max),
    vmins=_with_scalar(te.min),
    vmla=_ternary(lambda x, y, z: x * y + z),
    vmadd=_ternary(lambda x, y, z: x * z + y),
    vmaddrelu=_ternary(lambda x, y, z: _relu(x * z + y)),
    vand=lambda lhs, rhs: _bitwise(operator.and_, lhs, rhs),
    vor=lambda lhs, rhs: _bitwise(operator.or_, lhs, rhs),
    vnot=lambda raw_tensor: _bitwise(operator.invert, raw_tensor),
)


@call()
def vaxpy(lhs: te.Tensor, rhs: te.Tensor, scalar: Scalar) -> te.Tensor:
    return apply(lambda x, y, a: a * x + y, *_tensors(lhs, rhs), number(scalar))


@call()
def vlrelu(raw_tensor: te.Tensor, alpha: Scalar = 0) -> te.Tensor:
    return apply(lambda x, slope: tirx.Select(x < 0, x * slope, x), *_tensors(raw_tensor), number(alpha))


@call("round_to", "clip")
def round_to(data: te.Tensor, max_value: Scalar, min_value: Scalar) -> te.Tensor:
    return apply(lambda x, high, low: te.min(te.max(x, low), high), *_tensors(data), max_value, min_value)
