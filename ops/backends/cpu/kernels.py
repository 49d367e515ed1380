"""The CPU's kernels, and when each is the one to use."""

import math
from functools import partial
from typing import Any

from tvm import te

from opforge.graph import Call
from opforge.plugin import Declined, Target
from ops.backends.cpu.gemm.contraction import contraction
from ops.backends.cpu.schedules.dots import dots
from ops.backends.cpu.schedules.gemv import gemv
from ops.backends.cpu.schedules.loops import Schedule
from ops.ir.dimensions import most
from ops.library import tensors
from ops.library.computes import PrimExpr, dtype_of, elementwise, shape_of
from ops.registry import registry

MAX_GEMV_ROWS = 4
# Vector instructions to add up the lanes of one dot product.
FOLD_COST = 4
# A panel of one vector loads a value for each multiply-add, so its step costs more than that of a dot product.
NARROW_STEP_COST = 1.1
MATRIX_PRODUCTS = ["batch_matmul", "onnx.Gemm", "onnx.MatMul", "onnx.MatMulInteger", "onnx.QLinearMatMul"]
MATRIX_PRODUCTS += ["onnx.DeformConv", "onnx.DFT", "onnx.Einsum", "onnx.STFT"]
PANEL_WIDTHS = {f"panels of {count}": partial(contraction, vectors=count) for count in (2, 3, 4, 1)}
PACKED: dict[str, Any] = {
    "schedule": Schedule(contraction),
    "variants": {name: Schedule(emit) for name, emit in PANEL_WIDTHS.items()},
}


@registry.kernel("reference", device="cpu", plain=True)
def reference(call: Call, target: Target) -> int:
    """Scalar loops on one thread, the C library's maths, and no fusion."""
    return 0


@registry.kernel("vector", device="cpu")
def vector(call: Call, target: Target) -> int:
    """Fused, vectorised and threaded loops, for any op."""
    return 10


@registry.kernel("packed_matmul", device="cpu", ops=MATRIX_PRODUCTS, **PACKED)
def packed_matmul(call: Call, target: Target) -> int:
    """Panels of the right operand against register tiles."""
    return 20


def lanes_of(call: Call, target: Target) -> int:
    return target.vector_bytes // call.outputs[0].dtype.arithmetic.itemsize


def _matmul_widened(x: te.Tensor, y: te.Tensor, *, adj_x: bool, adj_y: bool) -> te.Tensor:
    def widened(value: PrimExpr) -> PrimExpr:
        return value.astype("float32")

    total = tensors.matmul(elementwise(widened, x, stored=True), y, adj_x, adj_y, widened)
    return elementwise(lambda value: value.astype(dtype_of(y)), total)


@registry.kernel("widened_matmul", device="cpu", ops=["batch_matmul"], compute=_matmul_widened, **PACKED)
def widened_matmul(call: Call, target: Target) -> int | Declined:
    """A float16 left operand is widened once, and not value by value for each panel."""
    left = call.inputs[0]
    assert left is not None
    if left.dtype != "float16" or most(call.outputs[0].shape[-1]) <= lanes_of(call, target):
        return Declined("the left operand is not float16, or meets only one vector")
    return 22


def _matmul_by_rows(x: te.Tensor, y: te.Tensor, *, adj_x: bool, adj_y: bool) -> te.Tensor:
    """The same product, with the right operand stored along the sum."""
    if adj_y or shape_of(y)[-1] == 1:
        return tensors.matmul(x, y, adj_x, adj_y)
    swapped = [*range(y.ndim - 2), y.ndim - 1, y.ndim - 2]
    return tensors.matmul(x, tensors.transpose(y, swapped, stored=True), adj_x, adj_y=True)


@registry.kernel("dot_matmul", device="cpu", ops=["batch_matmul"], compute=_matmul_by_rows, schedule=Schedule(dots))
def dot_matmul(call: Call, target: Target) -> int | Declined:
    """Dot products, where the result is too narrow for panels, or too few rows would share a transposed one."""
    left, right = call.inputs
    assert left is not None and right is not None
    (rows, columns), lanes = map(most, call.outputs[0].shape[-2:]), lanes_of(call, target)
    if call.attrs["adj_x"] and rows > 1:
        return Declined("the left operand does not lie along the sum")
    depth = int(left.shape[-2 if call.attrs["adj_x"] else -1])
    if depth < lanes:
        return Declined(f"the sum has fewer than {lanes} terms")
    # For one row of the result: a step for each term, against a few vectors and a fold for each column.
    narrow = (columns == 1 or rows >= columns) and columns * (depth / lanes + FOLD_COST) < depth * NARROW_STEP_COST
    if narrow or (call.attrs["adj_y"] and rows * FOLD_COST <= min(depth, 4 * lanes) and right.value is None):
        return 30
    return Declined("the result is wide enough for panels")


@registry.kernel("gemv_matmul", device="cpu", ops=["batch_matmul"], schedule=Schedule(gemv))
def gemv_matmul(call: Call, target: Target) -> int | Declined:
    """A few rows against a right operand that is read once, from end to end."""
    right = call.inputs[1]
    assert right is not None
    rows, columns = map(int, call.outputs[0].shape[-2:])
    if rows > MAX_GEMV_ROWS:
        return Declined(f"the result has more than {MAX_GEMV_ROWS} rows")
    if right.value is not None or call.attrs["adj_y"] or columns < 16 * lanes_of(call, target):
        return Declined("panels already read the right operand in order")
    if right.dtype.nbytes(math.prod(map(int, right.shape[-2:]))) <= target.l2_bytes // 2:
        return Declined("the right operand fits the cache")
    return 25
