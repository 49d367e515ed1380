"""ONNX nodes that a native build writes out in other ops: the mappings of the format `onnx`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx

from opforge.plugin import Registry

if TYPE_CHECKING:
    from workers.converters.onnx.walk import Scope, Walk

Expansion = Callable[["Walk", onnx.NodeProto, Sequence[Any], "Scope", int], list[Any]]


def expansion_for(
    registry: Registry, node: onnx.NodeProto, inputs: Sequence[Any] | None, opset: int
) -> Expansion | None:
    """`inputs` is None where they are unknown, and only the node's type is in question."""
    mapping = registry.mappings.get(("onnx", f"{node.domain}.{node.op_type}" if node.domain else node.op_type))
    return mapping.function if mapping else None
