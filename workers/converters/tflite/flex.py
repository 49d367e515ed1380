"""Flex ops: TensorFlow's own nodes inside a TFLite file, which TensorFlow's mappings convert."""

from dataclasses import replace
from typing import Any

from flatbuffers import flexbuffers
from google.protobuf.message import DecodeError

from workers.converters.common.translation import Translator
from workers.converters.tensorflow.attributes import value_of
from workers.converters.tensorflow.messages import MESSAGES
from workers.converters.tensorflow.reader import IGNORED_ATTRS
from workers.converters.tflite import maps
from workers.converters.tflite.flatbuffer import DECODING_ERRORS
from workers.graph.origins import SourceNode
from workers.registry import registry

PREFIX = "Flex"


def flex_node(custom_code: str, options: bytes) -> tuple[str, dict[str, Any]] | None:
    """The type and attrs of its node, or None for any other custom op. The options are its name and its NodeDef."""
    op = custom_code.removeprefix(PREFIX)
    if op == custom_code:
        return None
    try:
        node = MESSAGES["Node"].FromString(flexbuffers.GetRoot(options).AsVector[1].AsStringBytes)
        attrs = {each.key.decode(): value_of(each.value, {}) for each in node.attr if not each.key.startswith(b"_")}
    except (*DECODING_ERRORS, DecodeError):
        return None
    if ("tensorflow", op) in registry.mappings:
        return "FLEX", {"op": op, "attrs": attrs}
    return custom_code, {name: each for name, each in attrs.items() if name not in IGNORED_ATTRS}


@maps("FLEX")
def flex(g: Translator, *operands: Any, op: str, attrs: dict[str, Any], node: SourceNode) -> Any:
    mapping = g.registry.mappings["tensorflow", op]
    mapping = replace(mapping, ignores=mapping.ignores | g.registry.formats["tensorflow"].ignores)
    return g.apply(mapping, replace(node, type=op, attrs=attrs), dict(zip(node.inputs, operands, strict=True)))
