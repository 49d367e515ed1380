"""int8 with ranges found in each run, in the form that ONNX Runtime's dynamic quantiser writes."""

from collections.abc import Sequence
from typing import Any

import onnx

from workers.graph.builder import Value
from workers.graph.model import Model
from workers.precision.layers import Layer
from workers.precision.weights import Int8Editor, along, channel_scales


def with_dynamic_ranges(model: Model, layers: Sequence[Layer]) -> Model:
    g, results = Int8Editor(model), {layer.result for layer in layers}
    quantized: dict[str, list[Value]] = {}

    def rounded(x: Value) -> list[Value]:
        """Its integers, scale and zero point, which all its readers share."""
        if x.name not in quantized:
            quantized[x.name] = g.ops("DynamicQuantizeLinear", 3, x)
        return quantized[x.name]

    def conv(_: Int8Editor, x: Value, w: Value, bias: Value | None = None, **window: Any) -> Value:
        (integers, scale, zero_point), scales = rounded(x), channel_scales(w.known("weights"), 0)
        sums = g.ConvInteger(integers, g.integers(w, scales, 0), zero_point, **window)
        y = g.cast(sums, "float32") * (scale * along(scales, 1, w.rank))
        return y + g.Reshape(bias, [-1] + [1] * (w.rank - 2)) if bias else y

    def gemm(
        _: Int8Editor,
        x: Value,
        w: Value,
        bias: Value | None = None,
        *,
        alpha: float = 1,
        beta: float = 1,
        transA: int = 0,
        transB: int = 0,
    ) -> Value:
        integers, scale, zero_point = rounded(g.Transpose(x) if transA else x)
        scales = channel_scales(w.known("weights"), axis := int(not transB))
        sums = g.MatMulInteger(integers, g.integers(w, scales, axis, bool(transB)), zero_point)
        y = g.cast(sums, "float32") * (scale * (scales * alpha))
        if not bias or (bias.value is not None and not bias.value.any()):
            return y
        return y + (bias if beta == 1 else bias * beta)

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.output[0] not in results:
            return [node]
        if node.op_type == "Gather":
            return g.embedding(node)
        for name in filter(None, node.input):
            g.float32(name)
        return g.apply(conv if node.op_type == "Conv" else gemm, node)

    return g.rewrite(step)
