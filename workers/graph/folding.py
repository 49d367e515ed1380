"""What can be told of one ONNX node when compiling: its outputs' types and, from constants, their values."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ops.ir.dimensions import is_static
from ops.library.reproducible import with_one_nan
from workers.graph.float_folding import FLOAT_FOLDS, NOT_REPRODUCIBLE
from workers.graph.model import STANDARD_DOMAINS, attributes, described, value_info
from workers.graph.types import Dims, TensorType

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# Subgraphs read tensors that their node does not list.
WITH_SUBGRAPHS = {"If", "Loop", "Scan", "SequenceMap"}
# ONNX's reference fails on these, or departs from its own specification, for some attributes or opsets.
UNRELIABLE = {"AveragePool", "BatchNormalization", "ConvTranspose", "Dropout", "GridSample", "Hardmax", "LogSoftmax"}
UNRELIABLE |= {"LpPool", "MaxPool", "MaxRoiPool", "QLinearConv", "Resize", "RoiAlign", "Softmax", "Upsample"}
NEVER_FOLDED = RANDOM | WITH_SUBGRAPHS | UNRELIABLE | NOT_REPRODUCIBLE
# The reference lacks the older versions of these, which the later ones only add to.
OLDEST_REFERENCE = {"DequantizeLinear": 21, "QuantizeLinear": 21}
# These read only their input's shape.
SHAPE_READERS = {"Shape", "Size"}
# Constants that decide shapes are short. Longer ones are not worth copying to the shape checker.
MAX_SHAPE_OPERAND = 64
# This many steps from any zero point, every quantised dtype has saturated.
SATURATING_STEPS = 2.0**17

Operands = list[np.ndarray | None]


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
    # In one nest of loops, the time would grow with the product of all its sizes.
    is_long_einsum = node.op_type == "Einsum" and len(node.input) > 2
    return is_standard(node) and node.op_type not in NEVER_FOLDED and not is_long_einsum


def infer(node: onnx.NodeProto, operands: Sequence[Operand | None], opset: int) -> list[TensorType]:
    """Raises where the node breaks ONNX's own rules for attributes, types or shapes."""
    present = {name: each for name, each in zip(node.input, operands, strict=True) if each is not None}
    types = {name: value_info(name, TensorType(each.dtype, each.shape)).type for name, each in present.items()}
    signal = operands[0] if node.op_type == "STFT" else None
    if signal and signal.shape and len(signal.shape) == 2:
        # PyTorch's TorchScript exporter leaves out the last axis of a real signal, and ONNX Runtime takes that.
        types[node.input[0]] = value_info("", TensorType(signal.dtype, (*signal.shape, 1))).type
    # Pad may have int32 axes, which ONNX's inference reads only as int64.
    axes = node.input[3:] if node.op_type == "Pad" else ()
    values = {
        name: numpy_helper.from_array(each.value.astype("int64") if name in axes else each.value)
        for name, each in present.items()
        if each.value is not None and each.value.size <= MAX_SHAPE_OPERAND
    }
    schema, opsets = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=opsets)
    return [described(inferred[name]) if name in inferred else TensorType() for name in node.output]


def _slice_within(x: np.ndarray, *bounds: Any) -> Operands:
    """A start before the first element means the first. Going backwards, NumPy would take nothing."""
    if len(bounds) < 4:
        return [x, *bounds]
    starts, ends, axes, steps = bounds
    extents = np.take(x.shape, range(len(starts)) if axes is None else axes)
    return [x, np.maximum(starts, -extents), ends, axes, steps]


def _quantize_within(x: np.ndarray, scale: np.ndarray, *zero_point: np.ndarray | None) -> Operands:
    """The reference wraps around at 32 bits before it saturates."""
    limit = SATURATING_STEPS * float(np.abs(scale).max(initial=0))
    return [x.clip(-limit, limit).astype(x.dtype, copy=False), scale, *zero_point]


def _with_one_zero(x: np.ndarray, *rest: np.ndarray | None) -> Operands:
    """Of +0 and -0, which is the extreme would depend on the width of the CPU's vectors."""
    return [x + 0 if x.dtype.kind == "f" and not np.signbit(x[x == 0]).all() else x, *rest]


# Operands that mean the same, and that the reference gets right. These ops are too useful to leave unfolded.
RESTATED: dict[str, Callable[..., Operands]] = {
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax", "ReduceMin"), _with_one_zero),
    "OneHot": lambda indices, *rest: [indices.astype("int64"), *rest],
    "QuantizeLinear": _quantize_within,
    "Slice": _slice_within,
}


def _untyped(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    return [helper.make_empty_tensor_value_info(name) for name in names if name]


def can_fold(node: onnx.NodeProto, operands: Sequence[Operand | None]) -> bool:
    """Whether its results follow from what is known. How large they may be is the caller's choice."""
    if node.op_type in SHAPE_READERS and is_standard(node):
        return all(
            each is not None and each.shape is not None and None not in each.shape and is_static(*each.shape)
            for each in operands
        )
    return is_foldable(node) and all(each is None or each.value is not None for each in operands)


def fold_operands(node: onnx.NodeProto, operands: Sequence[Any], opset: int) -> dict[str, np.ndarray]:
    """For a node that `can_fold`."""
    if node.op_type not in SHAPE_READERS:
        return fold(node, {name: each.value for name, each in zip(node.input, operands, strict=True) if each}, opset)
    span = attributes(node)
    shape = operands[0].shape[span.get("start") : span.get("end")]
    return {node.output[0]: np.array(shape if node.op_type == "Shape" else math.prod(shape), "int64")}


@np.errstate(all="ignore")
def fold(node: onnx.NodeProto, values: Mapping[str, np.ndarray], opset: int) -> dict[str, np.ndarray]:
    """The same bits on every CPU."""
    operands = [values[name] if name else None for name in node.input]
    given = [each for each in operands if each is not None]
    if node.op_type in FLOAT_FOLDS and any(each.dtype.kind == "f" for each in given):
        results = [FLOAT_FOLDS[node.op_type](*operands, **attributes(node))]
    else:
        results = _by_reference(
            node, RESTATED[node.op_type](*operands) if node.op_type in RESTATED else operands, opset
        )
    is_made = node.op_type not in ("BitCast", "Constant")
    return {
        name: with_one_nan(result) if is_made and not any(np.may_share_memory(result, x) for x in given) else result
        for name, result in zip(filter(None, node.output), map(np.asarray, results), strict=True)
    }


def _by_reference(node: onnx.NodeProto, operands: Operands, opset: int) -> list[Any]:
    # By position, as one tensor may be two operands.
    inputs = [f"input_{position}" if name else "" for position, name in enumerate(node.input)]
    outputs = [f"output_{position}" if name else "" for position, name in enumerate(node.output)]
    # The mean of nothing is 0, as in ONNX Runtime.
    is_empty_mean = node.op_type == "ReduceMean" and not np.asarray(operands[0]).size
    alone = helper.make_node("ReduceSum" if is_empty_mean else node.op_type, inputs, outputs)
    alone.attribute.extend(node.attribute)
    opset = 11 if is_empty_mean and opset < 18 else opset  # ReduceSum's axes became an input sooner.
    opsets = {"": max(opset, OLDEST_REFERENCE.get(node.op_type, 0))}
    evaluator = ReferenceEvaluator(
        helper.make_graph([alone], "fold", _untyped(inputs), _untyped(outputs)), opsets=opsets
    )
    return list(evaluator.run(None, dict(zip(inputs, operands, strict=True))))
