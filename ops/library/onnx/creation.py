"""ONNX's ops that make a tensor of nothing. Small ones are folded, and never come here."""

import math

import numpy as np
from onnx import TensorProto, numpy_helper
from tvm import te

from opforge.dtypes import DType
from ops.library.computes import compute, constant, dtype_of, number
from ops.library.onnx import Operand, listed, onnx_op, scalar


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Operand, *, value: TensorProto | None = None) -> te.Tensor:
    fill = constant(np.zeros(1, "float32") if value is None else numpy_helper.to_array(value))
    return compute(listed(shape, "shape"), lambda _: scalar(fill))


@onnx_op("Range")
def range_(start: te.Tensor, limit: Operand, delta: Operand, *, stash_type: int = 1) -> te.Tensor:
    (first,), (end,), (step,) = listed(start, "start"), listed(limit, "limit"), listed(delta, "delta")
    dtype = dtype_of(start)
    wide = "float64" if DType(dtype).is_float else "int64"
    count = math.ceil((end - first) / step) if wide == "float64" else -((first - end) // step)
    stride, origin = number(step, wide), number(first, wide)
    return compute([max(count, 0)], lambda i: (i[0].astype(wide) * stride + origin).astype(dtype))
