"""Branches, loops and composites."""

from functools import partial

from workers.converters.common.control import Body, branch, while_loop
from workers.converters.common.source import SourceModel
from workers.converters.common.translation import Translator
from workers.converters.tensorflow.operands import scalar
from workers.converters.tflite import maps
from workers.graph.builder import Value


@maps("STABLEHLO_COMPOSITE")
def composite(g: Translator, *inputs: Value, decomposition_graph: SourceModel) -> list[Value]:
    return Body(g, decomposition_graph)(inputs)


@maps("IF")
def if_(
    g: Translator, condition: Value, *inputs: Value, then_graph: SourceModel, else_graph: SourceModel
) -> list[Value]:
    return branch(g, scalar(g, condition), [partial(Body(g, each), inputs) for each in (then_graph, else_graph)])


@maps("WHILE")
def while_(g: Translator, *inputs: Value, cond_graph: SourceModel, body_graph: SourceModel) -> list[Value]:
    test = Body(g, cond_graph)
    return while_loop(g, lambda state: [scalar(g, *test(state))], body_graph, list(inputs))
