"""A compute by index, as ops on whole tensors. An expression becomes a tensor over the axes that it varies with."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from opforge.graph import Tensor
from ops.dsl.traced import Compute, points
from ops.ir.expressions import Expr, expr, of_size
from ops.ir.indices import Axis
from workers.exporters.custom.primitives import checked_index, primitive, reduction, strided
from workers.exporters.custom.script import Operand, Script, integers


@dataclass(frozen=True)
class Laid:
    """A tensor whose dimensions are these axes."""

    operand: Operand
    axes: tuple[Axis, ...] = ()


class ComputeWriter:
    def __init__(self, script: Script, operation: Compute, operand_of: Callable[[Tensor], Operand]) -> None:
        self.script, self.operation, self.operand_of = script, operation, operand_of
        self.done: dict[Expr, Laid] = {}

    def result(self) -> Operand:
        operation = self.operation
        value = self._product() or self._reduced() if operation.combine else self.value(operation.body)
        return self._filled(value, operation.axes)

    def value(self, node: Expr) -> Laid:
        if node not in self.done:
            self.done[node] = self._value(node)
        return self.done[node]

    def _value(self, node: Expr) -> Laid:
        add = self.script.add
        if node.op == "constant":
            return Laid(np.array(node.data, node.dtype))
        if node.op == "size":
            return Laid(integers(node.data))
        if node.op == "axis":
            return Laid(add("Range", integers(0), integers(node.data.extent), integers(1)), (node.data,))
        if node.op == "read":
            return self._read(node.data, node.args)
        values = [self.value(each) for each in node.args]
        axes = self._ordered(axis for each in values for axis in each.axes)
        operands = [self._broadcastable(each, axes) for each in values]
        if node.op == "clamp":
            return Laid(add("Min", add("Max", *operands, integers(0)), integers(node.data - 1)), axes)
        if node.op == "checked":
            return Laid(add(checked_index, *operands, integers(node.data)), axes)
        self.script.will_hold(points(axes) * node.dtype.itemsize)
        return Laid(add(primitive, *operands, name=node.op, dtype=node.dtype), axes)

    def _ordered(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        present = set(axes)
        return tuple(axis for axis in (*self.operation.axes, *self.operation.reduced) if axis in present)

    def _placed(self, value: Laid, axes: Sequence[Axis | None]) -> Operand:
        """With these dimensions, of size 1 where it does not vary."""
        operand, order = value.operand, [value.axes.index(axis) for axis in axes if axis in value.axes]
        if order != sorted(order):
            operand = self.script.add("Transpose", operand, perm=order)
        missing = [place for place, axis in enumerate(axes) if axis not in value.axes]
        return self.script.add("Unsqueeze", operand, missing) if missing else operand

    def _broadcastable(self, value: Laid, axes: Sequence[Axis]) -> Operand:
        return self._placed(value, axes[min(map(axes.index, value.axes), default=len(axes)) :])

    def _filled(self, value: Laid, axes: Sequence[Axis]) -> Operand:
        repeats = [1 if axis in value.axes else axis.extent for axis in axes]
        operand = self._placed(value, axes)
        return self.script.add("Expand", operand, repeats) if any(n != 1 for n in repeats) else operand

    def _reduced(self) -> Laid:
        body, reduced = self.value(self.operation.body), self.operation.reduced
        kept = self._ordered(axis for axis in body.axes if axis not in reduced)
        operand, places = self._filled(body, (*kept, *reduced)), list(range(len(kept), len(kept) + len(reduced)))
        return Laid(self.script.add(reduction, operand, combine=self.operation.combine, axes=places), kept)

    def _product(self) -> Laid | None:
        """A sum of products is a MatMul, which never holds all the products at once."""
        body, reduced = self.operation.body, self._ordered(axis for axis in self.operation.reduced if axis.extent != 1)
        if (self.operation.combine, body.op) != ("add", "multiply") or not body.dtype.is_float or not reduced:
            return None
        if not all(factor.axes.issuperset(reduced) for factor in body.args):
            return None
        left, right = map(self.value, body.args)
        row, column = (
            next((axis for axis in ours.axes[::-1] if axis not in theirs.axes and axis.extent != 1), None)
            for ours, theirs in ((left, right), (right, left))
        )
        batch = self._ordered({*left.axes, *right.axes}.difference(reduced, (row, column)))
        first, second = self._placed(left, (*batch, row, *reduced)), self._placed(right, (*batch, *reduced, column))
        if len(reduced) > 1:
            first = self.script.add("Reshape", first, [0] * (len(batch) + 1) + [-1])
            second = self.script.add("Reshape", second, [0] * len(batch) + [-1, column.extent if column else 1])
        product = self.script.add("MatMul", first, second)
        if unused := [len(batch) + place for place, axis in enumerate((row, column)) if axis is None]:
            product = self.script.add("Squeeze", product, unused)
        return Laid(product, (*batch, *filter(None, (row, column))))

    def _read(self, tensor: Tensor, index: Sequence[Expr]) -> Laid:
        add, operand = self.script.add, self.operand_of(tensor)
        # Each dimension of the operand so far: an axis, or the tensor's own dimension that is still to be indexed.
        layout: list[Axis | int] = list(range(len(index)))
        for dims in _groups(index):
            first, last_axes = dims[0], self.operation.axes[dims[0] - len(index) :][:1]
            if len(dims) == 1 and (line := _line(index[first])) and (axis := line[0]) and line[1] > 0:
                stride, start = line[1:]
                place = layout.index(first)
                if (stride, start, axis.extent) != (1, 0, tensor.shape[first]):
                    operand = add(strided, operand, [start], [axis.extent], [stride], axis=place)
                layout[place] = axis
                continue
            # A batch of one stays where it is.
            has_axis = len(index) - first <= len(self.operation.axes)
            is_lined_up = has_axis and last_axes[0].extent == tensor.shape[first] == 1
            if is_lined_up and index[first].op == "constant":
                layout[layout.index(first)] = last_axes[0]
                continue
            if len(dims) > 1:
                others = [each for each in layout if each not in dims]
                operand = add("Transpose", operand, perm=[layout.index(each) for each in (*others, *dims)])
                operand, layout = add("Reshape", operand, [0] * len(others) + [-1]), [*others, first]
            places, place = self.value(_flat_index(tensor, index, dims)), layout.index(first)
            # The index may have a batch of one too.
            if units := [at for at, axis in enumerate(places.axes) if axis.extent == 1]:
                places = Laid(add("Squeeze", places.operand, units), tuple(a for a in places.axes if a.extent != 1))
            operand = add("Gather", operand, places.operand, axis=place)
            layout[place : place + 1] = places.axes
        value = Laid(operand, tuple(each for each in layout if isinstance(each, Axis)))
        self.script.will_hold(points(value.axes) * tensor.dtype.itemsize)
        return value


def _groups(index: Sequence[Expr]) -> list[list[int]]:
    """Dimensions whose indices share an axis must be indexed together."""
    groups: list[list[int]] = []
    for dim, each in enumerate(index):
        linked = [group for group in groups if any(each.axes & index[other].axes for other in group)]
        groups = [group for group in groups if group not in linked]
        groups.append(sorted([dim, *(other for group in linked for other in group)]))
    return groups


def _flat_index(tensor: Tensor, index: Sequence[Expr], dims: Sequence[int]) -> Expr:
    flat = index[dims[0]]
    for dim in dims[1:]:
        size = of_size(tensor.shape[dim])
        flat = expr("add", "int64", expr("multiply", "int64", flat, size), index[dim])
    return flat


def _line(node: Expr) -> tuple[Axis | None, int, int] | None:
    """An index as `stride * axis + start`, if it is one."""
    if node.op in ("constant", "axis"):
        return (None, 0, node.data) if node.op == "constant" else (node.data, 1, 0)
    if node.op not in ("add", "subtract", "multiply") or len(node.axes) > 1:
        return None
    x, y = map(_line, node.args)
    if x is None or y is None or (node.op == "multiply" and x[0] and y[0]):
        return None
    if node.op == "multiply":
        return x[0] or y[0], x[1] * y[2] + y[1] * x[2], x[2] * y[2]
    sign = 1 if node.op == "add" else -1
    return x[0] or y[0], x[1] + sign * y[1], x[2] + sign * y[2]
