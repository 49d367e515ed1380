"""Lower the graphs that nodes hold: branches, loop bodies and function bodies."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx
from onnx import numpy_helper

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.library.onnx import unsupported
from workers.compiler.lowering.bounded.tensors import Value, bounded, padded, sizes_of
from workers.compiler.lowering.deciders import sources_of
from workers.compiler.lowering.decompositions.blocks import like, reshape
from workers.compiler.lowering.nodes import Lowering, Scope
from workers.graph.choices import cannot_miss
from workers.graph.dead_code import live_nodes
from workers.graph.model import dependents, reads
from workers.graph.refusals import NotConstant


class Body:
    """A subgraph to call. What does not depend on its inputs is built once, however many calls there are."""

    def __init__(self, g: Lowering, graph: onnx.GraphProto, outer: Scope, opset: int) -> None:
        if graph.sparse_initializer:
            raise unsupported("a sparse weight in a subgraph")
        self.g, self.graph, self.opset = g, graph, opset
        weights = {each.name: Tensor.constant(each.name, numpy_helper.to_array(each)) for each in graph.initializer}
        self.inputs = [port.name for port in graph.input if port.name not in weights]
        self.outputs = [port.name for port in graph.output]
        self._scope: ChainMap[str, Any] = ChainMap(weights, outer)
        self._producers = {name: node for node in graph.node for name in node.output if name}
        self._varying = dependents(self.inputs, self.nodes_for(self.outputs))

    def nodes_for(self, outputs: Sequence[str]) -> list[onnx.NodeProto]:
        return live_nodes(outputs, self._producers, lambda node: list(reads(node)))[0]

    def __call__(self, *inputs: Any, outputs: Sequence[str] | None = None) -> list[Any]:
        if len(inputs) != len(self.inputs):
            raise InputError("bad_model", f"its subgraph takes {len(self.inputs)} inputs, and is given {len(inputs)}")
        wanted = self.outputs if outputs is None else outputs
        scope = self._scope.new_child(dict(zip(self.inputs, inputs, strict=True)))
        for node in self.nodes_for(wanted):
            if not self._varying.isdisjoint(node.output):
                self._run(node, scope)
            elif not self._scope.maps[0].keys() >= set(filter(None, node.output)):
                self._run(node, self._scope)
        return [scope[name] for name in wanted]

    def _run(self, node: onnx.NodeProto, scope: Scope) -> None:
        try:
            self.g.run([node], scope, self.opset)
        except InputError as error:
            error.message = f'in its node "{node.name or node.output[0]}" ({node.op_type}), {error.message}'
            raise


def as_flag(g: Lowering, condition: Tensor) -> Tensor:
    if (condition.size, condition.dtype) != (1, "bool"):
        raise InputError("bad_shape", f"a condition must be one bool, not {condition.dtype}{list(condition.shape)}")
    return reshape(g, condition)


@contextmanager
def only_counting_if(g: Lowering, taken: Tensor) -> Iterator[None]:
    """What is built inside always runs, but unless `taken` holds, its indices are 0 and so cannot fail the run."""
    first = len(g.calls)
    yield
    calls, g.calls[first:] = g.calls[first:], []
    for call in calls:
        inputs = list(call.inputs)
        for position, x in enumerate(inputs):
            # The other hazards are those of sizes, which are static here, and an integer divided by 0 gives 0.
            is_index = call.definition.fails_on.get(position) == "bad_index"
            if x and is_index and not cannot_miss(call.definition.name, call.inputs, call.attrs):
                inputs[position] = g.op("Where", taken, x, like(x, 0))
        g.calls.append(replace(call, inputs=tuple(inputs)))


def failing_unless(g: Lowering, flag: Tensor, result: Any) -> Any:
    """The same tensor or sequence, but that reading it fails the run unless the flag holds."""
    if isinstance(result, tuple):
        return tuple(failing_unless(g, flag, each) for each in result)
    if not isinstance(result, Value):
        return result
    # Gather takes the one row there is, or finds its index out of range.
    row = g.op("Where", flag, 0, 1)
    return bounded(g, g.op("Gather", g.op("Unsqueeze", padded(result), [0]), row), sizes_of(result))


def select(g: Lowering, flag: Tensor, chosen: Any, other: Any) -> Any:
    """One of two tensors or sequences, by a flag that is known only at run time."""
    if chosen is other:
        return chosen
    if isinstance(chosen, tuple) and isinstance(other, tuple) and len(chosen) == len(other):
        return tuple(select(g, flag, *pair) for pair in zip(chosen, other, strict=True))
    if not (isinstance(chosen, Tensor) and isinstance(other, Tensor) and chosen.shape == other.shape):
        problem = f"the data decide between {_described(chosen)} and {_described(other)}, and native shapes are static"
        raise NotConstant(problem, sources_of([flag], g.calls))
    return g.op("Where", flag, chosen, other)


def _described(result: Any) -> str:
    if isinstance(result, Tensor):
        return f"the shape {list(result.shape)}"
    return f"a sequence of {len(result)}" if isinstance(result, tuple) else "an empty optional"
