"""Follow a model's arithmetic on shapes, to learn the expression of each size that it computes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from opforge.dtypes import DType
from opforge.graph import Call, Tensor
from ops.ir import dimensions
from ops.ir.dimensions import Dim, SymbolicDim, is_static
from ops.ir.sizes import MAX_SIZE_OPERAND, SizeTensor
from ops.library.sizes import SIZES
from workers.graph.folding import fold, is_standard

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Lowering

# Enough for the pads of eight axes.
MAX_FOLLOWED_SIZE = 16
# The sizes of a Split may be more.
MAX_SIZING_OPERAND = 256
# Of a longer expression only the bounds are kept, so that following a chain of additions takes linear time.
MAX_TERMS, MAX_SYMBOLS = 8, 64
MAX_FACTOR = 2**20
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
    "Abs": abs,
    "Ceil": lambda x: x,
    "Floor": lambda x: x,
    "Mod": operator.mod,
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


ROUNDINGS = ("Cast", "Ceil", "Floor")


@dataclass(frozen=True)
class _Fraction:
    """A size over another, or times a float32. An exporter writes a scaled size so, and then rounds it."""

    size: Dim
    divisor: Dim = 1
    factor: float = 1

    def rounded(self, op_type: str) -> Dim:
        def floor(size: Dim) -> Dim:
            return size // self.divisor if self.factor == 1 else dimensions.scaled(size, self.factor)

        down, up = floor(self.size), -floor(-self.size)
        is_positive = 1 - dimensions.less(self.size, 0)
        return up if op_type == "Ceil" else down if op_type == "Floor" else dimensions.select(is_positive, down, up)


class Numbers:
    """The elements of small tensors as sizes, and sizes as tensors."""

    def __init__(self, g: Lowering) -> None:
        self._g = g
        self._elements: dict[Tensor, np.ndarray] = {}
        self._fractions: dict[Tensor, np.ndarray] = {}
        # Tensors of any size that hold only 0 and 1, and whose sum is so a count.
        self._flags: set[Any] = set()

    def elements(self, tensor: Any) -> np.ndarray | None:
        """None where they need not be whole numbers."""
        if not isinstance(tensor, Tensor) or tensor.dtype not in RANGES or not is_static(*tensor.shape):
            return None
        if isinstance(tensor, SizeTensor):
            return tensor.elements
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

    def fold(self, node: onnx.NodeProto, inputs: Sequence[Any], outputs: Sequence[Any], opset: int) -> list[Any] | None:
        """The results of a node that computes sizes from sizes, if they can be told."""
        present = list(filter(None, inputs))
        are_sizes = all(isinstance(x, SizeTensor) or x.value is not None or x in self._fractions for x in present)
        if not (are_sizes and all(map(_is_small, outputs))):
            return None
        found = self._evaluate(node, inputs, outputs[0], opset)
        arrays = [np.array(each, object).reshape(x.shape) for each, x in zip(found or (), outputs, strict=False)]
        if not arrays or not all(
            _holds(x, each) and all(map(_is_short, each.flat)) for x, each in zip(outputs, arrays, strict=True)
        ):
            return None
        return [self.tensor(each, x.dtype, x.name) for x, each in zip(outputs, arrays, strict=True)]

    def follow(self, node: onnx.NodeProto, inputs: Sequence[Any], results: list[Any], opset: int) -> list[Any]:
        """The node's results, with a constant for each that turns out to be one."""
        if not is_standard(node) or isinstance(results[0], SizeTensor):
            return results
        if node.op_type == "Cast" and inputs[0].dtype == "bool":
            self._flags.add(results[0])
        if not all(_is_small(each) and each.value is None for each in results):
            return results
        if node.op_type == "ReduceSum" and inputs[0] in self._flags and results[0].size == 1:
            count = dimensions.element(results[0], 0, 0, dimensions.most(inputs[0].size))
            return [self._learn(results[0], count)]
        self._follow_fraction(node, inputs, results[0])
        found = self._evaluate(node, inputs, results[0], opset)
        return results if found is None else list(map(self._learn, results, found))

    def _follow_fraction(self, node: onnx.NodeProto, inputs: Sequence[Any], result: Tensor) -> None:
        if result.dtype != "float32" or not all(map(_is_small, inputs)):
            return
        if node.op_type == "Cast" and inputs[0] in self._fractions:
            self._fractions[result] = self._fractions[inputs[0]]
        if node.op_type not in ("Div", "Mul"):
            return
        x, other = inputs[::-1] if node.op_type == "Mul" and inputs[0].value is not None else inputs
        sizes, by = self.elements(x), self.elements(other) if node.op_type == "Div" else other.value
        if sizes is None or by is None:
            return
        # The floor of a rounded quotient of whole float32s is that of the exact one.
        if node.op_type == "Div" and min(map(dimensions.least, by.flat), default=1) > 0:
            self._fractions[result] = np.asarray(np.frompyfunc(_Fraction, 2, 1)(sizes, by))
        elif node.op_type == "Mul" and ((by > 0) & (by < MAX_FACTOR)).all():
            self._fractions[result] = np.asarray(np.frompyfunc(_Fraction, 3, 1)(sizes, 1, by.astype(float)))

    def _evaluate(self, node: onnx.NodeProto, inputs: Sequence[Any], result: Tensor, opset: int) -> list[Any] | None:
        if node.op_type in ROUNDINGS and inputs[0] in self._fractions and self.elements(inputs[0]) is None:
            rounds = node.op_type != "Cast" or result.dtype.is_integer
            return [[each.rounded(node.op_type) for each in self._fractions[inputs[0]].flat]] if rounds else None
        if not any(node.op_type in table for table in (MOVES, REDUCTIONS, ARITHMETIC)):
            return None
        count = len(inputs) if node.op_type in ARITHMETIC or node.op_type == "Concat" else 1
        if node.op_type in ARITHMETIC and count > MAX_TERMS:
            return None
        if not all(map(_is_small, filter(None, inputs))):
            return None
        if node.op_type != "Concat" and not all(each.size for each in filter(None, inputs[:count])):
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
        if node.op_type in ("Div", "Mod") and any(
            dimensions.equal(each, 0) != 0 for each in np.asarray(operands[1]).flat
        ):
            return None
        return [np.frompyfunc(ARITHMETIC[node.op_type], len(operands), 1)(*operands)]

    def _learn(self, tensor: Tensor, found: Any) -> Tensor:
        elements = np.array(found, object).reshape(tensor.shape)
        if not _holds(tensor, elements):
            return tensor
        if is_static(*elements.flat):
            return Tensor.constant(tensor.name, elements.astype(tensor.dtype))
        for position, each in enumerate(elements.flat):
            if not _is_short(each):
                if tensor.dtype.is_float:
                    return tensor
                elements.flat[position] = dimensions.element(tensor, position, *dimensions.bounds(each))
        self._elements[tensor] = elements
        return tensor

    def between(self, scalar: Tensor, low: int, high: int) -> Tensor:
        return self._learn(scalar, dimensions.element(scalar, 0, low, high))

    def one_of(self, tensor: Tensor, choices: Sequence[Any]) -> Tensor:
        """With what is known of the elements of all the choices."""
        known = [self.elements(x) if _is_small(x) and x.shape == tensor.shape else None for x in choices]
        if tensor.dtype.is_float or any(each is None for each in known):
            return tensor
        columns = enumerate(zip(*(np.asarray(each).flat for each in known), strict=True))
        return self._learn(tensor, [dimensions.one_of(tensor, position, sizes) for position, sizes in columns])

    def tensor(self, sizes: Any, dtype: str = "int64", name: str = "") -> Tensor:
        """Of one size, or of nested lists of them."""
        elements, g = np.array(sizes, object), self._g
        name = name or g.new_name()
        if is_static(*elements.flat):
            return Tensor.constant(name, elements.astype(dtype))
        made = SizeTensor(name, elements.shape, DType(dtype), elements=elements, limit=g.max_dynamic_size)
        attrs = {"elements": tuple(elements.flat), "shape": made.shape, "dtype": dtype}
        g.calls.append(Call(g.node_name, SIZES, (), attrs, (made,)))
        return made

    def as_sizes(self, x: Tensor) -> Tensor:
        """The same tensor, in the form that a compute can read sizes from, if its elements can be followed."""
        if x.value is not None or not is_static(*x.shape) or x.size > MAX_SIZING_OPERAND:
            return x
        if (elements := self.elements(x)) is None:
            return x

        def held(position: int, size: Dim) -> Dim:
            low, high = (min(max(end, -MAX_SIZE_OPERAND), MAX_SIZE_OPERAND) for end in dimensions.bounds(size))
            is_near = is_static(size) or (low, high) == dimensions.bounds(size)
            return size if is_near else dimensions.element(x, position, low, high)

        return self.tensor(
            np.array([held(*each) for each in enumerate(elements.flat)], object).reshape(x.shape), x.dtype
        )


def _is_small(tensor: Any) -> bool:
    is_fixed = isinstance(tensor, Tensor) and is_static(*tensor.shape)
    return is_fixed and tensor.size <= MAX_FOLLOWED_SIZE and tensor.dtype in RANGES


def _is_short(size: Dim) -> bool:
    return not isinstance(size, SymbolicDim) or (len(size.parts) <= MAX_TERMS and len(size.symbols) <= MAX_SYMBOLS)


def _holds(tensor: Tensor, elements: np.ndarray) -> bool:
    """Outside its dtype's range, a number would wrap or round."""
    low, high = RANGES[tensor.dtype]
    return all(low <= dimensions.least(each) and dimensions.most(each) <= high for each in elements.flat)


def _moved(node: onnx.NodeProto, operands: Sequence[Any], settings: Sequence[Any], opset: int) -> list[Any]:
    """Runs the node on the elements' positions."""
    elements = np.concatenate([each.ravel() for each in operands])
    pieces = np.split(np.arange(elements.size), np.cumsum([each.size for each in operands]))
    values = [piece.reshape(each.shape) for piece, each in zip(pieces, operands, strict=False)]
    values += [each and each.value for each in settings]
    moved = fold(node, {name: value for name, value in zip(node.input, values, strict=True) if name}, opset)
    return [elements[moved[name]] for name in node.output]
