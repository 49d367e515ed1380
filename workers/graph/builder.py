"""Build a model's nodes. Types are inferred node by node, and what follows from constants is computed on the spot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError
from ops.paging import spilled
from ops.requests import DEFAULT_OPSET
from workers.graph.folding import MAX_SHAPE_OPERAND, WITH_SUBGRAPHS, can_fold, fold, fold_operands, infer
from workers.graph.model import OwnOp, element_type
from workers.graph.op_builder import OpBuilder
from workers.graph.refusals import NotConstant
from workers.graph.types import Dims, TensorType

# A result of up to this many elements is folded even if its operands are smaller.
MAX_GROWN_CONSTANT = 2**16
# These only move elements, so the known sizes in a partly open shape stay known.
MOVERS = {"Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
# These take bfloat16 as it is. Any other op computes in float32, between casts.
BFLOAT16_MOVERS = MOVERS | {
    "BitCast",
    "CastLike",
    "Constant",
    "ConstantOfShape",
    "Flatten",
    "Shape",
    "Size",
    "Transpose",
}
BFLOAT16_MOVERS |= WITH_SUBGRAPHS
DYNAMIC = -(2**31) + 7


@dataclass(eq=False)
class Value:
    """A tensor of the ONNX graph. Behind a node that was refused, even its dtype is unknown."""

    g: GraphBuilder = field(repr=False)
    name: str
    dtype: str | None = None
    shape: Dims | None = None
    value: np.ndarray | None = field(default=None, repr=False)
    # For a shape that is partly known: its sizes, with OPEN for the others.
    sizes: np.ndarray | None = field(default=None, repr=False)

    @property
    def dims(self) -> Dims:
        if self.shape is None:
            raise InputError("open_shape", 'the rank of its input is unknown; give the model\'s shapes in "inputs"')
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    def dim(self, axis: int) -> int:
        """A size that the mapping cannot do without."""
        size = self.dims[axis]
        if size is None:
            raise InputError(
                "open_shape", f'dimension {axis} of its input is open; give the model\'s shapes in "inputs"'
            )
        return size

    def known(self, role: str) -> np.ndarray:
        """The value of an operand that must be a constant."""
        if self.value is None:
            raise NotConstant(f'"{role}" must be a constant', [self.name])
        return self.value

    def __add__(self, other: Any) -> Value:
        return self.g.op("Add", self, other)

    def __radd__(self, other: Any) -> Value:
        return self.g.op("Add", other, self)

    def __sub__(self, other: Any) -> Value:
        return self.g.op("Sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.g.op("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self.g.op("Mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return self.g.op("Mul", other, self)

    def __truediv__(self, other: Any) -> Value:
        return self.g.op("Div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.g.op("Div", other, self)

    def __neg__(self) -> Value:
        return self.g.op("Neg", self)

    # So that `array * value` comes to `__rmul__`.
    __array_ufunc__ = None


class GraphBuilder(OpBuilder[Value]):
    # Of the nodes that it folds.
    opset = DEFAULT_OPSET

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.values: dict[str, Value] = {}
        self.own_ops: dict[str, OwnOp] = {}
        self.origins: dict[str, tuple[str, str]] = {}
        # The name and type of the source's node that is being mapped.
        self.origin = ("input", "input")
        self._unrounded: dict[Value, tuple[tuple[str, str], Value]] = {}

    def tensor(self, described: TensorType, name: str | None = None) -> Value:
        """A tensor that no node makes yet. The number makes its name unique."""
        unique = f"{name or self.origin[0]}#{len(self.values)}"
        return self.values.setdefault(unique, Value(self, unique, described.dtype, described.shape))

    def constant(self, value: Any, dtype: str | None = None, name: str | None = None) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        result = self.tensor(TensorType(array.dtype.name, array.shape), name)
        result.value = array
        return result

    def cast(self, x: Value, dtype: str | None) -> Value:
        if dtype is None:
            return self.tensor(TensorType())
        return x if x.dtype == dtype else self.op("Cast", x, to=element_type(dtype))

    @contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """What is emitted in here goes to a list of its own."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def same_as(self, result: Value, op: str, *inputs: Value, **attrs: Any) -> Value:
        """Say that `result` is this op of `/compile`, whose kernels a native build then uses. Give every attr."""
        if result.value is None and result not in inputs:
            self.own_ops[result.name] = OwnOp(op, tuple(each.name for each in inputs), attrs)
        return result

    def ops(self, op_type: str, output_count: int, /, *operands: Any, **attrs: Any) -> list[Value]:
        if op_type not in BFLOAT16_MOVERS and any(isinstance(x, Value) and x.dtype == "bfloat16" for x in operands):
            return self._in_float32(op_type, output_count, operands, attrs)
        outputs = [self.tensor(TensorType()) for _ in range(output_count)]
        if any(isinstance(each, Value) and each.dtype is None for each in operands):
            return outputs
        inputs = self.inputs_of(op_type, operands)
        node = self.node_of(op_type, [each.name if each else "" for each in inputs], [x.name for x in outputs], attrs)
        node.name = outputs[0].name
        for output, inferred in zip(outputs, infer(node, inputs, DEFAULT_OPSET), strict=True):
            output.dtype, output.shape = inferred.dtype, inferred.shape
        self.fold(node, inputs, outputs)
        if any(output.value is None for output in outputs):
            self.nodes.append(node)
            self.origins[node.name] = self.origin
        return outputs

    def _in_float32(self, op_type: str, count: int, operands: Sequence[Any], attrs: dict[str, Any]) -> list[Value]:
        """The nodes of one mapping pass float32 on, so the source's node rounds once."""

        def widened(x: Any) -> Any:
            if not isinstance(x, Value) or x.dtype != "bfloat16":
                return x
            origin, unrounded = self._unrounded.get(x, (None, x))
            return self.cast(unrounded if origin == self.origin else x, "float32")

        wide = self.ops(op_type, count, *map(widened, operands), **attrs)
        results = [self.cast(y, "bfloat16") if y.dtype == "float32" else y for y in wide]
        self._unrounded |= {result: (self.origin, y) for result, y in zip(results, wide, strict=True)}
        return results

    def fold(self, node: onnx.NodeProto, inputs: list[Value | None], outputs: list[Value]) -> None:
        if not self._fold_values(node, inputs, outputs):
            self._follow_sizes(node, [each for each in inputs if each], outputs)

    def _fold_values(self, node: onnx.NodeProto, inputs: list[Value | None], outputs: list[Value]) -> bool:
        # Quantised weights stay small, and in the form that other runtimes look for.
        if not can_fold(node, inputs) or node.op_type == "DequantizeLinear":
            return False
        most = max(MAX_GROWN_CONSTANT, sum(each.value.size for each in set(inputs) if each and each.value is not None))
        if any(math.prod(size or 1 for size in output.shape or ()) > most for output in outputs):
            return False
        for output, array in zip(outputs, fold_operands(node, inputs, self.opset).values(), strict=True):
            _settle(output, spilled(array.astype(output.dtype or array.dtype, copy=False)))
        return True

    def _follow_sizes(self, node: onnx.NodeProto, inputs: list[Value], outputs: list[Value]) -> None:
        """Carry what is known of a dynamic shape through the arithmetic on it, and into the shapes that it decides."""
        if node.op_type in ("Reshape", "Expand", "ConstantOfShape"):
            _shape_from_sizes(node.op_type, inputs[-1], outputs[0])
        if node.op_type == "Shape" and inputs[0].shape is not None:
            span = {each.name: each.i for each in node.attribute}
            dims = inputs[0].shape[span.get("start") : span.get("end")]
            results = [np.array([DYNAMIC if size is None else size for size in dims], "int64")]
        elif node.op_type in MOVERS and all(each.dtype in ("int32", "int64") for each in inputs + outputs):
            moved = inputs if node.op_type == "Concat" else inputs[:1]
            values = {each.name: _sizes(each) if each in moved else each.value for each in inputs}
            known = {name: value for name, value in values.items() if value is not None}
            if len(known) < len(values):
                return
            results = list(fold(node, known, self.opset).values())
        else:
            return
        for output, sizes in zip(outputs, results, strict=True):
            output.sizes = sizes
        if not any((sizes == DYNAMIC).any() for sizes in results):
            for output, sizes in zip(outputs, results, strict=True):
                _settle(output, sizes)


def _settle(output: Value, array: np.ndarray) -> None:
    output.value, output.shape, output.dtype = array, array.shape, array.dtype.name


def _sizes(operand: Value) -> np.ndarray | None:
    if operand.value is not None or operand.sizes is not None:
        return operand.sizes if operand.value is None else operand.value
    if operand.shape is None or None in operand.shape:
        return None
    shape = [operand.dim(axis) for axis in range(operand.rank)]
    return np.full(shape, DYNAMIC, operand.dtype) if math.prod(shape) <= MAX_SHAPE_OPERAND else None


def _shape_from_sizes(op_type: str, shape: Value, output: Value) -> None:
    sizes = _sizes(shape)
    if sizes is not None and shape.value is None and (output.shape is None or len(output.shape) == sizes.size):
        # For Reshape 0 and -1, and for Expand 1, stand for sizes of the input.
        least = 2 if op_type == "Expand" else 1
        if op_type != "Expand" or output.shape is not None:
            inferred = output.shape or [None] * sizes.size
            output.shape = tuple(n if n >= least else old for n, old in zip(sizes.tolist(), inferred, strict=True))
