"""A traced function as calls of definitions, which the devices fuse and schedule as they do any others."""

from collections.abc import Sequence
from typing import Any

from opforge.errors import InputError
from opforge.graph import Call, Graph, Tensor
from ops.dsl.definitions import CONTRACTION, RESHAPE, as_matmul, definition_of
from ops.dsl.hoisting import prepared
from ops.dsl.traced import Apply, Compute, OnnxNode, Operation, Reshape, TracedFunction
from ops.library.calls import make_call
from workers.compiler.lowering.nodes import Lowering


def add_calls(
    traced: TracedFunction, inputs: Sequence[Tensor], lowering: Lowering, names: Sequence[str]
) -> list[Tensor]:
    """`inputs` stand for the function's. The calls belong to the current node, and the outputs take these names."""
    actual = dict(zip(traced.inputs, inputs, strict=True))
    named = dict(zip(traced.outputs, names, strict=False))
    for operation in prepared(traced):
        operands = [each and actual.get(each, each) for each in operation.inputs]
        wanted = [
            named.get(each) or f"{lowering.node_name}#{len(lowering.calls)}.{n}"
            for n, each in enumerate(operation.outputs)
        ]
        for tensor, name, found in zip(
            operation.outputs, wanted, _results(operation, operands, lowering, wanted), strict=True
        ):
            if not isinstance(found, Tensor) or (found.shape, found.dtype) != (tensor.shape, tensor.dtype):
                raise InputError(
                    "unsupported_ops", f"{traced.name} calls an op whose shape cannot be built as ONNX infers it"
                )
            if tensor in named and (found.name != name or found.value is not None):
                (found,) = _results(Reshape(tensor, tensor), [found], lowering, [name])
            actual[tensor] = found
    return [actual[each] for each in traced.outputs]


def _results(
    operation: Operation, operands: Sequence[Tensor | None], lowering: Lowering, names: Sequence[str]
) -> list[Any]:
    match operation:
        case OnnxNode():
            node = type(operation.node)()
            node.CopyFrom(operation.node)
            node.output[:] = names
            return lowering.apply(node, operands, {}, operation.opset)
        case Apply():
            definition, attrs = operation.definition, operation.attrs
        case Reshape():
            definition, attrs = RESHAPE, {"shape": operation.output.shape}
        case Compute():
            definition, attrs = definition_of(operation), {"operation": operation}
            if definition is CONTRACTION and (product := as_matmul(operation)):
                definition, attrs = lowering.registry.definition("batch_matmul"), product[1]
                operands = [operands[operation.inputs.index(each)] for each in product[0]]
            else:
                made = Tensor(names[0], operation.output.shape, operation.output.dtype)
                lowering.calls.append(Call(lowering.node_name, definition, tuple(operands), attrs, (made,)))
                return [made]
    lowering.calls.append(make_call(lowering.node_name, definition, operands, attrs, names))
    return list(lowering.calls[-1].outputs)


def output_names(traced: TracedFunction) -> list[str]:
    return ["output"] if len(traced.outputs) == 1 else [f"output_{n}" for n in range(len(traced.outputs))]


def graph_of(traced: TracedFunction, lowering: Lowering) -> Graph:
    lowering.node_name = traced.name
    outputs = add_calls(traced, traced.inputs, lowering, output_names(traced))
    return Graph(traced.inputs, tuple(lowering.calls), tuple(outputs))
