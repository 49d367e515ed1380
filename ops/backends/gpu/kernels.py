"""A GPU's kernels, and the calls that it declines."""

from collections.abc import Callable
from typing import Any

from tvm import te

from opforge.graph import Call
from opforge.plugin import Declined, Kernel, Target
from ops.backends.cpu.conv_kernels import phased_conv_transpose
from ops.backends.cpu.kernels import MATRIX_PRODUCTS
from ops.backends.gpu.lowering import MAX_BUFFERS
from ops.backends.gpu.primitives import PRIMITIVES
from ops.backends.gpu.schedules.loops import Schedule
from ops.library.computes import shape_of
from ops.library.onnx.convolutions import convolve
from ops.library.onnx.windows import Ints, slides_over
from ops.passes.placement.survey import survey
from ops.registry import registry

# So that points and addresses fit 32 bits, with room for a last work-group and for partial sums.
MAX_ELEMENTS = 2**30
EXTERN_KERNELS = {
    "first_in_order": "sorting",
    "scatter": "scattering",
    "stock": "a function with loops of its own",
    "suppress": "non-maximum suppression",
    "suppress_pixels": "non-maximum suppression",
    "true_positions": "listing the true positions",
}

Score = Callable[[Call, Target], int | Declined]


def _unless_declined(own: int | Score) -> Score:
    def score(call: Call, target: Target) -> int | Declined:
        found = survey(call)
        if found.externs:
            return Declined(
                f"{EXTERN_KERNELS.get(found.externs[0], found.externs[0])} runs step by step, and suits a CPU"
            )
        if found.largest > MAX_ELEMENTS:
            return Declined(f"a tensor has more than {MAX_ELEMENTS} elements")
        if found.widest > MAX_BUFFERS:
            return Declined(f"one formula reads more than {MAX_BUFFERS} tensors")
        if unknown := found.primitives - PRIMITIVES:
            return Declined(f'it has no primitive "{min(unknown)}"')
        return own if isinstance(own, int) else own(call, target)

    return score


def _conv_in_place(
    x: te.Tensor, w: te.Tensor, b: te.Tensor | None = None, *, group: int = 1, kernel_shape: Ints = None, **window: Any
) -> te.Tensor:
    """The window tests its own bounds, which is cheaper than a launch to pad the image."""
    filters, _, *sizes = shape_of(w)
    slides = slides_over(shape_of(x), sizes, **window)
    return convolve(x, slides, filters, group, lambda out, channel, taps: w(out, channel, *taps), b)


def kernels_of(device: str) -> list[Kernel]:
    def kernel(name: str, score: int | Score, *ops: str, **fields: Any) -> Kernel:
        return Kernel(f"{device}_{name}", device, _unless_declined(score), ops, **fields)

    images = Schedule(channels_last=True)
    by_phases = registry.kernels["phased_conv_transpose"].compute
    return [
        kernel("reference", 0, plain=True),
        kernel("fused", 10),
        kernel("tiled_matmul", 20, *MATRIX_PRODUCTS, "compute.contraction", schedule=Schedule()),
        kernel("implicit_conv", 20, "onnx.Conv", compute=_conv_in_place, schedule=images),
        kernel("padded_conv", 20, "onnx.ConvInteger", "onnx.ConvTranspose", "onnx.QLinearConv", schedule=images),
        kernel(
            "phased_conv_transpose", phased_conv_transpose, "onnx.ConvTranspose", compute=by_phases, schedule=images
        ),
    ]
