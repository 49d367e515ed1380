"""Activations and arithmetic."""

from functools import reduce
from typing import Annotated, Literal

import numpy as np

from ops.library import reproducible
from ops.library.onnx import unsupported
from workers.converters.caffe.bottoms import along, axis_of, misshapen, same_shape, sizes_of
from workers.converters.caffe.caffemodel import Blobs
from workers.converters.caffe.net import Phase
from workers.converters.caffe.parameters import AxisCount, Repeated, layer, malformed, numbered
from workers.graph.builder import GraphBuilder, Value

BASE_E = -1


layer("AbsVal")(lambda g, x: g.Abs(x))
layer("BNLL")(lambda g, x: g.Softplus(x))
layer("Sigmoid")(lambda g, x: g.Sigmoid(x))
layer("TanH")(lambda g, x: g.Tanh(x))


@layer("ReLU")
def relu(g: GraphBuilder, x: Value, *, negative_slope: float = 0) -> Value:
    return g.LeakyRelu(x, alpha=negative_slope) if negative_slope else g.Relu(x)


@layer("ReLU6")
def relu6(g: GraphBuilder, x: Value, *, negative_slope: float = 0) -> Value:
    if negative_slope:
        raise unsupported('a "negative_slope" other than 0')
    return g.Clip(x, 0, 6)


@layer("PReLU")
def prelu(g: GraphBuilder, x: Value, *, blobs: Blobs, channel_shared: bool = False) -> Value:
    (slope,) = blobs.shaped([1 if channel_shared else x.dim(axis_of(x, 1))])
    return g.PRelu(x, along(g, slope, x, 1))


@layer("ELU")
def elu(g: GraphBuilder, x: Value, *, alpha: float = 1) -> Value:
    return g.Elu(x, alpha=alpha)


@layer("Swish")
def swish(g: GraphBuilder, x: Value, *, beta: float = 1) -> Value:
    return x * g.Sigmoid(_affine(x, beta, 0))


@layer("Clip")
def clip(g: GraphBuilder, x: Value, *, min: float, max: float) -> Value:
    # Where the bounds cross, Caffe gives the lower one and ONNX the upper.
    return g.Clip(x, min, np.maximum(min, max).item())


@layer("Threshold")
def threshold(g: GraphBuilder, x: Value, *, threshold: float = 0) -> Value:
    return g.cast(g.Greater(x, threshold), "float32")


@layer("Dropout")
def dropout(
    g: GraphBuilder, x: Value, *, dropout_ratio: float = 0.5, scale_train: bool = True, phase: Phase = "TEST"
) -> Value:
    if phase == "TRAIN":
        raise malformed('with "phase: TRAIN" it drops values at random')
    return x if scale_train else x * (1 - dropout_ratio)


def _affine(x: Value, scale: float, shift: float) -> Value:
    scaled = x if scale == 1 else x * scale
    return scaled + shift if shift else scaled


def _natural_log(base: float) -> float:
    if base != BASE_E and base <= 0:
        raise malformed(f'its "base" {base} is neither positive nor -1')
    return 1 if base == BASE_E else float(reproducible.log(base))


@layer("Exp", "custom_Exp")
def exp(g: GraphBuilder, x: Value, *, base: float = BASE_E, scale: float = 1, shift: float = 0) -> Value:
    result = g.Exp(_affine(x, scale * _natural_log(base), shift * _natural_log(base)))
    return g.same_as(result, "caffe.exp", x, base=base, scale=scale, shift=shift)


@layer("Log", "custom_Log")
def log(g: GraphBuilder, x: Value, *, base: float = BASE_E, scale: float = 1, shift: float = 0) -> Value:
    if base == 1:
        raise malformed("there is no logarithm to base 1")
    result = _affine(g.Log(_affine(x, scale, shift)), 1 / _natural_log(base), 0)
    return g.same_as(result, "caffe.log", x, base=base, scale=scale, shift=shift)


@layer("Power", "custom_Power")
def power(g: GraphBuilder, x: Value, *, power: float = 1, scale: float = 1, shift: float = 0) -> Value:
    if power == 1:
        return _affine(x, scale, shift)
    result = g.Pow(_affine(x, scale, shift), np.float32(power))
    return g.same_as(result, "caffe.power", x, power=power, scale=scale, shift=shift)


@layer("Eltwise", ignores=["stable_prod_grad"])
def eltwise(
    g: GraphBuilder,
    first: Value,
    *others: Value,
    operation: Annotated[Literal["PROD", "SUM", "MAX"], numbered("PROD", "SUM", "MAX")] = "SUM",
    coeff: Repeated[float] = (),
) -> Value:
    terms = [first, *others]
    if coeff and (len(coeff) != len(terms) or operation == "PROD"):
        raise malformed('"coeff" is for a sum, and must be given once for each bottom')
    if not all(same_shape(first.dims, each.dims) for each in others):
        raise misshapen(f"its bottoms differ in shape: {[list(each.dims) for each in terms]}")
    if coeff and operation == "SUM":
        terms = [_affine(term, factor, 0) for term, factor in zip(terms, coeff, strict=True)]
    return reduce({"PROD": g.Mul, "SUM": g.Add, "MAX": g.Max}[operation], terms)


@layer("Axpy")
def axpy(g: GraphBuilder, gate: Value, x: Value, y: Value) -> Value:
    """The end of a squeeze-and-excitation block."""
    return along(g, gate, x, 0) * x + y


def _span(x: Value, operand: Value | None, axis: int, num_axes: int) -> tuple[int, int]:
    """The axes of `x` that a second bottom, or else the weights, lie along."""
    count = num_axes if operand is None else operand.rank
    start = axis_of(x, axis) if count else 0
    end = x.rank if count == -1 else start + count
    if end > x.rank or (operand is not None and not same_shape(operand.dims, x.dims[start:end])):
        what = f"{count} axes" if operand is None else list(operand.dims)
        raise misshapen(f"its first bottom {list(x.dims)} does not have {what} from axis {axis} on")
    return start, end


@layer("Scale")
def scale(
    g: GraphBuilder,
    x: Value,
    factor: Value | None = None,
    /,
    *,
    blobs: Blobs,
    axis: int = 1,
    num_axes: AxisCount = 1,
    bias_term: bool = False,
) -> Value:
    start, end = _span(x, factor, axis, num_axes)
    weights = blobs.shaped(*(sizes_of(x, start, end) for _ in range((factor is None) + bias_term)))
    scaled = x * along(g, factor or weights[0], x, start)
    return scaled + along(g, weights[-1], x, start) if bias_term else scaled


@layer("Bias")
def bias(
    g: GraphBuilder, x: Value, term: Value | None = None, /, *, blobs: Blobs, axis: int = 1, num_axes: AxisCount = 1
) -> Value:
    start, end = _span(x, term, axis, num_axes)
    return x + along(g, term or blobs.shaped(sizes_of(x, start, end))[0], x, start)
