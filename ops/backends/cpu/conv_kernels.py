"""The CPU's kernels for convolutions, and when each is the one to use."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import te, tirx

from opforge.graph import Call
from opforge.plugin import Declined, Target
from ops.backends.cpu.gemm.contraction import contraction
from ops.backends.cpu.kernels import PANEL_WIDTHS, lanes_of
from ops.backends.cpu.schedules.groups import narrow_groups
from ops.backends.cpu.schedules.loops import Schedule
from ops.backends.cpu.schedules.reduction import reduction
from ops.backends.cpu.winograd.floats import winograd
from ops.backends.cpu.winograd.plans import TILE_SHAPES, Layer, best_plan
from ops.backends.cpu.winograd.transforms import TAPS
from ops.ir.dimensions import typical
from ops.library.computes import Indices, PrimExpr, compute, constant, dtype_of, number, reduce_axes, shape_of, value_of
from ops.library.onnx.convolutions import padded_image, with_bias
from ops.library.phases import Phases
from ops.passes.scale_folding import are_round
from ops.registry import registry

MIN_WINOGRAD_CHANNELS = 8
# Winograd's weights are larger, so it must promise more than a tie.
MAX_WINOGRAD_COST = 0.85

PIXELS_AS_ROWS: dict[str, Any] = {
    "schedule": Schedule(contraction, channels_last=True),
    "variants": {name: Schedule(emit, channels_last=True) for name, emit in PANEL_WIDTHS.items()},
}


def is_depthwise(call: Call) -> bool:
    image: Any = call.inputs[0]
    return bool(1 < call.attrs.get("group", 1) == image.shape[1] == call.outputs[0].shape[1])


def _is_all_ones(call: Call, *names: str) -> bool:
    return all(np.all(np.equal(call.attrs.get(name) or 1, 1)) for name in names)


@registry.kernel(
    "direct_conv",
    device="cpu",
    ops=["onnx.Conv", "onnx.ConvInteger", "onnx.ConvTranspose", "onnx.QLinearConv"],
    **PIXELS_AS_ROWS,
)
def direct_conv(call: Call, target: Target) -> int:
    """Pixels as rows against panels of packed filters, with channels last."""
    return 20


@registry.kernel(
    "depthwise_conv",
    device="cpu",
    ops=["onnx.Conv", "onnx.ConvInteger", "onnx.QLinearConv"],
    schedule=Schedule(reduction, channels_last=True),
    variants={f"{n} sums": Schedule(partial(reduction, sums=n), channels_last=True) for n in (4, 6, 8, 12)},
)
def depthwise_conv(call: Call, target: Target) -> int | Declined:
    """A channel to a lane, with the window unrolled."""
    return 30 if is_depthwise(call) else Declined("the convolution is not depthwise")


@registry.kernel("grouped_conv", device="cpu", ops=["onnx.Conv"], schedule=Schedule(narrow_groups, channels_last=True))
def grouped_conv(call: Call, target: Target) -> int | Declined:
    """Several narrow groups to a vector."""
    weights: Any = call.inputs[1]
    groups, lanes = call.attrs.get("group", 1), lanes_of(call, target)
    filters, channels = weights.shape[0] // groups, weights.shape[1]
    if groups == 1 or not 1 < filters <= lanes // 2 or channels > 2 * filters:
        return Declined(f"the convolution has no groups of 2 to {lanes // 2} filters, and at most twice the channels")
    return 30 if weights.value is not None else Declined("the filters are not constants")


def with_tile_shapes(schedule: Schedule) -> dict[str, Any]:
    """A Winograd schedule, and a variant of it for each shape of tile."""
    emit: Any = schedule.emit
    variants = {"{}x{} tiles".format(*tile): replace(schedule, emit=partial(emit, tile=tile)) for tile in TILE_SHAPES}
    return {"schedule": schedule, "variants": variants}


def winograd_layer(call: Call, min_channels: int) -> Layer | Declined:
    weights: Any = call.inputs[1]
    if weights.shape[2:] != (TAPS, TAPS) or not _is_all_ones(call, "group", "strides", "dilations"):
        return Declined("the convolution is not a dense 3x3 one with a stride of 1")
    layer = Layer(*map(typical, call.outputs[0].shape), channels=weights.shape[1])  # type: ignore[misc]
    if min(layer.channels, layer.filters) < min_channels or not layer.batch:
        return Declined(f"there are fewer than {min_channels} channels")
    return layer


@registry.kernel(
    "winograd_conv",
    device="cpu",
    ops=["onnx.Conv"],
    **with_tile_shapes(Schedule(winograd, channels_last=True, keeps_axes=True, tile=(1, 1, 4, 4), weight_growth=4)),
)
def winograd_conv(call: Call, target: Target) -> int | Declined:
    """Tiles of outputs from up to four times fewer multiplications, with the filters transformed when compiling."""
    weights: Any = call.inputs[1]
    if isinstance(layer := winograd_layer(call, MIN_WINOGRAD_CHANNELS), Declined):
        return layer
    if weights.dtype != "float32" or weights.value is None or not np.isfinite(weights.value).all():
        return Declined("the filters are not finite float32 constants")
    if are_round(weights.value):
        return Declined("the filters are round numbers, whose sums may be exact")
    return 30 if best_plan(layer, target).cost(target) < MAX_WINOGRAD_COST * layer.direct_cost(target) else 15


def _by_phases(x: te.Tensor, w: te.Tensor, b: te.Tensor | None = None, **attrs: Any) -> te.Tensor:
    """An output's phase, its place between two strides, says which taps of the filter reach it."""
    channels, count, *sizes = shape_of(w)
    phases = Phases(shape_of(x)[2:], sizes, **attrs)
    image = padded_image(x, phases.before, phases.after) if any(phases.before + phases.after) else x
    filters = constant(phases.filters(value_of(w, "W")))
    channel, *taps = reduce_axes([channels, *phases.reaches])

    def element(index: Indices) -> PrimExpr:
        tap_index, exists = [], [tirx.const(True, "bool")]
        for at, cut, stride, size, tap in zip(index[2:], phases.cuts, phases.strides, sizes, taps, strict=True):
            tap_index += [at % stride, tap.var]
            exists.append((at + cut) % stride + tap.var * stride < size)
        source = phases.sources(index[2:], [tap.var for tap in taps])
        value = tirx.if_then_else(tirx.all(*exists), image(index[0], channel.var, *source), number(0, dtype_of(x)))
        return te.sum(value * filters(channel.var, index[1], *tap_index), axis=[channel, *taps])

    return with_bias(compute((shape_of(x)[0], count, *phases.extents), element), b)


@registry.kernel(
    "phased_conv_transpose", device="cpu", ops=["onnx.ConvTranspose"], compute=_by_phases, **PIXELS_AS_ROWS
)
def phased_conv_transpose(call: Call, target: Target) -> int | Declined:
    """A small convolution for each place between two strides, which skips the zeros of a spread-out input."""
    weights: Any = call.inputs[1]
    if _is_all_ones(call, "strides") or not _is_all_ones(call, "group", "dilations"):
        return Declined("the convolution is not a dense, strided one")
    if weights.value is None or not np.isfinite(weights.value).all():
        return Declined("the filters are not finite constants")
    if any(size % stride for size, stride in zip(call.outputs[0].shape[2:], call.attrs["strides"], strict=True)):
        return Declined("the strides do not divide the output")
    return 30
