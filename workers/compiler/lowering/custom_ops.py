"""A program as calls of definitions, which the devices fuse and schedule as they do any others."""

from collections.abc import Sequence
from typing import Any, Protocol

from opforge.errors import InputError
from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Registry
from ops.dsl.definitions import CONTRACTION, RESHAPE, as_matmul, definition_of
from ops.dsl.hoisting import prepared
from ops.dsl.traced import Apply, Compute, OnnxNode, Program, Reshape, Step
from ops.library.calls import make_call


class Walk(Protocol):
    """What `workers.compiler.lowering.nodes.Walk` is. Only it can build every ONNX op."""

    registry: Registry
    calls: list[Call]
    node_name: str

    def apply(self, node: Any, inputs: Sequence[Any], scope: Any, opset: int) -> list[Any]: ...


def add_calls(program: Program, inputs: Sequence[Tensor], walk: Walk, names: Sequence[str]) -> list[Tensor]:
    """`inputs` stand for the program's. The calls belong to the walk's node, and the outputs take these names."""
    actual = dict(zip(program.inputs, inputs, strict=True))
    named = dict(zip(program.outputs, names, strict=False))
    for step in prepared(program):
        operands = [each and actual.get(each, each) for each in step.inputs]
        wanted = [named.get(each) or f"{walk.node_name}#{len(walk.calls)}.{n}" for n, each in enumerate(step.outputs)]
        for tensor, name, found in zip(step.outputs, wanted, _results(step, operands, walk, wanted), strict=True):
            if not isinstance(found, Tensor) or (found.shape, found.dtype) != (tensor.shape, tensor.dtype):
                raise InputError(
                    "unsupported_ops", f"{program.name} calls an op whose shape cannot be built as ONNX infers it"
                )
            if tensor in named and (found.name != name or found.value is not None):
                (found,) = _results(Reshape(tensor, tensor), [found], walk, [name])
            actual[tensor] = found
    return [actual[each] for each in program.outputs]


def _results(step: Step, operands: Sequence[Tensor | None], walk: Walk, names: Sequence[str]) -> list[Any]:
    match step:
        case OnnxNode():
            node = type(step.node)()
            node.CopyFrom(step.node)
            node.output[:] = names
            return walk.apply(node, operands, {}, step.opset)
        case Apply():
            definition, attrs = step.definition, step.attrs
        case Reshape():
            definition, attrs = RESHAPE, {"shape": step.output.shape}
        case Compute():
            definition, attrs = definition_of(step), {"step": step}
            if definition is CONTRACTION and (product := as_matmul(step)):
                definition, attrs = walk.registry.definition("batch_matmul"), product[1]
                operands = [operands[step.inputs.index(each)] for each in product[0]]
    walk.calls.append(make_call(walk.node_name, definition, operands, attrs, names))
    return list(walk.calls[-1].outputs)


def output_names(program: Program) -> list[str]:
    return ["output"] if len(program.outputs) == 1 else [f"output_{n}" for n in range(len(program.outputs))]


def graph_of(program: Program, walk: Walk) -> Graph:
    walk.node_name = program.name
    outputs = add_calls(program, program.inputs, walk, output_names(program))
    return Graph(program.inputs, tuple(walk.calls), tuple(outputs))
