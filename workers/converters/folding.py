"""What can be told of one ONNX node when compiling: its outputs' types and, from constants, their values."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from workers.converters.model import STANDARD_DOMAINS, described, value_info
from workers.converters.source import Dims, SourceTensor

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# Subgraphs read tensors that their node does not list.
WITH_SUBGRAPHS = {"If", "Loop", "Scan", "SequenceMap"}
# ONNX's reference departs from its own specification on these.
UNRELIABLE = {"Dropout", "AveragePool", "MaxPool", "LpPool", "Softmax", "LogSoftmax", "Hardmax"}
# The reference lacks the older versions of these, which the later ones only add to.
OLDEST_REFERENCE = {"DequantizeLinear": 21, "QuantizeLinear": 21}
# Constants that decide shapes are short. Longer ones are not worth copying to the shape checker.
MAX_SHAPE_OPERAND = 64


class Operand(Protocol):
    @property
    def dtype(self) -> str | None: ...
    @property
    def shape(self) -> Dims | None: ...
    @property
    def value(self) -> np.ndarray | None: ...


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type)


def is_foldable(node: onnx.NodeProto) -> bool:
    return is_standard(node) and node.op_type not in RANDOM | WITH_SUBGRAPHS | UNRELIABLE


def infer(node: onnx.NodeProto, operands: Sequence[Operand | None], opset: int) -> list[SourceTensor]:
    """Raises where the node breaks ONNX's own rules for attributes, types or shapes."""
    present = {name: each for name, each in zip(node.input, operands, strict=True) if each is not None}
    types = {name: value_info(name, SourceTensor(each.dtype, each.shape)).type for name, each in present.items()}
    values = {
        name: numpy_helper.from_array(each.value)
        for name, each in present.items()
        if each.value is not None and each.value.size <= MAX_SHAPE_OPERAND
    }
    schema, opsets = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=opsets)
    return [described(inferred[name]) if name in inferred else SourceTensor() for name in node.output]


def fold(node: onnx.NodeProto, values: Mapping[str, np.ndarray], opset: int) -> dict[str, np.ndarray]:
    names = [name for name in node.output if name]
    inputs, outputs = ([helper.make_empty_tensor_value_info(name) for name in side] for side in (values, names))
    opsets = {"": max(opset, OLDEST_REFERENCE.get(node.op_type, 0))}
    evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", inputs, outputs), opsets=opsets)
    with np.errstate(all="ignore"):
        results = evaluator.run(None, dict(values))
    return {name: np.asarray(result) for name, result in zip(names, results, strict=True)}
