"""The ONNX model that every format becomes. Its weights are NumPy arrays, so that no step copies them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opforge.errors import InputError
from opforge.manifest import Outline, RefusedNode
from ops.ir.sizes import Assumption, Dimension
from workers.graph.custom.uses import Use
from workers.graph.dataflow import Dataflow
from workers.graph.dead_code import live_nodes
from workers.graph.fixed_inputs import FixedInputs
from workers.graph.origins import SourceNode
from workers.graph.state import StatePair
from workers.graph.types import TensorType

STANDARD_DOMAINS = ("", "ai.onnx")
PLAIN_CONSTANTS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@dataclass(frozen=True)
class OwnOp:
    """One of our own ops, which a native build takes in place of the standard nodes that make a tensor."""

    op: str
    inputs: tuple[str, ...]
    attrs: Mapping[str, Any]

    def renamed(self, names: Mapping[str, str]) -> "OwnOp":
        return OwnOp(self.op, tuple(names.get(name, name) for name in self.inputs), self.attrs)


@dataclass
class Model:
    """The nodes are in an order that they can run in. `origins` has the source's node name and type for each."""

    inputs: dict[str, TensorType]
    nodes: list[onnx.NodeProto]
    outputs: list[str]
    weights: dict[str, np.ndarray]
    opsets: dict[str, int]
    # What is known of other tensors, the outputs among them.
    tensors: dict[str, TensorType] = field(default_factory=dict)
    own_ops: dict[str, OwnOp] = field(default_factory=dict)
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The source's nodes that have no ONNX here. Nothing makes their outputs.
    refused: list[RefusedNode] = field(default_factory=list)
    # How many nodes of each type the source has here.
    source_types: Mapping[str, int] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    # What its custom nodes stand for, and the source's nodes whose type has no mapping.
    uses: Sequence[Use] = ()
    unmapped: Sequence[SourceNode] = ()
    # Whether its mappings have transposed around each convolution.
    channels_last: bool = False
    # Those of the inputs' symbols that the request gives a range.
    dims: Sequence[Dimension] = ()
    assumptions: Sequence[Assumption] = ()
    fixed: FixedInputs = field(default_factory=FixedInputs)
    # Their tensors are the last of the inputs and of the outputs.
    state: Sequence[StatePair] = ()
    # Of a translated model's source.
    flow: Dataflow | None = None
    # Of the whole source, for drawing it.
    outline: Outline | None = None
    # The refusal of uploads that lack a file which only a check can do without.
    missing: InputError | None = None

    @property
    def given_inputs(self) -> dict[str, TensorType]:
        """Those that are no state."""
        return dict(list(self.inputs.items())[: len(self.inputs) - len(self.state)])

    @property
    def given_outputs(self) -> list[str]:
        return self.outputs[: len(self.outputs) - len(self.state)]

    def origin(self, node: onnx.NodeProto) -> tuple[str, str]:
        return self.origins.get(node.name) or name_and_type(node)

    def prune(self) -> None:
        """Keep the nodes and weights that the outputs need."""
        producers = {name: node for node in self.nodes for name in node.output if name}

        def reads_of(node: onnx.NodeProto) -> list[str]:
            own_ops = (self.own_ops[x] for each in every_node([node]) for x in each.output if x in self.own_ops)
            return [*reads(node), *(name for own in own_ops for name in own.inputs)]

        # Behind a refused node, those that lead nowhere are still to be checked.
        self.nodes, leaves = live_nodes([*self.outputs, *(producers if self.refused else ())], producers, reads_of)
        self.weights = {name: self.weights[name] for name in leaves if name in self.weights}


def name_and_type(node: onnx.NodeProto) -> tuple[str, str]:
    """As messages call it. One with no name goes by its first output."""
    node_type = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    return node.name or next(filter(None, node.output), ""), node_type


def dtype_name(element_type: int) -> str:
    """NumPy's name for an ONNX element type."""
    known = element_type in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(element_type).name if known else "unknown"


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value_info(name: str, tensor: TensorType) -> onnx.ValueInfoProto:
    if tensor.dtype is None:
        return helper.make_empty_tensor_value_info(name)
    symbols = dict(enumerate(tensor.symbols))
    shape = tensor.shape and [
        n if isinstance(n, Integral) else symbols.get(axis) or None for axis, n in enumerate(tensor.shape)
    ]
    return helper.make_tensor_value_info(name, element_type(tensor.dtype), shape)


def described(kind: onnx.TypeProto) -> TensorType:
    if kind.WhichOneof("value") not in (None, "tensor_type"):
        return TensorType(str(kind.WhichOneof("value")).removesuffix("_type"))
    tensor = kind.tensor_type
    sizes = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim)
    dtype = dtype_name(tensor.elem_type) if tensor.elem_type else None
    # Protobuf gives bytes for broken UTF-8.
    symbols = tuple(d.dim_param if isinstance(d.dim_param, str) else "" for d in tensor.shape.dim)
    return TensorType(dtype, sizes if tensor.HasField("shape") else None, symbols=symbols)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def every_node(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those inside subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from every_node(graph.node)


def is_dilated_and_padded_to_same(node: onnx.NodeProto) -> bool:
    """ONNX Runtime pads such a window as if it were not dilated, or fails."""
    if node.domain or node.op_type not in ("AveragePool", "Conv", "LpPool", "MaxPool"):
        return False
    is_same = any(each.name == "auto_pad" and each.s.startswith(b"SAME") for each in node.attribute)
    return is_same and any(size > 1 for each in node.attribute if each.name == "dilations" for size in each.ints)


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the outer tensors that its subgraphs read."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {port.name for port in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(port.name for port in graph.output)]
        yield from (name for name in dict.fromkeys(used) if name not in own)


def dependents(names: Iterable[str], nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """These tensors, and all that the nodes compute from them. The nodes come in an order in which they can run."""
    found = set(names)
    for node in nodes:
        if not found.isdisjoint(reads(node)):
            found.update(filter(None, node.output))
    return found


def rename(nodes: Iterable[onnx.NodeProto], names: Mapping[str, str]) -> None:
    """In place, and inside subgraphs too."""
    for node in nodes:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for graph in subgraphs(node):
            rename(graph.node, names)
            entries: list[Any] = [*graph.input, *graph.output, *graph.initializer, *graph.value_info]
            for named in entries:
                named.name = names.get(named.name, named.name)


def constant_of(node: onnx.NodeProto) -> np.ndarray | None:
    """The numbers of a Constant node."""
    if node.op_type != "Constant" or node.domain or len(node.attribute) != 1 or len(node.output) != 1:
        return None
    (attribute,) = node.attribute
    if attribute.name in PLAIN_CONSTANTS:
        return np.array(helper.get_attribute_value(attribute), PLAIN_CONSTANTS[attribute.name])
    return numpy_helper.to_array(attribute.t) if attribute.name == "value" else None
