"""Describe what a registry has: its ops, targets and formats."""

from typing import Any

import onnx.defs

from opforge.plugin import OUTPUT_KINDS, Definition, Registry
from ops.library.signatures import attrs_model, input_names

# ONNX ops that need no kernel: shapes are static, so their results are known when compiling.
FOLDED_ONNX_OPS = frozenset({"Constant", "MelWeightMatrix", "Shape", "Size"})


def describe_ops(registry: Registry) -> list[dict[str, Any]]:
    entries = [_describe_op(registry, definition) for definition in registry.definitions.values()]
    names = (f"onnx.{op_type}" for op_type in node_types(registry, "onnx") if _stands_alone(op_type))
    entries += (_describe_onnx_op(name) for name in names if not registry.knows(name))
    return sorted(entries, key=lambda entry: entry["name"])


def _stands_alone(op_type: str) -> bool:
    """Whether it is a standard op from tensors to tensors."""
    if not onnx.defs.has(op_type):
        return False
    schema = onnx.defs.get_schema(op_type)
    return all(any(kind.startswith("tensor") for kind in port.types) for port in (*schema.inputs, *schema.outputs))


def _describe_onnx_op(name: str) -> dict[str, Any]:
    summary = f"ONNX's {name.removeprefix('onnx.')}, with its inputs and attributes"
    return {"name": name, "aliases": (), "summary": summary, "kernels": []}


def _describe_op(registry: Registry, definition: Definition) -> dict[str, Any]:
    kernels = [kernel.name for device in registry.devices for kernel in registry.kernels_for(definition, device)]
    entry = {"name": definition.name, "aliases": definition.aliases, "summary": definition.summary, "kernels": kernels}
    if definition.reference is None:
        return _describe_onnx_op(definition.name) | {"kernels": kernels}
    attrs = attrs_model(definition).model_json_schema()
    return entry | {"inputs": input_names(definition), "dtypes": definition.dtypes, "attrs": attrs}


def describe_targets(registry: Registry, host: str) -> list[dict[str, Any]]:
    return [
        {
            "name": t.name,
            "device": t.device,
            "summary": t.summary,
            "vector_bytes": t.vector_bytes,
            "host": t.name == host,
            "caveat": t.caveat,
        }
        for t in registry.targets.values()
    ]


def describe_formats(registry: Registry) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "summary": kind.summary,
            "files": [*kind.endings, *kind.weak_endings],
            "to": [*OUTPUT_KINDS, "tvm", "check"],
            "nodes": node_types(registry, name),
        }
        for name, kind in sorted(registry.formats.items())
    ]


def node_types(registry: Registry, format_name: str) -> list[str]:
    types = {node_type for kind, node_type in registry.mappings if kind == format_name}
    if format_name == "onnx":
        names = (name for each in registry.definitions.values() for name in (each.name, *each.aliases))
        types |= FOLDED_ONNX_OPS | {name.removeprefix("onnx.") for name in names if name.startswith("onnx.")}
    return sorted(types)
