"""OpenVINO fuses elementwise nodes, and computes them all in float32 if one needs that. It fuses no bitwise op."""

from copy import deepcopy

import onnx

from workers.exporters.openvino_forms.ranges import MAX_IN_FLOAT32, Ranges, is_integer
from workers.exporters.openvino_forms.uses import ORDERING
from workers.graph.rewriting import Rewriter

IN_FLOAT32 = {"ConvInteger", "Div", "Einsum", "Gemm", "MatMul", "MatMulInteger", "Mod", "Pow", "Relu", "Resize"}
IN_FLOAT32 |= {f"Reduce{kind}" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")}
FUSED = ORDERING | {"Abs", "Add", "Div", "Equal", "Mod", "Mul", "Neg", "Pow", "Relu", "Sign", "Sub"}
FUSED |= {"Cast", "Identity", "Where"}


class Fences:
    """Keeps large integers out of the chains that start with an op in float32."""

    def __init__(self, g: Rewriter, ranges: Ranges) -> None:
        self.g, self.ranges, self._in_float32 = g, ranges, set[str]()

    def around(self, node: onnx.NodeProto, twin: onnx.NodeProto) -> tuple[list[onnx.NodeProto], onnx.NodeProto]:
        """The fences, and a `twin` of the node that reads them."""
        g, output = self.g, self.g.values[node.output[0]]
        integers = [x for x in (*g.operands(node), output) if x and is_integer(x.dtype)]
        exposed = [x for x in integers if x.name in self._in_float32] if node.op_type in FUSED else []
        is_large = bool(exposed) and any(self.ranges[x].magnitude > MAX_IN_FLOAT32 for x in integers)
        is_clamp = node.op_type in ("Clip", "Max", "Min") and self.ranges[output].magnitude <= MAX_IN_FLOAT32
        if output.value is None and (node.op_type in IN_FLOAT32 or is_clamp or (exposed and not is_large)):
            self._in_float32.add(output.name)
        if not is_large:
            return [], twin
        g.nodes, twin = [], deepcopy(twin)
        fenced = {x.name: g.BitwiseOr(x, 0).name for x in exposed}
        twin.input[:] = [fenced.get(name, name) for name in twin.input]
        return g.nodes, twin
