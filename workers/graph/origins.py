"""A node as its own framework has it, which ONNX nodes are made from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any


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
