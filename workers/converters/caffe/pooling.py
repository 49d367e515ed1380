"""Pooling. Caffe rounds sizes up by a rule of its own, so the ONNX nodes round down and pad the overhang."""

import operator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ops.library.onnx import unsupported
from workers.converters.caffe.bottoms import check_images, check_made_size, misshapen, sizes_of
from workers.converters.caffe.net import Phase
from workers.converters.caffe.parameters import layer, malformed, numbered
from workers.converters.caffe.windows import Window
from workers.graph.builder import GraphBuilder, Value

Method = Annotated[Literal["MAX", "AVE", "STOCHASTIC"], numbered("MAX", "AVE", "STOCHASTIC")]
Rounding = Annotated[Literal["CEIL", "FLOOR"], numbered("CEIL", "FLOOR")]


@dataclass(frozen=True)
class Sweep:
    """The `count` windows along one axis."""

    size: int
    kernel: int
    stride: int
    pad: int
    count: int

    @property
    def outside(self) -> int:
        """1 if the last window starts past the input, as it can with a stride longer than the kernel."""
        return int((self.count - 1) * self.stride >= self.size + self.pad)

    @property
    def end_pad(self) -> int:
        return max((self.count - self.outside - 1) * self.stride + self.kernel - self.size - self.pad, 0)

    def divisors(self) -> np.ndarray:
        """An average counts the padding, and not what hangs over it."""
        return np.minimum(self.kernel, self.size + 2 * self.pad - self.stride * np.arange(self.count))


def _sweeps(x: Value, kernel: list[int], strides: list[int], pads: list[int], rounds_up: bool) -> list[Sweep]:
    sweeps = []
    for size, extent, stride, pad in zip(sizes_of(x, 2), kernel, strides, pads, strict=True):
        if pad >= extent:
            raise malformed(f"its padding {pads} is not less than its kernel {kernel}")
        room = size + 2 * pad - extent
        count = (room + (stride - 1) * rounds_up) // stride + 1
        if any(pads) and (count - 1) * stride >= size + pad:
            count -= 1
        if count < 1:
            raise misshapen(f"its bottom {list(x.dims)} is too small for the kernel {kernel}")
        sweeps.append(Sweep(size, extent, stride, pad, count))
    return sweeps


def _attrs(sweeps: list[Sweep]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [each.kernel for each in sweeps],
        "strides": [each.stride for each in sweeps],
        "pads": [each.pad for each in sweeps] + [each.end_pad for each in sweeps],
    }


def _maximum(g: GraphBuilder, x: Value, sweeps: list[Sweep], with_mask: bool) -> list[Value]:
    results = g.ops("MaxPool", 1 + with_mask, x, **_attrs(sweeps))
    rows, columns = sweeps
    if with_mask:
        # ONNX counts places through the whole tensor, and Caffe within each plane.
        results[1] = g.cast(g.Mod(results[1], rows.size * columns.size), "float32")
    if rows.outside or columns.outside:
        pads = [0, 0, 0, 0, 0, 0, rows.outside, columns.outside]
        untouched = (np.finfo("float32").min, -1)
        return [g.Pad(result, pads, value) for result, value in zip(results, untouched, strict=False)]
    return results


def _average(g: GraphBuilder, x: Value, sweeps: list[Sweep]) -> Value:
    if any(each.outside for each in sweeps):
        raise misshapen("its last window lies outside its bottom, so Caffe's average is 0 / 0")
    is_padded = any(each.pad for each in sweeps)
    result = g.AveragePool(x, count_include_pad=is_padded, **_attrs(sweeps))
    if not is_padded or all(each.end_pad <= each.pad for each in sweeps):
        return result
    check_made_size([each.count for each in sweeps])
    return result * np.outer(*(each.kernel / each.divisors() for each in sweeps)).astype("float32")


def _at_any_size(
    g: GraphBuilder, x: Value, method: str, window: Window, rounds_up: bool, with_mask: bool
) -> list[Value]:
    """One padding at the end gives Caffe's count of windows at every size, if none can lie outside."""
    kernel, strides, pads = window.kernel(2), window.strides(2), window.pads(2)
    if any(map(operator.ge, pads, kernel)):
        raise malformed(f"its padding {pads} is not less than its kernel {kernel}")
    ends = [min(pad + (stride - 1) * rounds_up, n - 1) for n, stride, pad in zip(kernel, strides, pads, strict=True)]
    attrs = {"kernel_shape": kernel, "strides": strides}
    if method == "AVE":
        padded = g.Pad(x, [0, 0, *pads] * 2) if any(pads) else x
        return [g.AveragePool(padded, pads=[0, 0, *map(operator.sub, ends, pads)], **attrs)]
    values, *places = g.ops("MaxPool", 1 + with_mask, x, pads=pads + ends, **attrs)
    return [values, *(g.cast(g.Mod(each, g.ReduceProd(g.Shape(x, start=2))), "float32") for each in places)]


def _pooled(g: GraphBuilder, x: Value, method: str, sweeps: list[Sweep], with_mask: bool = False) -> list[Value]:
    if method == "MAX":
        return _maximum(g, x, sweeps, with_mask)
    if method == "AVE":
        return [_average(g, x, sweeps)]
    if any(each.pad for each in sweeps):
        raise unsupported("stochastic pooling with padding")
    # At inference, each value is weighted by its share of the window's sum.
    mean = _average(g, x, sweeps)
    return [g.Where(g.Greater(mean, 0), _average(g, x * x, sweeps) / mean, 0)]


@layer("Pooling")
def pooling(
    g: GraphBuilder,
    x: Value,
    *,
    output_count: int,
    pool: Method = "MAX",
    global_pooling: bool = False,
    round_mode: Rounding = "CEIL",
    ceil_mode: bool = True,
    phase: Phase = "TEST",
    **fields: Any,
) -> list[Value]:
    """`ceil_mode` is what forks had before `round_mode`."""
    window = Window(**fields)
    if pool == "STOCHASTIC" and phase == "TRAIN":
        raise malformed('with "phase: TRAIN" it picks values at random')
    if global_pooling and any(window.pads(2)):
        raise malformed("global pooling takes no padding")
    check_images(x)
    if global_pooling and pool != "STOCHASTIC" and output_count == 1:
        return [g.GlobalMaxPool(x) if pool == "MAX" else g.GlobalAveragePool(x)]
    kernel = sizes_of(x, 2) if global_pooling else window.kernel(2)
    rounds_up = ceil_mode and round_mode == "CEIL"
    may_lie_outside = rounds_up and not any(window.pads(2)) and any(map(operator.gt, window.strides(2), kernel))
    if None in x.dims[2:] and pool != "STOCHASTIC" and not may_lie_outside:
        return _at_any_size(g, x, pool, window, rounds_up, output_count > 1)
    sweeps = _sweeps(x, kernel, window.strides(2), window.pads(2), rounds_up)
    return _pooled(g, x, pool, sweeps, output_count > 1)


@layer("SPP")
def spatial_pyramid(
    g: GraphBuilder, x: Value, *, pyramid_height: Annotated[int, Field(ge=1, le=31)], pool: Method = "MAX"
) -> Value:
    check_images(x)
    levels = []
    for bins in (2**level for level in range(pyramid_height)):
        kernel = [-(-size // bins) for size in sizes_of(x, 2)]
        pads = [(-size % bins + 1) // 2 for size in sizes_of(x, 2)]
        levels += _pooled(g, x, pool, _sweeps(x, kernel, kernel, pads, rounds_up=True))
    return levels[0] if pyramid_height == 1 else g.Concat(*map(g.Flatten, levels), axis=1)
