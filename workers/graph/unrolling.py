"""Loops and branches, written out in a straight line. Lowering and the specializer each bring their own builder."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from itertools import count
from typing import Any

import onnx
from onnx import numpy_helper

from opforge.errors import InputError
from ops.library.onnx import unsupported
from workers.graph.builder import Value
from workers.graph.dead_code import live_nodes
from workers.graph.folding import RANDOM
from workers.graph.model import dependents, every_node, reads
from workers.graph.refusals import NotConstant

MAX_PASSES = 10_000

# An `IfConverter` or a `Lowering`, which both have `only_if` and `sources_of`.
Builder = Any
# One of two results, by a flag that is known only at run time.
Select = Callable[[Builder, Any, Any, Any], Any]
Results = list[Any]


class Uncounted(NotConstant):
    """The data decide how many passes a loop makes."""


def check_passes(passes: int) -> None:
    if passes > MAX_PASSES:
        raise InputError("too_large", f'it unrolls to over {MAX_PASSES} passes; give a shorter sequence in "inputs"')


class Subgraph:
    """An ONNX graph to call. What depends on neither its inputs nor chance is built once for all calls."""

    def __init__(self, g: Builder, graph: onnx.GraphProto, outer: MutableMapping[str, Any], opset: int) -> None:
        if graph.sparse_initializer:
            raise unsupported("a sparse weight in a subgraph")
        self.g, self.opset = g, opset
        weights = {each.name: g.constant(numpy_helper.to_array(each)) for each in graph.initializer}
        self.inputs = [port.name for port in graph.input if port.name not in weights]
        self.outputs = [port.name for port in graph.output]
        self._scope: ChainMap[str, Any] = ChainMap(weights, outer)
        self._nodes = needed_nodes(graph)
        drawn = (node for node in self._nodes if any(each.op_type in RANDOM for each in every_node([node])))
        self._varying = dependents([*self.inputs, *(name for node in drawn for name in node.output)], self._nodes)

    def __call__(self, *inputs: Any) -> Results:
        if len(inputs) != len(self.inputs):
            raise InputError("bad_model", f"its subgraph takes {len(self.inputs)} inputs, and is given {len(inputs)}")
        scope = self._scope.new_child(dict(zip(self.inputs, inputs, strict=True)))
        for node in self._nodes:
            try:
                if not self._varying.isdisjoint(node.output):
                    self.g.run([node], scope, self.opset)
                elif not self._scope.maps[0].keys() >= set(filter(None, node.output)):
                    self.g.run([node], self._scope, self.opset)
            except InputError as error:
                error.message = f'in its node "{node.name or node.output[0]}" ({node.op_type}), {error.message}'
                raise
        return [scope[name] for name in self.outputs]


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    producers = {name: node for node in graph.node for name in node.output if name}
    return live_nodes([port.name for port in graph.output], producers, reads)[0]


def as_flag(g: Builder, condition: Any) -> Any:
    if condition.dtype != "bool" or not {1, None}.issuperset(condition.shape or ()):
        raise InputError("bad_shape", f"a condition must be one bool, not {condition.dtype}{list(condition.shape)}")
    return condition if condition.shape == () else g.Reshape(condition, [])


def if_convert(g: Builder, flag: Any, sides: Sequence[Callable[[], Results]], select: Select) -> Results:
    """The first side is for a flag that holds. Unless that is a constant, both run."""
    if flag.value is not None:
        return sides[0 if flag.value else 1]()
    results = []
    for side, holds in zip(sides, (True, False), strict=True):
        with g.only_if((flag, holds)):
            results.append(side())
    return [select(g, flag, *pair) for pair in zip(*results, strict=False)]


def unroll(
    g: Builder,
    test: Callable[[Results], Results],
    step: Callable[[Results], Results],
    state: Results,
    select: Select | None,
) -> Results:
    """It goes on while all the flags of `test` hold. One must be a constant. With `select`, others may be data."""
    is_running, results = g.constant(True), state
    for number in count(1):
        with g.only_if((is_running, True)):
            terms = test(state)
        bounds = [bool(term.value) for term in terms if term.value is not None]
        if not all(bounds):
            break
        check_passes(number)
        if len(bounds) < len(terms) and not select:
            raise Uncounted("the data may end it", g.sources_of(terms))
        for term in (term for term in terms if term.value is None):
            is_running = term if is_running.value else g.And(is_running, term)
        with g.only_if((is_running, True)):
            state = step(state)
        # Only now, since one pass shows which of the body's nodes are refused.
        if not bounds:
            problem = "how often it loops depends on the data or on a dynamic size"
            advice = 'give the shapes in "inputs", or export it with a fixed limit'
            raise Uncounted(f"{problem}; {advice}", g.sources_of(terms))
        if is_running.value or not select:
            results = state
        else:
            # Once the data has ended the loop its results stay. Mappings need its counters to run on as constants,
            # and lowering needs them not to, since it would fold an index that is past the end.
            results = [select(g, is_running, new, old) for new, old in zip(state, results, strict=True)]
            state = [new if isinstance(new, Value) else result for new, result in zip(state, results, strict=True)]
    return results


def unroll_loop(
    g: Builder,
    body: Callable[..., Results],
    select: Select | None,
    scan_count: int,
    trip_count: Any,
    condition: Any,
    *carried: Any,
) -> tuple[Results, list[Results]]:
    """Of an ONNX `Loop`: the last states, and the rows of each scan output."""
    if trip_count and trip_count.value is None:
        problem = "its trip count depends on the data, and this build unrolls it"
        raise Uncounted(problem, g.sources_of([trip_count]))
    most, size, rows = trip_count.value.item() if trip_count else 2**63, 1 + len(carried), list[Results]()
    if not condition:
        check_passes(most)

    def test(state: Results) -> Results:
        # PyTorch gives a while loop the largest trip count there is, which is no limit.
        terms = [g.constant(len(rows) < most)] if most <= MAX_PASSES else []
        # Without a condition to start from, the one that the body gives means nothing.
        return [*terms, as_flag(g, state[0])] if condition else terms

    def step(state: Results) -> Results:
        if condition and state[0].value is None and scan_count:
            problem = "the data decide when it ends, and so the length of its scan outputs"
            raise Uncounted(problem, g.sources_of(state[:1]))
        results = body(g.constant(len(rows), "int64"), *state)
        rows.append(results[size:])
        return results[:size]

    lasts = unroll(g, test, step, [condition or g.constant(True), *carried], select)
    return lasts[1:], [[row[at] for row in rows] for at in range(scan_count)]
