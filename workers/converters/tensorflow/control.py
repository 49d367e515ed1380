"""Calls are inlined, and loops unrolled. A branch on data runs both sides, and selects."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from opforge.errors import InputError
from ops.library.onnx import unsupported
from workers.converters.common.subgraph_extraction import nodes_between
from workers.converters.common.translation import DEAD, Translator
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.lists import TensorList
from workers.converters.tensorflow.nodes import CALLS, Graph, origin_of, producers_of
from workers.converters.tensorflow.operands import scalar
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import either
from workers.graph.types import TensorType

MAX_PASSES = 10_000
MAX_UNROLLED_TENSORS = 1_000_000


@maps(*CALLS, ignores=["config", "config_proto", "executor_type"])
def call(g: Translator, *inputs: Any, f: Graph) -> list[Any]:
    return g.inline(f, inputs)


@maps("ToBool")
def _truth(g: GraphBuilder, condition: Value) -> Value:
    """A scalar is true if it is not 0, and any other tensor if it is not empty."""
    return g.cast(g.Size(condition) if condition.shape else condition, "bool")


def _select(g: GraphBuilder, condition: Value, then: Any, otherwise: Any) -> Any:
    if condition.value is not None:
        return then if condition.value else otherwise
    if then is otherwise:
        return then
    if isinstance(then, TensorList):
        return _select_list(g, condition, then, otherwise)
    return either(g, condition, then, otherwise)


def _select_list(g: GraphBuilder, condition: Value, then: TensorList, otherwise: TensorList) -> TensorList:
    if len(then.elements) != len(otherwise.elements):
        raise unsupported("a list of tensors whose length depends on the data")
    elements = []
    for first, second in zip(then.elements, otherwise.elements, strict=True):
        if first is not second:
            first = _select(g, condition, first or then.blank(g, second), second or otherwise.blank(g, first))
        elements.append(first)
    return replace(then, elements=tuple(elements))


@maps("Switch", "RefSwitch")
def switch(g: GraphBuilder, x: Any, predicate: Value) -> list[Any]:
    if predicate.value is None:
        return [x, x]
    return [DEAD, x] if predicate.value else [x, DEAD]


@maps("Merge", takes_dead=True)
def merge(g: GraphBuilder, *inputs: Any, predicate: Any = None, true_input: int = 1) -> list[Any]:
    """The reader finds the predicate that tells the two inputs apart."""
    live = [position for position, each in enumerate(inputs) if each is not DEAD]
    if not live or predicate is DEAD:
        return [DEAD, DEAD]
    if len(live) == 1:
        return [inputs[live[0]], g.constant(live[0], "int32")]
    if predicate is None:
        raise unsupported("a Merge whose inputs are not the two branches of one predicate")
    condition, false_input = scalar(g, predicate), 1 - true_input
    position = g.cast(condition if true_input else g.Not(condition), "int32")
    return [_select(g, condition, inputs[true_input], inputs[false_input]), position]


def _branch(g: Translator, conditions: Sequence[Value], branches: Sequence[Graph], inputs: Sequence[Any]) -> list[Any]:
    """The first branch whose condition holds, and else the one that is left over."""
    undecided = []
    last = branches[-1]
    for condition, branch in zip(conditions, branches[:-1], strict=True):
        if condition.value is None:
            undecided.append((condition, branch))
        elif condition.value:
            last = branch
            break
    with g.only_if(*((condition, False) for condition, _ in undecided)):
        results = g.inline(last, inputs)
    for condition, branch in reversed(undecided):
        with g.only_if((condition, True)):
            pairs = zip(g.inline(branch, inputs), results, strict=True)
        results = [_select(g, condition, then, otherwise) for then, otherwise in pairs]
    return results


@maps("If", "StatelessIf", ignores=["Tcond"])
def if_(g: Translator, condition: Value, *inputs: Any, then_branch: Graph, else_branch: Graph) -> list[Any]:
    return _branch(g, [_truth(g, condition)], [then_branch, else_branch], inputs)


@maps("Case", "StatelessCase")
def case(g: Translator, index: Value, *inputs: Any, branches: Sequence[Graph]) -> list[Any]:
    return _branch(g, [g.Equal(index, number) for number in range(len(branches) - 1)], branches, inputs)


class _Passes:
    """Runs a body again and again, and each time only the nodes whose inputs have changed.

    So the weights in a loop, and what is computed from them, are there once.
    """

    def __init__(self, g: Translator, body: Graph) -> None:
        self.g, self.body = g, body
        self.nodes = nodes_between(body, (), body.outputs)[0]
        self.tensors: dict[str, Any] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.body.inputs, inputs, strict=True))
        changed = {name for name, value in given.items() if self.tensors.get(name) is not value}
        stale = []
        for node in self.nodes:
            if node.outputs[0] not in self.tensors or not changed.isdisjoint(node.reads()):
                stale.append(node)
                changed.update(node.outputs)
        kept = {name: value for name, value in self.tensors.items() if name not in changed}
        self.tensors = self.g.run(self.body, stale, kept | given)
        return [self.g.read(self.body, self.tensors, name) for name in self.body.outputs]


def _by_terms(condition: Graph) -> Graph:
    """With an output for each term of a conjunction, since a constant one bounds the loop whatever the others are."""
    producers = producers_of(condition.nodes)
    name = origin_of(condition.outputs[0], producers)
    if name in producers and producers[name].type == "IdentityN":
        name = origin_of(producers[name].inputs[0], producers)
    if name in producers and producers[name].type == "LogicalAnd" and not condition.writes_variables:
        return replace(condition, outputs=producers[name].inputs)
    return condition


@maps("While", "StatelessWhile", ignores=["parallel_iterations"])
def while_(g: Translator, *inputs: Any, cond: Graph, body: Graph) -> list[Any]:
    test, step = _Passes(g, _by_terms(cond)), _Passes(g, body)
    state = results = list(inputs)
    is_running = g.constant(True)
    for number in count():
        require_few_passes(g, number)
        with g.only_if((is_running, True)):
            terms = [_truth(g, term) for term in test.run(state)]
        bounds = [bool(term.value) for term in terms if term.value is not None]
        if not all(bounds):
            break
        for term in terms:
            is_running = is_running if term.value is not None else g.And(is_running, term)
        with g.only_if((is_running, True)):
            state = step.run(state)
        # One pass shows which of the body's nodes are refused.
        if g.refused:
            return [g.tensor(TensorType()) for _ in inputs]
        if not bounds:
            problem = "how often it loops depends on the data or on a dynamic size"
            raise InputError("not_constant", f'{problem}; give the shapes in "inputs", or export it with a fixed limit')
        # Once the data has ended the loop its results stay, while its counters run on to the bound.
        results = [_select(g, is_running, new, old) for new, old in zip(state, results, strict=True)]
        state = [result if isinstance(new, TensorList) else new for new, result in zip(state, results, strict=True)]
    return results


def require_few_passes(g: GraphBuilder, passes: int) -> None:
    if passes > MAX_PASSES or len(g.values) > MAX_UNROLLED_TENSORS:
        problem = f"it unrolls to over {MAX_PASSES} passes or {MAX_UNROLLED_TENSORS} tensors"
        raise InputError("too_large", f'{problem}; give a shorter sequence in "inputs"')
