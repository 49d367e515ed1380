"""The ONNX model that every format becomes. Its weights are NumPy arrays, so that no step copies them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opforge.manifest import RefusedNode
from workers.converters.source import SourceTensor

STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class OwnOp:
    """One of our own ops, which a native build takes in place of the standard nodes that make a tensor."""

    op: str
    inputs: tuple[str, ...]
    attrs: Mapping[str, Any]


@dataclass
class Model:
    """The nodes are in an order that they can run in. `origins` has the source's node name and type for each."""

    inputs: dict[str, SourceTensor]
    nodes: list[onnx.NodeProto]
    outputs: list[str]
    weights: dict[str, np.ndarray]
    opsets: dict[str, int]
    # What is known of other tensors, the outputs among them.
    tensors: dict[str, SourceTensor] = field(default_factory=dict)
    own_ops: dict[str, OwnOp] = field(default_factory=dict)
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The source's nodes that have no ONNX here. Nothing makes their outputs.
    refused: list[RefusedNode] = field(default_factory=list)

    def origin(self, node: onnx.NodeProto) -> tuple[str, str]:
        node_type = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        return self.origins.get(node.name) or (node.name or next(filter(None, node.output), ""), node_type)

    def proto(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        # Before IR version 4, weights had to be listed as inputs too.
        version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
        proto = onnx.ModelProto(ir_version=version, opset_import=opsets, producer_name="opforge")
        graph = proto.graph
        graph.name = "model"
        graph.node.extend(self.nodes)
        graph.input.extend(value_info(name, tensor) for name, tensor in self.inputs.items())
        graph.output.extend(value_info(name, self.tensors.get(name, SourceTensor())) for name in self.outputs)
        graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in self.weights.items())
        return proto


def dtype_name(element_type: int) -> str:
    """NumPy's name for an ONNX element type."""
    known = element_type in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(element_type).name if known else "unknown"


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value_info(name: str, tensor: SourceTensor) -> onnx.ValueInfoProto:
    if tensor.dtype is None:
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, element_type(tensor.dtype), tensor.shape)


def described(kind: onnx.TypeProto) -> SourceTensor:
    if kind.WhichOneof("value") not in (None, "tensor_type"):
        return SourceTensor(str(kind.WhichOneof("value")).removesuffix("_type"))
    tensor = kind.tensor_type
    sizes = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim)
    return SourceTensor(
        dtype_name(tensor.elem_type) if tensor.elem_type else None, sizes if tensor.HasField("shape") else None
    )


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the outer tensors that its subgraphs read."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {port.name for port in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(port.name for port in graph.output)]
        yield from (name for name in dict.fromkeys(used) if name not in own)
