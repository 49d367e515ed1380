"""Calls, branches and loops. TensorFlow 1's branches have no subgraphs, so a Merge is an `If` between two results."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.common.control import Body, branch, while_loop
from workers.converters.common.translation import DEAD, Translator
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.lists import TensorList
from workers.converters.tensorflow.nodes import CALLS, Graph, origin_of, producers_of
from workers.converters.tensorflow.operands import scalar
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import either


@maps(*CALLS, ignores=["config", "config_proto", "executor_type"])
def call(g: Translator, *inputs: Any, f: Graph) -> list[Any]:
    return Body(g, f)(inputs)


@maps("ToBool")
def _truth(g: GraphBuilder, condition: Value) -> Value:
    """A scalar is true if it is not 0, and any other tensor if it is not empty."""
    return g.cast(g.Size(condition) if condition.shape else condition, "bool")


def _select(g: GraphBuilder, condition: Value, then: Any, otherwise: Any) -> Any:
    if isinstance(then, TensorList) and then is not otherwise:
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
def merge(g: Translator, *inputs: Any, predicate: Any = None, true_input: int = 1) -> list[Any]:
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
    then, otherwise = inputs[true_input], inputs[false_input]
    return [*branch(g, condition, [lambda: [then], lambda: [otherwise]], _select), position]


@maps("If", "StatelessIf", ignores=["Tcond"])
def if_(g: Translator, condition: Value, *inputs: Any, then_branch: Graph, else_branch: Graph) -> list[Any]:
    return branch(
        g, _truth(g, condition), [partial(call, g, *inputs, f=f) for f in (then_branch, else_branch)], _select
    )


@maps("Case", "StatelessCase")
def case(g: Translator, index: Value, *inputs: Any, branches: Sequence[Graph]) -> list[Any]:
    """By halves, so that many branches nest only a few deep. An index out of range takes the last."""
    number = scalar(g, g.Where(g.Less(index, 0), len(branches), index))

    def among(first: int, end: int) -> list[Any]:
        if (middle := (first + end) // 2) == first:
            return call(g, *inputs, f=branches[first])
        return branch(g, g.Less(number, middle), [partial(among, first, middle), partial(among, middle, end)], _select)

    return among(0, len(branches))


def _by_terms(condition: Graph) -> Graph:
    """With an output for each term of a conjunction, since a constant one bounds the loop whatever the others are."""
    producers = producers_of(condition.nodes)
    name = origin_of(condition.outputs[0], producers)
    if name in producers and producers[name].type == "IdentityN":
        name = origin_of(producers[name].inputs[0], producers)
    if name in producers and producers[name].type == "LogicalAnd" and not condition.writes_references:
        return replace(condition, outputs=producers[name].inputs)
    return condition


@maps("While", "StatelessWhile", ignores=["parallel_iterations"])
def while_(g: Translator, *inputs: Any, cond: Graph, body: Graph) -> list[Any]:
    test = Body(g, _by_terms(cond))
    return while_loop(g, lambda state: [_truth(g, term) for term in test(state)], body, list(inputs), _select)
