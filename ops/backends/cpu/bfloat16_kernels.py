"""The CPU's kernels for products of bfloat16, which are summed in float32."""

from opforge.graph import Call
from opforge.plugin import Declined, Target
from ops.backends.cpu.conv_kernels import PIXELS_AS_ROWS, is_depthwise
from ops.backends.cpu.kernels import PACKED
from ops.backends.cpu.schedules.loops import Schedule
from ops.backends.cpu.schedules.reduction import reduction
from ops.passes.bfloat16_fusion import CONV, MATMUL
from ops.registry import registry


@registry.kernel("bfloat16_matmul", device="cpu", ops=[MATMUL.name], **PACKED)
@registry.kernel("bfloat16_conv", device="cpu", ops=[CONV.name], **PIXELS_AS_ROWS)
def bfloat16_product(call: Call, target: Target) -> int:
    """Panels of bfloat16 against register tiles."""
    return 40


@registry.kernel(
    "bfloat16_depthwise_conv", device="cpu", ops=[CONV.name], schedule=Schedule(reduction, channels_last=True)
)
def bfloat16_depthwise_conv(call: Call, target: Target) -> int | Declined:
    """A channel to a lane, widened as it is loaded."""
    return 50 if is_depthwise(call) else Declined("the convolution is not depthwise")
