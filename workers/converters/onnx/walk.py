"""Walk a cut ONNX model into a graph of calls. Every shape is known on the way, so shape arithmetic folds away."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from opforge.errors import InputError, OpforgeError
from opforge.graph import Call, Graph, Tensor
from opforge.plugin import DTYPES, Registry
from opforge.specs import Limits
from ops.calls import check_size, make_call
from ops.signatures import parameters
from workers.converters.onnx.reader import damaged, dtype_name, opset_of

Inputs = Sequence[Tensor | None]

# These read only their input's shape.
SHAPE_READERS = {"Shape", "Size"}
# Random ops have no one value, subgraphs read tensors that their node does not list, and ONNX's reference departs from
# its own specification on the rest.
NEVER_FOLDED = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
NEVER_FOLDED |= {
    "Dropout",
    "If",
    "Loop",
    "Scan",
    "AveragePool",
    "MaxPool",
    "LpPool",
    "Softmax",
    "LogSoftmax",
    "Hardmax",
}
# Constants that decide shapes are short. Longer ones are not worth copying to the shape checker.
MAX_SHAPE_OPERAND = 64


def _op_name(node: onnx.NodeProto) -> str:
    return f"{'onnx' if node.domain in ('', 'ai.onnx') else node.domain}.{node.op_type}"


def _node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output))


def _is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)


def to_graph(model: onnx.ModelProto, registry: Registry, limits: Limits) -> Graph:
    folded = _folded_nodes(model, registry)
    inputs = tuple(_input(port) for port in model.graph.input)
    tensors = {tensor.name: tensor for tensor in (*inputs, *map(_weight, model.graph.initializer))}
    for tensor in inputs:
        check_size(tensor, f'input "{tensor.name}"', limits)
    calls = []
    for node, folds in zip(model.graph.node, folded, strict=True):
        sources = [tensors[name] if name else None for name in node.input]
        try:
            _check_node(node, sources, opset_of(model), limits)
            if folds:
                outputs = _fold(node, sources, opset_of(model))
            else:
                calls.append(_call(node, sources, opset_of(model), registry))
                outputs = list(calls[-1].outputs)
            for tensor in outputs:
                check_size(tensor, f'tensor "{tensor.name}"', limits)
        except MemoryError:
            raise
        except Exception as error:  # A malformed node can fail in any way, in ONNX, NumPy or TVM.
            raise _refusal(node, sources, error) from error
        tensors |= {tensor.name: tensor for tensor in outputs}
    outputs = [tensors[port.name] for port in model.graph.output]
    _check_dtypes(outputs)
    return Graph(inputs, tuple(calls), tuple(outputs))


def _folded_nodes(model: onnx.ModelProto, registry: Registry) -> list[bool]:
    """Which nodes are computed when compiling. Refuses, all at once, the others that we have no definition for."""
    known, folded, missing = {"", *(tensor.name for tensor in model.graph.initializer)}, [], []
    for node in model.graph.node:
        has_values = node.op_type in SHAPE_READERS or known.issuperset(node.input)
        folded.append(has_values and _is_standard(node) and node.op_type not in NEVER_FOLDED)
        if folded[-1]:
            known.update(node.output)
        elif not (_is_standard(node) and registry.knows(_op_name(node))):
            missing.append({"name": _node_name(node), "type": node.op_type, "domain": node.domain})
    if missing:
        types = ", ".join(sorted({".".join(filter(None, (each["domain"], each["type"]))) for each in missing}))
        message = f"files: these node types cannot be compiled: {types}; "
        message += 'GET /formats lists those that can, and "inputs" and "outputs" cut a model'
        raise InputError("unsupported_ops", message, {"field": "files", "nodes": missing})
    return folded


def _input(port: onnx.ValueInfoProto) -> Tensor:
    kind = port.type.tensor_type
    return Tensor(port.name, tuple(size.dim_value for size in kind.shape.dim), dtype_name(kind.elem_type))


def _weight(tensor: onnx.TensorProto) -> Tensor:
    try:
        return Tensor.constant(tensor.name, numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError):
        raise damaged(f'the weights "{tensor.name}" do not match their shape and type') from None


def _check_dtypes(tensors: Inputs) -> None:
    for tensor in tensors:
        if tensor and tensor.dtype not in DTYPES:
            raise InputError("unsupported_ops", f'"{tensor.name}" has the dtype {tensor.dtype}, which is not supported')


def _check_node(node: onnx.NodeProto, sources: Inputs, opset: int, limits: Limits) -> None:
    """ONNX's own rules for attributes, types and shapes. They also show an oversized result before it is made."""
    present = [tensor for tensor in sources if tensor]
    types = {
        t.name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(t.dtype)), t.shape)
        for t in present
    }
    values = {
        t.name: numpy_helper.from_array(t.value) for t in present if t.value is not None and t.size <= MAX_SHAPE_OPERAND
    }
    node.domain = ""
    schema = onnx.defs.get_schema(node.op_type, opset)
    inferred = onnx.shape_inference.infer_node_outputs(
        schema, node, types, values, opset_imports=[helper.make_opsetid("", opset)]
    )
    for name, kind in inferred.items():
        if kind.tensor_type.elem_type:
            check_size(_input(helper.make_value_info(name, kind)), f'tensor "{name}"', limits)


def _fold(node: onnx.NodeProto, sources: Inputs, opset: int) -> list[Tensor]:
    values = {t.name: np.broadcast_to(np.False_, t.shape) if t.value is None else t.value for t in sources if t}
    names = [name for name in node.output if name]
    inputs, outputs = ([helper.make_empty_tensor_value_info(name) for name in side] for side in (values, names))
    graph = helper.make_graph([node], "fold", inputs, outputs)
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, values)
    return [Tensor.constant(name, np.asarray(result)) for name, result in zip(names, results, strict=True)]


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _call(node: onnx.NodeProto, sources: Inputs, opset: int, registry: Registry) -> Call:
    _check_dtypes(sources)
    name, attrs = _own_op(_op_name(node), sources, {each.name: _attribute(each) for each in node.attribute})
    definition = registry.definition(name)
    context = {"opset": opset, "output_count": len(node.output)}
    attrs |= {each.name: context[each.name] for each in parameters(definition) if each.name in context}
    return make_call(_node_name(node), definition, sources, attrs, node.output)


def _own_op(name: str, sources: Inputs, attrs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Where a node means one of our own ops, it becomes that op and so gets its kernels."""
    if name == "onnx.Concat":
        return "caffe.concat", attrs
    if name == "onnx.Mod":
        return "truncatemod" if attrs.get("fmod") else "mod", {}
    if len(sources) == 2 and sources[0] and sources[1] and sources[0].dtype == sources[1].dtype:
        if name == "onnx.MatMul" and min(len(sources[0].shape), len(sources[1].shape)) >= 2:
            return "batch_matmul", {"adj_x": False, "adj_y": False}
        return {"onnx.Max": "maximum", "onnx.Min": "minimum", "onnx.Pow": "pow"}.get(name, name), attrs
    return name, attrs


def _refusal(node: onnx.NodeProto, sources: Inputs, error: Exception) -> InputError:
    shapes = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in sources[:8] if tensor)
    code = error.code if isinstance(error, OpforgeError) else "bad_model"
    message = f'node "{_node_name(node)}" ({node.op_type} of {shapes}) cannot be built: {str(error).strip()[:500]}'
    return InputError(
        code, message, {"nodes": [{"name": _node_name(node), "type": node.op_type, "domain": node.domain}]}
    )
