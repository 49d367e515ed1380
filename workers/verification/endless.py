"""Random inputs may never end a loop. A library stops at its limit, and so must its oracle."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opforge.specs import MAX_PASSES_OF_A_LOOP
from workers.graph.model import Model, constant_of, every_node, subgraphs
from workers.graph.unrolling import MAX_PASSES

# For a loop with no trip count or one that stands for none, and for a trip count that is computed.
LIMIT, CAP = "#most_passes", "#most_trips"
MIN_OF_INTEGERS_OPSET = 12


def with_limited_loops(model: Model, most_passes: int) -> Model:
    """Each ends one pass after any library has stopped."""

    def limited(nodes: Iterable[onnx.NodeProto], outer: Mapping[str, np.ndarray | None]) -> list[onnx.NodeProto]:
        known, result = dict(outer), []
        for node in (deepcopy(each) if subgraphs(each) else each for each in nodes):
            known |= dict.fromkeys(node.output, constant_of(node))
            for graph in subgraphs(node):
                own = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
                inner = limited(list(graph.node), known | dict.fromkeys(port.name for port in graph.input) | own)
                graph.ClearField("node")
                graph.node.extend(inner)
            if (node.op_type, node.domain) == ("Loop", ""):
                count = known.get(node.input[0]) if node.input[0] else np.array(np.inf)
                if count is None and model.opsets[""] >= MIN_OF_INTEGERS_OPSET:
                    result.append(helper.make_node("Min", [node.input[0], CAP], [f"{node.output[0]}{CAP}"]))
                    node.input[0] = result[-1].output[0]
                elif count is not None and count.max(initial=0) > MAX_PASSES_OF_A_LOOP:
                    node.input[0] = LIMIT
            result.append(node)
        return result

    nodes = limited(model.nodes, model.weights) if any(map(subgraphs, model.nodes)) else []
    limits = {LIMIT: max(most_passes, MAX_PASSES) + 1, CAP: MAX_PASSES_OF_A_LOOP + 1}
    used = {name: np.array(limits[name]) for node in every_node(nodes) for name in node.input if name in limits}
    return replace(model, nodes=nodes, weights=model.weights | used) if used else model
