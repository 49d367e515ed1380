"""Print a model, with the types that ONNX infers and without its weights."""

from collections.abc import Iterable, Iterator, Mapping

import onnx

from ops.ir.names import Names, plain, type_text, value_text
from ops.ir.printer import indented, joined
from workers.graph.model import Model, attributes, subgraphs
from workers.graph.saving import annotated, types_in
from workers.graph.types import TensorType


def model_text(model: Model) -> str:
    names, graph = Names(), annotated(model)
    weights = {name: TensorType(array.dtype.name, array.shape) for name, array in model.weights.items()}
    return joined(_lines(names, graph, weights, model.outputs))


def _lines(
    names: Names, graph: onnx.GraphProto, weights: Mapping[str, TensorType], outputs: Iterable[str]
) -> Iterator[str]:
    types = {**types_in(graph), **weights}

    def declared(name: str) -> str:
        known = types.get(name, TensorType())
        return f"{names(name, name)}: {type_text(known.dtype, known.shape)}"

    yield from (f"input {declared(port.name)}" for port in graph.input)
    yield from (f"constant {declared(tensor.name)}" for tensor in graph.initializer)
    for node in graph.node:
        arguments = [names(name, name) for name in node.input]
        plain_attrs = ((key, each) for key, each in attributes(node).items() if not isinstance(each, onnx.GraphProto))
        arguments += (f"{plain(key)}={value_text(each)}" for key, each in plain_attrs)
        op = plain(f"{node.domain}.{node.op_type}".lstrip("."))
        yield f"{', '.join(map(declared, node.output))} = {op}({', '.join(arguments)})"
        for inner in subgraphs(node):
            yield from indented(_lines(names, inner, {}, (port.name for port in inner.output)))
    yield f"return {', '.join(names(name, name) for name in outputs)}"
