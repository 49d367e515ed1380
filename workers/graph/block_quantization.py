"""Weights that are quantised in blocks, in the form of ONNX Runtime's MatMulNBits."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from workers.graph.model import Model, attributes, every_node

MICROSOFT = "com.microsoft"
# The `accuracy_level` that rounds each block of the activations to int8.
INT8_ACTIVATIONS = 4
BLOCK_SIZES = (16, 32, 64, 128, 256)
BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


def packed(integers: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, with the first of each byte in its lowest bits."""
    count = 8 // bits
    result = np.zeros((*integers.shape[:-1], -(-integers.shape[-1] // count)), "uint8")
    for place in range(count):
        part = integers[..., place::count]
        result[..., : part.shape[-1]] |= part << place * bits
    return result


def unpacked(data: np.ndarray, bits: int) -> np.ndarray:
    return (data[..., None] >> np.arange(0, 8, bits, dtype="uint8") & 2**bits - 1).reshape(*data.shape[:-1], -1)


def rounds_activations(node: onnx.NodeProto) -> bool:
    is_product = (node.domain, node.op_type) == (MICROSOFT, "MatMulNBits")
    return is_product and attributes(node).get("accuracy_level") == INT8_ACTIVATIONS


def without_rounding(model: Model) -> Model:
    """As a runtime computes it that keeps the activations in floats, which the op allows."""
    if not any(map(rounds_activations, every_node(model.nodes))):
        return model
    nodes = deepcopy(model.nodes)
    for node in filter(rounds_activations, every_node(nodes)):
        next(each for each in node.attribute if each.name == "accuracy_level").i = 0
    return replace(model, nodes=nodes)


def with_block_products(model: Model) -> Model:
    """A product with a blocked DequantizeLinear of constants becomes a MatMulNBits, so its floats are never made."""
    producers = {node.output[0]: node for node in model.nodes if node.output and not node.domain}
    weights, made = dict(model.weights), dict[tuple[str, bool], list[str]]()

    def rewritten(node: onnx.NodeProto) -> onnx.NodeProto:
        attrs = attributes(node) if node.op_type == "Gemm" else {}
        is_plain = not attrs.get("transA") and attrs.get("alpha", 1) == attrs.get("beta", 1) == 1
        if node.domain or node.op_type not in ("Gemm", "MatMul") or not is_plain or len(node.input) < 2:
            return node
        source, by_rows = producers.get(node.input[1]), bool(attrs.get("transB"))
        if source and source.op_type == "Transpose" and attributes(source).get("perm", [1, 0]) == [1, 0]:
            source, by_rows = producers.get(source.input[0]), not by_rows
        if source is None or not _is_blocked_along(source, int(by_rows), model):
            return node
        arrays = [weights[name] if by_rows else weights[name].T for name in source.input if name]
        layout = {"bits": BITS[arrays[0].dtype.name], "block_size": attributes(source)["block_size"]}
        if (key := (source.output[0], by_rows)) not in made:
            made[key] = [f"{source.output[0]}#{role}{int(by_rows)}" for role in ("blocks", "scales", "zero_points")]
            weights.update(zip(made[key], _operands(*arrays, **layout), strict=True))
        inputs = [node.input[0], *made[key], "", *node.input[2:]]
        sizes = {"N": arrays[0].shape[0], "K": arrays[0].shape[1]}
        twin = helper.make_node("MatMulNBits", inputs, node.output, node.name, domain=MICROSOFT, **sizes, **layout)
        twin.name = node.name or node.output[0]
        origins[twin.name] = model.origin(node)
        return twin

    origins = dict(model.origins)
    nodes = list(map(rewritten, model.nodes))
    if not made:
        return model
    result = replace(model, nodes=nodes, weights=weights, origins=origins, opsets=model.opsets | {MICROSOFT: 1})
    result.prune()
    return result


def _is_blocked_along(node: onnx.NodeProto, axis: int, model: Model) -> bool:
    arrays = [model.weights.get(name) for name in node.input if name]
    if node.op_type != "DequantizeLinear" or len(arrays) < 2 or any(each is None for each in arrays):
        return False
    (integers, scales, *zero_points), attrs = map(np.asarray, arrays), attributes(node)
    if integers.ndim != 2 or integers.dtype.name not in BITS or attrs.get("block_size") not in BLOCK_SIZES:
        return False
    shape = [-(-n // attrs["block_size"]) if at == axis else n for at, n in enumerate(integers.shape)]
    fits = all(list(each.shape) == shape for each in (scales, *zero_points)) and attrs.get("axis", 1) % 2 == axis
    return fits and integers.size > 0 and scales.dtype == "float32" and not attrs.get("output_dtype")


def _operands(
    integers: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None = None, *, bits: int, block_size: int
) -> list[np.ndarray]:
    shift = 0 if integers.dtype.name.startswith("u") else 2 ** (bits - 1)

    def unsigned(values: np.ndarray) -> np.ndarray:
        return values.astype("int8" if shift else "uint8").view("uint8") + np.uint8(shift)

    rows = np.pad(unsigned(integers), [(0, 0), (0, -integers.shape[1] % block_size)])
    zeros = np.full(scales.shape, shift, "uint8") if zero_points is None else unsigned(zero_points)
    return [packed(rows, bits).reshape(*scales.shape, -1), scales, packed(zeros, bits)]
