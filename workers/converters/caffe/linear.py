"""Convolutions and the other layers that multiply by weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt

from workers.converters.caffe.bottoms import axis_of, check_made_size, misshapen, sizes_of
from workers.converters.caffe.caffemodel import Blobs
from workers.converters.caffe.parameters import Repeated, layer
from workers.converters.caffe.windows import Window, per_axis
from workers.graph.builder import GraphBuilder, Value


class Filter(Window):
    dilation: Repeated[PositiveInt] = ()
    axis: int = 1
    force_nd_im2col: bool = False

    def channels(self, x: Value) -> int:
        return x.dim(axis_of(x, self.axis))

    def spatial_count(self, x: Value) -> int:
        count = x.rank - axis_of(x, self.axis) - 1
        if not count:
            raise misshapen(f"its bottom {list(x.dims)} has no spatial axes after axis {self.axis}")
        return count

    def slide(self, g: GraphBuilder, op_type: str, x: Value, weights: Value, bias: Any, group: int) -> Value:
        """The axes before the channels are all one batch."""
        count, axis = self.spatial_count(x), axis_of(x, self.axis)
        kernel, pads = self.kernel(count), self.pads(count)
        dilations = per_axis("dilation", self.dilation, count, 1)
        batch = x if axis == 1 else g.Reshape(x, g.Concat([-1], g.Shape(x, start=axis), axis=0))
        attrs = {"kernel_shape": kernel, "strides": self.strides(count), "pads": pads * 2, "dilations": dilations}
        result = g.op(op_type, batch, weights, bias, group=group, **attrs)
        # The kernel slides over the bottom of a convolution, and over the top of a deconvolution.
        covered = (batch if op_type == "Conv" else result).dims[2:]
        for size, extent, pad, dilation in zip(covered, kernel, pads, dilations, strict=True):
            if size is not None and (size < 1 or size + 2 * pad <= (extent - 1) * dilation):
                raise misshapen(f"its bottom {list(x.dims)} is too small for the kernel {kernel} and padding {pads}")
        return result if axis == 1 else _with_leading_axes(g, result, x, axis)


def _with_leading_axes(g: GraphBuilder, batch: Value, x: Value, count: int) -> Value:
    return g.Reshape(batch, g.Concat(g.Shape(x, end=count), g.Shape(batch, start=1), axis=0))


class Convolution(Filter):
    num_output: PositiveInt
    group: PositiveInt = 1
    bias_term: bool = True

    def apply(self, g: GraphBuilder, op_type: str, bottoms: Sequence[Value], blobs: Blobs) -> list[Value]:
        """Each bottom has a top of its own, and they share the weights."""
        inputs, outputs = self.channels(bottoms[0]), self.num_output
        if inputs % self.group or outputs % self.group:
            raise misshapen(f"its {inputs} input and {outputs} output channels do not make {self.group} groups")
        whole, grouped = (outputs, inputs) if op_type == "Conv" else (inputs, outputs)
        shape = [whole, grouped // self.group, *self.kernel(self.spatial_count(bottoms[0]))]
        weights, bias = blobs.with_bias(shape, outputs, self.bias_term)
        shared = g.constant(weights)
        return [self.slide(g, op_type, x, shared, bias, self.group) for x in bottoms]


@layer("Convolution")
def convolution(g: GraphBuilder, x: Value, *others: Value, blobs: Blobs, **fields: Any) -> list[Value]:
    return Convolution(**fields).apply(g, "Conv", [x, *others], blobs)


@layer("Deconvolution")
def deconvolution(g: GraphBuilder, x: Value, *others: Value, blobs: Blobs, **fields: Any) -> list[Value]:
    return Convolution(**fields).apply(g, "ConvTranspose", [x, *others], blobs)


@layer("ConvolutionDepthwise", "DepthwiseConvolution")
def depthwise(g: GraphBuilder, x: Value, *, blobs: Blobs, **fields: Any) -> list[Value]:
    parameters = Convolution(**fields)
    parameters.group = parameters.channels(x)
    return parameters.apply(g, "Conv", [x], blobs)


@layer("Im2col", ignores=["num_output", "group", "bias_term"])
def im2col(g: GraphBuilder, x: Value, **fields: Any) -> Value:
    """A convolution in which each filter picks one place of the window."""
    window = Filter(**fields)
    kernel, channels = window.kernel(window.spatial_count(x)), window.channels(x)
    places = math.prod(kernel)
    check_made_size([channels, places, places])
    picks = np.tile(np.eye(places, dtype="float32"), (channels, 1)).reshape(-1, 1, *kernel)
    return window.slide(g, "Conv", x, g.constant(picks), None, channels)


@layer("InnerProduct")
def inner_product(
    g: GraphBuilder,
    x: Value,
    *,
    blobs: Blobs,
    num_output: PositiveInt,
    bias_term: bool = True,
    axis: int = 1,
    transpose: bool = False,
) -> Value:
    axis = axis_of(x, axis)
    width = math.prod(sizes_of(x, axis))
    weights, bias = blobs.with_bias([width, num_output] if transpose else [num_output, width], num_output, bias_term)
    rows = x if (x.rank, axis) == (2, 1) else g.Flatten(x, axis=axis)
    result = g.Gemm(rows, weights, bias, transB=not transpose)
    return result if axis == 1 else _with_leading_axes(g, result, x, axis)


@layer("Embed")
def embed(
    g: GraphBuilder, x: Value, *, blobs: Blobs, num_output: PositiveInt, input_dim: PositiveInt, bias_term: bool = True
) -> Value:
    table, bias = blobs.with_bias([input_dim, num_output], num_output, bias_term)
    rows = g.Gather(table, g.cast(x, "int64"))
    return rows if bias is None else rows + bias
