"""Cancel the Transposes that a channels-last format's mappings put around each convolution and pool.

A Transpose to channels-last is put off for as long as the nodes behind it can work on its input instead.
"""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper

from opforge.plugin import Registry
from workers.graph.builder import Value
from workers.graph.custom.layouts import is_elementwise
from workers.graph.custom.uses import use_of
from workers.graph.model import Model, attributes
from workers.graph.rewriting import Rewriter
from workers.graph.types import TensorType

Order = tuple[int, ...]

# By the default of their attribute `axis`.
ALONG_AN_AXIS = {"Concat": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1, "QuantizeLinear": 1, "DequantizeLinear": 1}
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
# The positions of the inputs that list axes, and of those that hold values for every axis.
AXES_INPUTS = {"Slice": 3, "Pad": 3} | dict.fromkeys(REDUCTIONS, 1)
PER_AXIS_INPUTS = {"Pad": (1,), "Resize": (1, 2, 3)}


def without_transpose_pairs(model: Model, registry: Registry) -> Model:
    """For a model of the default opset."""
    if model.refused or sum(node.op_type == "Transpose" for node in model.nodes) < 2:
        return model
    sinker = _Sinker(model, registry)
    return sinker.rewrite(sinker.step)


class _Sinker(Rewriter):
    def __init__(self, model: Model, registry: Registry) -> None:
        super().__init__(model)
        self.registry = registry
        # Each of these tensors is that Transpose of another. Its own node stays only if something still reads it.
        self.views: dict[str, tuple[str, Order]] = {}
        # Where two Transposes cancelled.
        self.same: dict[str, str] = {}

    def enter_subgraphs(self, *_: object) -> None:
        """They keep reading tensors by their first names."""

    def step(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        self.nodes = []
        node.input[:] = [self.same.get(name, name) for name in node.input]
        orders = (self.views[name][1] for name in node.input if name in self.views)
        order = next((each for each in orders if each == (0, *range(2, len(each)), 1)), None)
        operands = self.operands(node)
        if any(each and each.shape is None for each in operands) or node.output[0] in self.model.own_ops:
            return [node]
        use = use_of(node, self.model.uses)
        if node.domain and not (use and order and is_elementwise(use, operands, order)):
            return [node]
        if node.op_type == "Transpose":
            asked = attributes(node).get("perm", range(operands[0].rank)[::-1])
            base, earlier = self.views.get(node.input[0], (node.input[0], tuple(range(len(asked)))))
            return [self._view(node.output[0], base, tuple(earlier[axis] for axis in asked))]
        moved = deepcopy(node)
        if order is None or not self._move_operands(moved, operands, order):
            return [node]
        if node.op_type in REDUCTIONS and not attributes(node).get("keepdims", 1):
            gone = self.values[moved.input[1]].known("axes").tolist()
            order = tuple(axis - sum(each < axis for each in gone) for axis in order if axis not in gone)
        moved.output[:] = [self._untransposed_tensor(self.values[name], order) for name in node.output]
        views = [self._view(name, base, order) for name, base in zip(node.output, moved.output, strict=True)]
        return [*self.nodes, moved, *views]

    def _view(self, name: str, base: str, order: Order) -> onnx.NodeProto:
        if list(order) == sorted(order):
            self.same[name] = base
            return helper.make_node("Identity", [base], [name])
        self.views[name] = (base, order)
        return helper.make_node("Transpose", [base], [name], perm=order)

    def _move_operands(self, node: onnx.NodeProto, operands: Sequence[Value | None], order: Order) -> bool:
        """Make the node work on what its inputs are Transposes of, if it can."""
        attrs, op_type = attributes(node), node.op_type
        if self.registry.is_elementwise(f"onnx.{op_type}") or op_type in ("Clip", "Concat") or node.domain:
            data = operands
        elif op_type in (*ALONG_AN_AXIS, *AXES_INPUTS, *PER_AXIS_INPUTS) and node.input[0] in self.views:
            data = operands[:1]
        else:
            return False
        if "axes" in attrs or attrs.get("block_size") or not all(self._can_follow(each, order) for each in data):
            return False
        lists = self._moved_lists(op_type, dict(enumerate(operands)), order)
        if lists is None:
            return False
        for position, array in lists.items():
            node.input[position] = self.constant(array).name
        node.input[: len(data)] = [self._untransposed(each, order) if each else "" for each in data]
        if op_type in ALONG_AN_AXIS and len(order) > 1:
            del node.attribute[:]
            attrs["axis"] = order[attrs.get("axis", ALONG_AN_AXIS[op_type])]
            node.attribute.extend(helper.make_attribute(*each) for each in attrs.items())
        return True

    def _moved_lists(
        self, op_type: str, operands: dict[int, Value | None], order: Order
    ) -> dict[int, np.ndarray] | None:
        if axes := operands.get(AXES_INPUTS.get(op_type, -1)):
            is_usable = axes.value is not None and axes.value.size
            return {AXES_INPUTS[op_type]: np.array(order, axes.dtype)[axes.value]} if is_usable else None
        if op_type in AXES_INPUTS and op_type not in PER_AXIS_INPUTS:
            return None
        lists = {at: each.value for at in PER_AXIS_INPUTS.get(op_type, ()) if (each := operands.get(at))}
        known = {
            at: a.reshape(-1, len(order))[:, np.argsort(order)].ravel() for at, a in lists.items() if a is not None
        }
        return known if len(known) == len(lists) else None

    def _can_follow(self, operand: Value | None, order: Order) -> bool:
        if operand is None or operand.rank == 0:
            return True
        return operand.rank == len(order) or (operand.rank < len(order) and operand.value is not None)

    def _untransposed(self, operand: Value, order: Order) -> str:
        base, earlier = self.views.get(operand.name, (operand.name, tuple(range(len(order)))))
        back = np.argsort(order)
        if operand.rank == 0 or earlier == order:
            return base
        if operand.value is not None:
            return self.constant(np.array(operand.value, ndmin=len(order)).transpose(back)).name
        result = self._untransposed_tensor(operand, order)
        self.nodes.append(helper.make_node("Transpose", [base], [result], perm=[earlier[axis] for axis in back]))
        return result

    def _untransposed_tensor(self, like: Value, order: Order) -> str:
        shape = like.shape and tuple(like.shape[axis] for axis in np.argsort(order))
        return self.tensor(TensorType(like.dtype, shape), like.name).name
