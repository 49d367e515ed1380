"""Ops that read or write by index. A real index is checked against the real size, and padding is made harmless."""

from collections.abc import Sequence
from typing import Any

from opforge.graph import Tensor
from ops.ir.dimensions import Dim, at_most, most
from ops.library.computes import normalize_axis, replaced
from workers.compiler.lowering.bounded import tensors
from workers.compiler.lowering.bounded.tensors import Value, bounded, masked, padded, sizes_of
from workers.compiler.lowering.decompositions.blocks import cast
from workers.compiler.lowering.nodes import Lowering
from workers.compiler.lowering.shape_rules import Site, no_shape_rule, shape_rule

# No axis is this long, so the static op fails the run on it.
OUTSIDE = 2**48


def _resolved(g: Lowering, indices: Value, extents: Dim | Tensor, padding: Any = 0) -> Tensor:
    """Counted from the start of axes with these real sizes."""
    given = cast(g, padded(indices), "int64")
    position = g.Where(g.Less(given, 0), g.Add(given, extents), given)
    inside = g.And(g.GreaterOrEqual(position, 0), g.Less(position, extents))
    return masked(g, bounded(g, g.Where(inside, position, OUTSIDE), sizes_of(indices)), padding)


def _depth(indices: Value) -> int:
    depth = sizes_of(indices)[-1]
    if not isinstance(depth, int):
        raise no_shape_rule("the length of each index")
    return depth


def _covering(g: Lowering, x: Value, sizes: Sequence[Dim], axis: int, extent: int) -> Tensor:
    """With this extent on the axis, and on each other axis room for the sizes, which the real ones must reach."""
    own = sizes_of(x)
    covers = (at_most(size, have) for at, (size, have) in enumerate(zip(sizes, own, strict=True)) if at != axis)
    shape = list(map(max, tensors.room_for(own), tensors.room_for(sizes)))
    return tensors.guarded(g, tensors.fitted(g, padded(x), replaced(shape, axis, extent)), *covers)


@shape_rule("Gather")
def gather(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    g, own = site.g, sizes_of(x)
    axis = normalize_axis(axis, len(own))
    positions = masked(g, indices, 0) if tensors.is_static([own[axis]]) else _resolved(g, indices, own[axis])
    return bounded(g, site.run(padded(x), positions)[0], (*own[:axis], *sizes_of(indices), *own[axis + 1 :]))


@shape_rule("GatherElements")
def gather_elements(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    g, own = site.g, sizes_of(x)
    axis = normalize_axis(axis, len(own))
    source = _covering(g, x, sizes_of(indices), axis, most(own[axis]))
    return bounded(g, site.run(source, _resolved(g, indices, own[axis]))[0], sizes_of(indices))


@shape_rule("GatherND")
def gather_nd(site: Site, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    g, own, end = site.g, sizes_of(x), batch_dims + _depth(indices)
    batch = [tensors.agreed(pair) for pair in zip(own[:batch_dims], sizes_of(indices), strict=False)]
    index_sizes = (*batch, *sizes_of(indices)[batch_dims:])
    indices = bounded(g, tensors.conformed(g, indices, index_sizes), index_sizes)
    positions = _resolved(g, indices, g.numbers.vector(own[batch_dims:end]))
    (result,) = site.run(tensors.conformed(g, x, (*batch, *own[batch_dims:])), positions)
    return bounded(g, result, (*index_sizes[:-1], *own[end:]))


@shape_rule("Scatter", "ScatterElements")
def scatter_elements(site: Site, x: Value, indices: Value, updates: Value, *, axis: int = 0, **_: Any) -> Value:
    """The padding's updates go to a spare place past the end of the axis, here and in ScatterND."""
    g, own = site.g, sizes_of(x)
    axis = normalize_axis(axis, len(own))
    spare = most(own[axis])
    target = _covering(g, x, sizes_of(indices), axis, spare + 1)
    positions = _resolved(g, indices, own[axis], spare)
    return bounded(g, site.run(target, positions, tensors.conformed(g, updates, sizes_of(indices)))[0], own)


@shape_rule("ScatterND")
def scatter_nd(site: Site, x: Value, indices: Value, updates: Value, **_: Any) -> Value:
    g, own, depth = site.g, sizes_of(x), _depth(indices)
    spare = most(own[0])
    target = tensors.fitted(g, padded(x), replaced(tensors.room_for(own), 0, spare + 1))
    positions = _resolved(g, indices, g.numbers.vector(own[:depth]), [spare, *[0] * (depth - 1)])
    rows = tensors.conformed(g, updates, (*sizes_of(indices)[:-1], *own[depth:]))
    return bounded(g, site.run(target, positions, rows)[0], own)


@shape_rule("OneHot")
def one_hot(site: Site, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (result,), sizes = site.run(padded(indices), padded(depth), padded(values)), list(sizes_of(indices))
    axis = normalize_axis(axis, len(result.shape))
    sizes.insert(axis, result.shape[axis])
    return bounded(site.g, result, sizes)


@shape_rule("RoiAlign")
def roi_align(site: Site, x: Value, regions: Value, images: Value, **_: Any) -> Value:
    if not isinstance(x, Tensor):
        raise no_shape_rule("the size of the images")
    g, count = site.g, tensors.agreed([sizes_of(regions)[0], sizes_of(images)[0]])
    pairs = ((regions, (count, 4)), (images, (count,)))
    (result,) = site.run(x, *(masked(g, bounded(g, tensors.conformed(g, each, n), n), 0) for each, n in pairs))
    return bounded(g, result, (count, *result.shape[1:]))
