"""A model as its own framework has it: what a format's reader gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.specs import ConvertOptions, DimRange
from ops.ir.sizes import Assumption
from workers.graph.origins import SourceNode
from workers.graph.state import StatePair
from workers.graph.types import TensorType


class ReadOptions(ConvertOptions):
    """With the formats and node types that users' functions map. A reader leaves such nodes as the file has them."""

    mapped: frozenset[tuple[str, str]] = frozenset()


def mapped_types(options: ConvertOptions, format_name: str) -> set[str]:
    return {node_type for kind, node_type in getattr(options, "mapped", ()) if kind == format_name}


def map_slots(node: SourceNode, function: Callable[[str], Any]) -> dict[str, Any]:
    slots = node.slots.items()
    return {slot: function(names) if isinstance(names, str) else list(map(function, names)) for slot, names in slots}


def numbered_outputs(nodes: Sequence[SourceNode], inputs: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """The tensors that names such as `node:1` mean, where one node has that name and no tensor does."""
    tensors, found = {*inputs, *(name for node in nodes for name in node.outputs)}, {}
    for name in (name for name in wanted if name not in tensors):
        meant = [each for node in nodes for at, each in enumerate(node.outputs) if f"{node.name}:{at}" == name]
        if len(meant) == 1 and meant[0]:
            found[name] = meant[0]
    return found


@dataclass
class SourceModel:
    """Each tensor has one writer, and the nodes may be in any order.

    `tensors` describes the inputs, and any inner tensors that the file describes. `aliases` has the other names that
    users know tensors by; `inputs` and `outputs` may use them too, and the artifact's ports are then called so.
    """

    file: str
    nodes: list[SourceNode]
    inputs: list[str]
    outputs: list[str]
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    tensors: Mapping[str, TensorType] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    # What an input's name means as an output, where nodes overwrite the input in place.
    output_aliases: Mapping[str, str] = field(default_factory=dict)
    # Its variables. `tensors` describes their inputs, and `inputs` and `outputs` leave them out.
    state: Sequence[StatePair] = field(default=(), kw_only=True)
    assumptions: Sequence[Assumption] = field(default=(), kw_only=True)
    # The ranges that the file gives its dimensions, narrowed to those of the request.
    dims: Mapping[str, DimRange] = field(default_factory=dict, kw_only=True)
    # Given the nodes once they are mapped, the refusal of uploads that lack a file for them.
    missing_for: Callable[[Sequence[SourceNode]], InputError | None] | None = field(default=None, kw_only=True)

    def resolve(self, name: str) -> str:
        return self.aliases.get(name, name)

    def resolve_output(self, name: str) -> str:
        return self.output_aliases.get(name) or self.resolve(name)
