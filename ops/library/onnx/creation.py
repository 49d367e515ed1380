"""ONNX's ops that make a tensor of nothing. Small ones are folded, and never come here."""

import math

import numpy as np
from onnx import TensorProto, numpy_helper
from tvm import te

from opforge.dtypes import DType
from opforge.errors import InputError
from ops.ir.dimensions import ceil_divide, is_static, less, maximum
from ops.ir.size_scope import PAST_LIMIT
from ops.ir.sizes import MAX_SIZE_OPERAND
from ops.library.computes import compute, constant, dtype_of, holds, number
from ops.library.onnx import Operand, limited, listed, listed_sizes, onnx_op, scalar


@onnx_op("ConstantOfShape", sizing=(0,))
def constant_of_shape(shape: Operand, *, value: TensorProto | None = None) -> te.Tensor:
    fill = constant(np.zeros(1, "float32") if value is None else numpy_helper.to_array(value))
    return compute(listed_sizes(shape, "shape"), lambda _: scalar(fill))


@onnx_op("Range", sizing=(0, 1))
def range_(start: te.Tensor, limit: Operand, delta: Operand, *, stash_type: int = 1) -> te.Tensor:
    (first,), (end,), (step,) = listed(start, "start"), listed(limit, "limit"), listed(delta, "delta")
    dtype = dtype_of(start)
    wide = "float64" if DType(dtype).is_float else "int64"
    if is_static(first, end):
        count = max(math.ceil((end - first) / step) if wide == "float64" else -((first - end) // step), 0)
    else:
        if not step or any(isinstance(n, float) and not n.is_integer() for n in (first, end, step)):
            raise InputError("not_constant", '"delta" and the ends must be whole numbers, or else all constants')
        first, end = (int(n) if is_static(n) else n for n in (first, end))
        # One that is any larger was cut down to this.
        holds(*(less(abs(n), MAX_SIZE_OPERAND) for n in (first, end)), code=PAST_LIMIT)
        count = limited(maximum(ceil_divide(end - first, int(step)), 0), start if is_static(end) else limit)
    stride, origin = number(step, wide), number(first, wide)
    return compute([count], lambda i: (i[0].astype(wide) * stride + origin).astype(dtype))
