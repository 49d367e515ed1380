"""A softmax that only weighs the rows of a matrix. Its division moves behind the product, which is far smaller."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import te, tirx

from opforge.graph import Call, Tensor
from opforge.plugin import Kernel
from ops.ir.dimensions import is_static, least, most
from ops.ir.module import Module
from ops.library import tensors
from ops.library.computes import PrimExpr, elementwise, number, primitive
from ops.library.onnx.reductions import softmax_axes

# Below this, exp rounds to 0 in float32.
LEAST_EXPONENT = -150 * math.log(2)
# Keeps the least weights clear of the denormals, which cost Intel CPUs 100 cycles each.
LIFT = 2.0**40


def delay_divisions(module: Module) -> None:
    graph, kernels = module.graph, dict(module.kernels)
    readers = Counter([*graph.results, *(tensor for call in graph.calls for tensor in call.inputs)])
    softmaxes = {call.outputs[0]: call for call in graph.calls if _is_softmax_of_rows(call, kernels[call])}
    fused = dict[Call, tuple[Call, ...]]()
    for product in graph.calls:
        if (product.definition.name, kernels[product].name) != ("batch_matmul", "packed_matmul"):
            continue
        weights, values = product.inputs
        # A symbolic size that is broadcast a second time would be spelled another way.
        rows = product.outputs[0].shape[:-1]
        is_alike = is_static(*rows[:-1]) or (weights and weights.shape[:-1] == rows)
        if weights in softmaxes and readers[weights] == 1 and is_alike and not product.attrs["adj_x"]:
            softmax = softmaxes[weights]
            inverses = Tensor(weights.name, (*weights.shape[:-1], 1), weights.dtype)
            lifting = replace(softmax, inputs=(values,), outputs=(Tensor(weights.name, (), weights.dtype),))
            weighing = replace(softmax, inputs=(*softmax.inputs, *lifting.outputs), outputs=(weights, inverses))
            averaging = replace(product, inputs=(weights, values, inverses))
            # The weights now need the values, which may be computed after the softmax.
            fused[softmax], fused[product] = (), (lifting, weighing, averaging)
            kernels[lifting] = replace(kernels[softmax], compute=partial(_lift, terms=most(weights.shape[-1])))
            kernels[weighing] = replace(kernels[softmax], compute=_weights)
            kernels[averaging] = replace(kernels[product], compute=_weighted_means)
    module.graph = replace(graph, calls=tuple(new for call in graph.calls for new in fused.get(call, (call,))))
    module.kernels = kernels


def _is_softmax_of_rows(call: Call, kernel: Kernel) -> bool:
    result = call.outputs[0]
    if (call.definition.name, kernel.name, result.dtype) != ("onnx.Softmax", "vector", "float32"):
        return False
    rank = len(result.shape)
    return (
        rank > 1 and result.size != 0 and least(result.shape[-1]) > 0 and softmax_axes(rank, **call.attrs) == [rank - 1]
    )


def _lift(values: te.Tensor, terms: int, **_: Any) -> te.Tensor:
    """The peak's weight: LIFT, or less where the undivided product could overflow."""

    def finite_size(value: PrimExpr) -> PrimExpr:
        size = primitive("abs", value)
        return tirx.Select(primitive("less", size, math.inf, dtype="bool"), size, number(0, "float32"))

    largest = tensors.reshape(tensors.reduce(values, "maximum", range(values.ndim), finite_size), ())
    return elementwise(lambda size: primitive("minimum", primitive("divide", 2.0**126 / terms, size), LIFT), largest)


def _weights(scores: te.Tensor, lift: te.Tensor, **_: Any) -> list[te.Tensor]:
    def weight(score: PrimExpr, peak: PrimExpr, lift: PrimExpr) -> PrimExpr:
        below, zero = score - peak, number(0, "float32")
        is_lost = below < number(LEAST_EXPONENT, "float32")
        root = primitive("exp", primitive("multiply", tirx.Select(is_lost, zero, below), 0.5))
        return tirx.Select(is_lost, zero, primitive("multiply", primitive("multiply", root, lift), root))

    last = [scores.ndim - 1]
    weights = elementwise(weight, scores, tensors.reduce(scores, "maximum", last), lift)
    return [weights, elementwise(lambda total: 1 / total, tensors.reduce(weights, "add", last))]


def _weighted_means(weights: te.Tensor, values: te.Tensor, inverses: te.Tensor, **adjoints: Any) -> te.Tensor:
    return elementwise(lambda total, inverse: total * inverse, tensors.matmul(weights, values, **adjoints), inverses)
