"""Whether OpenVINO's integer kernels compute a QDQ model exactly on every CPU, and what must be kept from them.

One QuantizeLinear is enough for it to look for bytes before every layer, so this is decided for a whole model.
"""

from collections import Counter
from copy import deepcopy

import onnx

from workers.graph.builder import Value
from workers.graph.model import Model, attributes, reads, subgraphs
from workers.graph.rewriting import Rewriter
from workers.graph.weight_axes import channel_axis, has_channel_axis
from workers.verification.dataflow import LAYERS, MOVERS, QUANTISERS

# Without VNNI, x86 adds each two products in 16 bits, and saturates. 2 * 255 * 64 still fits.
MAX_EXACT_WEIGHT = 64
# OpenVINO carries bytes past many ops, but not past these.
GIVE_NO_BYTES = LAYERS | {"LayerNormalization", "Shape", "Size", "Softmax"}
# It also carries any constant scale down the graph, and past many ops wrongly: a norm loses its epsilon, Clip rounds
# its bounds, padding takes another zero, and with dynamic sizes a scale lands on another axis. These are right.
READ_ANY_SCALE = {
    "Add",
    "Div",
    "Erf",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Mul",
    "PRelu",
    "QuantizeLinear",
}
READ_ANY_SCALE |= {"Relu", "Round", "Shape", "Sigmoid", "Size", "Softmax", "Sqrt", "Sub", "Tanh"}
# These are, straight behind a DequantizeLinear.
READ_ONE_SCALE = {"Concat", "DepthToSpace", "Flatten", "GlobalAveragePool", "MaxPool", "Reshape", "Resize", "Slice"}
READ_ONE_SCALE |= {"Split", "Squeeze", "Transpose", "Unsqueeze"}
# These bring no scale of their own. To fence their results would only split what it fuses, such as a norm.
ADD_NO_SCALE = MOVERS | {"Add", "Concat", "Pow", "ReduceMean", "Sub"}


def suits_integer_kernels(g: Rewriter) -> bool:
    """Whether some layer would run in them, and none could saturate."""
    nodes = g.model.nodes
    if any(subgraphs(node) or any(x and not x.dtype for x in g.operands(node)) for node in nodes):
        return False
    # Fused with the quantiser behind it, this one is wrong.
    if any(node.op_type == "GlobalMaxPool" for node in nodes):
        return False
    producers = {name: node for node in nodes for name in node.output}
    quantisers = (node for node in nodes if node.op_type in QUANTISERS)
    activations = (node for node in nodes if node.op_type == "DequantizeLinear" and not _is_constant(g, node))
    narrow = _narrow_tensors(g)
    layers = [node for node in nodes if _multiplies_bytes(node, narrow)]
    return (
        bool(layers)
        and all(node.op_type == "QuantizeLinear" and _grid(g, node) for node in quantisers)
        and all(_undoes(g, node, producers.get(node.input[0])) for node in activations)
        and all(_is_exact(g, node, *map(producers.get, node.input[:2])) for node in layers)
    )


def with_fenced_scales(model: Model) -> Model:
    """A node that is not known to be right behind a scale reads `Max(x, x)`, which OpenVINO carries nothing past."""
    g, fences = Rewriter(model), dict[str, str]()
    narrow, dequantized, unscaled = _narrow_tensors(g), set[str](), {"", *model.inputs, *model.weights}
    read_counts = Counter([*model.outputs, *(name for node in model.nodes for name in node.input)])

    def needs_fence(node: onnx.NodeProto, x: Value) -> bool:
        if x.name in unscaled or not str(x.dtype).startswith("float"):
            return False
        # Fused into the layer before, a sum would break its ties otherwise than in the build that verification probes.
        if x.name in dequantized:
            return node.op_type not in READ_ONE_SCALE
        # It would copy the scale for each reader, and with dynamic sizes fuse every copy into the layer before.
        if read_counts[x.name] > 1:
            return True
        return x.name in narrow if node.op_type == "Clip" else node.op_type not in READ_ANY_SCALE

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.op_type == "DequantizeLinear":
            (unscaled if _is_constant(g, node) else dequantized).update(node.output)
        if node.op_type == "DequantizeLinear" or _multiplies_bytes(node, narrow):
            return [node]
        g.nodes, twin = [], deepcopy(node)
        for x in filter(None, g.operands(node)):
            if x.name not in fences and x.value is None and needs_fence(node, x):
                fences[x.name] = g.Max(x, x).name
                unscaled.add(fences[x.name])
        twin.input[:] = [fences.get(name, name) for name in node.input]
        if node.op_type == "Softmax" or (node.op_type in ADD_NO_SCALE and unscaled.issuperset(twin.input)):
            unscaled.update(node.output)
        return [*g.nodes, twin]

    return g.rewrite(step)


def _multiplies_bytes(node: onnx.NodeProto, narrow: set[str]) -> bool:
    return node.op_type in LAYERS and sum(name in narrow for name in node.input) > 1


def _narrow_tensors(g: Rewriter) -> set[str]:
    """Those that OpenVINO may hold as integers of 8 bits or fewer."""
    narrow = {name for name, value in g.values.items() if value.dtype in ("int4", "int8", "uint4", "uint8")}
    for node in g.model.nodes:
        if node.op_type == "QuantizeLinear" or (node.op_type not in GIVE_NO_BYTES and narrow & set(reads(node))):
            narrow.update(filter(None, node.output))
    return narrow


def _is_constant(g: Rewriter, node: onnx.NodeProto) -> bool:
    return all(each is None or each.value is not None for each in g.operands(node))


def _grid(g: Rewriter, node: onnx.NodeProto) -> tuple[float, int] | None:
    """The scale and the zero point, if they are two constants, for bytes."""
    grid = [each.value for each in g.operands(node)[1:] if each and each.value is not None and each.value.size == 1]
    if len(grid) != 2 or grid[0].dtype != "float32" or grid[1].dtype.name not in ("int8", "uint8"):
        return None
    return (grid[0].item(), grid[1].item()) if grid[0] > 0 else None


def _undoes(g: Rewriter, node: onnx.NodeProto, before: onnx.NodeProto | None) -> bool:
    return before is not None and before.op_type == "QuantizeLinear" and _grid(g, node) == _grid(g, before)


def _is_exact(g: Rewriter, layer: onnx.NodeProto, x: onnx.NodeProto | None, w: onnx.NodeProto | None) -> bool:
    """`x` and `w` make its operands. The weights must be small, symmetric and scaled by output channel."""
    if not (x and w and x.op_type == w.op_type == "DequantizeLinear") or _is_constant(g, x) or not _is_constant(g, w):
        return False
    integers, scale, *zero_point = (each.value for each in g.operands(w) if each)
    if integers.dtype != "int8" or any(each.any() for each in zero_point) or attributes(w).get("block_size"):
        return False
    if not _is_plain(g, layer, integers.ndim):
        return False
    is_by_channel = scale.size == 1 or attributes(w).get("axis", 1) % integers.ndim == channel_axis(layer)
    return (
        is_by_channel and integers.min(initial=0) >= -MAX_EXACT_WEIGHT and integers.max(initial=0) <= MAX_EXACT_WEIGHT
    )


def _is_plain(g: Rewriter, layer: onnx.NodeProto, weights_rank: int) -> bool:
    if layer.op_type == "MatMul":
        # In integers, the product of a vector gains an axis.
        return weights_rank == 2 and len(g.operands(layer)[0].shape or ()) > 1
    return layer.op_type in ("Conv", "ConvTranspose", "Gemm") and has_channel_axis(layer)
