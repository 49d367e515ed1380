"""OpenVINO keeps every tensor in 32 bits, whatever its dtype says.

A node whose purpose is large numbers is refused. Where they are only possible, as in any int64 input, the export
checks for them, and its run fails.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError, invalid
from workers.exporters.openvino_forms import uses
from workers.exporters.openvino_forms.ranges import MAX_FACTOR, MULTIPLYING, Range, Ranges, is_integer
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model
from workers.graph.rewriting import Rewriter
from workers.graph.types import TensorType

WIDE_DTYPES = {"int64", "uint64"}
HASHING = {"BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Mod"}
# These can overflow, and take floats too.
CHECKED = {"Abs", "Add", "CumSum", "Mul", "Neg", "ReduceL1", "ReduceSum", "Sub"}
FINITE = {"Conv", "DequantizeLinear", "Gemm", "MatMul", "Relu", "Sigmoid", "Softmax", "Tanh"}
# A constant of this size stands for "no limit", and does that in 32 bits too.
NO_LIMIT = 2**62
LARGEST_FLOAT32_IN_INT32 = 2**31 - 128


def lacks(what: str, remedy: str = "") -> InputError:
    return InputError("unsupported_ops", f'OpenVINO {what}; {remedy}{", or " * bool(remedy)}choose another "to"')


def refuse_wide_integers(g: Rewriter, node: onnx.NodeProto, ranges: Ranges, result: Range) -> None:
    operands, output = g.operands(node), g.values[next(filter(None, node.output))]
    if output.value is not None or node.op_type in ("Shape", "Size"):
        return
    is_count, is_whole = output.name in ranges.uses.counts, output.name in ranges.uses.whole
    wide = {at: x for at, x in enumerate(operands) if x and is_integer(x.dtype) and ranges[x].is_wide}
    for position, x in wide.items():
        if position in (*uses.INDICES.get(node.op_type, ()), *uses.LIMITS.get(node.op_type, ())):
            continue
        if x.value is not None:
            is_limit = node.op_type in uses.ORDERING and (len(wide) == 1 or ranges[x].magnitude >= NO_LIMIT)
            if not is_limit and not (is_count and node.op_type in uses.MOVED):
                raise _too_wide(x, f"its constant {max(int(x.value.min()), int(x.value.max()), key=abs)} needs more")
        elif x.dtype == "uint32":
            is_modular = uses.keeps_low_bits(node, position) and output.dtype in (*uses.UP_TO_32_BITS, "uint32")
            if not is_modular and node.op_type != "Equal":
                raise _too_wide(x, "its operand can need more", '"dtype": "int32" for the model\'s inputs')
        elif node.op_type in HASHING and (is_whole or not uses.keeps_low_bits(node, position)):
            raise _too_wide(x, "its operand can need more", '"dtype": "int32" for the model\'s inputs')
    grows = node.op_type in (*MULTIPLYING, "ReduceL2") or _accumulates(node)
    is_lost = output.dtype in WIDE_DTYPES and result.is_wide and is_whole
    if grows and is_lost and not _is_checked(node, operands, ranges):
        raise _too_wide(output, "its result can need more", '"output_dtype": "int32"')


def _accumulates(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith("Scatter") and any(each.s in (b"add", b"mul") for each in node.attribute)


def _too_wide(x: Value, problem: str, option: str = "") -> InputError:
    return lacks(f"computes {x.dtype} in 32 signed bits, and {problem}", option and f"if the values fit, set {option}")


def _is_checked(node: onnx.NodeProto, operands: Sequence[Value], ranges: Ranges) -> bool:
    is_product = node.op_type == "Mul" and all(ranges[each].magnitude > MAX_FACTOR for each in operands)
    return node.op_type in CHECKED and not is_product


class Checks:
    """`nodes` check the inputs, and go before all others."""

    def __init__(self, g: Rewriter, ranges: Ranges) -> None:
        self.g, self.ranges, self._inputs = g, ranges, dict[str, str]()
        g.nodes = []
        for name, port in g.model.inputs.items():
            may_be_large = ranges[g.values[name]].magnitude >= 2**31 - 1
            if port.dtype in WIDE_DTYPES and name in ranges.uses.whole and may_be_large:
                # A cast straight from an input still sees all of its bits.
                self._inputs[name] = _checked(g, g.values[name], g.cast(g.values[name], "float32"), name).name
        self.nodes, g.nodes = g.nodes, []

    def reading_checked_inputs(self, node: onnx.NodeProto) -> onnx.NodeProto:
        reads_input = not self._inputs.keys().isdisjoint(node.input)
        if not reads_input or node.op_type in ("Shape", "Size") or "float" in uses.cast_to(node):
            return node
        twin = deepcopy(node)
        twin.input[:] = [self._inputs.get(name, name) for name in node.input]
        return twin

    def with_checked_result(
        self, node: onnx.NodeProto, result: Range, nodes: list[onnx.NodeProto]
    ) -> list[onnx.NodeProto]:
        """`nodes` compute `node`."""
        g, name = self.g, node.output[0]
        if not name or g.values[name].dtype not in WIDE_DTYPES or name not in self.ranges.uses.whole:
            return nodes
        is_negative = g.values[name].dtype == "uint64" and result.low < 0
        if g.values[name].value is not None or not (result.is_wide or is_negative):
            return nodes
        operands, dtype = g.operands(node), g.values[name].dtype
        is_from_float = node.op_type in ("Cast", "CastLike") and "float" in str(operands[0].dtype)
        if is_from_float and name in self.ranges.uses.ordered:
            most = LARGEST_FLOAT32_IN_INT32
            return g.apply(lambda g, x, *_, **__: g.cast(g.Clip(g.cast(x, "float32"), -most, most), dtype), node)
        if not is_from_float and node.op_type not in CHECKED:
            return nodes
        unchecked = g.tensor(TensorType(dtype, g.values[name].shape))
        nodes = deepcopy(nodes)
        for each in nodes:
            each.output[:] = [unchecked.name if output == name else output for output in each.output]

        def check(g: GraphBuilder, *operands: Value, **attrs: Any) -> Value:
            count = 1 if node.op_type.startswith(("Cast", "CumSum", "Reduce")) else len(operands)
            floats = [g.cast(each, "float32") for each in operands[:count]]
            roughly = floats[0] if is_from_float else g.op(node.op_type, *floats, *operands[count:], **attrs)
            return _checked(g, unchecked, roughly, g.origin[0])

        return [*nodes, *g.apply(check, node)]


def _checked(g: GraphBuilder, x: Value, roughly: Value, name: str) -> Value:
    """`roughly` is what `x` should be, as a float. The error of a scatter that is out of bounds has its node's name."""
    if x.dtype == "uint64":
        is_lost = g.Or(g.LessOrEqual(roughly, -1), g.GreaterOrEqual(roughly, 2**31))
    else:
        has_wrapped = g.Less(roughly * g.cast(g.Sign(x), "float32"), -(2**30))
        is_lost = g.Or(g.Greater(g.Abs(roughly), 2**31), has_wrapped)
    flags = g.Concat(g.Reshape(g.cast(is_lost, "float32"), [-1]), [0], axis=0)
    index = g.cast(g.ReduceMax(flags), "int64")
    origin, g.origin = g.origin, (f"{name} does not fit the 32 bits that OpenVINO computes in ", g.origin[1])
    zero = g.ScatterElements(g.constant([0], "int32"), index, g.constant([0], "int32"))
    g.origins[zero.name] = g.origin = origin
    return x + g.cast(g.Reshape(zero, []), x.dtype)


def _is_widened_and_finite(model: Model, name: str) -> bool:
    """Whether it is only a cast of what a layer gives."""
    makers = {output: node for node in model.nodes for output in node.output}
    if name not in makers or makers[name].op_type != "Cast":
        return False
    node: onnx.NodeProto | None = makers[name]
    while node and (node.op_type in ("Add", "Cast", "Mul") or uses.MOVED.get(node.op_type) == (0,)):
        if not all(np.isfinite(model.weights.get(each, np.inf)).all() for each in node.input[1:]):
            return False
        node = makers.get(node.input[0])
    return node is not None and node.op_type in FINITE


def refuse_float64_ports(model: Model) -> None:
    """Besides their digits they would lose their infinities, since OpenVINO's casts of float64 saturate."""
    wide = [name for name in model.outputs if model.tensors[name].dtype == "float64"]
    outputs = {name: model.tensors[name] for name in wide if not _is_widened_and_finite(model, name)}
    for ports, field, option in ((model.inputs, "inputs", 'its "dtype"'), (outputs, "output_dtype", '"output_dtype"')):
        for name in (name for name, port in ports.items() if port.dtype == "float64"):
            problem = f'OpenVINO computes float64 in float32, and "{name}" is float64; if that is enough, '
            problem += f'set {option} to "float32", or else choose another "to"'
            raise invalid("bad_dtype", f"options.{field}", problem)
