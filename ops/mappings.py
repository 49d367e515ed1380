"""What `@maps(format, node type)` may say, and which nodes it then stands for."""

import re

import onnx.defs

from opforge.errors import InputError, nearest
from opforge.plugin import Registry
from ops.dsl.source import Function, Source

# The saved ops that a conversion may use, among its job's files: JSON, as service/store/saved_ops.py writes it.
SAVED_OPS_FILE = ".saved-ops"
# Of a Python file, what is looked at.
MAX_FILE_BYTES = 2**22
PADDLE_DIALECTS = ("pd_op.", "custom_op.")
# ONNX Runtime runs these, so an export may keep them.
RUNTIME_DOMAINS = ("ai.onnx.", "com.microsoft.")

# A format, and a node type.
Key = tuple[str, str]


def mapped_by(source: Source, registry: Registry) -> dict[Key, Function]:
    functions: dict[Key, Function] = {}
    for function in source.functions:
        for written, node_type in function.mappings:
            key = written.lower(), _canonical(written.lower(), node_type)
            if key[0] not in registry.formats:
                known = ", ".join(nearest(key[0], registry.formats)[:1] or sorted(registry.formats))
                raise at_mapping(function, f'there is no format "{written[:100]}"; use {known}')
            if functions.setdefault(key, function) is not function:
                raise at_mapping(function, f'{functions[key].name} maps "{node_type[:100]}" too; keep one of them')
    return functions


def _canonical(format_name: str, node_type: str) -> str:
    dotted = re.sub(":+", ".", node_type) if format_name in ("onnx", "pytorch") else node_type
    return dotted.removeprefix("torch.ops.").removesuffix(".default") if format_name == "pytorch" else dotted


def at_mapping(function: Function, problem: str) -> InputError:
    decorator = function.node.decorator_list[0]
    return function.source.lines.error(decorator.lineno, decorator.col_offset, problem, "bad_mapping")


def names_for(format_name: str, node_type: str) -> list[str]:
    """What `@maps` may call a node of this type, the most exact first."""
    short = node_type.rpartition(".")[2]
    if format_name == "onnx" and short == node_type:
        return [f"ai.onnx.{node_type}", node_type]
    if format_name == "onnx" and not node_type.startswith(RUNTIME_DOMAINS):
        return [node_type, short]
    return [node_type, short] if format_name == "paddle" and node_type.startswith(PADDLE_DIALECTS) else [node_type]


def overlap(first: Key, second: Key) -> bool:
    """Whether they could stand for the same node."""
    return first[0] == second[0] and (first[1] in names_for(*second) or second[1] in names_for(*first))


def is_built_in(key: Key, registry: Registry) -> bool:
    """Whether a model with such a node may convert with no mapping of the user's."""
    if key[0] == "onnx" and (onnx.defs.has(key[1]) or key[1].startswith(RUNTIME_DOMAINS)):
        return True
    return any(key[0] == known[0] and key[1] in names_for(*known) for known in registry.mappings)
