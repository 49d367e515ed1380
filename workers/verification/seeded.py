"""The random numbers that a library draws in its first run with the seed 0, in NumPy, for its oracle."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx

from workers.graph.folding import RANDOM
from workers.graph.model import Model, attributes, dtype_name
from workers.graph.random_streams import stream_of

# With the stream, since a rewrite for the oracle may rename the output that decides it.
SEEDED = "It draws what a library does, from the stream "


def with_seeded_nodes(model: Model) -> Model:
    """Only those outside subgraphs, since an oracle runs a subgraph whole."""

    def marked(node: onnx.NodeProto) -> onnx.NodeProto:
        if node.op_type in RANDOM and not node.domain:
            node = deepcopy(node)
            node.doc_string = f"{SEEDED}{stream_of(node)}"
        return node

    has_any = any(node.op_type in RANDOM for node in model.nodes)
    return replace(model, nodes=list(map(marked, model.nodes))) if has_any else model


def is_seeded(node: onnx.NodeProto) -> bool:
    return node.op_type in RANDOM and node.doc_string.startswith(SEEDED)


def threefry(key: Sequence[int], counters: np.ndarray) -> np.ndarray:
    """Of uint32, with the two words along the first axis."""
    schedule = np.array([*key, key[0] ^ key[1] ^ 0x1BD11BDA], "uint32")
    state = counters + schedule[:2, None]
    for number in range(20):
        bits = (13, 15, 26, 6, 17, 29, 16, 24)[number % 8]
        state[0] += state[1]
        state[1] = (state[1] << bits | state[1] >> 32 - bits) ^ state[0]
        if number % 4 == 3:
            state += np.roll(schedule, -(number // 4 + 1))[:2, None]
            state[1] += number // 4 + 1
    return state


def draw(node: onnx.NodeProto, inputs: Sequence[np.ndarray]) -> np.ndarray:
    attrs, is_choice = attributes(node), node.op_type == "Multinomial"
    shape = inputs[0].shape if inputs else tuple(attrs["shape"])
    shape = (shape[0], attrs.get("sample_size", 1), shape[1]) if is_choice else shape
    key = threefry((0, 0), np.zeros((2, 1), "uint32")).ravel().tolist()
    stream = int(node.doc_string.removeprefix(SEEDED))
    counters = np.stack(np.broadcast_arrays(np.arange(math.prod(shape)), stream)).astype("uint32")
    first, second = (threefry(key, counters) >> 8).reshape(2, *shape) / 2**24
    if is_choice:
        values = (inputs[0][:, None].astype("float64") - np.log(-np.log(np.maximum(first, 2**-25)))).argmax(2)
    elif node.op_type == "Bernoulli":
        values = first < inputs[0].astype("float32")
    elif "Normal" in node.op_type:
        standard = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
        values = standard * attrs.get("scale", 1) + attrs.get("mean", 0)
    else:
        values = first * (attrs.get("high", 1) - attrs.get("low", 0)) + attrs.get("low", 0)
    usual = "int32" if is_choice else inputs[0].dtype if inputs else "float32"
    return np.asarray(values).astype(dtype_name(attrs["dtype"]) if "dtype" in attrs else usual)
