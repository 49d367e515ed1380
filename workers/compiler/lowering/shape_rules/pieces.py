"""Ops that cut tensors, join them or add to their ends."""

from itertools import accumulate
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import Dim, clamped, equal, less, minimum, most, select, steps_within
from ops.library.computes import normalize_axis, replaced
from workers.compiler.lowering.bounded import tensors
from workers.compiler.lowering.bounded.tensors import Value, bounded, padded, sizes_of
from workers.compiler.lowering.shape_rules import Site, no_shape_rule, shape_rule
from workers.compiler.lowering.shape_rules.shapes import as_sizes


def _from_either_end(position: Dim, extent: Dim) -> Dim:
    # Far ends are brought near first, so that no sum overflows.
    position = clamped(position, -most(extent) - 1, most(extent))
    return select(less(position, 0), position + extent, position)


@shape_rule("Slice", deciding=[1, 2])
def slice_(site: Site, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    tensor, sizes = padded(x), list(sizes_of(x))
    starts, ends = site.numbers(starts, "starts"), site.numbers(ends, "ends")
    axes, steps = site.constants(axes, "axes") or range(len(starts)), site.constants(steps, "steps") or [1] * len(ends)
    for given_axis, start, end, given_step in zip(axes, starts, ends, steps, strict=True):
        if not given_step:
            raise InputError("bad_attr", '"steps" holds a 0; give a step forward or back')
        axis = normalize_axis(given_axis, len(sizes))
        extent, backward = sizes[axis], int(given_step < 0)
        step = int(np.clip(given_step, -most(extent) - 1, most(extent) + 1))
        first = clamped(_from_either_end(start, extent), 0, extent - backward)
        last = clamped(_from_either_end(end, extent), -backward, extent - backward)
        sizes[axis] = minimum(steps_within(last - first, step), most(extent))
        tensor = tensors.window(site.g, tensor, axis, first, step, sizes[axis])
    return bounded(site.g, tensor, sizes)


@shape_rule("Split", deciding=[1])
def split(site: Site, x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    g, own = site.g, sizes_of(x)
    axis = normalize_axis(axis, len(own))
    extent, wanted = own[axis], site.numbers(split, "split")
    if tensors.is_static([extent, *wanted]):
        parts = site.run(padded(x), *[split] * (len(site.node.input) - 1))
        return [bounded(g, part, replaced(own, axis, part.shape[axis])) for part in parts]
    if not wanted:
        raise no_shape_rule("the size of the axis that is split evenly")
    sizes = [clamped(size, 0, most(extent)) for size in wanted]
    tensor = tensors.guarded(g, padded(x), equal(sum(sizes), extent), *map(equal, sizes, wanted))
    return [
        bounded(g, tensors.window(g, tensor, axis, start, 1, size), replaced(own, axis, size))
        for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    ]


@shape_rule("Concat")
def concat(site: Site, *parts: Value, axis: int) -> Value:
    g = site.g
    shared = [tensors.agreed(on_axis) for on_axis in zip(*map(sizes_of, parts), strict=True)]
    axis = normalize_axis(axis, len(shared))
    lengths = [sizes_of(part)[axis] for part in parts]
    pieces = [tensors.conformed(g, part, replaced(shared, axis, n)) for part, n in zip(parts, lengths, strict=True)]
    joined = g.Concat(*pieces, axis=axis)
    if not tensors.is_static(lengths[:-1]):
        is_real = g.Concat(*(g.Less(tensors.counting(length), length) for length in lengths), axis=0)
        joined = padded(g.Compress(joined, is_real, axis=axis))
    return bounded(g, joined, replaced(shared, axis, sum(lengths)))


@shape_rule("Tile", deciding=[1])
def tile(site: Site, x: Value, repeats: Value) -> Value:
    g, sizes = site.g, list(sizes_of(x))
    tensor, counts = as_sizes(g, padded(x), site.numbers(repeats, "repeats"), "repeats")
    for axis, (extent, count) in enumerate(zip(sizes_of(x), counts, strict=True)):
        if count != 1:
            sizes[axis] = extent * count
            tensor = g.Gather(tensor, g.Mod(tensors.counting(sizes[axis]), extent), axis=axis)
    return bounded(g, tensor, sizes)


@shape_rule("Pad", deciding=[1])
def pad(site: Site, x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Value:
    if mode != "constant":
        raise no_shape_rule(f'a size or a width of padding in the mode "{mode}"')
    g, own, widths = site.g, sizes_of(x), site.numbers(pads, "pads")
    chosen = [normalize_axis(axis, len(own)) for axis in site.constants(axes, "axes") or range(len(own))]
    befores, afters = (dict(zip(chosen, half, strict=True)) for half in (widths[: len(chosen)], widths[len(chosen) :]))
    wanted = [befores.get(axis, 0) + size + afters.get(axis, 0) for axis, size in enumerate(own)]
    tensor, sizes = as_sizes(g, padded(x), wanted, "pads")
    fill = tensors.with_shape(g, value, []) if isinstance(value, Tensor) else np.asarray(value or 0, x.dtype)
    for axis, before in befores.items():
        if (before, afters[axis]) != (0, 0):
            source = g.Sub(tensors.counting(sizes[axis], len(own) - 1 - axis), before)
            inside = g.And(g.GreaterOrEqual(source, 0), g.Less(source, own[axis]))
            tensor = g.Where(inside, tensors.window(g, tensor, axis, -before, 1, sizes[axis]), fill)
    return bounded(g, tensor, sizes)
