"""Ops that read shapes, or make a tensor to one."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import (
    Formula,
    Size,
    at_most,
    divided,
    equal,
    maximum,
    select,
    steps_within,
    total,
)
from ops.library.computes import normalize_axis
from workers.compiler.lowering.bounded.tensors import (
    Bounded,
    Value,
    bounded,
    counting,
    guarded,
    padded,
    reshaped,
    room_for,
    sizes_of,
    window,
    with_shape,
)
from workers.compiler.lowering.decompositions.blocks import cast
from workers.compiler.lowering.nodes import Walk
from workers.compiler.lowering.shape_rules import Site, cannot_carry, carries, require_bound


def as_sizes(walk: Walk, x: Tensor, numbers: Sequence[Size], role: str) -> tuple[Tensor, list[Size]]:
    """The numbers as sizes, and the tensor guarded against one that is negative."""
    require_bound(numbers, role)
    return guarded(walk, x, *(at_most(0, each) for each in numbers)), [maximum(each, 0) for each in numbers]


@carries("Shape")
def shape(site: Site, x: Bounded, *, start: int = 0, end: int | None = None) -> Tensor:
    return site.walk.numbers.vector(x.sizes[start:end])


@carries("Size")
def size(site: Site, x: Bounded) -> Tensor:
    return site.walk.op("Identity", total(x.sizes))


@carries("ConstantOfShape", deciding=[0])
def constant_of_shape(site: Site, shape: Value, **_: Any) -> Value:
    walk = site.walk
    (value,) = site.run(walk.numbers.vector([]))
    return expanded(walk, *as_sizes(walk, value, site.numbers(shape, "shape"), "shape"))


@carries("Range", deciding=[0, 1, 2])
def range_(site: Site, start: Value, limit: Value, delta: Value, **_: Any) -> Value:
    (first,), (end,), (step,) = (
        site.numbers(start, "start"),
        site.numbers(limit, "limit"),
        site.constants(delta, "delta"),
    )
    if not step:
        raise InputError("bad_attr", '"delta" is 0, so the range never ends; give another step')
    count = steps_within(end - first, step)
    # The span, since a long step would make an unbounded count look bounded.
    require_bound([end - first if step > 0 else first - end], "limit")
    values = site.walk.op("Add", counting(count) * step, first)
    return bounded(site.walk, cast(site.walk, values, start.dtype), [count])


def broadcast_sizes(*shapes: Sequence[Size]) -> list[Size]:
    result: list[Size] = []
    for on_axis in zip_longest(*map(reversed, shapes), fillvalue=1):
        size: Size = next((each for each in on_axis if each != 1 and isinstance(each, int)), 1)
        for each in on_axis:
            size = select(equal(size, 1), each, size)
        result.insert(0, size)
    return result


def stretched(walk: Walk, x: Value, sizes: Sequence[Size]) -> Tensor:
    """Ready for a static broadcast to these sizes. Whether a bounded axis is stretched, only the run can tell."""
    tensor, own = padded(x), sizes_of(x)
    for axis, (have, wanted) in enumerate(zip(own, sizes[len(sizes) - len(own) :], strict=True)):
        if have not in (1, wanted):
            tensor = window(walk, tensor, axis, 0, 1 - equal(have, 1), wanted)
            tensor = guarded(walk, tensor, maximum(equal(have, wanted), equal(have, 1)))
    return tensor


def expanded(walk: Walk, x: Value, sizes: Sequence[Size]) -> Value:
    return bounded(walk, walk.op("Expand", stretched(walk, x, sizes), walk.numbers.vector(room_for(sizes))), sizes)


@carries("Expand", deciding=[1])
def expand(site: Site, x: Value, shape: Value) -> Value:
    walk = site.walk
    tensor, wanted = as_sizes(walk, padded(x), site.numbers(shape, "shape"), "shape")
    sizes = broadcast_sizes(sizes_of(x), wanted)
    fits = (maximum(equal(each, 1), equal(each, size)) for each, size in zip(wanted[::-1], sizes[::-1], strict=False))
    return expanded(walk, bounded(walk, guarded(walk, tensor, *fits), sizes_of(x)), sizes)


@carries("Reshape", deciding=[1])
def reshape(site: Site, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    """A size that comes to 0 at run time is 0, and does not stand for the input's."""
    walk, own = site.walk, sizes_of(x)
    numbers = [own[axis] if n == 0 and not allowzero else n for axis, n in enumerate(site.numbers(shape, "shape"))]
    tensor, sizes = as_sizes(walk, padded(x), [each for each in numbers if each != -1], "shape")
    have, wanted = _cancelled(own, sizes)
    if -1 in numbers:
        rest = divided(have, wanted)
        sizes.insert(numbers.index(-1), rest)
        wanted *= rest
    fits = maximum(equal(have, wanted), equal(total(own) + total(sizes), 0)) if have != wanted else 1
    return reshaped(walk, bounded(walk, guarded(walk, tensor, fits), own), sizes)


def _cancelled(a: Sequence[Size], b: Sequence[Size]) -> tuple[Size, Size]:
    """The products of two shapes, without the run-time sizes that both have."""
    left, right = list(a), list(b)
    for size in a:
        if isinstance(size, Formula) and size in right:
            left.remove(size)
            right.remove(size)
    return total(left), total(right)


@carries("Flatten")
def flatten(site: Site, x: Bounded, *, axis: int = 1) -> Value:
    return reshaped(site.walk, x, [total(x.sizes[:axis]), total(x.sizes[axis:])])


@carries("Squeeze")
def squeeze(site: Site, x: Value, axes: Any = None) -> Value:
    walk, own = site.walk, sizes_of(x)
    dropped = {normalize_axis(axis, len(own)) for axis in site.constants(axes, "axes")}
    if not dropped:
        raise cannot_carry("which axes have the size 1, and so the rank")
    tensor = padded(x)
    for axis in sorted(dropped):
        tensor = guarded(walk, window(walk, tensor, axis, 0, 1, 1), equal(own[axis], 1))
    sizes = [size for axis, size in enumerate(own) if axis not in dropped]
    return bounded(walk, with_shape(walk, tensor, room_for(sizes)), sizes)


@carries("Unsqueeze")
def unsqueeze(site: Site, x: Value, axes: Any) -> Value:
    sizes, added = list(sizes_of(x)), site.constants(axes, "axes")
    for axis in sorted(normalize_axis(axis, len(sizes) + len(added)) for axis in added):
        sizes.insert(axis, 1)
    return reshaped(site.walk, x, sizes)


@carries("Transpose")
def transpose(site: Site, x: Bounded, *, perm: list[int] | None = None) -> Value:
    return bounded(site.walk, site.run(x.padded)[0], [x.sizes[axis] for axis in perm] if perm else x.sizes[::-1])
