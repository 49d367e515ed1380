"""Write a whole traced function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from opforge.graph import Tensor
from ops.dsl.traced import Apply, Compute, PortCast, Reshape, TracedFunction
from ops.ir.sizes import SizeTensor
from ops.library.elementwise import BINARY, UNARY
from ops.library.stock import STOCK
from ops.requests import DEFAULT_OPSET
from workers.converters.caffe import elementwise, movement, resampling, statistics
from workers.converters.paddle.mappings import boxes
from workers.converters.tensorflow import products, reductions
from workers.exporters.custom.computes import ComputeWriter
from workers.exporters.custom.primitives import primitive
from workers.exporters.custom.script import Operand, Script, inexpressible
from workers.graph import composites
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import attributes, element_type


def _upsample(g: GraphBuilder, x: Value, *, scale: int, data_format: str) -> Value:
    if data_format == "channels_first":
        return resampling.upsample(g, x, scale=scale)
    return g.Transpose(resampling.upsample(g, g.Transpose(x, perm=[0, 3, 1, 2]), scale=scale), perm=[0, 2, 3, 1])


def _spatial_transformer(g: GraphBuilder, x: Value, theta: Value, *, output_h: int, output_w: int) -> Value:
    return resampling.spatial_transformer(g, x, theta, output_H=output_h, output_W=output_w)


def _box_coder(g: GraphBuilder, priors: Value, targets: Value, variances: Value | None = None, **attrs: Any) -> Value:
    return boxes.box_coder(g, priors, variances, targets, **attrs)


# The registered ops that are no primitives, by the mappings of the frameworks that they come from.
REGISTERED: dict[str, Callable[..., Value]] = {
    "batch_matmul": products.batch_matmul,
    "caffe.concat": movement.concat,
    "caffe.exp": elementwise.exp,
    "caffe.log": elementwise.log,
    "caffe.power": elementwise.power,
    "caffe.reduction": statistics.reduction,
    "caffe.spatial_transformer": _spatial_transformer,
    "caffe.tile": movement.tile,
    "caffe.upsample": _upsample,
    "cumprod": composites.cumprod,
    "cumsum": lambda g, x, axis: g.CumSum(x, np.int64(axis)),
    "l2_loss": reductions.l2_loss,
    "paddle.box_coder": _box_coder,
    "tile": lambda g, x, multiples: g.Tile(x, multiples),
}


def write_function(script: Script, traced: TracedFunction, inputs: Sequence[Value]) -> list[Value]:
    values = dict[Tensor, Operand](zip(traced.inputs, inputs, strict=True))

    def operand_of(tensor: Tensor) -> Operand:
        if isinstance(tensor, SizeTensor):
            return tensor.elements
        return values[tensor] if tensor.value is None else tensor.value

    for operation in traced.operations:
        results: Any
        if isinstance(operation, Compute):
            results = [ComputeWriter(script, operation, operand_of).result()]
        elif isinstance(operation, Reshape):
            shape = list(operation.output.shape)
            results = [script.add("Reshape", operand_of(operation.source), shape, allowzero=0 in shape or None)]
        elif isinstance(operation, PortCast):
            results = [script.add("Cast", operand_of(operation.source), to=element_type(operation.output.dtype))]
        elif isinstance(operation, Apply):
            results = [_add_registered(script, operation, list(map(operand_of, operation.inputs)))]
        else:
            operands = [operand_of(tensor) if tensor else None for tensor in operation.inputs]
            count = len(operation.outputs)
            attrs = {"op_type": _in_default_opset(operation.node, operation.opset), "count": count}
            results = script.add(_standard, *operands, **attrs | attributes(operation.node))
        values |= dict(zip(operation.outputs, results, strict=True))
    return [script.value_of(operand_of(tensor)) for tensor in traced.outputs]


def _add_registered(script: Script, operation: Apply, operands: list[Operand]) -> Value:
    name = operation.definition.name
    if name in REGISTERED:
        return script.add(REGISTERED[name], *operands, **operation.attrs)
    if name == STOCK.name:
        raise inexpressible(f"{operation.attrs['function']} is loops, and no formula that ONNX could say")
    if name not in UNARY | BINARY:
        raise inexpressible(f"ONNX has no form of the op {name}, which it calls")
    return script.add(primitive, *operands, name=(UNARY | BINARY)[name][0], dtype=operation.outputs[0].dtype)


def _in_default_opset(node: onnx.NodeProto, opset: int) -> str:
    if opset != DEFAULT_OPSET:
        called = f"onnx.{node.op_type} of opset {opset}"
        raise inexpressible(f"it calls {called}, and only opset {DEFAULT_OPSET} is exported")
    return node.op_type


def _standard(g: GraphBuilder, /, *operands: Value | None, op_type: str, count: int, **attrs: Any) -> list[Value]:
    arrays = {name: numpy_helper.to_array(each) for name, each in attrs.items() if isinstance(each, onnx.TensorProto)}
    return g.ops(op_type, count, *operands, **attrs | arrays)
