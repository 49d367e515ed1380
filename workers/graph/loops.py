"""Write an ONNX `Loop` whose body is a Python function. The compiler or the exporter unrolls it."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import helper

from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import value_info
from workers.graph.types import TensorType


def loop(
    g: GraphBuilder,
    passes: Value,
    states: Sequence[Value],
    one_pass: Callable[..., Sequence[Value]],
    *,
    backwards: bool = False,
    goes_on: Callable[..., Value] | None = None,
) -> list[Value]:
    """The last states, and then the rows of all passes, stacked by their numbers.

    `one_pass` takes its number and the states, and gives the next states, in the same shapes, and then its rows.
    `goes_on` takes the states, and may end the loop early.
    """
    starts, first = goes_on(*states) if goes_on else g.constant(True), len(g.nodes)
    number, going, *carried = ports = [g.tensor(TensorType("int64", ())), *(_like(g, x) for x in (starts, *states))]
    try:
        results = one_pass(passes - 1 - number if backwards else number, *carried)
        results = [goes_on(*results[: len(states)]) if goes_on else going, *results]
    finally:
        nodes, g.nodes[first:] = g.nodes[first:], []
    # A body must make each of its outputs itself.
    copies = [_like(g, each) for each in results]
    nodes += (helper.make_node("Identity", [x.name], [y.name]) for x, y in zip(results, copies, strict=True))
    takes, gives = ([value_info(x.name, TensorType(x.dtype, x.shape)) for x in side] for side in (ports, copies))

    count = None if goes_on or passes.value is None else int(passes.value)
    lasts = [_like(g, each) for each in states]
    stacks = [g.tensor(TensorType(row.dtype, (count, *row.dims))) for row in results[1 + len(states) :]]
    inputs, outputs = ([each.name for each in side] for side in ([passes, starts, *states], lasts + stacks))
    body = helper.make_graph(nodes, "body", takes, gives)
    g.nodes.append(helper.make_node("Loop", inputs, outputs, outputs[0], body=body))
    g.origins[outputs[0]] = g.origin
    return lasts + [g.Slice(each, [-1], [np.iinfo("int64").min], [0], [-1]) if backwards else each for each in stacks]


def step_count(g: GraphBuilder, sequence: Value, axis: int = 0) -> Value:
    return g.Gather(g.Shape(sequence), axis)


def _like(g: GraphBuilder, x: Value) -> Value:
    return g.tensor(TensorType(x.dtype, x.shape))
