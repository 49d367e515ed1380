"""A branch that the data decides runs even when it is not taken, and must not fail then.

Such a branch is often there to keep an index in range or a size above 0. So the ops that would fail get harmless
operands, unless the branch is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import onnx

from opforge.dtypes import DType
from ops.requests import DEFAULT_OPSET
from workers.graph.builder import GraphBuilder, Value

# A condition, and the value for which the branch is taken.
Guard = tuple[Value, bool]


class IfConverter(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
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

    def ops(self, op_type: str, output_count: int, /, *operands: Any, **attrs: Any) -> list[Value]:
        guards = self._guards
        if not guards or op_type not in HARMLESS or any(isinstance(x, Value) and not x.dtype for x in operands):
            return super().ops(op_type, output_count, *operands, **attrs)
        with self._under(()):
            sides = [self.Reshape(condition if side else self.Not(condition), []) for condition, side in guards]
            values = self._operands(onnx.defs.get_schema(op_type, DEFAULT_OPSET), operands)
            harmless = HARMLESS[op_type](self, reduce(self.And, sides), *values, **attrs)
        return super().ops(op_type, output_count, *harmless, **attrs)


def _not_empty(g: GraphBuilder, is_taken: Value, x: Value, axes: Sequence[int]) -> Value:
    doubtful = {axis % x.rank for axis in axes if not x.dims[axis]}
    if not doubtful:
        return x
    ends = [0] * x.rank + [int(axis in doubtful) for axis in range(x.rank)]
    padded = g.Pad(x, g.cast(g.Not(is_taken), "int64") * ends)
    padded.shape = tuple(None if axis in doubtful else size for axis, size in enumerate(x.dims))
    return padded


def _gather(g: GraphBuilder, is_taken: Value, x: Value, indices: Value, *, axis: int = 0) -> list[Value]:
    size = x.dims[axis]
    if size and indices.value is not None and ((-size <= indices.value) & (indices.value < size)).all():
        return [x, indices]
    return [_not_empty(g, is_taken, x, [axis]), g.Where(is_taken, indices, 0)]


def _gather_nd(g: GraphBuilder, is_taken: Value, x: Value, paths: Value, *, batch_dims: int = 0) -> list[Value]:
    return [_not_empty(g, is_taken, x, range(batch_dims, batch_dims + paths.dim(-1))), g.Where(is_taken, paths, 0)]


def _scatter(g: GraphBuilder, is_taken: Value, x: Value, paths: Value, updates: Value, **_: Any) -> list[Value]:
    return [x, g.Where(is_taken, paths, 0), updates]


def _divide(g: GraphBuilder, is_taken: Value, x: Value, y: Value, **_: Any) -> list[Value]:
    if DType(y.dtype).is_float or (y.value is not None and y.value.all()):
        return [x, y]
    return [x, g.cast(g.Where(is_taken, g.cast(y, "int64"), 1), y.dtype)]


def _arg_extremum(g: GraphBuilder, is_taken: Value, x: Value, *, axis: int = 0, **_: Any) -> list[Value]:
    return [_not_empty(g, is_taken, x, [axis])]


def _top_k(g: GraphBuilder, is_taken: Value, x: Value, k: Value, *, axis: int = -1, **_: Any) -> list[Value]:
    return [x, g.Min(k, g.Gather(g.Shape(x), [axis]))]


def _grow(g: GraphBuilder, is_taken: Value, x: Value, sizes: Value) -> list[Value]:
    return [x, g.Max(sizes, 0)]


HARMLESS: dict[str, Callable[..., list[Value]]] = {
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extremum),
    **dict.fromkeys(("Div", "Mod"), _divide),
    **dict.fromkeys(("Expand", "Tile"), _grow),
    "Gather": _gather,
    "GatherND": _gather_nd,
    "ScatterND": _scatter,
    "TopK": _top_k,
}
