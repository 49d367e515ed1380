"""A traced function as calls of definitions, which the devices fuse and schedule as they do any others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError
from opforge.graph import Call, Graph, Tensor
from opforge.plugin import NodeMapping, Registry
from ops.dsl.convolutions import Convolution, as_convolution
from ops.dsl.definitions import CONTRACTION, RESHAPE, as_matmul, definition_of
from ops.dsl.hoisting import prepared
from ops.dsl.oracle import is_reproducible
from ops.dsl.traced import Apply, Compute, OnnxNode, Operation, PortCast, Reshape, TracedFunction, points
from ops.ir.dimensions import is_static
from ops.ir.indices import Axis
from ops.ir.sizes import SizeTensor
from ops.library.onnx import unsupported
from workers.compiler.lowering.decompositions.blocks import in_shape
from workers.compiler.lowering.nodes import Lowering
from workers.graph.custom.uses import DOMAIN, OP_TYPE, Use, check_output_count
from workers.graph.model import element_type


def add_calls(traced: TracedFunction, inputs: Sequence[Tensor], g: Lowering, names: Sequence[str]) -> list[Tensor]:
    """`inputs` stand for the function's. The calls belong to the current node, and the outputs take these names."""
    actual = dict(zip(traced.inputs, inputs, strict=True))
    named = dict(zip(traced.outputs, names, strict=False))
    for truth in traced.requirements:
        g.require(truth)
    for operation in prepared(traced):
        # A list of sizes that the function made has no call yet.
        lists = (x for x in operation.inputs if isinstance(x, SizeTensor) and x not in actual)
        actual |= {x: g.numbers.tensor(x.elements) for x in lists}
        operands = [each and actual.get(each, each) for each in operation.inputs]
        wanted = [named.get(each) or f"{g.node_name}#{len(g.calls)}.{n}" for n, each in enumerate(operation.outputs)]
        for tensor, name, found in zip(
            operation.outputs, wanted, _results(operation, operands, g, wanted), strict=True
        ):
            if isinstance(found, Tensor) and found.shape != tensor.shape and not is_static(*found.shape, *tensor.shape):
                found = in_shape(g, found, name, *tensor.shape)
            if not isinstance(found, Tensor) or (found.shape, found.dtype) != (tensor.shape, tensor.dtype):
                raise InputError(
                    "unsupported_ops", f"{traced.name} calls an op whose shape cannot be built as ONNX infers it"
                )
            if tensor in named and (found.name != name or found.value is not None):
                (found,) = _results(Reshape(tensor, tensor), [found], g, [name])
            actual[tensor] = found
    return [actual[each] for each in traced.outputs]


def _results(operation: Operation, operands: Sequence[Tensor | None], g: Lowering, names: Sequence[str]) -> list[Any]:
    match operation:
        case OnnxNode():
            node = type(operation.node)()
            node.CopyFrom(operation.node)
            node.output[:] = names
            return g.apply(node, operands, {}, operation.opset)
        case PortCast():
            return g.call("onnx.Cast", operands, {"to": element_type(operation.output.dtype)}, names)
        case Apply():
            definition, attrs = operation.definition, operation.attrs
        case Reshape():
            definition, attrs = RESHAPE, {"shape": operation.output.shape}
        case Compute():
            definition, attrs = definition_of(operation), {"operation": operation}
            if definition is CONTRACTION and (product := as_matmul(operation)):
                definition, attrs = g.registry.definition("batch_matmul"), product[1]
                operands = [operands[operation.inputs.index(each)] for each in product[0]]
            elif definition is CONTRACTION and (convolution := as_convolution(operation)):
                given = dict(zip(operation.inputs, operands, strict=True))
                return [_convolved(g, convolution, given, operation.axes)]
            else:
                made = Tensor(names[0], operation.output.shape, operation.output.dtype)
                g.calls.append(Call(g.node_name, definition, tuple(operands), attrs, (made,)))
                return [made]
    return g.add_call(definition, operands, attrs, names)


def _convolved(g: Lowering, conv: Convolution, given: Mapping[Tensor, Any], axes: Sequence[Axis]) -> Tensor:
    def reshaped(x: Tensor, shape: Sequence[Any]) -> Tensor:
        return x if x.shape == tuple(shape) else g.op("Reshape", x, g.constant(np.array(shape, "int64")))

    def transposed(x: Tensor, order: list[int]) -> Tensor:
        return x if order == sorted(order) else g.op("Transpose", x, perm=order)

    def arranged(x: Tensor, labels: list[Axis | None], *dimensions: list[Axis]) -> Tensor:
        places = [[labels.index(axis) for axis in merged] for merged in dimensions]
        # Those of size 1 stand in for what is missing, so that no reshape is needed.
        units = [at for at, label in enumerate(labels) if label is None]
        order = [at for merged in places for at in merged or ([units.pop(0)] if units else [])]
        return reshaped(transposed(x, [*units, *order]), [math.prod(x.shape[at] for at in own) for own in places])

    positions, taps = [[each.position] for each in conv.windows], [[each.tap] for each in conv.windows]
    results = [conv.batch, [*conv.groups, *conv.features], *positions]
    x = arranged(given[conv.image], conv.image_labels, conv.batch, [*conv.groups, *conv.channels], *positions)
    w = arranged(given[conv.filters], conv.filter_labels, results[1], conv.channels, *taps)
    window = {"strides": [each.stride for each in conv.windows], "dilations": [each.dilation for each in conv.windows]}
    y = g.op("Conv", x, w, group=points(tuple(conv.groups)), **window)
    units = [axis for axis in axes if axis.extent == 1]
    made = [axis for merged in results for axis in merged or ([units.pop(0)] if units else [])] + units
    return transposed(reshaped(y, [axis.extent for axis in made]), [made.index(axis) for axis in axes])


def output_names(traced: TracedFunction) -> list[str]:
    return ["output"] if len(traced.outputs) == 1 else [f"output_{n}" for n in range(len(traced.outputs))]


def graph_of(traced: TracedFunction, g: Lowering) -> Graph:
    g.node_name = traced.name
    outputs = add_calls(traced, traced.inputs, g, output_names(traced))
    return Graph(traced.inputs, tuple(g.calls), tuple(outputs))


def with_custom_nodes(registry: Registry, uses: Sequence[Use]) -> Registry:
    """One that lowers the nodes which stand for these functions."""
    mapping = NodeMapping("onnx", f"{DOMAIN}.{OP_TYPE}", partial(_lower_node, uses))
    return replace(registry, mappings=registry.mappings | {(mapping.format, mapping.node_type): mapping})


def _lower_node(uses: Sequence[Use], g: Lowering, *inputs: Any, use: int, node: onnx.NodeProto) -> list[Tensor]:
    if not all(isinstance(each, Tensor) for each in inputs):
        raise unsupported("an input that is no tensor")
    traced = uses[use].trace(inputs)
    check_output_count(uses[use], len(traced.outputs), node.output)
    if all(each.value is not None for each in inputs) and is_reproducible(traced):
        return list(map(g.constant, uses[use].evaluate([each.value for each in inputs], [True] * len(inputs))))
    given = dict(enumerate(node.output))
    names = [given.get(at) or f"{node.name}#unused{at}" for at in range(len(traced.outputs))]
    return add_calls(traced, [each for each in inputs if each.value is None], g, names)
