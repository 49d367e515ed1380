"""Whole-tensor computes that ops of several frameworks share."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.errors import invalid
from ops.ir.dimensions import Dim, equal, is_static, least
from ops.ir.stages import Scan
from ops.library import computes
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, normalize_axis, number, replaced, shape_of, widen


def cast(x: te.Tensor, dtype: str) -> te.Tensor:
    return x if dtype_of(x) == dtype else compute(shape_of(x), lambda i: x(*i).astype(dtype))


def ravel(index: Sequence[PrimExpr], shape: Sequence[Dim]) -> PrimExpr:
    """An element's number, in row-major order."""
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))


def unravel(flat: PrimExpr, shape: Sequence[Dim]) -> Indices:
    return tuple(flat // (math.prod(shape[axis + 1 :]) or 1) % (n or 1) for axis, n in enumerate(shape))


def reshape(x: te.Tensor, shape: Sequence[Dim]) -> te.Tensor:
    source = shape_of(x)
    if not computes.holds(equal(math.prod(shape), math.prod(source))):
        raise invalid("bad_shape", "shape", f"{list(source)} cannot be reshaped to {list(shape)}; the sizes differ")
    if is_static(*source, *shape):
        return compute(shape, lambda index: x(*unravel(ravel(index, shape), source)))

    def element(index: Indices) -> PrimExpr:
        point: list[PrimExpr] = []
        for before, after in _runs_alike(source, shape):
            flat, sizes = ravel(index[after], shape[after]), source[before]
            if sizes:
                top = computes.in_range(flat // (math.prod(sizes[1:]) or 1), sizes[0])
                point += [top, *unravel(flat, sizes)[1:]]
        return x(*point)

    return compute(shape, element)


def _runs_alike(source: Sequence[Dim], shape: Sequence[Dim]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold as many elements on both sides. No index need be divided across them."""
    ends = [(i, j) for i in range(len(source) + 1) for j in range(len(shape) + 1)]
    start = (0, 0)
    for i, j in ends[:-1]:
        is_next = i >= start[0] and j >= start[1] and (i, j) != start
        if is_next and 0 not in (*source, *shape) and _splits_alike(source, shape, i, j):
            yield slice(start[0], i), slice(start[1], j)
            start = i, j
    yield slice(start[0], None), slice(start[1], None)


def _splits_alike(source: Sequence[Dim], shape: Sequence[Dim], i: int, j: int) -> bool:
    return math.prod(source[:i]) == math.prod(shape[:j]) or math.prod(source[i:]) == math.prod(shape[j:])


def conformed(x: te.Tensor, shape: Sequence[Dim]) -> te.Tensor:
    """The same tensor, in a shape that is required to equal its own."""
    own = shape_of(x)
    return x if own == tuple(shape) else compute(shape, lambda index: x(*map(computes.in_range, index, own)))


def transpose(x: te.Tensor, order: Sequence[int], stored: bool = False) -> te.Tensor:
    shape = shape_of(x)
    return compute([shape[axis] for axis in order], lambda i: x(*(i[at] for at in np.argsort(order))), stored=stored)


def tile(x: te.Tensor, multiples: Sequence[Dim]) -> te.Tensor:
    shape = shape_of(x)
    tiled = [extent * count for extent, count in zip(shape, multiples, strict=True)]
    return compute(tiled, lambda index: x(*(i % (extent or 1) for i, extent in zip(index, shape, strict=True))))


def concat(tensors: Sequence[te.Tensor], axis: int) -> te.Tensor:
    first = shape_of(tensors[0])
    axis = normalize_axis(axis, len(first))
    for position, shape in enumerate(map(shape_of, tensors)):
        if len(shape) != len(first) or not computes.fits(replaced(shape, axis, 0), replaced(first, axis, 0)):
            problem = f"{list(shape)} does not fit {list(first)}; the shapes may differ only on axis {axis}"
            raise invalid("bad_shape", f"inputs[{position}].shape", problem)
    first = tuple(map(computes.agreed, *map(shape_of, tensors)))
    parts = [tensor for tensor in tensors if shape_of(tensor)[axis]] or list(tensors[:1])
    parts = [conformed(part, replaced(first, axis, shape_of(part)[axis])) for part in parts]
    *starts, total = accumulate((shape_of(part)[axis] for part in parts), initial=0)
    return compute(
        replaced(first, axis, total),
        lambda i: computes.choose(i[axis], starts, lambda n: parts[n](*replaced(i, axis, i[axis] - starts[n]))),
        pieces=tuple((part, replaced([0] * len(first), axis, at)) for part, at in zip(parts, starts, strict=True)),
    )


def scan(x: te.Tensor, combine: str, axis: int, exclusive: bool, reverse: bool) -> te.Tensor:
    running = Scan(combine, normalize_axis(axis, x.ndim), exclusive, reverse)
    return compute(shape_of(x), lambda i: x(*i), scan=running)


_product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))
REDUCERS = {"add": te.sum, "multiply": _product, "maximum": te.max, "minimum": te.min}


def reduce(
    x: te.Tensor, combine: str, axes: Sequence[int], term: Callable[[PrimExpr], PrimExpr] = lambda value: value
) -> te.Tensor:
    """Combine `term(x)` over the axes, which stay with size 1. float16 gives float32."""
    shape = shape_of(x)
    if dtype_of(x) == "bool":  # TVM has no least or greatest bool.
        return reduce(compute(shape, lambda i: x(*i).astype("uint8")), combine, axes, term)
    if not axes:
        return compute(shape, lambda i: term(widen(x(*i))))
    inner = dict(zip(axes, computes.reduce_axes([shape[axis] for axis in axes]), strict=True))

    def element(index: Indices) -> PrimExpr:
        value = x(*(inner.get(axis, i) for axis, i in enumerate(index)))
        return REDUCERS[combine](term(widen(value)), axis=list(inner.values()))

    return compute([1 if axis in inner else extent for axis, extent in enumerate(shape)], element)


def matmul(
    x: te.Tensor,
    y: te.Tensor,
    adj_x: bool = False,
    adj_y: bool = False,
    factor: Callable[[PrimExpr], PrimExpr] = lambda value: value,
) -> te.Tensor:
    *x_batch, rows, depth = _as_matrix(x, adj_x, 0)
    *y_batch, y_depth, columns = _as_matrix(y, adj_y, 1)
    if not computes.holds(equal(depth, y_depth)):
        problem = f"{list(shape_of(x))} and {list(shape_of(y))} have the inner sizes {depth} and {y_depth}"
        raise invalid("bad_shape", "inputs", f"{problem}; make them equal, or transpose one of the two")
    (k,), space = computes.reduce_axes([computes.agreed(depth, y_depth)]), computes.broadcast_shape(x_batch, y_batch)
    x_term, y_term = (k if depth == y_depth else computes.in_range(k.var, size) for size in (depth, y_depth))

    def element(index: Indices) -> PrimExpr:
        batch, (i, j) = index[:-2], index[-2:]
        left = x(*computes.broadcast_index(x_batch, batch, space), *((x_term, i) if adj_x else (i, x_term)))
        right = y(*computes.broadcast_index(y_batch, batch, space), *((j, y_term) if adj_y else (y_term, j)))
        return te.sum(factor(left) * factor(right), axis=k)

    return compute((*space, rows, columns), element)


def _as_matrix(x: te.Tensor, adjoint: bool, position: int) -> tuple[Dim, ...]:
    shape = shape_of(x)
    if len(shape) < 2:
        raise invalid("bad_shape", f"inputs[{position}].shape", f"{list(shape)} is no matrix; give two or more sizes")
    return (*shape[:-2], shape[-1], shape[-2]) if adjoint else shape


def read_padded(x: te.Tensor, index: Indices, fill: float | te.Tensor, padded_axes: Sequence[int]) -> PrimExpr:
    """`x[index]`, or `fill` where the index is outside the tensor on one of these axes."""
    shape = shape_of(x)
    inside = [condition for axis in padded_axes for condition in (index[axis] >= 0, index[axis] < shape[axis])]
    outside = fill() if isinstance(fill, te.Tensor) else number(fill, dtype_of(x))
    return tirx.if_then_else(tirx.all(*inside), x(*index), outside) if inside else x(*index)


def pad(
    x: te.Tensor, before: Sequence[Dim], after: Sequence[Dim], fill: float | te.Tensor = 0, **notes: Any
) -> te.Tensor:
    padded_axes = [axis for axis, widths in enumerate(zip(before, after, strict=True)) if any(widths)]
    if not (padded_axes or notes):
        return x
    return compute(
        [sum(parts) for parts in zip(before, shape_of(x), after, strict=True)],
        lambda i: read_padded(x, tuple(a - b for a, b in zip(i, before, strict=True)), fill, padded_axes),
        pieces=((x, tuple(before)),) if min(map(least, (*before, *after))) >= 0 else (),
        **notes,
    )
