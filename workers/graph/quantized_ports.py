"""What the integers of a model's inputs and outputs stand for. ONNX says so on the nodes beside a port."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from workers.graph.model import Model, attributes, constant_of, dtype_name
from workers.graph.types import TensorType

# The positions of the inputs that are quantised. Each is followed by its scale and its zero point.
READS = {"DequantizeLinear": (0,), "QLinearConv": (0, 3), "QLinearMatMul": (0, 3)}
# The position of the first output's scale, which its zero point follows.
WRITES = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}
# The integers of their first input keep their meaning.
MOVERS = {
    *("Clip", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "MaxPool"),
    *("Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze"),
    *("Tile", "TopK", "Transpose", "Unsqueeze"),
}


@dataclass(frozen=True)
class Quantization:
    """Without a scale, it has several, or one that the model computes."""

    scale: float | None = None
    zero_point: int | None = None
    dtype: str | None = field(default=None, compare=False)


def state_scales(model: Model) -> set[str]:
    """Give each quantised port its scale and zero point, in place. Returns those that have no single, fixed pair."""
    stated, irregular = _Statements(model), set()
    for names, tensors, find in (
        (list(model.inputs), model.inputs, stated.by_readers),
        (model.outputs, model.tensors, stated.by_writers),
    ):
        for name in names:
            port = tensors.get(name, model.inputs.get(name, TensorType()))
            if port.scale is not None or not (found := find(name)):
                continue
            first, *others = found
            if others or first.scale is None:
                irregular.add(name)
            else:
                dtype = port.dtype or first.dtype
                tensors[name] = replace(port, dtype=dtype, scale=first.scale, zero_point=first.zero_point)
    return irregular


class _Statements:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.writers = {name: node for node in model.nodes for name in node.output if name}
        self.reads: dict[str, set[Quantization]] = defaultdict(set)
        self.moved_from: dict[str, list[str]] = {}
        for node in reversed(model.nodes):
            for at in READS.get(node.op_type, ()):
                if at < len(node.input):
                    self.reads[node.input[at]].add(self._operands(node, at + 1))
            for source, result in _moves(node):
                self.reads[source] |= self.reads[result]
                self.moved_from.setdefault(result, []).append(source)

    def by_readers(self, name: str) -> set[Quantization]:
        return self.reads[name]

    def by_writers(self, name: str) -> set[Quantization]:
        found, seen, pending = set(), {name}, [name]
        while pending:
            tensor = pending.pop()
            node = self.writers.get(tensor)
            if node is None:
                found |= self.reads[tensor]
            elif node.op_type in WRITES:
                found.add(self._operands(node, WRITES[node.op_type]))
            elif node.op_type == "DynamicQuantizeLinear" and tensor == node.output[0]:
                found.add(Quantization())
            pending += (sources := set(self.moved_from.get(tensor, ())) - seen)
            seen |= sources
        return found

    def _operands(self, node: onnx.NodeProto, at: int) -> Quantization:
        scale_name, zero_name = [*node.input[at : at + 2], "", ""][:2]
        scale, zero_point = self._number(scale_name), self._number(zero_name)
        if scale is None or (zero_name and zero_point is None):
            return Quantization()
        if zero_point is None:
            written = attributes(node).get("output_dtype") or onnx.TensorProto.UINT8
            return Quantization(float(scale), 0, dtype_name(written) if node.op_type == "QuantizeLinear" else None)
        return Quantization(float(scale), int(zero_point), zero_point.dtype.name)

    def _number(self, name: str) -> np.ndarray | None:
        """A constant whose elements are all the same."""
        array = constant_of(self.writers[name]) if name in self.writers else self.model.weights.get(name)
        if array is None or not array.size or array.dtype == object or (array != array.flat[0]).any():
            return None
        return np.asarray(array.flat[0])


def _moves(node: onnx.NodeProto) -> Iterator[tuple[str, str]]:
    if node.op_type in ("Concat", "Max", "Min"):
        yield from ((source, result) for source in node.input for result in node.output)
    elif node.op_type in MOVERS:
        # The second output of MaxPool or TopK holds indices.
        results = node.output if node.op_type == "Split" else node.output[:1]
        yield from ((source, result) for source in node.input[:1] for result in results)
