"""A Paddle program, whose ops write to variables, and its translation to tensors that have one writer each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from workers.converters.common.source import SourceModel, map_slots
from workers.graph.origins import SourceNode
from workers.graph.types import TensorType

# The type of an op that gives its inputs other names.
COPY = "copy"


@dataclass(eq=False)
class Op(SourceNode):
    """Its inputs and outputs are variables. Only a branch or a loop has blocks, and its `condition` is a slot."""

    blocks: list[list["Op"]] = field(default_factory=list)


@dataclass
class PaddleProgram:
    ops: list[Op] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    # The variables that the weights file holds.
    parameters: set[str] = field(default_factory=set)
    tensors: dict[str, TensorType] = field(default_factory=dict)


def stated(dtype: str | None, dims: Iterable[int]) -> TensorType:
    return TensorType(dtype, tuple(size if size >= 0 else None for size in dims))


def source_model(file: str, program: PaddleProgram, weights: dict[str, np.ndarray]) -> SourceModel:
    """A variable's name means its last value, unless it is an input or a weight."""
    given = {*program.inputs, *weights}
    scope = Scope(file, given)
    nodes = scope.nodes(program.ops)
    aliases = {name: tensor for name, tensor in scope.latest.items() if name != tensor and name not in given}
    outputs = [scope.latest[name] if name in given else name for name in program.outputs]
    return SourceModel(file, nodes, program.inputs, list(dict.fromkeys(outputs)), weights, program.tensors, aliases)


class Scope:
    def __init__(self, file: str, variables: Iterable[str]) -> None:
        self.file = file
        self.latest = {name: name for name in variables}
        self.taken = set(self.latest)

    def nodes(self, ops: list[Op]) -> list[SourceNode]:
        nodes = []
        for op in ops:
            if op.type == COPY:
                self.latest |= dict(zip(op.outputs, map(self._read, op.inputs), strict=True))
                continue
            slots = map_slots(op, self._read)
            node = SourceNode(op.name, op.type, [self._read(name) for name in op.inputs], [], op.attrs, slots)
            node.input_labels, node.output_labels = op.input_labels, op.output_labels
            written = self._add_bodies(op, node) if op.blocks else op.outputs
            node.outputs = [self._write(name) for name in written]
            nodes.append(node)
        return nodes

    def _add_bodies(self, op: Op, node: SourceNode) -> list[str]:
        """Each block becomes a function from the `state` to its first few variables: those that a block changes."""
        inner = list(_nested(op))
        changed = [name for each in inner for name in each.outputs if name in self.latest]
        written = list(dict.fromkeys([*op.outputs, *changed]))
        captured = [name for each in inner for name in each.reads() if name in self.latest]
        state = list(dict.fromkeys([*written, *captured]))
        node.slots["state"] = [self.latest.get(name, "") for name in state]
        node.attrs = node.attrs | {"bodies": [self._body(block, state, written) for block in op.blocks]}
        return written

    def _body(self, block: list[Op], state: list[str], written: list[str]) -> SourceModel:
        scope = Scope(self.file, state)
        nodes = scope.nodes(block)
        return SourceModel(self.file, nodes, state, [scope.latest[name] for name in written])

    def _read(self, variable: str) -> str:
        return self.latest.get(variable, variable)

    def _write(self, variable: str) -> str:
        if not variable:
            return ""
        tensor = f"{variable}@{len(self.taken)}" if variable in self.taken else variable
        self.taken.add(tensor)
        self.latest[variable] = tensor
        return tensor


def _nested(op: Op) -> Iterator[Op]:
    for block in op.blocks:
        for inner in block:
            yield inner
            yield from _nested(inner)
