"""Write nodes out in standard ops for an export, by the expansions of a native build."""

from collections.abc import Iterable
from typing import Any, cast

import onnx

from opforge.errors import InputError
from ops.requests import DEFAULT_OPSET
from workers.converters.emitter import Emitter, Value
from workers.converters.folding import is_standard
from workers.converters.model import attributes, subgraphs
from workers.converters.onnx.expansion import expansion_for
from workers.converters.onnx.walk import Walk
from workers.converters.registry import registry
from workers.converters.rewriting import Rewriter

# How many activations each direction has.
RECURRENT = {"RNN": 1, "GRU": 2, "LSTM": 3}
OPENVINO_ACTIVATIONS = {b"relu", b"sigmoid", b"tanh"}


def every_node(nodes: Iterable[onnx.NodeProto]) -> Iterable[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from every_node(graph.node)


def is_fused(node: onnx.NodeProto) -> bool:
    """Whether it is one of ONNX Runtime's own ops, which other runtimes lack or compute otherwise."""
    return not is_standard(node) and expansion_for(registry, node, None, DEFAULT_OPSET) is not None


def expanded(g: Rewriter, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """In the default opset."""
    expand = expansion_for(registry, node, None, DEFAULT_OPSET)
    assert expand is not None

    def rule(emitter: Emitter, *operands: Value | None, **_: Any) -> list[Any]:
        # These expansions use only `op`, `ops` and `constant`, which an emitter has too.
        return expand(cast(Walk, emitter), node, operands, {}, DEFAULT_OPSET)

    return g.apply(rule, node)


def is_unusual_recurrence(node: onnx.NodeProto) -> bool:
    """Whether OpenVINO would refuse a part of this layer, or silently drop it."""
    if node.domain or node.op_type not in RECURRENT:
        return False
    attrs, count = attributes(node), RECURRENT[node.op_type]
    names = [name.lower() for name in attrs.get("activations", ())]
    has_own_activations = not OPENVINO_ACTIVATIONS.issuperset(names) or names[:count] != names[-count:]
    return has_own_activations or "clip" in attrs or bool(attrs.get("input_forget")) or any(node.input[7:])


def unrolled(g: Rewriter, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if any(each and (each.shape is None or None in each.shape) for each in g.operands(node)):
        problem = "OpenVINO lacks its clip, peepholes, coupled gates or activations, so it must be unrolled"
        raise InputError("open_shape", f'{problem}; give the model\'s shapes in "inputs"')
    return expanded(g, node)
