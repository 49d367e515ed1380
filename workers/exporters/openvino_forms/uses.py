"""What the nodes that read a tensor show of its values."""

import onnx

from workers.graph.model import Model, attributes, dtype_name, every_node, subgraphs

_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
# The positions of the operands that are indices or sizes.
INDICES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*_INDEXING, "Expand", "Pad", "Reshape", "ReverseSequence", "Split", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)),
    **{"ConstantOfShape": (0,), "Resize": (3,)},
}
# The same for limits, which may lie far past a tensor's end.
LIMITS = {"Loop": (0,), "NonMaxSuppression": (2,), "Slice": (1, 2, 4), "Trilu": (1,)}
# The positions of the operands whose values the first result is made of. None stands for all.
MOVED: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Compress", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"), (0,)),
    **dict.fromkeys(("Identity", "Reshape", "ReverseSequence", "Slice", "SpaceToDepth", "Split", "Squeeze"), (0,)),
    **dict.fromkeys(("Tile", "Transpose", "Trilu", "Unsqueeze"), (0,)),
    **{"Concat": None, "Pad": (0, 2), "Where": (1, 2)},
}
# The low bits of their results follow from the low bits of their operands.
MODULAR = {"Add", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "CumSum", "MatMul", "Mul", "Neg", "Sub"}
MODULAR |= {"ReduceProd", "ReduceSum"}
ORDERING = {"Clip", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"}
UP_TO_32_BITS = {"int8", "int16", "int32", "uint8", "uint16"}


class Uses:
    def __init__(self, model: Model) -> None:
        nodes = list(every_node(model.nodes))
        results = {*model.outputs, *(port.name for node in nodes for body in subgraphs(node) for port in body.output)}
        # Those that become an index or a size, and so are small in any run that is valid.
        self.counts = set[str]()
        # Those of which more than the low 32 bits matter.
        self.whole = set(results)
        # Those that reach an output with no cast to a float on the way.
        self.exact = set(results)
        self.ordered = {name for node in nodes if node.op_type in ORDERING for name in node.input}
        for node in reversed(nodes):
            for position, name in enumerate(node.input):
                self._add(node, position, name)

    def _add(self, node: onnx.NodeProto, position: int, name: str) -> None:
        op_type, to = node.op_type, cast_to(node)
        is_index, is_kept = position in INDICES.get(op_type, ()), keeps_low_bits(node, position)
        is_passed_on = (is_kept and "Bitwise" not in op_type) or op_type in ("Cast", "Ceil", "Floor", "Range", "Round")
        if is_index or position in LIMITS.get(op_type, ()) or (is_passed_on and self.counts & {*node.output}):
            self.counts.add(name)
        is_cut = is_index or op_type in ("Shape", "Size") or to in UP_TO_32_BITS
        if not is_cut and not (is_kept and self.whole.isdisjoint(node.output)):
            self.whole.add(name)
        if "float" not in to and op_type != "DequantizeLinear" and not self.exact.isdisjoint(node.output):
            self.exact.add(name)


def keeps_low_bits(node: onnx.NodeProto, position: int) -> bool:
    if node.op_type in MOVED:
        return position in (MOVED[node.op_type] or (position,))
    return node.op_type in MODULAR or "int" in cast_to(node) or (node.op_type, position) == ("Pow", 0)


def cast_to(node: onnx.NodeProto) -> str:
    return dtype_name(attributes(node).get("to", 0)) if node.op_type == "Cast" else ""
