"""Comparisons, selections and logic. They read rounded values, so that a float16 0.1 equals the scalar 0.1."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tvm import te, tirx

from workers.tvm_code.huawei.dsl.calls import call
from workers.tvm_code.huawei.dsl.precision import (
    Scalar,
    apply,
    common_dtype,
    convert,
    dtype_of,
    elementwise,
    is_float,
    shape_of,
)
from workers.tvm_code.huawei.dsl.shapes import broadcast

Operand: TypeAlias = te.Tensor | Scalar

COMPARISONS = {"eq": tirx.EQ, "ne": tirx.NE, "lt": tirx.LT, "le": tirx.LE, "gt": tirx.GT, "ge": tirx.GE}
LOGIC = {"logic_and": tirx.And, "logic_or": tirx.Or, "logic_not": tirx.Not}
BITS = 8


def _chosen(name: str, table: Mapping[str, Any], key: str) -> Any:
    if key not in table:
        raise ValueError(f"{name} is {key!r}; it must be one of {', '.join(table)}")
    return table[key]


def _packed(truths: te.Tensor) -> te.Tensor:
    """Eight truths to a byte along the last axis, the first in the lowest bit."""
    *outer, last = shape_of(truths)
    if last % BITS:
        raise ValueError(f"the last size is {last}; mode 'bit' needs a multiple of {BITS}")

    def byte(*index: tirx.Expr) -> tirx.Expr:
        bits = (truths(*index[:-1], index[-1] * BITS + bit).astype("int32") * 2**bit for bit in range(BITS))
        return functools.reduce(operator.add, bits).astype("uint8")

    return te.compute([*outer, last // BITS], byte)


def _unpacked(mask: te.Tensor) -> te.Tensor:
    def truth(*index: tirx.Expr) -> tirx.Expr:
        return (mask(*index[:-1], index[-1] // BITS).astype("int32") >> index[-1] % BITS & 1) > 0

    *outer, last = shape_of(mask)
    return te.compute([*outer, last * BITS], truth)


@call()
def vcmp(lhs: te.Tensor, rhs: Operand, operation: str = "lt", mode: str = "bool") -> te.Tensor:
    compare = _chosen("operation", COMPARISONS, operation)
    finish: Callable[[te.Tensor], te.Tensor] = _chosen("mode", {"bool": lambda truths: truths, "bit": _packed}, mode)
    if not isinstance(rhs, te.Tensor):
        # float64 holds any scalar that an integer is compared with, such as 2.5 or 300.
        rhs = broadcast(rhs, shape_of(lhs), dtype_of(lhs) if is_float(dtype_of(lhs)) else "float64")
    dtype = common_dtype(dtype_of(lhs), dtype_of(rhs)).replace("bool", "uint8")
    return finish(elementwise(lambda x, y: compare(x.astype(dtype), y.astype(dtype)), lhs, rhs))


@call()
def vsel(condition: te.Tensor, lhs: Operand, rhs: Operand) -> te.Tensor:
    shape_of(condition)
    if dtype_of(condition) not in ("bool", "uint8"):
        raise TypeError(f"the condition is {dtype_of(condition)}; give the bool or uint8 result of vcmp")
    truths = condition if dtype_of(condition) == "bool" else _unpacked(condition)
    if not isinstance(lhs, te.Tensor) and not isinstance(rhs, te.Tensor):
        lhs = broadcast(lhs, shape_of(truths), "float16")
    return apply(lambda truth, x, y: tirx.Select(truth > 0, x, y), truths, lhs, rhs)


@call()
def vcmpsel(
    lhs: te.Tensor, rhs: Operand = None, operation: str = "lt", slhs: Operand = None, srhs: Operand = None
) -> te.Tensor:
    rhs = 2.0 if rhs is None else rhs
    slhs = lhs if slhs is None else slhs
    if srhs is None:
        srhs = rhs if isinstance(rhs, te.Tensor) else 0.0
    truths = vcmp(lhs, rhs, operation)
    if isinstance(slhs, te.Tensor) or isinstance(srhs, te.Tensor):
        return vsel(truths, slhs, srhs)
    # `lhs` is an operand only to give the result its dtype.
    return apply(lambda truth, _, x, y: tirx.Select(truth > 0, x, y), truths, lhs, slhs, srhs)


@call()
def vlogic(lhs: te.Tensor, rhs: te.Tensor | None = None, operation: str = "logic_and") -> te.Tensor:
    formula = _chosen("operation", LOGIC, operation)
    operands = [lhs] if operation == "logic_not" else [lhs, rhs]
    return elementwise(lambda *values: formula(*(convert(each, "bool") for each in values)), *operands)
