"""Which tensors are rounded to 8 bits: what the layers read, and what lies between them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import onnx

from workers.graph.model import attributes, reads
from workers.precision.editing import Editor, is_op
from workers.precision.layers import Layer

# Their results hold only values of their first input, so the two share a scale and nothing is rounded again.
MOVERS = {"DepthToSpace", "Flatten", "Identity", "MaxPool", "Pad", "Reshape", "Resize", "Slice", "SpaceToDepth"}
MOVERS |= {"Split", "Squeeze", "Transpose", "Unsqueeze"}
JOINS = {"Add", "Concat", "Sum"}
# What takes 8 bits and gives 8 bits, between two layers.
CARRIERS = MOVERS | JOINS | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean"}
CLAMPS = ("Clip", "Relu")
# These stay in float, as a part of the layer before them.
ELEMENTWISE = {*CLAMPS, "BatchNormalization", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"}
ELEMENTWISE |= {"Add", "Max", "Min", "Mish", "Mul", "PRelu", "Sigmoid", "Softplus", "Sub", "Tanh"}


@dataclass
class Placement:
    # For each node, by its first output: the tensors that it reads through a QuantizeLinear and a DequantizeLinear.
    rounded: dict[str, set[str]] = field(default_factory=dict)
    # The tensors that take the range of another.
    shared: dict[str, str] = field(default_factory=dict)

    @property
    def tensors(self) -> set[str]:
        return set[str]().union(*self.rounded.values())

    def range_owner(self, name: str) -> str:
        while name in self.shared:
            name = self.shared[name]
        return name

    def is_only_read_rounded(self, name: str, g: Editor) -> bool:
        readers = (self.rounded.get(node.output[0], ()) for node in g.readers[name])
        return name not in g.model.outputs and all(name in each for each in readers)


def place(g: Editor, layers: Sequence[Layer], has_range: Callable[[str], bool], closes_convolutions: bool) -> Placement:
    """With `closes_convolutions`, the result of one that leads to another layer is rounded whatever reads it."""
    products = [layer for layer in layers if layer.activations]
    placement = Placement({layer.result: set(layer.activations) for layer in products})
    behind, wanted = _behind_layers(g, products), placement.tensors
    for node in reversed(g.model.nodes):
        data = _data_inputs(node, g)
        is_between = data and all(name in behind and has_range(name) for name in data)
        if is_between and any(_clamped(g, node, name) in wanted for name in node.output):
            placement.rounded[node.output[0]] = set(data)
            wanted.update(data)
    for name in _convolutions_results(g, products) if closes_convolutions else ():
        for node in g.readers[name] if has_range(name) else ():
            placement.rounded.setdefault(node.output[0], set()).add(name)
    _share_ranges(g, placement)
    return placement


def _data_inputs(node: onnx.NodeProto, g: Editor) -> Sequence[str]:
    """Of a carrier. Any other node has none."""
    if not is_op(node, *CARRIERS):
        return ()
    operands = g.operands(node)
    if node.op_type == "MaxPool" and any(node.output[1:]):
        return ()
    if node.op_type == "Pad" and any(x and (x.value is None or x.value.any()) for x in operands[2:3]):
        return ()
    # Elsewhere than in feature maps, the parts are such as queries, keys and values, whose ranges differ widely.
    if node.op_type in ("ReduceMean", "Slice", "Split") and len(operands[0].shape or ()) != 4:
        return ()
    return node.input if node.op_type in JOINS else node.input[:1]


def _behind_layers(g: Editor, layers: Sequence[Layer]) -> set[str]:
    """What the layers read, and what follows from their results with no softmax, norm or other layer on the way."""
    behind = {layer.result for layer in layers}
    for node in g.model.nodes:
        if is_op(node, *CARRIERS, *ELEMENTWISE) and not behind.isdisjoint(_data_inputs(node, g) or node.input):
            behind.update(node.output)
    return behind.union(*(layer.activations for layer in layers))


def _clamped(g: Editor, node: onnx.NodeProto, name: str) -> str:
    """A node's result, after the Relu or Clip that belongs to it."""
    reader = g.sole_reader(name)
    return reader.output[0] if reader and is_op(reader, *CLAMPS) and not _moves(node) else name


def _moves(node: onnx.NodeProto) -> bool:
    is_interpolation = node.op_type == "Resize" and attributes(node).get("mode", "nearest") != "nearest"
    return is_op(node, *MOVERS) and not is_interpolation and not attributes(node).get("extrapolation_value")


def _convolutions_results(g: Editor, layers: Sequence[Layer]) -> Collection[str]:
    before = {name for layer in layers for name in layer.activations}
    for node in reversed(g.model.nodes):
        if not before.isdisjoint(node.output) and not is_op(node, "Shape", "Size"):
            before.update(reads(node))
    results = (layer.result for layer in layers if layer.op_type == "Conv" and layer.result in before)
    return [_clamped(g, g.producers[name], name) for name in results]


def _share_ranges(g: Editor, placement: Placement) -> None:
    tensors = placement.tensors
    carriers = [
        node
        for node in g.model.nodes
        if (data := _data_inputs(node, g)) and placement.rounded.get(node.output[0], set()).issuperset(data)
    ]
    for node in filter(_moves, carriers):
        placement.shared |= {name: node.input[0] for name in node.output if name in tensors}
    # What only a Concat reads is rounded once, to the steps of the whole.
    for node in (node for node in carriers if is_op(node, "Concat") and node.output[0] in tensors):
        parts = [name for name in node.input if g.sole_reader(name) and name not in placement.shared]
        placement.shared |= dict.fromkeys(parts, node.output[0])
