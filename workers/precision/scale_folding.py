"""Fold the batch norms and the constant scales and shifts behind a layer into its weights and bias."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import helper

from workers.graph.model import Model, attributes
from workers.graph.types import TensorType
from workers.graph.weight_axes import channel_axis, has_channel_axis
from workers.precision.editing import Editor, is_op
from workers.precision.layers import PRODUCTS, weights_of

# `gain * x + shift`, with one value or one for each channel.
Affine = tuple[np.ndarray, np.ndarray]
ONE, ZERO = np.ones(1), np.zeros(1)


def with_folded_scales(model: Model, layers: Collection[str] = PRODUCTS) -> Model:
    g, folded = Editor(model), set[str]()

    @np.errstate(all="ignore")
    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.output and node.output[0] in folded:
            return []
        if not (is_op(node, *layers) and has_channel_axis(node)) or (weights := weights_of(node, g)) is None:
            return [node]
        axis, attrs, bias = channel_axis(node), attributes(node), next(filter(None, g.operands(node)[2:]), None)
        channels = weights.shape[axis]
        # The result's rank, if it is known, and how many of its axes come after the channels.
        rank = weights.ndim if node.op_type != "MatMul" else len(g.values[node.output[0]].shape or ()) or None
        after = weights.ndim - 2
        shift = _by_channel(bias.value, channels, 2, 0) if bias else ZERO
        if shift is None:
            return [node]
        gain, shift = ONE * attrs.pop("alpha", 1), shift * attrs.pop("beta", 1)
        chain = list(_followers(g, node.output[0], channels, rank, after))
        for _, (times, plus) in chain:
            gain, shift = gain * times, shift * times + plus
        if not (np.isfinite(gain).all() and np.isfinite(shift).all()):
            return [node]
        folded.update(name for name, _ in chain)
        inputs, result = list(node.input[:2]), chain[-1][0] if chain else node.output[0]
        if (gain != 1).any():
            gains = np.expand_dims(gain, [each for each in range(weights.ndim) if each != axis])
            inputs[1] = g.constant(weights * gains, "float32", node.input[1]).name
        biases = [g.constant(np.broadcast_to(shift, channels).copy(), "float32").name]
        if node.op_type != "MatMul":
            twin = g.copy_of(node, inputs + biases, [result])
            del twin.attribute[:]
            twin.attribute.extend(each for each in node.attribute if each.name in attrs)
            return [twin]
        if not shift.any():
            return [g.copy_of(node, inputs, [result])]
        product = g.tensor(TensorType("float32")).name
        return [g.copy_of(node, inputs, [product]), helper.make_node("Add", [product, *biases], [result])]

    return g.rewrite(step)


def _followers(g: Editor, name: str, channels: int, rank: int | None, after: int) -> Iterator[tuple[str, Affine]]:
    """The result of each node in the row of affine ones behind a tensor, and what that node does."""
    while (node := g.sole_reader(name)) and (affine := _affine(g, node, name, channels, rank, after)):
        name = node.output[0]
        yield name, affine


def _affine(g: Editor, node: onnx.NodeProto, x: str, channels: int, rank: int | None, after: int) -> Affine | None:
    others = [each.value if each else None for each in g.operands(node) if not each or each.name != x]
    if any(each is None for each in others) or len(others) != len(node.input) - 1 or any(node.output[1:]):
        return None
    if is_op(node, "Identity"):
        return ONE, ZERO
    if is_op(node, "BatchNormalization") and node.input[0] == x and rank == after + 2:
        scale, bias, mean, variance = (np.asarray(each, "float64") for each in others)
        gain = scale / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
        is_plain = gain.shape == (channels,) and not attributes(node).get("training_mode")
        return (gain, bias - mean * gain) if is_plain else None
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    if (values := _by_channel(others[0], channels, rank or 1, after)) is None:
        return None
    forms = {"Add": (ONE, values), "Mul": (values, ZERO)}
    forms |= {"Sub": (ONE, -values), "Div": (1 / values, ZERO)} if node.input[0] == x else {"Sub": (-ONE, values)}
    return forms.get(node.op_type)


def _by_channel(array: np.ndarray | None, channels: int, rank: int, after: int) -> np.ndarray | None:
    """As a vector, if broadcasting it changes no shape and gives each channel one value."""
    if array is None or array.ndim > rank:
        return None
    is_along = array.size == channels and array.ndim > after and array.shape[-1 - after] == channels
    return array.astype("float64").ravel() if array.size == 1 or is_along else None
