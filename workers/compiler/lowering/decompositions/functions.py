"""Standard ops that are built from the function body which ONNX gives for them."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from opforge.graph import Tensor
from workers.compiler.lowering.nodes import Lowering
from workers.graph.model import STANDARD_DOMAINS, subgraphs, value_info
from workers.graph.types import TensorType
from workers.graph.unrolling import Subgraph
from workers.registry import registry

# Only ops whose body passes all of ONNX's own tests of the op.
OP_TYPES = """Attention BlackmanWindow CausalConvWithState CenterCropPad GeGLU GroupNormalization GroupedMatMul
    HammingWindow HannWindow LinearAttention LogCumSumExp MeanVarianceNormalization NegativeLogLikelihoodLoss Pack
    RMSNormalization RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU Unpack"""


@registry.maps("onnx", *OP_TYPES.split())
def from_function(g: Lowering, *inputs: Tensor | None, node: onnx.NodeProto, opset: int, **attrs: Any) -> list[Any]:
    schema = onnx.defs.get_schema(node.op_type, opset)
    function = _function(schema, node, inputs, opset)
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    _bind_attributes(function.node, defaults | {each.name: each for each in node.attribute})

    wanted = [inner for inner, outer in zip(function.output, node.output, strict=False) if outer]
    graph = onnx.GraphProto(node=function.node, output=map(onnx.helper.make_empty_tensor_value_info, wanted))
    scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
    version = next((each.version for each in function.opset_import if each.domain in STANDARD_DOMAINS), opset)
    results = iter(Subgraph(g, graph, scope, version)())
    return [next(results) if name else None for name in node.output]


def _function(schema: Any, node: onnx.NodeProto, inputs: Iterable[Tensor | None], opset: int) -> onnx.FunctionProto:
    """An op may have a body for each of several opsets, and one that depends on the node and its inputs' types."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if not schema.context_dependent_function_opset_versions:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [value_info("", TensorType(x.dtype, x.shape) if x else TensorType()).type for x in inputs]
    serialized = node.SerializeToString(), [each.SerializeToString() for each in types]
    return onnx.FunctionProto.FromString(schema.get_context_dependent_function_with_opset_version(version, *serialized))


def _bind_attributes(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Fill in the attributes that refer to the op's own, and drop those that refer to an absent one."""
    for node in nodes:
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            name = attribute.name
            if attribute.ref_attr_name in given:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
        for graph in subgraphs(node):
            _bind_attributes(graph.node, given)
