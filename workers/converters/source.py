"""A model as its own framework has it: what a format's reader gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.specs import ConvertOptions

# None is an open dimension.
Dims = tuple[int | None, ...]


class ReadOptions(ConvertOptions):
    """With the formats and node types that users' functions map. A reader leaves such nodes as the file has them."""

    mapped: frozenset[tuple[str, str]] = frozenset()


def mapped_types(options: ConvertOptions, format_name: str) -> set[str]:
    return {node_type for kind, node_type in getattr(options, "mapped", ()) if kind == format_name}


@dataclass(frozen=True)
class SourceTensor:
    """What a file says of a tensor. A quantised one has a scale and a zero point."""

    dtype: str | None = None
    shape: Dims | None = None
    scale: float | None = None
    zero_point: int | None = None
    # What the file calls each dimension, or "".
    symbols: tuple[str, ...] = field(default=(), compare=False)

    def completed_by(self, other: "SourceTensor") -> "SourceTensor":
        """With what the other says where this one is silent."""
        shape = other.shape if self.shape is None else self.shape
        if shape is not None and other.shape is not None and len(other.shape) == len(shape):
            shape = tuple(theirs if ours is None else ours for ours, theirs in zip(shape, other.shape, strict=True))
        return replace(other, dtype=self.dtype or other.dtype, shape=shape, symbols=other.symbols or self.symbols)


@dataclass(eq=False)
class SourceNode:
    """Its mapping is called with `inputs` by position, and `slots` and `attrs` by keyword. "" is an absent tensor."""

    name: str
    type: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    slots: dict[str, str | list[str]] = field(default_factory=dict)
    # For a node in a branch that has no graph of its own: the conditions, and the values for which it is taken.
    guards: list[tuple[str, bool]] = field(default_factory=list, kw_only=True)
    # Where the file names the inputs or outputs of a type that we do not know, and so leaves their order open.
    input_labels: Sequence[str] = field(default=(), kw_only=True)
    output_labels: Sequence[str] = field(default=(), kw_only=True)

    def reads(self) -> Iterator[str]:
        for names in (self.inputs, *self.slots.values()):
            yield from filter(None, [names] if isinstance(names, str) else names)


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
    tensors: Mapping[str, SourceTensor] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    # What an input's name means as an output, where nodes overwrite the input in place.
    output_aliases: Mapping[str, str] = field(default_factory=dict)
    # Given the nodes once they are mapped, the refusal of uploads that lack a file for them.
    missing_for: Callable[[Sequence[SourceNode]], InputError | None] | None = field(default=None, kw_only=True)

    def resolve(self, name: str) -> str:
        return self.aliases.get(name, name)

    def resolve_output(self, name: str) -> str:
        return self.output_aliases.get(name) or self.resolve(name)
