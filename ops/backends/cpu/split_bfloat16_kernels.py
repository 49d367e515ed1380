"""The CPU's kernels for float32 products on AMX, as six products of bfloat16 pieces."""

import math
from typing import Any

from opforge.graph import Call
from opforge.plugin import Declined, Target
from ops.backends.cpu.gemm.amx import SIDE
from ops.backends.cpu.gemm.contraction import split_contraction
from ops.backends.cpu.gemm.split_bfloat16 import CHUNK, LARGEST, SMALLEST, can_split, split_microkernel
from ops.backends.cpu.schedules.loops import Schedule
from ops.ir.sizes import is_dynamic
from ops.registry import registry

# Below the other products, so only `"tune"` takes these, where it finds them faster. No hardware has timed them.
SCORE = 12
# Each thread keeps the pieces of some whole rows.
MAX_TERMS = 1 << 14


def _verdict(call: Call, target: Target, rows: Any, columns: Any, terms: Any) -> int | Declined:
    if not split_microkernel(target):
        return Declined("the target has no AMX")
    if call.outputs[0].dtype != "float32":
        return Declined("the operands are not float32")
    if is_dynamic(call):
        return Declined("a size is known only at run time")
    if min(rows, columns) < SIDE:
        return Declined(f"the product has fewer than {SIDE} rows or columns")
    if not CHUNK <= terms <= MAX_TERMS:
        return Declined(f"the sum does not have {CHUNK} to {MAX_TERMS} terms")
    if not all(each is None or each.value is None or can_split(each.value) for each in call.inputs[:2]):
        return Declined(f"a weight is neither 0 nor of a size from {SMALLEST:.0e} to {LARGEST:.0e}")
    return SCORE


@registry.kernel(
    "split_bfloat16_matmul",
    device="cpu",
    ops=["batch_matmul", "onnx.Gemm", "onnx.MatMul"],
    schedule=Schedule(split_contraction),
)
def split_bfloat16_matmul(call: Call, target: Target) -> int | Declined:
    """Panels of float32 against AMX's tiles, each value as three bfloat16 pieces."""
    left, right, *_ = call.inputs
    assert left is not None and right is not None
    if min(len(left.shape), len(right.shape)) < 2:
        return Declined("an operand is a vector")
    shape, terms = call.outputs[0].shape, left.shape[-2 if call.attrs.get("adj_x") or call.attrs.get("transA") else -1]
    rows = math.prod(shape[:-1]) if math.prod(right.shape[:-2]) == 1 else shape[-2]
    return _verdict(call, target, rows, shape[-1], terms)


@registry.kernel(
    "split_bfloat16_conv", device="cpu", ops=["onnx.Conv"], schedule=Schedule(split_contraction, channels_last=True)
)
def split_bfloat16_conv(call: Call, target: Target) -> int | Declined:
    """Pixels as rows against panels of float32 filters, each value as three bfloat16 pieces."""
    weights: Any = call.inputs[1]
    if call.attrs.get("group", 1) != 1:
        return Declined("the convolution has groups")
    batch, filters, *sides = call.outputs[0].shape
    return _verdict(call, target, batch * math.prod(sides), filters, math.prod(weights.shape[1:]))
