"""Random inputs may never end a loop. A library stops at its limit, and so must its oracle."""

from copy import deepcopy
from dataclasses import replace

import numpy as np

from opforge.specs import MAX_PASSES_OF_A_LOOP
from workers.graph.model import Model, constant_of, every_node, subgraphs
from workers.graph.unrolling import MAX_PASSES

LIMIT = "#most_passes"


def with_limited_loops(model: Model, most_passes: int) -> Model:
    """Those with no trip count, or with one that stands for none, end one pass after any library has stopped."""
    if not any(node.op_type == "Loop" for node in every_node(model.nodes)):
        return model
    nodes = [deepcopy(node) if subgraphs(node) else node for node in model.nodes]
    known = model.weights | {n.output[0]: constant_of(n) for n in every_node(nodes) if n.op_type == "Constant"}
    for loop in (node for node in every_node(nodes) if node.op_type == "Loop" and not node.domain):
        count = known.get(loop.input[0])
        if not loop.input[0] or (count is not None and count.max(initial=0) > MAX_PASSES_OF_A_LOOP):
            loop.input[0] = LIMIT
    limit = {LIMIT: np.array(max(most_passes, MAX_PASSES) + 1)}
    is_used = any(LIMIT in node.input for node in every_node(nodes))
    return replace(model, nodes=nodes, weights=model.weights | limit) if is_used else model
