"""Pools. `ceil_mode` becomes padding at the end, since ONNX's own counts the windows differently."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from opforge.plugin import FLOATS
from workers.converters.pytorch.mappings.joining import pad
from workers.converters.pytorch.mappings.reductions import extreme_and_place, summed
from workers.converters.pytorch.mappings.shapes import flatten
from workers.converters.pytorch.operands import (
    Int,
    Ints,
    along,
    expanded,
    filled,
    is_number,
    per_axis,
    positions,
    product,
    quotient,
    reshaped,
    size_of,
    sizes_of,
)
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value


def _pool(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For 1, 2 and 3 axes, which fill in the names. The function is given that count, and always a batch."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def batched(count: int, g: GraphBuilder, x: Value, *args: Any, **kwargs: Any) -> list[Value]:
            if x.rank == count + 2:
                return function(count, g, x, *args, **kwargs)
            return [g.Squeeze(y, [0]) for y in function(count, g, g.Unsqueeze(x, [0]), *args, **kwargs)]

        for count in (1, 2, 3):
            maps(" ".join(names).format(n=count), widens=True)(partial(batched, count))
        return function

    return register


def _end_pads(x: Value, spans: Ints, strides: Ints, pads: Ints, ceil_mode: bool) -> list[int]:
    """With `ceil_mode`, a last window counts if it starts before the padding."""
    ends = []
    for size, span, stride, start in zip(x.dims[2:], spans, strides, pads, strict=True):
        end = min(start + stride - 1, span - 1) if ceil_mode else start
        ends.append(end if size is None else max(start, end - (size + start + end - span) % stride))
    return ends


def _by_last_axis(starts: Ints, ends: Ints) -> list[int]:
    return [amount for pair in reversed(list(zip(starts, ends, strict=True))) for amount in pair]


def _places(g: GraphBuilder, x: Value) -> Value:
    """Of each element, within its channel."""
    sizes = sizes_of(g, x)
    return expanded(g, reshaped(g, positions(g, product(sizes[2:])), sizes[2:]), sizes)


@_pool("max_pool{n}d", "max_pool{n}d_with_indices")
def max_pool(
    count: int,
    g: GraphBuilder,
    x: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    kernel, strides, pads, dilations = (
        per_axis(n, count, "window") for n in (kernel_size, stride or kernel_size, padding, dilation)
    )
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    ends, places = _end_pads(x, spans, strides, pads, ceil_mode), _places(g, x)
    x = x if x.dtype in FLOATS else g.cast(x, "float64")
    if any(
        max(start, end) >= size for start, end, size in zip(pads, ends, kernel, strict=True)
    ):  # ONNX Runtime's rule.
        amounts, pads, ends = _by_last_axis(pads, ends), [0] * count, [0] * count
        x, places = pad(g, x, amounts, value=-math.inf), pad(g, places, amounts)
    window = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads + ends}
    # Two nodes, so that the one with indices is dropped where nothing reads them.
    return [g.MaxPool(x, **window), g.Gather(g.Reshape(places, [-1]), g.ops("MaxPool", 2, x, **window)[1])]


@_pool("avg_pool{n}d")
def avg_pool(
    count: int,
    g: GraphBuilder,
    x: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> list[Value]:
    kernel, strides, pads = (per_axis(n, count, "window") for n in (kernel_size, stride or kernel_size, padding))
    ends, window = _end_pads(x, kernel, strides, pads, ceil_mode), {"kernel_shape": kernel, "strides": strides}
    if divisor_override:
        return [
            g.AveragePool(x, **window, pads=pads + ends, count_include_pad=1) * (math.prod(kernel) / divisor_override)
        ]
    if count_include_pad and ends != pads:  # The padding counts, and what `ceil_mode` adds to it does not.
        extra = [end - start for start, end in zip(pads, ends, strict=True)]
        return [g.AveragePool(pad(g, x, _by_last_axis(pads, pads)), **window, pads=[0] * count + extra)]
    return [g.AveragePool(x, **window, pads=pads + ends, count_include_pad=count_include_pad)]


def _even_kernel(x: Value, sizes: Sequence[Int]) -> list[int] | None:
    pairs: list[Any] = list(zip(x.dims[2:], sizes, strict=True))
    is_even = all(isinstance(old, int) and isinstance(new, int) and new and old % new == 0 for old, new in pairs)
    return [old // new for old, new in pairs] if is_even else None


def _windows(g: GraphBuilder, old: Int, new: Int) -> tuple[Value, Value]:
    """The places that each adaptive window reads, with its last repeated to fill a row, and which are no repeats."""
    outputs = along(g, positions(g, new), 0, 2)
    starts, ends = outputs * old / new, ((outputs + 1) * old + (new - 1)) / new
    places = starts + positions(g, quotient(old + (new - 1), new) + 1)
    return g.Min(places, ends - 1), g.Less(places, ends)


@_pool("adaptive_avg_pool{n}d", "_adaptive_avg_pool{n}d")
def adaptive_avg_pool(count: int, g: GraphBuilder, x: Value, output_size: Sequence[Int]) -> list[Value]:
    sizes = list(output_size) * (count // len(output_size))
    if all(is_number(size, 1) for size in sizes):
        return [g.GlobalAveragePool(x)]
    if kernel := _even_kernel(x, sizes):
        return [g.AveragePool(x, kernel_shape=kernel, strides=kernel) if max(kernel) > 1 else x]
    for axis, size in enumerate(sizes, 2):
        places, is_inside = _windows(g, size_of(g, x, axis), size)
        is_inside = reshaped(g, is_inside, sizes_of(g, is_inside) + [1] * (x.rank - axis - 1))
        total = summed(g, g.Where(is_inside, g.Gather(x, places, axis=axis), 0), axis + 1)
        x = total / summed(g, g.cast(is_inside, x.dtype), 1)
    return [x]


@_pool("adaptive_max_pool{n}d")
def adaptive_max_pool(count: int, g: GraphBuilder, x: Value, output_size: Sequence[Int]) -> list[Value]:
    sizes, y, found = list(output_size) * (count // len(output_size)), x, _places(g, x)
    for axis, size in reversed(list(enumerate(sizes, 2))):
        places, _ = _windows(g, size_of(g, x, axis), size)
        y, best = extreme_and_place("Max", g, g.Gather(y, places, axis=axis), axis + 1)
        found = g.Squeeze(
            g.GatherElements(g.Gather(found, places, axis=axis), g.Unsqueeze(best, [axis + 1]), axis=axis + 1),
            [axis + 1],
        )
    kernel = _even_kernel(x, sizes)
    return [g.MaxPool(x, kernel_shape=kernel, strides=kernel) if kernel else y, found]


@maps("max_unpool2d max_unpool3d")
def max_unpool(
    g: GraphBuilder, x: Value, indices: Value, output_size: Sequence[Int], stride: Ints = (), padding: Ints = ()
) -> Value:
    """The indices and the size say all."""
    channels = sizes_of(g, x)[: -len(output_size)]
    values, places = (flatten(g, each, len(channels)) for each in (x, indices))
    flat = g.ScatterElements(filled(g, [*channels, product(output_size)], 0, x.dtype), places, values, axis=-1)
    return reshaped(g, flat, [*channels, *output_size])
