"""The tensor IR: each stage is a tensor, with an expression for its elements."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from opforge.dtypes import DType
from opforge.graph import Tensor
from opforge.plugin import Kernel
from ops.ir.dimensions import Dim
from ops.ir.expressions import Expr, expr, literal, subexpressions


@dataclass(eq=False)
class Stage:
    """One tensor. Without a body or an extern kernel it is an input or a constant, and has its buffer."""

    shape: tuple[Dim, ...]
    dtype: DType
    body: Expr | None = None
    node: str = ""
    kernel: Kernel | None = None
    # A reduction's axes are numbered after those of the shape.
    combine: str | None = None
    reduce_shape: tuple[Dim, ...] = ()
    scan: Scan | None = None
    extern: ExternKernel | None = None
    operands: tuple[Stage, ...] = ()
    stored: bool = False
    recomputed: bool = False
    asks_order: bool = False
    pieces: tuple[tuple[Stage, tuple[Dim, ...]], ...] = ()
    buffer: Tensor | None = None
    # The axes from outermost to densest in memory.
    order: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.order = tuple(range(len(self.shape)))

    def reduce(self, combine: str, extents: tuple[Dim, ...], condition: Expr | None = None) -> None:
        """Make the body the term of a reduction, where the condition holds."""
        assert self.body is not None
        nothing = literal(identity_of(combine, self.dtype), self.dtype.arithmetic)
        if 0 in extents:
            self.body = nothing
        else:
            self.body = expr("where", nothing.dtype, condition or literal(True, "bool"), self.body, nothing)
            self.combine, self.reduce_shape = combine, extents

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        return self.buffer.name if self.buffer else self.node

    @property
    def plain(self) -> bool:
        return self.kernel is not None and self.kernel.plain

    @property
    def schedule(self) -> Any:
        return self.kernel and self.kernel.schedule

    @property
    def is_constant(self) -> bool:
        return self.buffer is not None and self.buffer.value is not None

    @property
    def is_view(self) -> bool:
        """Whether it only moves another's elements."""
        return self.combine is None and self.reads == [self.body]

    @cached_property
    def reads(self) -> list[Expr]:
        return [node for node in subexpressions(self.body) if node.op == "read"] if self.body else []


def identity_of(combine: str, dtype: str) -> Any:
    """What a reduction over nothing gives."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    least, most = (-math.inf, math.inf) if DType(dtype).is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return most if combine == "minimum" else least


def copy_of(source: Stage) -> Stage:
    axes = [expr("axis", "int64", data=axis) for axis in range(len(source.shape))]
    body = expr("read", source.dtype.arithmetic, *axes, data=source)
    return Stage(source.shape, source.dtype, body, source.node, source.kernel)


@dataclass(frozen=True)
class Scan:
    """Marks a stage as the running `add` or `multiply` of its body along an axis."""

    combine: str
    axis: int
    exclusive: bool
    reverse: bool


@dataclass(frozen=True, eq=False)
class ExternKernel:
    """Marks a stage that no formula by index gives. Each device has its own code for the `name`."""

    name: str
    settings: Mapping[str, Any]


def storage_order(stage: Stage) -> list[int]:
    return [axis for axis in stage.order if stage.shape[axis] != 1]
