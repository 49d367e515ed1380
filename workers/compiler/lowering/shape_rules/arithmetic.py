"""Elementwise ops, reductions and the layers that treat each row on its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opforge.graph import Tensor
from ops.ir.dimensions import Dim, total
from ops.library.computes import normalize_axis
from workers.compiler.lowering.bounded import tensors
from workers.compiler.lowering.bounded.tensors import Bounded, Value, bounded, masked, padded, sizes_of
from workers.compiler.lowering.decompositions.blocks import cast
from workers.compiler.lowering.shape_rules import ELEMENTWISE, Site, no_shape_rule, shape_rule
from workers.compiler.lowering.shape_rules.shapes import broadcast_sizes, stretched

BY_IMAGE = """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth"""
SUMS = "ReduceL1 ReduceL2 ReduceLogSum ReduceSum ReduceSumSquare"


def _static(operands: Sequence[Value | None]) -> list[Tensor | None]:
    if any(isinstance(each, Bounded) for each in operands):
        raise no_shape_rule("the size of an input other than the first")
    return [None if each is None else padded(each) for each in operands]


@shape_rule(ELEMENTWISE)
def broadcasting(site: Site, *operands: Value, **_: Any) -> Value:
    sizes = broadcast_sizes(*map(sizes_of, operands))
    return bounded(site.g, site.run(*(stretched(site.g, each, sizes) for each in operands))[0], sizes)


@shape_rule("Clip", "DequantizeLinear", "Dropout", "EyeLike", "QuantizeLinear", "Trilu")
def of_one_tensor(site: Site, x: Value, *others: Value | None, **_: Any) -> list[Value]:
    return [bounded(site.g, each, sizes_of(x)) for each in site.run(padded(x), *_static(others))]


def _by_rows(site: Site, x: Value, others: Sequence[Value | None], leading: int) -> list[Value]:
    own = sizes_of(x)
    if not tensors.is_static(own[leading:]):
        raise no_shape_rule("the size of an axis that it works along")
    results = site.run(padded(x), *_static(others))
    return [bounded(site.g, each, (*own[:leading], *each.shape[leading:])) for each in results]


@shape_rule(*BY_IMAGE.split())
def by_image(site: Site, x: Value, *others: Value | None, training_mode: int = 0, **_: Any) -> list[Value]:
    return _by_rows(site, x, others, 0 if training_mode else 1)


@shape_rule("LayerNormalization", "RMSNormalization")
def layer_normalization(site: Site, x: Value, *others: Value | None, axis: int = -1, **_: Any) -> list[Value]:
    return _by_rows(site, x, others, normalize_axis(axis, len(x.shape)))


@shape_rule("LpNormalization")
def lp_normalization(site: Site, x: Bounded, *, axis: int = -1, **_: Any) -> Value:
    return bounded(site.g, site.run(masked(site.g, x, 0, [normalize_axis(axis, len(x.sizes))]))[0], x.sizes)


@shape_rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(site: Site, x: Bounded, *, axis: int | None = None) -> Value:
    first = normalize_axis((-1 if site.opset >= 13 else 1) if axis is None else axis, len(x.sizes))
    axes = [first] if site.opset >= 13 else range(first, len(x.sizes))
    return bounded(site.g, site.run(masked(site.g, x, -np.inf, axes))[0], x.sizes)


@shape_rule("CumSum", "CumProd")
def running_total(site: Site, x: Value, axis: Value, **_: Any) -> Value:
    source = masked(site.g, x, int(site.node.op_type == "CumProd"))
    return bounded(site.g, site.run(source, *_static([axis]))[0], sizes_of(x))


def _reduced(sizes: Iterable[Dim], axes: Iterable[int], keepdims: int) -> list[Dim]:
    return [1 if axis in axes else size for axis, size in enumerate(sizes) if keepdims or axis not in axes]


@shape_rule(*SUMS.split(), "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
def reduction(site: Site, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    g, own, op_type = site.g, sizes_of(x), site.node.op_type
    chosen = sorted({normalize_axis(axis, len(own), "axes") for axis in site.constants(axes, "axes")})
    chosen = chosen if chosen or noop_with_empty_axes else list(range(len(own)))
    count = total(own[axis] for axis in chosen)
    lowest, highest = tensors.extremes(x.dtype)
    neutral = {"ReduceLogSumExp": lowest, "ReduceMax": lowest, "ReduceMin": highest, "ReduceProd": 1}.get(op_type, 0)
    source = masked(g, x, neutral, chosen)
    if op_type == "ReduceMean" and not isinstance(count, int):
        wide = "float32" if x.dtype == "float16" else x.dtype
        sums = g.ReduceSum(cast(g, source, wide), chosen, keepdims=keepdims)
        # The mean of nothing is 0, as in ONNX Runtime.
        result = cast(g, g.Div(sums, cast(g, g.Max(count, 1), wide)), x.dtype)
    else:
        (result,) = site.run(source, *[axes] * (len(site.node.input) - 1))
    return bounded(g, result, _reduced(own, chosen, keepdims))


@shape_rule("ArgMax", "ArgMin")
def arg_extreme(site: Site, x: Bounded, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Value:
    g, axis = site.g, normalize_axis(axis, len(x.sizes))
    lowest, highest = tensors.extremes(x.dtype)
    (positions,) = site.run(masked(g, x, lowest if site.node.op_type == "ArgMax" else highest, [axis]))
    # Padding wins only a tie with every element, when the last one is asked for.
    return bounded(g, g.Min(positions, x.sizes[axis] - 1), _reduced(x.sizes, [axis], keepdims))


@shape_rule("MatMul")
def matmul(site: Site, a: Value, b: Value) -> Value:
    g = site.g
    if len(b.shape) == 1:
        return g.Squeeze(g.MatMul(a, g.Unsqueeze(b, [1])), [-1])
    if len(a.shape) == 1:
        return g.Squeeze(g.MatMul(g.Unsqueeze(a, [0]), b), [-2])
    (*a_batch, rows, a_depth), (*b_batch, b_depth, columns) = sizes_of(a), sizes_of(b)
    batch, depth = broadcast_sizes(a_batch, b_batch), tensors.agreed([a_depth, b_depth])

    def operand(x: Value, matrix: tuple[Dim, Dim], depth_axis: int) -> Tensor:
        sizes = (*sizes_of(x)[:-2], *matrix)
        summable = masked(g, bounded(g, tensors.conformed(g, x, sizes), sizes), 0, [len(sizes) + depth_axis])
        return stretched(g, bounded(g, summable, sizes), (*batch, *matrix))

    (product,) = site.run(operand(a, (rows, depth), -1), operand(b, (depth, columns), -2))
    return bounded(g, product, (*batch, rows, columns))


@shape_rule("Gemm")
def gemm(
    site: Site,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    op = site.g.op
    if not a.dtype.is_float:
        raise no_shape_rule("a size of integer matrices")
    product = op("MatMul", op("Transpose", a) if transA else a, op("Transpose", b) if transB else b)
    scaled = op("Mul", product, np.asarray(alpha, a.dtype))
    return op("Add", scaled, op("Mul", c, np.asarray(beta, a.dtype))) if c and beta else scaled


shape_rule("CastLike")(lambda site, x, like, **_: bounded(site.g, site.run(padded(x), padded(like))[0], sizes_of(x)))
