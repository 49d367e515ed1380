"""Views that keep every element, copies, and casts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.pytorch.operands import (
    Axes,
    Int,
    Ints,
    axes_of,
    axis_of,
    broadcast,
    expanded,
    is_number,
    product,
    quotient,
    reshaped,
    size_of,
    sizes_of,
    swapped,
    tensor,
    transposed,
)
from workers.converters.pytorch.operators import always, if_unchanged, maps, unless_strides_forbid
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import TensorType


def view(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """With the operator that gives the same as a copy."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name, dot, overload = names.split()[0].partition(".")
        maps(f"{name}_copy{dot}{overload}", moves=True)(function)
        return maps(names, view=always, moves=True)(function)

    return register


def _same(g: GraphBuilder, x: Value, *storage: Any, copy: bool = False) -> Value:
    """The other arguments say how the result is stored, and it is cast to the dtype that the file states."""
    return x


view("alias")(_same)
view("detach positive lift_fresh resolve_conj resolve_neg _conj conj real data")(_same)
maps("clone lift_fresh_copy _to_copy conj_physical", moves=True)(_same)
maps("contiguous to.dtype to.device to.dtype_layout to.other type_as", view=if_unchanged, moves=True)(_same)


@maps("copy", moves=True)
def copy(g: GraphBuilder, x: Value, src: Any, non_blocking: bool = False) -> Value:
    values = tensor(g, src, x.dtype)
    return expanded(
        g, squeeze(g, values, list(range(values.rank - x.rank))) if values.rank > x.rank else values, sizes_of(g, x)
    )


@maps("reshape", view=unless_strides_forbid, moves=True)
@view("view _unsafe_view")
def reshape(g: GraphBuilder, x: Value, sizes: Sequence[Int], *, result: TensorType) -> Value:
    """A size of -1 is worked out here where it can be, since that keeps the others known."""
    return reshaped(
        g, x, [size if stated is None else stated for size, stated in zip(sizes, result.shape or (), strict=True)]
    )


@maps("reshape_as view_as", view=unless_strides_forbid, moves=True)
def reshape_as(g: GraphBuilder, x: Value, other: Value) -> Value:
    return reshaped(g, x, sizes_of(g, other))


@maps("flatten.using_ints ravel", view=unless_strides_forbid, moves=True)
def flatten(g: GraphBuilder, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    sizes, first, last = sizes_of(g, x), axis_of(x, start_dim), axis_of(x, end_dim)
    if x.rank and first == last:
        return x
    return reshaped(g, x, [*sizes[:first], product(sizes[first : last + 1]), *sizes[last + 1 :]])


@maps("unflatten.int", view=always, moves=True)
def unflatten(g: GraphBuilder, x: Value, dim: int, sizes: Sequence[Int]) -> Value:
    old, axis = sizes_of(g, x), axis_of(x, dim)
    others = product([each for each in sizes if not is_number(each, -1)])
    sizes = [quotient(old[axis], others) if is_number(each, -1) else each for each in sizes]
    return reshaped(g, x, [*old[:axis], *sizes, *old[axis + 1 :]])


@view("unsqueeze")
def unsqueeze(g: GraphBuilder, x: Value, dim: int) -> Value:
    return g.Unsqueeze(x, [axis_of(x, dim, 1)])


def squeeze(g: GraphBuilder, x: Value, axes: Ints) -> Value:
    return g.Squeeze(x, axes) if axes else x


@view("squeeze")
@view("squeeze.dim")
@view("squeeze.dims")
def squeeze_ones(g: GraphBuilder, x: Value, dim: Axes = None, *, result: TensorType) -> Value:
    """An axis of symbolic size stays, even where the request fixes it at 1."""
    ones = [axis for axis in axes_of(x, dim) if x.dims[axis] == 1 and dim != []]
    dropped, stated = list[int](), list(result.shape or ())
    for axis in range(x.rank):
        rest = stated[axis - len(dropped) :]
        if axis in ones and len(rest) < x.rank - axis and (rest[:1] != [None] or _only_fit(x, axis, ones, rest)):
            dropped.append(axis)
    return squeeze(g, x, dropped)


def _only_fit(x: Value, axis: int, ones: Ints, rest: Sequence[int | None]) -> bool:
    """Whether the axes after this one are too few to be dropped in its place."""
    return sum(each > axis for each in ones) < x.rank - axis - len(rest)


@view("permute")
def permute(g: GraphBuilder, x: Value, dims: Ints) -> Value:
    return transposed(g, x, [axis_of(x, dim) for dim in dims])


view("transpose.int swapaxes swapdims")(swapped)
view("t")(lambda g, x: swapped(g, x, 0, -1))
maps("mT mH adjoint", view=always)(lambda g, x: swapped(g, x) if x.rank else x)
maps("numpy_T matrix_H", view=always)(lambda g, x: transposed(g, x, range(x.rank)[::-1]))


@maps("movedim.int movedim.intlist moveaxis.int moveaxis.intlist", view=always, moves=True)
def movedim(g: GraphBuilder, x: Value, source: int | Ints, destination: int | Ints) -> Value:
    sources, places = ([axis_of(x, dim) for dim in np.atleast_1d(each)] for each in (source, destination))
    moved, rest = dict(zip(places, sources, strict=True)), (axis for axis in range(x.rank) if axis not in sources)
    return transposed(g, x, [moved[axis] if axis in moved else next(rest) for axis in range(x.rank)])


@view("expand broadcast_to")
def expand(g: GraphBuilder, x: Value, size: Sequence[Int], *, implicit: bool = False) -> Value:
    own = [None] * (len(size) - x.rank) + list(x.dims)
    if len(size) == x.rank and all(
        n != 1 or is_number(m, 1) or is_number(m, -1) for n, m in zip(own, size, strict=True)
    ):
        return x
    return expanded(g, x, [size_of(g, x, axis - len(size)) if is_number(n, -1) else n for axis, n in enumerate(size)])


maps("expand_as", view=always, moves=True)(lambda g, x, other: expand(g, x, sizes_of(g, other)))
maps("broadcast_tensors", view=always)(broadcast)


@maps("meshgrid meshgrid.indexing", view=always)
def meshgrid(g: GraphBuilder, tensors: Sequence[Value], *, indexing: str = "ij") -> list[Value]:
    if indexing not in ("ij", "xy"):
        raise unsupported(f'the indexing "{indexing}"')
    axes = list(range(len(tensors)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    shapes = (
        [size_of(g, x, 0) if axis == own else 1 for axis in range(len(axes))]
        for x, own in zip(tensors, axes, strict=True)
    )
    return broadcast(g, [reshaped(g, x, shape) for x, shape in zip(tensors, shapes, strict=True)])


def at_least(g: GraphBuilder, x: Any, rank: int) -> Any:
    if isinstance(x, list):
        return [at_least(g, each, rank) for each in x]
    while x.rank < rank:
        x = g.Unsqueeze(x, [2 if x.rank == 2 else 0])
    return x


for rank in (1, 2, 3):
    maps(f"atleast_{rank}d atleast_{rank}d.Sequence", view=always)(lambda g, x, *, rank=rank: at_least(g, x, rank))
