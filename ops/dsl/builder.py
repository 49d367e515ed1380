"""The traced function under construction, the conditions that hold at this point of it, and the limits on both."""

import ast
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np

from opforge.graph import Tensor
from opforge.plugin import Registry
from opforge.specs import MAX_RANK, Limits
from ops.dsl.bounds import Bounds
from ops.dsl.refusals import Refusal
from ops.dsl.sizes import largest
from ops.dsl.traced import Compute, Operation, constant, in_order, points, position, read, shape_over
from ops.dsl.values import Array
from ops.ir.dimensions import Dim, less
from ops.ir.expressions import Expr, expr
from ops.ir.indices import Axis
from ops.library.computes import holds

MAX_STEPS = 50_000
# The steps take well under this. It is for work that they undercount.
MAX_CPU_SECONDS = 10
# Beyond these, a part of an expression becomes a tensor of its own. Whatever walks one may then recurse.
MAX_DEPTH, MAX_SIZE = 48, 1500


class Builder:
    """A tensor made of Python floats alone is of `float_dtype`: the widest of the inputs'."""

    def __init__(self, registry: Registry, limits: Limits, inputs: Sequence[Tensor], opset: int) -> None:
        self.registry, self.limits, self.opset = registry, limits, opset
        self.float_dtype = max((each.dtype for each in inputs if each.dtype.is_float), default="float32")
        self.input_sizes = {size for each in inputs for size in each.shape} or {1}
        # Each with the part of the source that made it.
        self.operations: dict[Operation, ast.AST | None] = {}
        self.node: ast.AST | None = None
        self.guards: list[Expr] = []
        # Reductions over the indices of generators, by their results.
        self.hoisted: dict[Tensor, Compute] = {}
        # Whether the message of an `assert` or a `raise` is being made.
        self.is_wording = False
        self._spent, self._deadline = 0.0, time.thread_time() + MAX_CPU_SECONDS

    def spend(self, work: float) -> None:
        self._spent += work
        if self._spent > MAX_STEPS or (work >= 1 and time.thread_time() > self._deadline):
            fix = "use whole tensors, compute, or sum(... for r in range(n)) in place of long loops and lists"
            raise Refusal(f"interpreting the source takes more than {MAX_STEPS} steps; {fix}")

    @contextmanager
    def assuming(self, *conditions: Expr) -> Iterator[None]:
        depth = len(self.guards)
        self.guards += conditions
        try:
            yield
        finally:
            del self.guards[depth:]

    @contextmanager
    def wording(self) -> Iterator[None]:
        before, self.is_wording = self.is_wording, True
        try:
            yield
        finally:
            self.is_wording = before

    def bounds(self, guarded: bool = True) -> Bounds:
        return Bounds(tuple(self.guards) if guarded else (), self.spend)

    def all_of(self, conditions: Sequence[Expr]) -> Expr:
        both = lambda a, b: self.bounded(expr("logical_and", "bool", a, b))  # noqa: E731
        return reduce(both, conditions) if conditions else constant(True, "bool")

    def check_size(self, shape: Sequence[Dim], dtype: str) -> None:
        if len(shape) > MAX_RANK or not holds(*(less(-1, size) for size in shape)):
            problem = f"a tensor cannot have the shape {list(shape[:20])}; give up to {MAX_RANK} sizes, none negative"
            raise Refusal(problem, code="bad_shape")
        size = Tensor("", tuple(max(largest(extent), 1) for extent in shape), dtype).nbytes
        if size > self.limits.max_tensor_bytes:
            problem = f"{dtype}{list(shape)} takes {size} bytes, and the limit is {self.limits.max_tensor_bytes}"
            raise Refusal(f"{problem}; use a smaller shape, or raise OPFORGE_MAX_TENSOR_BYTES", code="tensor_too_large")

    def tensor(self, shape: Sequence[Dim], dtype: str) -> Tensor:
        return Tensor(f"t{len(self.operations)}", tuple(shape), dtype)

    def add(self, operation: Operation) -> None:
        self.spend(5)
        self.operations[operation] = self.node

    def store(
        self, axes: tuple[Axis, ...], body: Expr, combine: str | None = None, reduced: tuple[Axis, ...] = ()
    ) -> Compute:
        self.add(operation := Compute(self.tensor(shape_over(axes), body.dtype), axes, body, combine, reduced))
        return operation

    def hoist(self, body: Expr, combine: str | None = None, reduced: tuple[Axis, ...] = ()) -> Expr:
        """The same element, or its reduction, read from a tensor over the axes that it varies with."""
        inner = self.hoisted.get(body.data) if body.op == "read" else None
        is_nested = inner and inner.combine == combine and body.args == tuple(map(position, inner.axes))
        if inner and is_nested and points(body.axes & set(reduced)) == points(reduced):
            body, reduced = inner.body, reduced + inner.reduced
        operation = self.store(in_order(body.axes - set(reduced)), body, combine, reduced)
        if combine:
            self.hoisted[operation.output] = operation
        return read(operation.output, *map(position, operation.axes))

    def bounded(self, body: Expr) -> Expr:
        self.spend(1)
        return self.hoist(body) if body.depth > MAX_DEPTH or body.size > MAX_SIZE else body

    def view(self, axes: tuple[Axis, ...], body: Expr, weak: bool = False) -> Array:
        """An array that is not stored: its readers compute what they need of it."""
        if axes:
            self.check_size(shape_over(axes), body.dtype)
        self.spend(min(body.size, MAX_SIZE) / 2 if axes else 0)
        return Array(axes, self.bounded(body), weak)

    def array(self, axes: tuple[Axis, ...], body: Expr, weak: bool = False) -> Array:
        """A whole tensor becomes a step. One that reads no data does not, so it can still be proved to be an index."""
        array = self.view(axes, body, weak)
        is_view = body.op == "read" and not any(arg.reads_data for arg in body.args)
        if axes and array.is_whole and body.reads_data and not is_view:
            return Array.of(self.tensor_of(array))
        return array

    def tensor_of(self, array: Array) -> Tensor:
        """Of a whole array."""
        body = array.body
        if body.op == "read" and body.data.shape == array.shape and body.args == tuple(map(position, array.axes)):
            return body.data
        return self.store(array.axes, body).output

    def constant(self, value: np.ndarray) -> Array:
        if value.ndim:
            return Array.of(Tensor.constant("constant", value))
        return Array((), constant(value.item(), value.dtype.name))
