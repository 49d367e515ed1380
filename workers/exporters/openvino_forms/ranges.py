"""Value range analysis: how large the numbers in each tensor can be."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import onnx
from onnx import numpy_helper

from workers.exporters.openvino_forms.uses import MOVED, Uses
from workers.graph.builder import Value
from workers.graph.model import attributes, subgraphs
from workers.graph.rewriting import Rewriter
from workers.graph.saving import MAX_SMALL_WEIGHT

# A size times a larger factor than this is no longer taken for a size.
MAX_FACTOR = 2**16
# The largest of the integers that float32 has all of.
MAX_IN_FLOAT32 = 2**24
MAX_POWER_OF_A_SIZE = 3


@dataclass(frozen=True)
class Range:
    """`is_modest` marks sizes, indices and what layers compute. They are taken to fit 32 bits."""

    low: float = -math.inf
    high: float = math.inf
    is_modest: bool = False

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_wide(self) -> bool:
        return not self.is_modest and not self.fits("int32")

    def fits(self, dtype: str | None) -> bool:
        limits = range_of_dtype(dtype)
        return limits.low <= self.low and self.high <= limits.high

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.high + other.high)

    def __neg__(self) -> "Range":
        return Range(-self.high, -self.low)

    def __mul__(self, other: "Range") -> "Range":
        return _spanning(a * b if a and b else 0 for a in (self.low, self.high) for b in (other.low, other.high))

    def __or__(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))


SIZE, UNKNOWN, ZERO = Range(0, 2**31 - 1, True), Range(is_modest=True), Range(0, 0)


def range_of_dtype(dtype: str | None) -> Range:
    if dtype == "bool":
        return Range(0, 1)
    if dtype is None or not is_integer(dtype):
        return Range()
    return Range(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))


def is_integer(dtype: str | None) -> bool:
    return (dtype or "").removeprefix("u") in ("int8", "int16", "int32", "int64")


def _spanning(numbers: Iterable[float]) -> Range:
    listed = list(numbers)
    return Range(min(listed), max(listed))


def _either_sign(magnitude: float, x: Range) -> Range:
    return Range(-magnitude if x.low < 0 else 0, magnitude)


def _power(base: Range, exponent: float) -> Range:
    size, times = max(base.magnitude, 1), max(exponent, 0)
    return _either_sign(1 if size == 1 else size**times if times * math.log2(size) < 128 else math.inf, base)


def _bits_of(a: Range, b: Range) -> Range:
    bits = math.ceil(math.log2(max(a.magnitude, b.magnitude) + 1))
    return Range(-(2.0**bits) if min(a.low, b.low) < 0 else 0, 2.0**bits - 1)


def _most(*operands: Range) -> Range:
    return Range(max(each.low for each in operands), max(each.high for each in operands))


def _least(*operands: Range) -> Range:
    return -_most(*(-each for each in operands))


ELEMENTWISE: dict[str, Callable[..., Range]] = {
    "Abs": lambda x: Range(0, x.magnitude),
    "Add": lambda a, b: a + b,
    "BitwiseAnd": lambda a, b: min(
        (x | ZERO for x in (a, b) if x.low >= 0), key=lambda x: x.high, default=_bits_of(a, b)
    ),
    "BitwiseOr": _bits_of,
    "BitwiseXor": _bits_of,
    "Max": _most,
    "Min": _least,
    "Mod": lambda a, b: _either_sign(max(b.magnitude - 1, 1), a | b),
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Pow": lambda base, exponent: _power(base, exponent.high),
    "Relu": lambda x: _most(x, ZERO),
    "Sign": lambda x: _either_sign(1, x),
    "Sub": lambda a, b: a + -b,
    **dict.fromkeys(("Ceil", "Floor", "Round"), lambda x: Range(np.floor(x.low), np.ceil(x.high))),
    **dict.fromkeys(("Exp", "Reciprocal", "Sqrt"), lambda x: Range()),
}
SELECTING = {"Cast", "CastLike", "ReduceMax", "ReduceMean", "ReduceMin", "Resize", "TopK", "Unique"}
SUMMING = {"CumSum", "ReduceL1", "ReduceSum", "ReduceSumSquare"}
MULTIPLYING = {"BitShift", "Einsum", "Gemm", "MatMul", "Mul", "Pow", "ReduceProd", "ReduceSumSquare"}
POSITIONS = {"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size"}
# The emitter works out these nodes' values from constants and static sizes.
FOLDED = {*ELEMENTWISE, *MOVED, "Cast", "Div", "Range", "ReduceProd", "Shape", "Size"}


class Ranges:
    """It learns from each node in turn, in running order."""

    def __init__(self, g: Rewriter, uses: Uses) -> None:
        self.g, self.uses, self._known = g, uses, dict[str, Range]()
        for name, port in g.model.inputs.items():
            self._keep(name, replace(range_of_dtype(port.dtype), is_modest="mask" in name.lower()))
        for node in g.model.nodes:
            self._bound_by_table(node)

    def __getitem__(self, x: Value) -> Range:
        if x.value is not None and x.name not in self._known:
            self._known[x.name] = _of_constant(x.value)
        return self._known.get(x.name) or replace(range_of_dtype(x.dtype), is_modest=True)

    def learn(self, node: onnx.NodeProto) -> Range:
        """Gives the range of its first result as if no integer could overflow."""
        operands, outputs = self.g.operands(node), [self.g.values[name] for name in node.output if name]
        for each in outputs:
            self._known.pop(each.name, None)
        if node.op_type in FOLDED and all(is_integer(each.dtype) for each in outputs):
            self._fold(node, operands, outputs)
        if outputs[0].value is not None:
            return self[outputs[0]]
        found = self._result(node, operands)
        for each in outputs if node.op_type == "Split" else outputs[:1]:
            self._keep(each.name, found)
        for position, name in enumerate(node.output):
            if ports := [body.output[position + (node.op_type == "Loop")].name for body in subgraphs(node)]:
                self._keep(name, _joined([self[self.g.values.get(port) or Value(self.g, port)] for port in ports]))
        return replace(found, is_modest=found.is_modest or outputs[0].name in self.uses.counts)

    def _keep(self, name: str, found: Range) -> None:
        dtype, is_modest = self.g.values[name].dtype, found.is_modest or name in self.uses.counts
        if is_modest and dtype in ("int32", "int64"):
            found = Range(max(found.low, -(2**31)), min(found.high, 2**31 - 1))
        found = found if found.fits(dtype) else range_of_dtype(dtype)
        self._known[name] = replace(found, is_modest=is_modest and found.magnitude > MAX_FACTOR)

    def _bound_by_table(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Gather" and node.input[1] in self.g.model.inputs:
            table = self.g.operands(node)[0]
            if table.shape and (rows := table.shape[attributes(node).get("axis", 0)]):
                self._known[node.input[1]] = Range(-rows, rows - 1)

    def _fold(self, node: onnx.NodeProto, operands: Sequence[Value | None], outputs: Sequence[Value]) -> None:
        is_partly_known = any(each and each.sizes is not None for each in operands)
        if is_partly_known or node.op_type in ("Shape", "Size") or all(not x or x.value is not None for x in operands):
            twins = self.g.ops(node.op_type, len(outputs), *operands, **attributes(node))
            for output, twin in zip(outputs, twins, strict=True):
                output.value, output.sizes = twin.value, twin.sizes

    def _result(self, node: onnx.NodeProto, operands: Sequence[Value]) -> Range:
        if node.op_type in POSITIONS:
            shape = operands[0].shape if node.op_type in ("ArgMax", "ArgMin", "NonZero") else None
            return Range(0, max(filter(None, shape), default=0)) if shape and None not in shape else SIZE
        if node.op_type == "ConstantOfShape":
            return _of_constant(numpy_helper.to_array(node.attribute[0].t)) if node.attribute else ZERO
        ranges = [self[each] if each else ZERO for each in operands]
        if node.op_type in MOVED:
            moved = [ranges[at] for at in MOVED[node.op_type] or range(len(ranges)) if at < len(ranges)]
            return _joined([*moved, ZERO] if node.op_type in ("Pad", "Trilu") else moved)
        if node.op_type in SELECTING:
            return ranges[0]
        if node.op_type in ("ScatterElements", "ScatterND") and attributes(node).get("reduction") not in ("add", "mul"):
            return _joined(ranges[::2])
        found = _computed(node, operands, ranges)
        if found is None:
            return UNKNOWN
        ranges = ranges[:1] if node.op_type.startswith(("CumSum", "Reduce")) else ranges
        is_modest = _are_modest(ranges, MAX_FACTOR if node.op_type in MULTIPLYING else MAX_IN_FLOAT32)
        if node.op_type == "Pow" and is_integer(operands[0].dtype):
            is_modest = ranges[0].is_modest and ranges[1].high <= MAX_POWER_OF_A_SIZE
        elif node.op_type in SUMMING and math.isinf(found.magnitude):
            # Of an open number of terms.
            is_modest |= ranges[0].magnitude <= MAX_FACTOR
        return replace(found, is_modest=is_modest)


def _computed(node: onnx.NodeProto, operands: Sequence[Value], ranges: Sequence[Range]) -> Range | None:
    if node.op_type in ELEMENTWISE:
        return ELEMENTWISE[node.op_type](*ranges)
    if node.op_type == "Clip":
        low, high = (ranges[at] if any(node.input[at : at + 1]) else None for at in (1, 2))
        return _least(_most(ranges[0], low or ranges[0]), high or Range(math.inf))
    if node.op_type == "Div":
        (a, b), least = ranges, max(ranges[1].low, -ranges[1].high, is_integer(operands[0].dtype))
        return _either_sign(a.magnitude / least, a | b) if least > 0 else Range()
    if not any(node.input[:1]) or not is_integer(operands[0].dtype):
        return None
    x = ranges[0]
    match node.op_type:
        case "Range":
            return x | ranges[1]
        case "BitwiseNot":
            return range_of_dtype(operands[0].dtype) if "u" in str(operands[0].dtype) else -x + Range(-1, -1)
        case "BitShift" if attributes(node)["direction"] == "LEFT":
            return x * _power(Range(2, 2), ranges[1].high)
        case "BitShift":
            return x | ZERO
        case "CumSum" | "ReduceSum" | "ReduceL1" | "ReduceL2" | "ReduceSumSquare":
            term = x * x if node.op_type == "ReduceSumSquare" else x if "Sum" in node.op_type else x | -x
            return term * Range(0, _size(operands[0]))
        case "ReduceProd":
            return _power(x, _size(operands[0]))
        case "ScatterElements" | "ScatterND" if attributes(node)["reduction"] == "add":
            return x + ranges[2] * Range(0, _size(operands[2]))
        case "MatMul":
            return x * ranges[1] * Range(0, (operands[0].shape or (None,))[-1] or math.inf)
        case "Einsum" | "Gemm" | "ScatterElements" | "ScatterND":
            return Range()
        case "MatMulInteger" | "ConvInteger":
            x_shape, w_shape = operands[0].shape or (None,), operands[1].shape or (0, 0)
            depth = x_shape[-1:] if "MatMul" in node.op_type else w_shape[1:]
            return Range(-(255**2), 255**2) * Range(0, math.prod(size or math.inf for size in depth))
    return None


def _size(x: Value) -> float:
    sizes = (None,) if x.shape is None else x.shape
    return math.prod(math.inf if size is None else size for size in sizes if size != 0)


def _are_modest(ranges: Sequence[Range], most: float) -> bool:
    return any(each.is_modest for each in ranges) and all(each.is_modest or each.magnitude <= most for each in ranges)


def _joined(ranges: Sequence[Range]) -> Range:
    return replace(reduce(Range.__or__, ranges), is_modest=_are_modest(ranges, 2**31))


def _of_constant(array: np.ndarray) -> Range:
    """Large weights are not read, unless they may be too wide."""
    if not array.size:
        return ZERO
    is_read = array.size <= MAX_SMALL_WEIGHT or (array.dtype.kind in "iu" and array.itemsize >= 4)
    if not is_read or array.dtype.kind not in "biuf" or not np.isfinite([array.min(), array.max()]).all():
        return replace(range_of_dtype(array.dtype.name), is_modest=not is_integer(array.dtype.name))
    return Range(float(array.min()), float(array.max()))
