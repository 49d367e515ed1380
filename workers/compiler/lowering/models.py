"""Lower a whole model to a graph, or refuse all the nodes that cannot be built."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError, invalid
from opforge.graph import DIMS, SEED, Graph, Tensor
from opforge.manifest import RefusedNode
from opforge.plugin import DTYPES, Registry
from opforge.specs import DEFAULT_DYNAMIC_SIZE, BuildOptions, Limits
from ops.ir.sizes import Dimension, follows_from_dims
from ops.library.calls import check_size
from ops.library.onnx import unsupported
from workers.compiler.lowering.constraints import with_least_sizes
from workers.compiler.lowering.decomposition import decomposition_for
from workers.compiler.lowering.nodes import FOLDED_ELEMENTS, Lowering, Scope, check_dtypes, static_tensor
from workers.graph.dead_code import live_nodes
from workers.graph.folding import SHAPE_READERS, is_foldable, is_standard
from workers.graph.model import Model, OwnOp, every_node, reads
from workers.graph.refusals import NodesRefused, refused_node
from workers.graph.types import TensorType


def new_lowering(options: BuildOptions, registry: Registry, limits: Limits, promotes_float16: bool = False) -> Lowering:
    lowering = Lowering(registry, limits, promotes_float16)
    # The request for a check has no target.
    lowering.has_jumps = options.target == "host" or registry.target(options.target).device == "cpu"
    lowering.max_dynamic_size = options.max_dynamic_size or DEFAULT_DYNAMIC_SIZE
    return lowering


def may_fuse_attention(model: Model, options: BuildOptions, registry: Registry) -> bool:
    is_cpu = options.target == "host" or registry.target(options.target).device == "cpu"
    op_types = {node.op_type for node in every_node(model.nodes)}
    has_attention = op_types >= {"MatMul", "Softmax"} or not op_types.isdisjoint(("Attention", "MultiHeadAttention"))
    return is_cpu and options.kernels != "reference" and has_attention


def to_graph(model: Model, options: BuildOptions, registry: Registry, limits: Limits) -> tuple[Graph, list[Dimension]]:
    """With its dimensions, which may start higher than the model's do.

    Refuses, all at once, every node that cannot be built. Behind a dimension with no range, only types are checked.
    """

    lowering, dims = Lowering(registry, limits), list(model.dims)

    def lowered(most_folded: float, prefers_unrolling: bool = False) -> Graph:
        nonlocal lowering, dims
        while True:
            # A lone op has nothing between nodes, and a plugin's kernel for it sees the dtype that was asked for.
            is_one_op = len(model.nodes) == 1 and registry.knows(f"onnx.{model.nodes[0].op_type}")
            lowering = new_lowering(options, registry, limits, promotes_float16=not is_one_op)
            lowering.defers_sizes = may_fuse_attention(model, options, registry)
            lowering.most_folded, lowering.prefers_unrolling = most_folded, prefers_unrolling
            # Sizes that the model cannot take would only complicate the others' expressions.
            try:
                graph = _lowered(replace(model, dims=dims), lowering)
            except NodesRefused:
                if dims == (dims := with_least_sizes(dims, lowering.calls)):
                    raise
            else:
                if dims == (dims := with_least_sizes(dims, lowering.calls)):
                    return graph

    try:
        return lowered(max(FOLDED_ELEMENTS, sum(_unrepeated(array).size for array in model.weights.values()))), dims
    except NodesRefused as refusal:
        if not (lowering.left_unfolded or lowering.has_jumped):
            raise
        first, left_unfolded = refusal, lowering.left_unfolded
    # A shape may follow from a large constant, or from one that a loop counts up.
    try:
        return lowered(math.inf if left_unfolded else lowering.most_folded, lowering.has_jumped), dims
    except InputError:
        if left_unfolded:
            raise
        raise first from None


def _lowered(model: Model, lowering: Lowering) -> Graph:
    registry, limits = lowering.registry, lowering.limits
    refused = {(node.name, node.type): node for node in model.refused}
    scope: dict[str, Any] = {name: _weight(lowering, name, array) for name, array in model.weights.items()}
    scope |= {name: tensor for name, described in model.inputs.items() if (tensor := _input(name, described, model))}
    for name in model.inputs.keys() & scope.keys():
        check_size(scope[name], f'input "{name}"', limits)
    lowering.state = [scope[pair.input] for pair in model.state if pair.input in scope]
    sizes = {each.name: each.size for each in model.dims}
    for holds in model.assumptions if scope.keys() >= model.inputs.keys() else ():
        if not lowering.require(holds(sizes)):
            raise invalid(
                "bad_shape", "dims", "the model's export assumed of its sizes what none of these meet; widen them"
            )
    # Tensors that would be constants, were their shapes known.
    fixed = set(model.weights)
    producers = {name: node for node in model.nodes for name in node.output}
    for node in _native_nodes(model, producers):
        lowering.node_name, node_type = model.origin(node)
        own = model.own_ops.get(node.output[0]) if node.output else None
        if is_foldable(node) and (node.op_type in SHAPE_READERS or fixed.issuperset(reads(node))):
            fixed.update(node.output)
        try:
            if not all(name in scope for name in (own.inputs if own else reads(node))):
                if not (own or fixed.issuperset(node.output) or _has_type(registry, node, model.opsets[""])):
                    raise unsupported("this node type")
            elif own:
                scope[node.output[0]] = _call_own(lowering, own, [scope[name] for name in own.inputs], node.output[0])
            else:
                lowering.run([node], scope, model.opsets[""])
        except (MemoryError, OSError):  # A full disk is no fault of the node.
            raise
        except Exception as error:  # A node can fail in any way, in ONNX, NumPy or TVM.
            lowering.check_node_count()  # That is no one node's fault.
            refused.setdefault(
                (lowering.node_name, node_type), _refusal(lowering.node_name, node_type, node, scope, error)
            )
            # Go on from what the file says of its outputs, to find the faults behind it too.
            stated = (static_tensor(name, model.tensors.get(name, TensorType())) for name in node.output)
            scope |= {tensor.name: tensor for tensor in stated if tensor and tensor.name not in fixed}
    if refused:
        raise NodesRefused(list(refused.values()))
    outputs = [_as_output(name, scope[name], lowering) for name in model.outputs if name in scope]
    inputs = (
        [scope[name] for name in model.inputs if name in scope]
        + [SEED] * bool(lowering.draws)
        + [DIMS] * bool(model.dims)
    )
    return Graph(tuple(inputs), tuple(lowering.calls), tuple(outputs))


def _unrepeated(array: np.ndarray) -> np.ndarray:
    """A reader gives a constant that its file states as one value and a shape as a view with strides of 0."""
    return array[(..., *(slice(None if stride else 1) for stride in array.strides))]


def _weight(lowering: Lowering, name: str, array: np.ndarray) -> Tensor:
    if array.size <= lowering.most_folded or array.dtype.name not in DTYPES:
        return Tensor.constant(name, array)
    lowering.node_name = name
    return lowering.op("Expand", _unrepeated(array), list(array.shape))


def _call_own(lowering: Lowering, own: OwnOp, inputs: Sequence[Tensor], name: str) -> Tensor:
    if not (lowering.float16.is_on and any(each.dtype == "float16" for each in inputs)):
        return lowering.call(own.op, inputs, own.attrs, [name])[0]
    return lowering.float16.narrowed(
        lowering.call(own.op, list(map(lowering.float16.widened, inputs)), own.attrs, [name])[0]
    )


def _native_nodes(model: Model, producers: Mapping[str, onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Without the standard nodes that our own ops stand in for."""
    if not model.own_ops or model.refused:
        return model.nodes

    def reads_of(node: onnx.NodeProto) -> Sequence[str]:
        return model.own_ops[node.output[0]].inputs if node.output[0] in model.own_ops else list(reads(node))

    return live_nodes(model.outputs, producers, reads_of)[0]


def _input(name: str, described: TensorType, model: Model) -> Tensor | None:
    sizes: dict[Any, Any] = {each.name: each.size for each in model.dims}
    shape = tuple(size if isinstance(size, int) else sizes.get(size) for size in described.named_shape)
    return None if described.shape is None else static_tensor(name, replace(described, shape=shape))


def _has_type(registry: Registry, node: onnx.NodeProto, opset: int) -> bool:
    has_definition = is_standard(node) and registry.knows(f"onnx.{node.op_type}")
    return has_definition or decomposition_for(registry, node, None, opset) is not None


def _as_output(name: str, result: Any, lowering: Lowering) -> Tensor:
    if not isinstance(result, Tensor):
        raise InputError("unsupported_ops", f'the output "{name}" is no tensor, and a library gives only tensors')
    lowering.node_name = name
    if not follows_from_dims(*result.shape):
        real_shape = lowering.numbers.tensor(result.shape)
        (tensor,) = lowering.call("onnx.Identity", [result], {}, [name])
        lowering.calls[-1] = replace(lowering.calls[-1], outputs=(replace(tensor, real_shape=real_shape),))
        return lowering.calls[-1].outputs[0]
    check_dtypes([result])
    return result if result.name == name else lowering.call("onnx.Identity", [result], {}, [name])[0]


def _refusal(name: str, node_type: str, node: onnx.NodeProto, scope: Scope, error: Exception) -> RefusedNode:
    tensors = [scope[each] for each in node.input[:8] if isinstance(scope.get(each), Tensor)]
    shapes = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)
    refusal = refused_node(name, node_type, error)
    if (
        refusal.code != "unsupported_ops"
        or not isinstance(error, InputError)
        or node.op_type != node_type.rpartition(".")[2]
    ):
        refusal.reason = f"{node.op_type} of {shapes} cannot be built: {refusal.reason}"
    return refusal
