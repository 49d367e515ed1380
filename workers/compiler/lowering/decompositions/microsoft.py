"""The fused ops that ONNX Runtime's optimiser writes, taken apart again. A native build does its own fusing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.ir.dimensions import least
from ops.library.onnx import unsupported
from workers.compiler.lowering.decompositions.activations import named_activations
from workers.compiler.lowering.decompositions.blocks import cast, dims, like, places, plus, scaled
from workers.compiler.lowering.nodes import Lowering
from workers.registry import registry

maps = partial(registry.maps, "onnx")

maps("com.microsoft.Gelu", "com.microsoft.BiasGelu")(lambda g, x, bias=None: g.Gelu(plus(g, x, bias)))
maps("com.microsoft.FastGelu")(lambda g, x, bias=None: g.Gelu(plus(g, x, bias), approximate="tanh"))
maps("com.microsoft.QuickGelu")(lambda g, x, *, alpha=1.702: g.Mul(x, g.Sigmoid(scaled(g, x, alpha))))


@maps("com.microsoft.FusedMatMul")
def fused_matmul(
    g: Lowering,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    left, right = _matrices(g, a, transBatchA, transA), _matrices(g, b, transBatchB, transB)
    return scaled(g, g.op("MatMul", left, right), alpha)


def _matrices(g: Lowering, x: Tensor, rows_first: int, transposed: int) -> Tensor:
    if not (rows_first or transposed) or len(dims(x)) < 2:
        return x
    *order, columns = range(len(x.shape))
    rows = order.pop(0 if rows_first else -1)
    return g.op("Transpose", x, perm=order + ([columns, rows] if transposed else [rows, columns]))


@maps("com.microsoft.FusedGemm")
def fused_gemm(
    g: Lowering,
    *operands: Tensor | None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Tensor:
    parameters = ([] if each is None else [each] for each in (activation_alpha, activation_beta))
    (function,) = named_activations(g, [activation], *parameters)
    return function(g.op("Gemm", *operands, alpha=alpha, beta=beta, transA=transA, transB=transB))


@maps("com.microsoft.FusedConv")
def fused_conv(
    g: Lowering,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    y = plus(g, g.op("Conv", x, w, bias, **window), residual)
    if activation is None:
        return y
    if activation == "Clip":
        return g.op("Clip", y, *(like(y, bound) for bound in activation_params))
    (function,) = named_activations(g, [activation], activation_params[:1], activation_params[1:])
    return function(y)


@maps("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    g: Lowering,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = cast(g, g.op("MatMulInteger", a, b, a_zero_point, b_zero_point), a_scale.dtype)
    return plus(g, g.op("Mul", product, g.op("Mul", a_scale, b_scale)), bias)


@maps("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    g: Lowering, a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    quantized, scale, zero_point = g.ops("DynamicQuantizeLinear", 3, a)
    return matmul_integer_to_float(g, quantized, b, scale, b_scale, zero_point, b_zero_point, bias)


@maps("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    g: Lowering,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    """The outputs between the result and the sum are for training."""
    total = plus(g, x, bias, skip)
    return [g.op("LayerNormalization", total, gamma, beta, epsilon=epsilon), None, None, total]


@maps("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    g: Lowering, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    total = plus(g, x, bias, skip)
    return [simplified_layer_normalization(g, total, gamma, epsilon=epsilon), None, None, total]


@maps("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    g: Lowering, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """ONNX Runtime puts this one in the standard domain."""
    if stash_type != 1:
        raise unsupported(f'the "stash_type" {stash_type}')
    wide = cast(g, x, np.result_type(x.dtype, "float32").name)
    mean_square = g.op("ReduceMean", g.op("Mul", wide, wide), list(range(axis, 0 if axis < 0 else len(dims(x)))))
    normalized = g.op("Div", wide, g.op("Sqrt", g.op("Add", mean_square, like(wide, epsilon))))
    return g.op("Mul", cast(g, normalized, scale.dtype), scale)


# `mask_index_type` only guides shape inference.
@maps("com.microsoft.EmbedLayerNormalization", ignores=["mask_index_type"])
def embed_layer_normalization(
    g: Lowering,
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    if position_ids is None and least(dims(input_ids)[1] or 0) > positions.shape[0]:
        raise InputError("bad_shape", f"it has embeddings for {positions.shape[0]} positions; use a shorter input")
    tables = ((words, input_ids), (positions, position_ids or places(g, input_ids, 1)), (segments, segment_ids))
    total = plus(g, *(g.op("Gather", table, ids) for table, ids in tables if table))
    if mask is None:
        lengths = g.op("Expand", np.int32(0), g.op("Shape", input_ids, end=1))
    else:
        lengths = g.op("ReduceSum", cast(g, g.op("Equal", mask, like(mask, 1)), "int32"), [1], keepdims=0)
    return [g.op("LayerNormalization", total, gamma, beta, epsilon=epsilon), lengths, total]
