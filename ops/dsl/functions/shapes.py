"""Functions that move elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ops.dsl import values
from ops.dsl.builder import Builder
from ops.dsl.functions.table import builtin
from ops.dsl.operands import as_array, broadcast_axes, operand
from ops.dsl.refusals import Refusal
from ops.dsl.subscripts import subscript
from ops.dsl.traced import Reshape, constant, position
from ops.dsl.values import Array, axis_number, axis_numbers, fresh_axes, integers
from ops.ir.dimensions import Dim, equal, is_static
from ops.ir.expressions import Expr, expr
from ops.library.computes import fits, holds, replaced


def bad_shape(problem: str) -> Refusal:
    return Refusal(problem, code="bad_shape")


def with_number(op: str, index: Expr, number: Dim) -> Expr:
    return expr(op, "int64", index, constant(number))


def _moved(b: Builder, x: Array, shape: Sequence[Dim], source: Callable[[list[Expr]], Sequence[Expr]]) -> Array:
    b.check_size(shape, x.dtype)
    axes = fresh_axes(shape)
    return b.array(axes, x.at(source([position(axis) for axis in axes])))


@builtin("reshape", method=True)
def reshape(b: Builder, x: Any, shape: Any = (), *more: Any) -> Array:
    x, wanted = as_array(b, x), values.sizes((shape, *more) if more else shape, "a size")
    known = math.prod(size for size in wanted[:99] if size != -1)
    sizes = [x.size // known if size == -1 and known else size for size in wanted]
    b.check_size(sizes, x.dtype)
    if wanted.count(-1) > 1 or not fits([math.prod(sizes)], [x.size]):
        raise bad_shape(f"{list(x.shape)} cannot be reshaped to {list(wanted)}; keep its {x.size} elements")
    if [size for size in sizes if size != 1] == [size for size in x.shape if size != 1]:
        axes = fresh_axes(sizes)
        kept = iter(axis for axis in axes if axis.extent != 1)
        return b.array(axes, x.at([position(own if own.extent == 1 else next(kept)) for own in x.axes]))
    if x.is_whole and x.body.reads_data:
        source = b.tensor_of(x)
        b.add(operation := Reshape(b.tensor(sizes, x.dtype), source))
        return Array.of(operation.output)

    def unravelled(index: list[Expr]) -> list[Expr]:
        flat = constant(0)
        for i, size in zip(index, sizes, strict=True):
            flat = expr("add", "int64", with_number("multiply", flat, size), i)
        strides = (math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
        quotients = (with_number("floor_divide", flat, stride) for stride in strides)
        return [with_number("mod", each, n) for each, n in zip(quotients, x.shape, strict=True)]

    return _moved(b, x, sizes, unravelled)


@builtin("ravel", "flatten", method=True)
def ravel(b: Builder, x: Any) -> Array:
    return reshape(b, x, as_array(b, x).size)


@builtin("transpose", "permute", method=True)
def transpose(b: Builder, x: Any, axes: Any = None, *more: Any) -> Array:
    x = as_array(b, x)
    order = tuple(range(x.ndim))[::-1] if axes is None else axis_numbers((axes, *more) if more else axes, x.ndim)
    if len(order) != x.ndim:
        raise bad_shape(f"{list(order)} does not order all {x.ndim} axes; list them all, or use swapaxes")
    return _moved(b, x, [x.shape[axis] for axis in order], lambda i: [i[order.index(n)] for n in range(x.ndim)])


@builtin("swapaxes", method=True)
def swapaxes(b: Builder, x: Any, axis1: Any, axis2: Any) -> Array:
    rank = as_array(b, x).ndim
    first, second = axis_number(axis1, rank), axis_number(axis2, rank)
    return transpose(b, x, [{first: second, second: first}.get(axis, axis) for axis in range(rank)])


@builtin("moveaxis")
def moveaxis(b: Builder, x: Any, source: Any, destination: Any) -> Array:
    rank = as_array(b, x).ndim
    moved = dict(zip(axis_numbers(destination, rank), axis_numbers(source, rank), strict=True))
    rest = (axis for axis in range(rank) if axis not in moved.values())
    return transpose(b, x, [moved[axis] if axis in moved else next(rest) for axis in range(rank)])


@builtin("expand_dims", "unsqueeze", method=True)
def expand_dims(b: Builder, x: Any, axis: Any) -> Array:
    rank = as_array(b, x).ndim + len(integers(axis, "an axis"))
    new = axis_numbers(axis, rank)
    return subscript(b, as_array(b, x), tuple(None if n in new else slice(None) for n in range(rank)))


@builtin("squeeze", method=True)
def squeeze(b: Builder, x: Any, axis: Any = None) -> Array:
    shape = as_array(b, x).shape
    dropped = [n for n, size in enumerate(shape) if size == 1] if axis is None else axis_numbers(axis, len(shape))
    holds(*(1 - equal(size, 1) for size in shape if axis is None and not is_static(size)))
    if not fits([shape[n] for n in dropped], [1] * len(dropped)):
        raise bad_shape(f"the axes {list(dropped)} of {list(shape)} are not all of size 1; squeeze only those")
    return reshape(b, x, [size for n, size in enumerate(shape) if n not in dropped])


@builtin("broadcast_to")
def broadcast_to(b: Builder, x: Any, shape: Any) -> Array:
    x, sizes = as_array(b, x), values.sizes(shape, "a size")
    b.check_size(sizes, x.dtype)
    axes = broadcast_axes([x, Array(fresh_axes(sizes), constant(0))])
    if not fits([axis.extent for axis in axes], sizes):
        raise bad_shape(f"{list(x.shape)} does not broadcast to {list(sizes)}; only sizes of 1 can grow")
    return b.array(axes, x.broadcast_at(axes))


@builtin("flip")
def flip(b: Builder, x: Any, axis: Any = None) -> Array:
    x = as_array(b, x)
    flipped = range(x.ndim) if axis is None else axis_numbers(axis, x.ndim)
    return subscript(b, x, tuple(slice(None, None, -1 if n in flipped else 1) for n in range(x.ndim)))


@builtin("tile")
def tile(b: Builder, x: Any, multiples: Any) -> Array:
    counts = values.sizes(multiples, "a count")
    x = reshape(b, x, (1,) * (len(counts) - as_array(b, x).ndim) + as_array(b, x).shape)
    shape = [size * count for size, count in zip(x.shape, (1,) * (x.ndim - len(counts)) + counts, strict=True)]

    def source(index: list[Expr]) -> list[Expr]:
        return [i if n == m else with_number("mod", i, n) for i, n, m in zip(index, x.shape, shape, strict=True)]

    return _moved(b, x, shape, source)


@builtin("repeat", method=True)
def repeat(b: Builder, x: Any, repeats: Any, axis: Any = None) -> Array:
    x, count = ravel(b, x) if axis is None else as_array(b, x), values.size(repeats, "a count")
    along = axis_number(axis or 0, x.ndim)
    shape = replaced(x.shape, along, x.shape[along] * count)
    return _moved(b, x, shape, lambda i: replaced(i, along, with_number("floor_divide", i[along], count)))


@builtin("take", method=True)
def take(b: Builder, x: Any, indices: Any, axis: Any = None) -> Array:
    x = ravel(b, x) if axis is None else as_array(b, x)
    return subscript(b, x, (*[slice(None)] * axis_number(axis or 0, x.ndim), operand(b, indices)))


@builtin("take_along_axis")
def take_along_axis(b: Builder, x: Any, indices: Any, axis: Any = -1) -> Array:
    x = as_array(b, x)
    if as_array(b, indices).ndim != x.ndim:
        raise bad_shape(f"the indices must have the tensor's rank, {x.ndim}; add axes with None")
    axes = [fresh_axes([size, *[1] * (x.ndim - 1 - n)]) for n, size in enumerate(x.shape)]
    keys = [Array(each, position(each[0])) for each in axes]
    return subscript(b, x, replaced(keys, axis_number(axis, x.ndim), indices))
