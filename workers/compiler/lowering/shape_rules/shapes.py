"""Ops that read shapes, or make a tensor to one."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import Dim, SymbolicDim, at_most, divided, equal, maximum, select, steps_within, total
from ops.library.computes import normalize_axis
from workers.compiler.lowering.bounded import tensors
from workers.compiler.lowering.bounded.tensors import Bounded, Value, bounded, padded, sizes_of
from workers.compiler.lowering.decompositions.blocks import cast
from workers.compiler.lowering.nodes import Lowering
from workers.compiler.lowering.shape_rules import Site, no_shape_rule, require_bound, shape_rule


def as_sizes(g: Lowering, x: Tensor, numbers: Sequence[Dim], role: str) -> tuple[Tensor, list[Dim]]:
    """The numbers as sizes, and the tensor guarded against one that is negative."""
    require_bound(numbers, role)
    return tensors.guarded(g, x, *(at_most(0, each) for each in numbers)), [maximum(each, 0) for each in numbers]


@shape_rule("Shape")
def shape(site: Site, x: Bounded, *, start: int = 0, end: int | None = None) -> Tensor:
    return site.g.numbers.vector(x.sizes[start:end])


@shape_rule("ConstantOfShape", deciding=[0])
def constant_of_shape(site: Site, shape: Value, **_: Any) -> Value:
    g = site.g
    (value,) = site.run(g.numbers.vector([]))
    return expanded(g, *as_sizes(g, value, site.numbers(shape, "shape"), "shape"))


@shape_rule("Range", deciding=[0, 1, 2])
def range_(site: Site, start: Value, limit: Value, delta: Value, **_: Any) -> Value:
    (first,), (end,) = site.numbers(start, "start"), site.numbers(limit, "limit")
    (step,) = site.constants(delta, "delta")
    if not step:
        raise InputError("bad_attr", '"delta" is 0, so the range never ends; give another step')
    count = steps_within(end - first, step)
    # The span, since a long step would make an unbounded count look bounded.
    require_bound([end - first if step > 0 else first - end], "limit")
    values = site.g.Add(tensors.counting(count) * step, first)
    return bounded(site.g, cast(site.g, values, start.dtype), [count])


def broadcast_sizes(*shapes: Sequence[Dim]) -> list[Dim]:
    result: list[Dim] = []
    for on_axis in zip_longest(*map(reversed, shapes), fillvalue=1):
        size: Dim = next((each for each in on_axis if each != 1 and isinstance(each, int)), 1)
        for each in on_axis:
            size = select(equal(size, 1), each, size)
        result.insert(0, size)
    return result


def stretched(g: Lowering, x: Value, sizes: Sequence[Dim]) -> Tensor:
    """Ready for a static broadcast to these sizes. Whether a bounded axis is stretched, only the run can tell."""
    tensor, own = padded(x), sizes_of(x)
    for axis, (have, wanted) in enumerate(zip(own, sizes[len(sizes) - len(own) :], strict=True)):
        if have not in (1, wanted):
            tensor = tensors.window(g, tensor, axis, 0, 1 - equal(have, 1), wanted)
            tensor = tensors.guarded(g, tensor, maximum(equal(have, wanted), equal(have, 1)))
    return tensor


def expanded(g: Lowering, x: Value, sizes: Sequence[Dim]) -> Value:
    return bounded(g, g.Expand(stretched(g, x, sizes), g.numbers.vector(tensors.room_for(sizes))), sizes)


@shape_rule("Expand", deciding=[1])
def expand(site: Site, x: Value, shape: Value) -> Value:
    g = site.g
    tensor, wanted = as_sizes(g, padded(x), site.numbers(shape, "shape"), "shape")
    sizes = broadcast_sizes(sizes_of(x), wanted)
    fits = (maximum(equal(each, 1), equal(each, size)) for each, size in zip(wanted[::-1], sizes[::-1], strict=False))
    return expanded(g, bounded(g, tensors.guarded(g, tensor, *fits), sizes_of(x)), sizes)


@shape_rule("Reshape", deciding=[1])
def reshape(site: Site, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    """A size that comes to 0 at run time is 0, and does not stand for the input's."""
    g, own = site.g, sizes_of(x)
    numbers = [own[axis] if n == 0 and not allowzero else n for axis, n in enumerate(site.numbers(shape, "shape"))]
    tensor, sizes = as_sizes(g, padded(x), [each for each in numbers if each != -1], "shape")
    have, wanted = _cancelled(own, sizes)
    if -1 in numbers:
        rest = divided(have, wanted)
        sizes.insert(numbers.index(-1), rest)
        wanted *= rest
    fits = maximum(equal(have, wanted), equal(total(own) + total(sizes), 0)) if have != wanted else 1
    return tensors.reshaped(g, bounded(g, tensors.guarded(g, tensor, fits), own), sizes)


def _cancelled(a: Sequence[Dim], b: Sequence[Dim]) -> tuple[Dim, Dim]:
    """The products of two shapes, without the run-time sizes that both have."""
    left, right = list(a), list(b)
    for size in a:
        if isinstance(size, SymbolicDim) and size in right:
            left.remove(size)
            right.remove(size)
    return total(left), total(right)


@shape_rule("Flatten")
def flatten(site: Site, x: Bounded, *, axis: int = 1) -> Value:
    return tensors.reshaped(site.g, x, [total(x.sizes[:axis]), total(x.sizes[axis:])])


@shape_rule("Squeeze")
def squeeze(site: Site, x: Value, axes: Any = None) -> Value:
    g, own = site.g, sizes_of(x)
    dropped = {normalize_axis(axis, len(own)) for axis in site.constants(axes, "axes")}
    if not dropped:
        raise no_shape_rule("which axes have the size 1, and so the rank")
    tensor = padded(x)
    for axis in sorted(dropped):
        tensor = tensors.guarded(g, tensors.window(g, tensor, axis, 0, 1, 1), equal(own[axis], 1))
    sizes = [size for axis, size in enumerate(own) if axis not in dropped]
    return bounded(g, tensors.with_shape(g, tensor, tensors.room_for(sizes)), sizes)


@shape_rule("Unsqueeze")
def unsqueeze(site: Site, x: Value, axes: Any) -> Value:
    sizes, added = list(sizes_of(x)), site.constants(axes, "axes")
    for axis in sorted(normalize_axis(axis, len(sizes) + len(added)) for axis in added):
        sizes.insert(axis, 1)
    return tensors.reshaped(site.g, x, sizes)


@shape_rule("Transpose")
def transpose(site: Site, x: Bounded, *, perm: list[int] | None = None) -> Value:
    return bounded(site.g, site.run(x.padded)[0], [x.sizes[axis] for axis in perm] if perm else x.sizes[::-1])


shape_rule("Size")(lambda site, x: site.g.Identity(total(x.sizes)))
