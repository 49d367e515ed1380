"""Faults that a compiler could have. Each is drawn for a model, and can be planted in any other build of its graph."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from workers.graph.model import Model, attributes
from workers.graph.saving import annotated, types_in
from workers.verification.dataflow import traits_behind

BIASED = {"BatchNormalization": 2, "Conv": 2, "ConvTranspose": 2, "Gemm": 2, "LayerNormalization": 2, "Add": 1}


@dataclass(frozen=True)
class Fault:
    place: str
    plant: Callable[[Model], Model]


def wrong_weight_block(model: Model, random: np.random.Generator) -> Fault | None:
    """From a sixty-fourth to a quarter of one tensor holds its neighbouring values."""
    names = [name for name, a in model.weights.items() if a.size >= 16 and (a.dtype.kind == "f" or a.itemsize == 1)]
    if not names:
        return None
    name = names[random.integers(len(names))]
    weight = model.weights[name].copy(order="C")
    flat, size = weight.reshape(-1), max(1, weight.size >> int(random.integers(2, 7)))
    start = random.integers(weight.size // size) * size
    flat[start : start + size] = np.roll(flat, size)[start : start + size]
    return _with_weight(name, weight)


def dropped_bias(model: Model, random: np.random.Generator) -> Fault | None:
    stored = {node.output[0]: node.input[0] for node in model.nodes if node.op_type == "DequantizeLinear"}
    read = [name for node in model.nodes if (at := BIASED.get(node.op_type)) for name in node.input[at : at + 1]]
    names = [name for name in (stored.get(each, each) for each in read) if name in model.weights]
    if not names:
        return None
    name = names[random.integers(len(names))]
    return _with_weight(name, np.zeros_like(model.weights[name]))


def shifted_pad(model: Model, random: np.random.Generator) -> Fault | None:
    """One element of a window's padding moves to the other side."""
    nodes = [node for node in model.nodes if any(attributes(node).get("pads", ()))]
    if not nodes:
        return None
    node = deepcopy(nodes[random.integers(len(nodes))])
    pads = next(each.ints for each in node.attribute if each.name == "pads")
    side = int(random.choice(np.flatnonzero(pads)))
    pads[side] -= 1
    pads[(side + len(pads) // 2) % len(pads)] += 1
    return _with_nodes(node.output[0], [node], {})


def swapped_channel(model: Model, random: np.random.Generator) -> Fault | None:
    """Two channels of one node's result change places."""
    types, varying = types_in(annotated(model)), traits_behind(model)
    shapes = {name: types[name].shape or () for name in varying if name in types}
    nodes = [node for node in model.nodes if any((size or 0) > 1 for size in shapes.get(node.output[0], ()))]
    if not nodes:
        return None
    node = deepcopy(nodes[random.integers(len(nodes))])
    name = node.output[0]
    sizes = {axis: size for axis, size in enumerate(shapes[name]) if size and size > 1}
    axis = 1 if 1 in sizes else max(sizes)
    order, pair = np.arange(sizes[axis]), random.choice(sizes[axis], 2, replace=False)
    order[pair] = order[pair[::-1]]
    node.output[0] = f"{name}#right"
    swap = helper.make_node("Gather", [node.output[0], f"{name}#order"], [name], f"{name}#swap", axis=axis)
    return _with_nodes(name, [node, swap], {f"{name}#order": order})


def _with_weight(name: str, weight: np.ndarray) -> Fault:
    return Fault(name, lambda model: replace(model, weights=model.weights | {name: weight}))


def _with_nodes(name: str, nodes: list[onnx.NodeProto], weights: dict[str, np.ndarray]) -> Fault:
    """In place of the node that makes this tensor."""

    def plant(model: Model) -> Model:
        planted = [each for node in model.nodes for each in (nodes if node.output[0] == name else [node])]
        return replace(model, nodes=planted, weights=model.weights | weights, own_ops={})

    return Fault(name, plant)


FAULTS = (wrong_weight_block, dropped_bias, shifted_pad, swapped_channel)
