"""MatMulNBits may round its activations to int8, in a way that it leaves open. An oracle is given ours, spelled out."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ops.library.panel_weights import LEAST_RANGE, STEPS
from workers.graph.block_quantization import rounds_activations, without_rounding
from workers.graph.model import Model, attributes, element_type, every_node
from workers.graph.rewriting import Rewriter

# The first opset in which a reduction's axes are an input.
AXES_AS_INPUT = 18
MAX_WEIGHTS_A_NODE = 2**22


def with_explicit_rounding(model: Model) -> Model:
    if not any(node.op_type == "MatMulNBits" for node in every_node(model.nodes)):
        return model
    g = Rewriter(replace(model, tensors={}))

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.op_type == "MatMulNBits" and _has_plain_order(g, node):
            # With it, ONNX Runtime takes another path, which misreads packed zero points.
            node.input[4] = ""
        if not rounds_activations(node):
            return [node]
        nodes, attrs, x = list[onnx.NodeProto](), attributes(node), node.input[0]

        # The builder would need the types, which inference loses behind ONNX Runtime's own ops.
        def add(op_type: str, *operands: Any, **settings: Any) -> str:
            names = [each if isinstance(each, str) else g.constant(np.asarray(each)).name for each in operands]
            nodes.append(helper.make_node(op_type, names, [f"{node.output[0]}#rounding{len(nodes)}"], **settings))
            return nodes[-1].output[0]

        depth, width, steps = attrs["K"], attrs["block_size"], np.float32(STEPS)
        rows = add("Reshape", add("Cast", x, to=onnx.TensorProto.FLOAT), [-1, depth])
        blocks = add("Reshape", add("Pad", rows, [0, 0, 0, -depth % width]), [-1, width])
        sizes, has_axes_input = add("Abs", blocks), model.opsets[""] >= AXES_AS_INPUT
        largest = add("ReduceMax", sizes, [1]) if has_axes_input else add("ReduceMax", sizes, axes=[1])
        largest = add("Max", largest, np.float32(LEAST_RANGE))
        rounded = add("Mul", add("Round", add("Mul", blocks, add("Div", steps, largest))), add("Div", largest, steps))
        rows = add("Slice", add("Reshape", rounded, [-1, depth + -depth % width]), [0], [depth], [1])
        dtype = g.operands(node)[2].dtype or "float32"
        twin = deepcopy(node)
        twin.input[0] = add("Cast", add("Reshape", rows, add("Shape", x)), to=element_type(dtype))
        return [*nodes, *_by_columns(g, twin)]

    return without_rounding(g.rewrite(step))


def _has_plain_order(g: Rewriter, node: onnx.NodeProto) -> bool:
    groups, attrs = next(filter(None, g.operands(node)[4:5]), None), attributes(node)
    if groups is None or groups.value is None:
        return False
    return np.array_equal(groups.value[: attrs["K"]], np.arange(attrs["K"]) // attrs["block_size"])


def _by_columns(g: Rewriter, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """ONNX Runtime makes floats of all a node's weights at once, and those of a vocabulary are many."""
    attrs, (x, *tables) = attributes(node), g.operands(node)
    columns, width = attrs["N"], max(MAX_WEIGHTS_A_NODE // attrs["K"], 1)
    if columns <= width or any(tables[3:4]) or any(each.value is None for each in tables if each):
        return [node]

    def part(table: np.ndarray, start: int) -> str:
        rows = table.reshape(columns, -1)[start : start + width]
        return g.constant(rows.reshape(-1, *table.shape[1:])).name

    parts = []
    for start in range(0, columns, width):
        inputs = [x.name, *(part(each.value, start) if each else "" for each in tables)]
        own: dict[str, Any] = attrs | {"N": min(width, columns - start)}
        parts.append(
            helper.make_node(node.op_type, inputs, [f"{node.output[0]}#from{start}"], domain=node.domain, **own)
        )
    return [*parts, helper.make_node("Concat", [each.output[0] for each in parts], node.output, node.name, axis=-1)]
