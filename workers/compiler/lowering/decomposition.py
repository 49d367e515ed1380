"""ONNX nodes that a native build writes out in other ops: the mappings of the format `onnx`.

A mapping takes the lowering, then the node's inputs by position and its attributes by keyword, and gives a result or a
list of them. It is also given `node`, `scope`, `opset` and `output_count` if it names them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import onnx
from onnx import helper

from opforge.plugin import NodeMapping, Registry
from ops.library.onnx import unsupported
from ops.library.signatures import keywords_of
from ops.requests import DEFAULT_OPSET
from workers.graph.folding import infer, is_standard

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Lowering, Scope

Decomposition = Callable[["Lowering", onnx.NodeProto, Sequence[Any], "Scope", int], list[Any]]

# ONNX Runtime's optimiser writes these in older opsets than the one that made them standard.
WRITTEN_EARLY = {"LayerNormalization": 17}


def decomposition_for(
    registry: Registry, node: onnx.NodeProto, inputs: Sequence[Any] | None, opset: int
) -> Decomposition | None:
    """`inputs` is None where they are unknown, and only the node's type is in question."""
    mapping = registry.mappings.get(("onnx", f"{node.domain}.{node.op_type}" if node.domain else node.op_type))
    if mapping is None and not node.domain and opset < WRITTEN_EARLY.get(node.op_type, 0):
        return _in_default_opset
    return partial(_decompose, mapping) if mapping else None


def _in_default_opset(g: Lowering, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope, opset: int) -> list[Any]:
    return g.apply(node, inputs, scope, DEFAULT_OPSET)


def _decompose(
    mapping: NodeMapping, g: Lowering, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope, opset: int
) -> list[Any]:
    named, takes_any = keywords_of(mapping)
    attrs = {each.name: _decoded(helper.get_attribute_value(each)) for each in node.attribute}
    attrs = {name: value for name, value in attrs.items() if name not in mapping.ignores}
    if takes_any and is_standard(node):  # Then ONNX's own rules decide which attributes there are.
        infer(node, inputs, opset)
    if not takes_any and (unknown := sorted(attrs.keys() - named)):
        raise unsupported(f'the attribute "{unknown[0]}"')
    context = {"node": node, "scope": scope, "opset": opset, "output_count": len(node.output)}
    result = mapping.function(g, *inputs, **attrs | {name: context[name] for name in context.keys() & named})
    results = result if isinstance(result, list) else [result]
    for name, each in zip(node.output, chain(results, repeat(None)), strict=False):
        if name and each is None:
            raise unsupported(f'its output "{name}"')
    return results


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else value
