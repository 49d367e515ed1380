"""Write an ONNX `Loop` or `If` whose subgraphs are Python functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import value_info
from workers.graph.op_builder import OpBuilder
from workers.graph.types import TensorType

STAYS_A_LOOP = "It seldom makes a pass, so it is not unrolled."


def loop(
    g: GraphBuilder,
    passes: Value | None,
    states: Sequence[Value],
    one_pass: Callable[..., Sequence[Value]],
    *,
    backwards: bool = False,
    goes_on: Callable[..., Value] | None = None,
    note: str | None = None,
) -> list[Value]:
    """The last states, and then the rows of all passes, stacked by their numbers.

    `one_pass` takes its number and the states, and gives the next states, in the same shapes, and then its rows.
    `goes_on` takes the states, and may end the loop early.
    """
    starts = goes_on(*states) if goes_on else None
    ports = [g.tensor(TensorType("int64", ())), g.tensor(TensorType("bool", ())), *(like(g, x) for x in states)]
    number, going, *carried = ports
    with g.subgraph() as nodes:
        results = one_pass(passes - 1 - number if passes and backwards else number, *carried)
        going = goes_on(*results[: len(states)]) if goes_on else going
    count = int(passes.value) if passes and passes.value is not None and not goes_on else None
    lasts = [like(g, each) for each in states]
    stacks = [g.tensor(TensorType(row.dtype, (count, *row.dims))) for row in results[len(states) :]]
    body = as_graph(g, nodes, ports, [going, *results])
    add_node(g, "Loop", [passes, starts, *states], lasts + stacks, body=body, doc_string=note)
    return lasts + [reversed_rows(g, each) if backwards else each for each in stacks]


def reversed_rows(g: OpBuilder[Any], x: Any) -> Any:
    return g.Slice(x, [-1], [np.iinfo("int64").min], [0], [-1])


def as_graph(
    g: GraphBuilder, nodes: Sequence[onnx.NodeProto], ports: Sequence[Value], results: Sequence[Value]
) -> onnx.GraphProto:
    # A subgraph must make each of its outputs itself.
    outputs = [like(g, each) for each in results]
    copies = (helper.make_node("Identity", [x.name], [y.name]) for x, y in zip(results, outputs, strict=True))
    takes, gives = ([value_info(x.name, TensorType(x.dtype, x.shape)) for x in side] for side in (ports, outputs))
    return helper.make_graph([*nodes, *copies], "body", takes, gives)


def add_node(g: GraphBuilder, op_type: str, inputs: Sequence[Value | None], outputs: list[Value], **attrs: Any) -> None:
    reads, makes = ([each.name if each else "" for each in side] for side in (inputs, outputs))
    g.nodes.append(helper.make_node(op_type, reads, makes, makes[0], **attrs))
    g.origins[makes[0]] = g.origin


def step_count(g: GraphBuilder, sequence: Value, axis: int = 0) -> Value:
    return g.Gather(g.Shape(sequence), axis)


def like(g: GraphBuilder, x: Value) -> Value:
    return g.tensor(TensorType(x.dtype, x.shape))
