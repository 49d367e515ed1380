"""A function for users to fill in, for a node type that has no mapping."""

import json
import re
from collections.abc import Sequence
from typing import Any

from opforge.plugin import Format
from workers.converters.custom.binding import identifier, numbered, plain_attrs
from workers.graph.origins import SourceNode

TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "str", list: "list"}


def stub(kind: Format, nodes: Sequence[SourceNode]) -> str:
    """It takes the inputs and attrs of all these nodes, which are of one type."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", nodes[0].type.rpartition(".")[2])
    attrs = [plain_attrs(node, kind) for node in nodes]
    names = dict.fromkeys(name for each in attrs for name in each)
    keywords = [_keyword(kind, name, [each[name] for each in attrs if name in each], len(nodes)) for name in names]
    lists = sorted((_inputs(node) for node in nodes), key=len)
    inputs = [name + "=None" * (not all(name in each for each in lists)) for name in lists[-1]]
    inputs = [f"{name}_" if name in names else name for name in sorted(inputs, key=lambda name: "=" in name)]
    parameters = ", ".join([*inputs, *(["*", *keywords] if keywords else [])])
    head = f"@maps({json.dumps(kind.name)}, {json.dumps(nodes[0].type)})\n"
    head += f"def {identifier(words.lower())}_node({parameters}):\n"
    widest = max(nodes, key=lambda node: len(node.outputs))
    if len(widest.outputs) < 2:
        return f"{head}    return ...\n"
    results = numbered(widest.output_labels or ["y"] * len(widest.outputs))
    return head + "".join(f"    {name} = ...\n" for name in results) + f"    return {', '.join(results)}\n"


def _inputs(node: SourceNode) -> list[str]:
    blobs = node.attrs["blobs"].arrays if hasattr(node.attrs.get("blobs"), "arrays") else ()
    labels = node.input_labels if len(set(node.input_labels)) > 1 else ["x"] * len(node.inputs)
    return numbered([*labels, *["blob"] * len(blobs)])


def _keyword(kind: Format, name: str, values: Sequence[Any], node_count: int) -> str:
    """The file does not say what the attr is on a node that leaves it out."""
    kinds = {TYPE_NAMES.get(type(value), "") for value in values}
    if "float" in kinds:
        kinds.discard("int")
    elif "int" in kinds and kind.name == "caffe":  # A prototxt writes 2.0 as 2.
        kinds.add("float")
    annotation = "" if "" in kinds else ": " + " | ".join(sorted(kinds))
    return name + annotation + (" = None" if len(values) < node_count else "")
