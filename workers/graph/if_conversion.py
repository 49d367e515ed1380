"""A branch that the data decides runs even when it is not taken, and must not fail then.

Such a branch is often there to keep an index in range or a size above 0. So the ops that would fail get harmless
operands, unless the branch is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

from opforge.dtypes import DType
from opforge.plugin import Hazard, Registry
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import cannot_miss

# A condition, and the value for which the branch is taken.
Guard = tuple[Value, bool]


class _Node(NamedTuple):
    op_type: str
    operands: list[Any]
    attrs: dict[str, Any]


class IfConverter(GraphBuilder):
    def __init__(self, registry: Registry) -> None:
        super().__init__()
        self.registry = registry
        self._guards: Sequence[Guard] = ()

    @contextmanager
    def only_if(self, *guards: Guard) -> Iterator[None]:
        """What is emitted in here matters only where the guards hold."""
        with self._under([*self._guards, *(each for each in guards if each[0].value is None)]):
            yield

    @contextmanager
    def _under(self, guards: Sequence[Guard]) -> Iterator[None]:
        outer, self._guards = self._guards, guards
        try:
            yield
        finally:
            self._guards = outer

    @property
    def is_guarded(self) -> bool:
        return bool(self._guards)

    def sources_of(self, values: Sequence[Value]) -> list[str]:
        return [each.name for each in values]

    def ops(self, op_type: str, output_count: int, /, *operands: Any, **attrs: Any) -> list[Value]:
        return super().ops(op_type, output_count, *self.harmless(op_type, operands, attrs), **attrs)

    def harmless(self, op_type: str, operands: Sequence[Any], attrs: dict[str, Any]) -> list[Any]:
        """Operands that cannot fail the run where the guards do not hold."""
        guards, name = self._guards, f"onnx.{op_type}"
        hazards = self.registry.definition(name).fails_on if guards and self.registry.knows(name) else {}
        if not hazards or any(isinstance(x, Value) and not x.dtype for x in operands):
            return list(operands)
        with self._under(()):
            sides = [self.Reshape(condition if side else self.Not(condition), []) for condition, side in guards]
            node = _Node(op_type, self.inputs_of(op_type, operands), attrs)
            is_taken = reduce(self.And, sides)
            return [
                REMEDIES[hazards[at]](self, is_taken, x, node) if x and at in hazards else x
                for at, x in enumerate(node.operands)
            ]


def _with_elements(g: GraphBuilder, is_taken: Value, x: Value, node: _Node) -> Value:
    first = node.attrs.get("axis", node.attrs.get("batch_dims", 0))
    count = node.operands[1].dim(-1) if node.op_type == "GatherND" else 1
    doubtful = {axis % x.rank for axis in range(first, first + count) if x.shape and not x.shape[axis]}
    if not doubtful:
        return x
    ends = [0] * x.rank + [int(axis in doubtful) for axis in range(x.rank)]
    padded = g.Pad(x, g.cast(g.Not(is_taken), "int64") * ends)
    padded.shape = tuple(None if axis in doubtful else size for axis, size in enumerate(x.dims))
    return padded


def _in_range(g: GraphBuilder, is_taken: Value, indices: Value, node: _Node) -> Value:
    return indices if cannot_miss(f"onnx.{node.op_type}", node.operands, node.attrs) else g.Where(is_taken, indices, 0)


def _nonzero(g: GraphBuilder, is_taken: Value, y: Value, node: _Node) -> Value:
    if DType(y.dtype).is_float or (y.value is not None and y.value.all()):
        return y
    return g.cast(g.Where(is_taken, g.cast(y, "int64"), 1), y.dtype)


def _within_axis(g: GraphBuilder, is_taken: Value, count: Value, node: _Node) -> Value:
    return g.Min(count, g.Gather(g.Shape(node.operands[0]), [node.attrs.get("axis", -1)]))


REMEDIES: dict[Hazard, Callable[[GraphBuilder, Value, Value, _Node], Value]] = {
    "bad_index": _in_range,
    "empty_axis": _with_elements,
    "excess_count": _within_axis,
    "negative_size": lambda g, is_taken, sizes, node: g.Max(sizes, 0),
    "zero_divisor": _nonzero,
}
