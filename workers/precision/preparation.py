"""The float model that is lowered: its layers are plain nodes, with float32 weights that are constants."""

import math
from dataclasses import replace

import onnx
from onnx import helper

from opforge.dtypes import DType
from opforge.plugin import Registry
from opforge.specs import MIN_PRECISION_OPSET
from ops.opsets import DEFAULT_OPSET
from workers.exporters.opsets import in_opset
from workers.exporters.unfusing import is_fused
from workers.graph.builder import MAX_GROWN_CONSTANT, Value
from workers.graph.folding import can_fold, fold_operands
from workers.graph.model import Model, element_type
from workers.graph.refusals import NodesRefused
from workers.graph.specialization import specialized
from workers.graph.transposes import without_transpose_pairs
from workers.graph.types import TensorType
from workers.precision.editing import Editor, is_op
from workers.precision.layers import PRODUCTS, is_embedding
from workers.precision.placement import CARRIERS, ELEMENTWISE
from workers.precision.scale_folding import with_folded_scales


def prepared(model: Model, registry: Registry) -> Model:
    # Our own ops would stand in for the nodes that are rewritten.
    model = replace(model, own_ops={})
    if model.channels_last:
        model = replace(without_transpose_pairs(model, registry), channels_last=False)
    if model.opsets[""] < MIN_PRECISION_OPSET or any(map(is_fused, model.nodes)):
        model = in_opset(model, max(model.opsets[""], DEFAULT_OPSET))
    model = model if model.flow else specialized(model, registry)
    for step in (_with_folded_constants, _in_float32, with_folded_scales):
        if (model := step(model)).refused:
            raise NodesRefused(model.refused)
    return model


def _with_folded_constants(model: Model) -> Model:
    g = Editor(model)

    def stays_packed(node: onnx.NodeProto) -> bool:
        """Quantised weights do, but for those that a product takes with floats."""
        return is_op(node, "DequantizeLinear") and not all(
            is_op(reader, *PRODUCTS) and not g.is_dequantized(reader.input[0]) for reader in g.readers[node.output[0]]
        )

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        operands, results = g.operands(node), [g.values[name] for name in node.output if name]
        if not can_fold(node, operands) or stays_packed(node) or any(x.name in model.outputs for x in results):
            return [node]
        most = max(MAX_GROWN_CONSTANT, sum(x.value.size for x in operands if x and x.value is not None))
        for result in results:
            is_sized = result.dtype and result.shape is not None and None not in result.shape
            if not is_sized or (result.value is None and math.prod(n or 0 for n in result.dims) > most):
                return [node]
            if DType(result.dtype).kind == "other":
                return [node]
        for name, array in fold_operands(node, operands, model.opsets[""]).items():
            g.values[name].value = array.astype(g.values[name].dtype, copy=False)
        return []

    return g.rewrite(step)


def _in_float32(model: Model) -> Model:
    """Layers of other floats, and the nodes between them. What is left reads and gives its own dtype."""
    g, twins = Editor(model), dict[str, Value]()

    def is_other_float(x: Value | None) -> bool:
        return x is not None and DType(x.dtype).is_float and x.dtype != "float32"

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        operands, results = g.operands(node), [g.values.get(name) for name in node.output]
        is_layer = is_op(node, *PRODUCTS) or is_embedding(node, g)
        follows_one = is_op(node, *CARRIERS, *ELEMENTWISE) and not twins.keys().isdisjoint(node.input)
        if not (is_layer or follows_one) or not all(map(is_other_float, results)):
            return [node]
        g.nodes = []
        inputs = [(twins.get(x.name) or g.cast(x, "float32")) if is_other_float(x) else x for x in operands]
        twins.update({x.name: g.tensor(TensorType("float32", x.shape), x.name) for x in results if x})
        twin = g.copy_of(node, [x.name if x else "" for x in inputs], [twins[name].name for name in node.output])
        casts = [
            helper.make_node("Cast", [twins[x.name].name], [x.name], to=element_type(str(x.dtype)))
            for x in results
            if x
        ]
        return [*g.nodes, twin, *casts]

    return g.rewrite(step)
