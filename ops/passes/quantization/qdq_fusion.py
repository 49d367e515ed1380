"""QDQ fusion: a product of dequantised tensors becomes one of their integers, and what only moves values moves those.

Everything else computes in floats between a DequantizeLinear and a QuantizeLinear. Fusion puts all three into one
kernel, so that only integers reach memory.
"""

from collections import Counter
from typing import Any

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Registry
from ops.ir.control import every_call
from ops.library.dequantized import Dequantized
from ops.passes.graph_editor import Operand
from ops.passes.quantization.grids import BYTES, Grid, Quantized, grid_of
from ops.passes.quantization.integers import IntegerEditor
from ops.passes.quantization.products import PRODUCTS
from ops.passes.quantization.tables import QUANTIZERS, Tables

# These keep every element, so quantising before them is no more work.
REARRANGERS = {
    *(f"onnx.{name}" for name in ("DepthToSpace", "Flatten", "Identity", "Reshape", "SpaceToDepth", "Squeeze")),
    *("onnx.Transpose", "onnx.Unsqueeze", "caffe.concat"),
}
MOVERS = REARRANGERS | {f"onnx.{name}" for name in ("Expand", "Gather", "MaxPool", "Pad", "Resize", "Slice", "Split")}
MAX_HOISTED = 16


def is_quantized(graph: Graph) -> bool:
    names = {
        *QUANTIZERS,
        "onnx.DynamicQuantizeLinear",
        "onnx.ConvInteger",
        "onnx.MatMulInteger",
        "onnx.QLinearConv",
        "onnx.QLinearMatMul",
    }
    return any(
        call.definition.name in names or any(isinstance(x, Dequantized) for x in call.inputs)
        for call in every_call(graph)
    )


def with_integer_products(graph: Graph, registry: Registry, activations: str, sums_in_16_bits: bool) -> Graph:
    """`activations` is the dtype that the target multiplies int8 weights by."""
    fuser = _Fuser(graph, IntegerEditor(graph, registry, activations, sums_in_16_bits))
    for call in graph.calls:
        fuser.visit(call)
    return fuser.g.finished()


class _Fuser:
    def __init__(self, graph: Graph, g: IntegerEditor) -> None:
        self.g, self._tables = g, Tables(g)
        self._readers = Counter([*graph.results, *(tensor for call in graph.calls for tensor in call.inputs)])
        self._producers = {tensor: call for call in graph.calls for tensor in call.outputs}

    def visit(self, call: Call) -> None:
        self.g.node, name, result = call.name, call.definition.name, None
        if name in PRODUCTS:
            result = PRODUCTS[name](self.g, call, *call.inputs)
        elif name in QUANTIZERS:
            result = (self._quantize if name == "onnx.QuantizeLinear" else self._dequantize)(call, *call.inputs)
        elif name in MOVERS:
            self._move(call)
        self.g.keep(call, result)
        self._tables.follow(call)

    def _quantize(self, call: Call, x: Any, *parameters: Any) -> Tensor | None:
        (result,), grid = call.outputs, grid_of(call.outputs[0].dtype, *parameters)
        if grid is None or x.dtype != "float32" or call.attrs.get("precision"):
            return None
        return self.g.standing_for(result, self._on_grid(x, grid.in_dtype(self.g.activations), MAX_HOISTED))

    def _on_grid(self, x: Tensor, grid: Grid, hoists: int) -> Tensor:
        """As early as may be, so that the pieces of a concatenation are quantised by their producers."""
        if (known := self.g.quantized.get(x)) and known.grid == grid:
            return known.integers
        if looked_up := self._tables.looked_up(x, grid):
            return looked_up
        source = self._producers.get(x)
        if hoists and source and source.definition.name in REARRANGERS and self._readers[x] == 1:
            moved = [self._on_grid(each, grid, hoists - 1) for each in _moved_by(source)]
            return self.g.twin(source, [*moved, *source.inputs[len(moved) :]])[0]
        return self.g.op("QuantizeLinear", x, *grid.operands)

    def _dequantize(self, call: Call, x: Any, *parameters: Any) -> Tensor | None:
        if (grid := grid_of(x.dtype, *parameters)) is None or call.outputs[0].dtype != "float32":
            return None
        grid = grid.in_dtype(self.g.activations)
        self.g.quantized[call.outputs[0]] = known = Quantized(self.g.in_dtype(x, grid.dtype), grid)
        return self.g.op("DequantizeLinear", known.integers, *grid.operands)

    def _move(self, call: Call) -> None:
        """The floats are still moved, unless all their readers take the integers."""
        moved = [self.g.quantized.get(x) for x in _moved_by(call)]
        if not moved[0] or any(each is None or each.grid != moved[0].grid for each in moved):
            return
        grid, name, others = moved[0].grid, call.definition.name, list[Operand](call.inputs[len(moved) :])
        if name == "onnx.Resize" and (
            call.attrs.get("mode", "nearest") != "nearest"
            or call.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        ):
            return
        if name == "onnx.Pad":
            _, _, fill, *_ = (*call.inputs, None, None)
            if not others or (fill and (fill.value is None or fill.value.any())):
                return
            others[1:2] = [grid.operands[1]]
        twins = self.g.twin(call, [*(each.integers for each in moved if each), *others])
        pairs = zip(call.outputs, twins, strict=True)
        self.g.quantized |= {result: Quantized(twin, grid) for result, twin in pairs if twin.dtype in BYTES}


def _moved_by(call: Call) -> list[Tensor]:
    return list(filter(None, call.inputs if call.definition.name == "caffe.concat" else call.inputs[:1]))
