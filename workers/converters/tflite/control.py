"""Branches, loops and composites, which are inlined."""

from typing import Any

from opforge.errors import InputError
from workers.converters.common.source import SourceModel
from workers.converters.common.translation import Translator
from workers.converters.tensorflow.operands import scalar
from workers.converters.tflite import maps
from workers.graph.builder import Value
from workers.graph.choices import where

MAX_PASSES = 4096
# Loops within loops, and subgraphs that call others twice, grow far faster than their file.
MAX_TENSORS = 500_000


def _inline(g: Translator, graph: SourceModel, inputs: Any) -> list[Value]:
    if len(g.values) > MAX_TENSORS:
        raise InputError("too_large", f"it unrolls to over {MAX_TENSORS} tensors; give the model a shorter input")
    return g.inline(graph, inputs)


@maps("STABLEHLO_COMPOSITE")
def composite(g: Translator, *inputs: Value, decomposition_graph: SourceModel) -> list[Value]:
    return _inline(g, decomposition_graph, inputs)


@maps("IF")
def branch(
    g: Translator, condition: Value, *inputs: Value, then_graph: SourceModel, else_graph: SourceModel
) -> list[Value]:
    if condition.value is not None:
        return _inline(g, then_graph if condition.value.item() else else_graph, inputs)
    sides = []
    for graph, holds in ((then_graph, True), (else_graph, False)):
        with g.only_if((condition, holds)):
            sides.append(_inline(g, graph, inputs))
    pairs = list(zip(*sides, strict=True))
    if any(a.dtype and b.dtype and (a.shape != b.shape or None in a.dims) for a, b in pairs):
        problem = 'its condition depends on the data, so its branches must give one fixed shape; set "inputs"'
        raise InputError("not_constant", problem)
    return [where(g, scalar(g, condition), *pair) for pair in pairs]


@maps("WHILE")
def loop(g: Translator, *inputs: Value, cond_graph: SourceModel, body_graph: SourceModel) -> list[Value]:
    state, refused_before = list(inputs), len(g.refused)
    for _ in range(MAX_PASSES + 1):
        (goes_on,) = _inline(g, cond_graph, state)
        # What was refused inside is reported by itself.
        if len(g.refused) > refused_before:
            return [g.cast(each, None) for each in state]
        if not goes_on.known("the loop's condition").item():
            return state
        state = _inline(g, body_graph, state)
    raise InputError("too_large", f"it runs over {MAX_PASSES} times; give the model a shorter input")
