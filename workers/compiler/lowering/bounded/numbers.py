"""Follow a model's arithmetic on shapes, to learn the expression of each size that it computes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from opforge.graph import Tensor
from ops.ir import dimensions
from ops.ir.dimensions import ELEMENT, Dim, Symbol, SymbolicDim
from workers.compiler.lowering.bounded.tensors import padded
from workers.graph.folding import fold, is_standard

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Lowering

# Enough for the pads of eight axes.
MAX_FOLLOWED_SIZE = 16
# Of a longer sum only the bounds are kept, so that following a chain of additions takes linear time.
MAX_TERMS = 8
# The whole numbers that a dtype holds exactly, and that int64 holds too.
RANGES = {"bool": (0, 1), "float32": (-(2**24), 2**24), "float64": (-(2**53), 2**53)} | {
    dtype: (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for dtype in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
}
# These rearrange their first input, and Concat all of its inputs.
MOVES = {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
REDUCTIONS: dict[str, Callable[..., Dim]] = {
    "ReduceMax": dimensions.maximum,
    "ReduceMin": dimensions.minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}
ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "And": dimensions.minimum,
    "Cast": lambda x: x,
    "Clip": lambda x, low=None, high=None: dimensions.clamped(
        x, x if low is None else low, 2**63 if high is None else high
    ),
    "Div": dimensions.divided,
    "Equal": dimensions.equal,
    "Greater": lambda a, b: dimensions.less(b, a),
    "GreaterOrEqual": lambda a, b: dimensions.at_most(b, a),
    "Identity": lambda x: x,
    "Less": dimensions.less,
    "LessOrEqual": dimensions.at_most,
    "Max": lambda *each: reduce(dimensions.maximum, each),
    "Min": lambda *each: reduce(dimensions.minimum, each),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda flag: 1 - flag,
    "Or": dimensions.maximum,
    "Sub": operator.sub,
    "Where": dimensions.select,
}


class Numbers:
    """The elements of small tensors as sizes, and sizes as tensors."""

    def __init__(self, g: Lowering) -> None:
        self._g = g
        self._elements: dict[Tensor, np.ndarray] = {}
        self.scalars: dict[SymbolicDim | Symbol, Tensor] = {}
        # Tensors of any size that hold only 0 and 1, and whose sum is so a count.
        self._flags: set[Any] = set()

    def elements(self, tensor: Any) -> np.ndarray | None:
        """None where they need not be whole numbers."""
        if not isinstance(tensor, Tensor) or tensor.dtype not in RANGES:
            return None
        if tensor in self._elements:
            return self._elements[tensor]
        found: list[Dim]
        if tensor.value is not None:
            if not all(float(each).is_integer() for each in tensor.value.flat):
                return None
            found = list(map(int, tensor.value.flat))
        elif tensor.dtype.is_float:
            return None
        else:
            found = [dimensions.element(tensor, position, *RANGES[tensor.dtype]) for position in range(tensor.size)]
        return np.array(found, object).reshape(tensor.shape)

    def follow(self, node: onnx.NodeProto, inputs: Sequence[Any], results: list[Any], opset: int) -> list[Any]:
        """The node's results, with a constant for each that turns out to be one."""
        if not is_standard(node):
            return results
        if node.op_type == "Cast" and inputs[0].dtype == "bool":
            self._flags.add(results[0])
        if not all(_is_small(each) and each.value is None for each in results):
            return results
        if node.op_type == "ReduceSum" and inputs[0] in self._flags and results[0].size == 1:
            count = dimensions.element(results[0], 0, 0, padded(inputs[0]).size)
            return [self._learn(results[0], count)]
        found = self._evaluate(node, inputs, results[0], opset)
        return results if found is None else list(map(self._learn, results, found))

    def _evaluate(self, node: onnx.NodeProto, inputs: Sequence[Any], result: Tensor, opset: int) -> list[Any] | None:
        if not any(node.op_type in table for table in (MOVES, REDUCTIONS, ARITHMETIC)):
            return None
        count = len(inputs) if node.op_type in ARITHMETIC or node.op_type == "Concat" else 1
        if node.op_type in ARITHMETIC and count > MAX_TERMS:
            return None
        if not all(each is None or (_is_small(each) and (each.size or node.op_type == "Concat")) for each in inputs):
            return None
        operands = [each and self.elements(each) for each in inputs[:count]]
        if any(each and operand is None for each, operand in zip(inputs, operands, strict=False)):
            return None
        if node.op_type in MOVES and all(each is None or each.value is not None for each in inputs[count:]):
            return _moved(node, operands, inputs[count:], opset)
        if node.op_type in REDUCTIONS and result.size == 1 and result.dtype != "bool":
            return [reduce(REDUCTIONS[node.op_type], np.asarray(operands[0]).ravel())]
        # Before opset 11, Clip has its bounds as attributes.
        has_settings = node.attribute and node.op_type != "Cast"
        if node.op_type not in ARITHMETIC or has_settings or (node.op_type == "Div" and result.dtype.is_float):
            return None
        return [np.frompyfunc(ARITHMETIC[node.op_type], len(operands), 1)(*operands)]

    def _learn(self, tensor: Tensor, found: Any) -> Tensor:
        elements, (low, high) = np.array(found, object).reshape(tensor.shape), RANGES[tensor.dtype]
        # Outside its dtype's range, a number would wrap or round.
        if not all(low <= dimensions.least(each) and dimensions.most(each) <= high for each in elements.flat):
            return tensor
        if not any(isinstance(each, SymbolicDim) for each in elements.flat):
            return Tensor.constant(tensor.name, elements.astype(tensor.dtype))
        for position, each in enumerate(elements.flat):
            if isinstance(each, SymbolicDim) and len(each.parts) > MAX_TERMS:
                elements.flat[position] = dimensions.element(tensor, position, *dimensions.bounds(each))
        self._elements[tensor] = elements
        return tensor

    def between(self, scalar: Tensor, low: int, high: int) -> Tensor:
        return self._learn(scalar, dimensions.element(scalar, 0, low, high))

    def one_of(self, tensor: Tensor, choices: Sequence[Any]) -> Tensor:
        """With what is known of the elements of all the choices."""
        known = [self.elements(x) if _is_small(x) and x.shape == tensor.shape else None for x in choices]
        if any(each is None for each in known):
            return tensor
        columns = enumerate(zip(*(np.asarray(each).flat for each in known), strict=True))
        return self._learn(tensor, [dimensions.one_of(tensor, position, sizes) for position, sizes in columns])

    def vector(self, numbers: Sequence[Dim]) -> Tensor:
        if not any(isinstance(each, SymbolicDim) for each in numbers):
            return self._g.constant(np.array(numbers, "int64"))
        return self._g.op("Concat", *(self._g.op("Reshape", each, [1]) for each in numbers), axis=0)

    def scalar(self, size: SymbolicDim) -> Tensor:
        pending: list[SymbolicDim | Symbol] = [size]
        while pending:
            last = pending[-1]
            parts = dict(last.parts) if isinstance(last, SymbolicDim) else last.operands
            missing = [each for each in parts if isinstance(each, SymbolicDim | Symbol) and each not in self.scalars]
            pending += missing
            if not missing and pending.pop() not in self.scalars:
                self.scalars[last] = self._sum(last) if isinstance(last, SymbolicDim) else self._operation(last)
        return self.scalars[size]

    def _sum(self, size: SymbolicDim) -> Tensor:
        op = self._g.op
        terms = [self.scalars[each] if n == 1 else op("Mul", self.scalars[each], n) for each, n in size.parts]
        tensor = reduce(lambda a, b: op("Add", a, b), [*terms, size.offset] if size.offset else terms)
        return self._learn(tensor, size)  # type: ignore[arg-type]

    def _operation(self, symbol: Symbol) -> Tensor:
        op, operands = self._g.op, list(symbol.operands)
        if symbol.op == "Where":
            operands[0] = op("Cast", operands[0], to=onnx.TensorProto.BOOL)
        if symbol.op == ELEMENT:
            tensor, position = operands
            result = op("Gather", op("Reshape", tensor, [-1]), position) if tensor.shape else tensor
        else:
            result = op(symbol.op, *operands)
        return result if result.dtype == "int64" else op("Cast", result, to=onnx.TensorProto.INT64)


def _is_small(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.size <= MAX_FOLLOWED_SIZE and tensor.dtype in RANGES


def _moved(node: onnx.NodeProto, operands: Sequence[Any], settings: Sequence[Any], opset: int) -> list[Any]:
    """Runs the node on the elements' positions."""
    elements = np.concatenate([each.ravel() for each in operands])
    pieces = np.split(np.arange(elements.size), np.cumsum([each.size for each in operands]))
    values = [piece.reshape(each.shape) for piece, each in zip(pieces, operands, strict=False)]
    values += [each and each.value for each in settings]
    moved = fold(node, {name: value for name, value in zip(node.input, values, strict=True) if name}, opset)
    return [elements[moved[name]] for name in node.output]
