"""What a traced function is: a list of operations, free of Python and of any backend.

Every expression has a value at every point of its axes, so both sides of a `where` may be evaluated. Nothing is
promoted or broadcast implicitly: the operands of a primitive have one dtype. A read's indices are int64s from 0, and in
range. Besides the primitives, there are:

- `clamp`: an index, held from 0 to `data - 1`. It is out of range only where a condition discards the element.
- `checked`: an index that comes from data. Outside 0 to `data - 1`, the run fails.
- `cast`, which truncates floats, and `isnan`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opforge.graph import Tensor
from opforge.plugin import Definition
from ops.ir.dimensions import Dim, SymbolicDim
from ops.ir.expressions import Expr, expr, of_size, subexpressions
from ops.ir.indices import Axis

# The primitives, with NumPy's names and meanings. An integer zero divisor gives 0.
OF_FLOATS = {"exp", "expm1", "log", "log1p", "sqrt", "sigmoid", "erf", "divide", "atan2", "sin", "cos", "tan"}
OF_FLOATS |= {"asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
ROUNDINGS = {"floor", "ceil", "trunc", "rint"}
OF_NUMBERS = {"add", "subtract", "multiply", "floor_divide", "mod", "fmod", "power", "maximum", "minimum"}
OF_NUMBERS |= {"negative", "abs", "sign"}
OF_INTEGERS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"}
OF_BOOLS = {"logical_and", "logical_or", "logical_not"}
COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}


@dataclass(frozen=True, eq=False)
class Compute:
    """`output[axes] = body`, or the `combine` of the body over the `reduced` axes, of which none is empty.

    `combine` is `add`, `multiply`, `maximum` or `minimum`, and never of bools. The body need not vary with every axis.
    """

    output: Tensor
    axes: tuple[Axis, ...]
    body: Expr
    combine: str | None = None
    reduced: tuple[Axis, ...] = ()
    # Asks a device not to fuse it into its readers.
    stored: bool = False

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(node.data for node in subexpressions(self.body) if node.op == "read"))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,)

    @cached_property
    def sizes(self) -> list[Dim]:
        """All that may be symbolic."""
        inner = (node.data for node in subexpressions(self.body) if isinstance(node.data, SymbolicDim))
        return [*inner, *shape_over(self.reduced)]


@dataclass(frozen=True, eq=False)
class _OfOneTensor:
    output: Tensor
    source: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,)


class Reshape(_OfOneTensor):
    """The same elements, in row-major order."""


class PortCast(_OfOneTensor):
    """A bfloat16 input to float32, or a float32 result to bfloat16. No other operation sees bfloat16."""


@dataclass(frozen=True, eq=False)
class Apply:
    """A call of a registered op that has a NumPy reference, with all its attrs."""

    outputs: tuple[Tensor, ...]
    definition: Definition
    inputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """A standard ONNX op. `node` is an `onnx.NodeProto`, whose inputs are named by position. One left out is None."""

    outputs: tuple[Tensor, ...]
    node: Any
    inputs: tuple[Tensor | None, ...]
    opset: int


Operation = Compute | Reshape | PortCast | Apply | OnnxNode


@dataclass(frozen=True)
class TracedFunction:
    """`inputs` are the tensors that were traced, less the constants. A tensor with a `value` comes from no operation.

    Each output comes from an operation, and no two are the same tensor.
    """

    name: str
    inputs: tuple[Tensor, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Tensor, ...]
    # The truths that must hold of its symbolic sizes.
    requirements: tuple[Dim, ...] = ()
    # Where it has loops of its own: the same computation without them, as far as that can be told.
    unscheduled: "TracedFunction | None" = None


def constant(value: float | Dim, dtype: str = "int64") -> Expr:
    if isinstance(value, SymbolicDim):
        return cast(of_size(value), dtype)
    with np.errstate(over="ignore"):
        return expr("constant", dtype, data=np.array(value, dtype).item())


def position(axis: Axis) -> Expr:
    return constant(0) if axis.extent == 1 else expr("axis", "int64", data=axis)


def read(tensor: Tensor, *index: Expr) -> Expr:
    return expr("read", tensor.dtype, *index, data=tensor) if tensor.size else constant(0, tensor.dtype)


def cast(value: Expr, dtype: str) -> Expr:
    return value if value.dtype == dtype else expr("cast", dtype, value)


def negated(condition: Expr) -> Expr:
    return condition.args[0] if condition.op == "logical_not" else expr("logical_not", "bool", condition)


def shape_over(axes: tuple[Axis, ...]) -> tuple[Any, ...]:
    return tuple(axis.extent for axis in axes)


def points(axes: frozenset[Axis] | tuple[Axis, ...]) -> Any:
    return math.prod(axis.extent for axis in axes)


def in_order(axes: frozenset[Axis]) -> tuple[Axis, ...]:
    """Outer ones first."""
    return tuple(sorted(axes, key=lambda axis: axis.serial))


def rewrite(root: Expr, replacement: Callable[[Expr], Expr | None]) -> Expr:
    """With each outermost node that has a replacement replaced."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = replacement(node) or expr(node.op, node.dtype, *map(visit, node.args), data=node.data)
        return done[node]

    return visit(root)


def substitute(root: Expr, values: Mapping[Axis, Expr]) -> Expr:
    return rewrite(
        root, lambda node: node if node.axes.isdisjoint(values) else None if node.args else values[node.data]
    )
