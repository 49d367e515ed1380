"""Gather the installed plugins into one registry, and describe it."""

import platform
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from itertools import chain
from pathlib import Path
from typing import Any

import onnx.defs

from opforge.plugin import OUTPUT_KINDS, Definition, Registry, Target
from ops.library.signatures import attrs_model, input_names

PLUGIN_GROUP = "opforge.plugins"
# ONNX ops that need no kernel: shapes are static, so their results are known when compiling.
FOLDED_ONNX_OPS = frozenset({"Constant", "MelWeightMatrix", "Shape", "Size"})


@cache
def load_registry() -> Registry:
    registry = Registry()
    for entry in sorted(entry_points(group=PLUGIN_GROUP), key=lambda entry: entry.name):
        registry.include(entry.load())
    return registry


def plugins_for_pipelines(is_used: Callable[[object], bool] = bool) -> list[str]:
    """Those that bring a step, a transform or a format that is used."""
    plugins = {entry.name: entry.load() for entry in entry_points(group=PLUGIN_GROUP)}
    brought = {
        name: chain(own.steps.values(), own.transforms.values(), own.formats.values()) for name, own in plugins.items()
    }
    return sorted(name for name, entries in brought.items() if any(map(is_used, entries)))


@cache
def _cpu_facts() -> dict[str, str]:
    """Of the first core."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _cpu_flags() -> set[str]:
    return {flag for name in ("flags", "Features") for flag in _cpu_facts().get(name, "").split()}


def cpu_name() -> str:
    """With its numbers, since a cloud gives several generations one name, and Arm gives none."""
    names = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return ", ".join(
        f"{name} {_cpu_facts()[name]}".removeprefix("model name ") for name in names if name in _cpu_facts()
    )


def why_not_runnable(target: Target) -> str | None:
    """Why this machine cannot run a target's code, if it cannot."""
    if target.machine != platform.machine():
        return f"the worker is {platform.machine()} and cannot run {target.name} code"
    missing = target.cpu_flags - _cpu_flags()
    return f"the worker's CPU lacks {', '.join(sorted(missing))}" if missing else target.why_no_device()


def host_target(registry: Registry) -> str:
    """The richest CPU target that this machine runs."""
    proven = (target for target in registry.devices["cpu"].targets if target.has_met_hardware and not target.variants)
    runnable = [target for target in proven if why_not_runnable(target) is None]
    if not runnable:
        raise RuntimeError("this machine runs none of the targets; name one in OPFORGE_HOST_TARGET")
    return max(runnable, key=lambda target: len(target.cpu_flags)).name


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
