"""Arithmetic and matrix products."""

from functools import partial
from typing import Any

import numpy as np

from opforge.dtypes import DType
from opforge.plugin import DTYPES
from ops.library.onnx import unsupported
from workers.converters.tensorflow import elementwise, products, reductions
from workers.converters.tensorflow.complex_numbers import ARITHMETIC, PART_DTYPES, Complex
from workers.converters.tensorflow.operands import is_float, malformed, moved
from workers.converters.tflite import maps
from workers.converters.tflite.activations import fused
from workers.converters.tflite.quantization import ACTIVATION_DTYPES, UNSCALED, Scales
from workers.graph.builder import GraphBuilder, Value


def binary(
    op_type: str, g: GraphBuilder, x: Any, y: Any, *, fused_activation_function: str = "NONE"
) -> Value | Complex:
    if isinstance(x, Complex) and isinstance(y, Complex) and fused_activation_function == "NONE":
        return ARITHMETIC[op_type](g, x, y)
    return fused(g, g.op(op_type, x, y), fused_activation_function)


for op_type in ("Add", "Sub", "Mul", "Div"):
    maps(op_type.upper())(partial(binary, op_type))


@maps("FULLY_CONNECTED")
def fully_connected(
    g: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: str = "NONE",
    weights_format: str = "DEFAULT",
    keep_num_dims: bool = False,
    scales: Scales = UNSCALED,
) -> Value:
    if weights_format != "DEFAULT":
        raise unsupported(f"the weights format {weights_format}")
    width = weights.dim(1)
    if not keep_num_dims and x.dims[1:] != (width,):
        x = g.Reshape(x, [-1, width])
    bias = scales.bias(g, bias)
    if x.rank == 2:
        result = g.Gemm(x, scales.factor(g, x, weights), bias, transB=1)
    else:
        product = g.MatMul(x, scales.factor(g, x, weights, (1, 0)))
        result = product + bias if bias else product
    return fused(g, result, fused_activation_function)


@maps("BATCH_MATMUL")
def batch_matmul(
    g: GraphBuilder,
    x: Value,
    y: Value,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    scales: Scales | None = None,
    output_dtype: str,
) -> Value:
    if not DType(output_dtype).is_float and DType(x.dtype).is_float and output_dtype not in ACTIVATION_DTYPES:
        raise unsupported(f"a quantised product of the type {output_dtype}")
    if scales is None:
        return products.batch_matmul(g, x, y, adj_x=adj_x, adj_y=adj_y, Tout=None if is_float(x) else output_dtype)
    order = (*range(y.rank - 2), y.rank - 1, y.rank - 2) if adj_y else ()
    return g.MatMul(moved(g, x, -1, -2) if adj_x else x, scales.factor(g, x, y, order))


def arg_extremum(op_type: str, g: GraphBuilder, x: Value, axis: Value, *, output_dtype: str) -> Value:
    return reductions.arg_extremum(op_type, g, x, axis, output_type=output_dtype)


maps("ARG_MAX")(partial(arg_extremum, "ArgMax"))
maps("ARG_MIN")(partial(arg_extremum, "ArgMin"))


@maps("CAST")
def cast(g: GraphBuilder, x: Value | Complex, *, output_dtype: str) -> Value | Complex:
    if output_dtype not in (*DTYPES, *PART_DTYPES):
        raise unsupported(f"a cast to {output_dtype}")
    return elementwise.cast(g, x, DstT=output_dtype)


@maps("FAKE_QUANT")
def fake_quant(g: GraphBuilder, x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    """The range is nudged until 0 is one of its steps. Ties round up."""
    if narrow_range:
        raise unsupported('"narrow_range"')
    if not (min < max and 1 <= num_bits <= 16):
        raise malformed(f"it has {num_bits} bits for the range from {min} to {max}")
    last = np.float32(2**num_bits - 1)
    step = (np.float32(max) - np.float32(min)) / last
    zero = np.floor(np.clip(-np.float32(min) / step, 0, last) + 0.5)
    low, high = -zero * step, (last - zero) * step
    return g.Floor((g.Clip(x, low, high) - low) * (1 / step) + 0.5) * step + low


maps("TOPK_V2")(lambda g, x, k, *, output_dtype: reductions.top_k(g, x, k, index_type=output_dtype))
