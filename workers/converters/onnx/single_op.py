"""The model of one node that an `onnx.*` op spec means."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import AttributeProto, helper, numpy_helper

from opforge.errors import invalid, nearest
from opforge.graph import Tensor
from opforge.specs import MAX_INPUTS, Limits, OpInput, OpSpec
from ops.requests import attr_tensor, input_tensors, spec_dimensions
from workers.graph.model import Model, reads, subgraphs
from workers.graph.refusals import NodesRefused, Refusal, without_advice
from workers.graph.types import TensorType

HOW_TO_WRITE = {
    AttributeProto.TENSOR: 'a tensor, as {"value": [1], "dtype": "int64"}',
    AttributeProto.GRAPH: 'a graph in ONNX\'s text form, as "body (float[2] x) => (float[2] y) { y = Neg(x) }"',
}


def single_op_model(spec: OpSpec, limits: Limits) -> Model:
    op_type, opset = spec.op.removeprefix("onnx."), spec.opset or 0
    if not onnx.defs.has(op_type, opset):
        newest = onnx.defs.get_schema(op_type).since_version
        raise invalid("bad_opset", "opset", f'opset {opset} has no {op_type}; add "opset": {newest}')
    schema = onnx.defs.get_schema(op_type, opset)
    _check_inputs(schema, spec)
    names = [f"input_{position}" if entry else "" for position, entry in enumerate(spec.inputs)]
    tensors = input_tensors(spec, names, limits)

    node = helper.make_node(op_type, names, [], spec.op)
    node.attribute.extend(_attribute(schema, name, value, limits) for name, value in sorted(spec.attrs.items()))
    if unknown := sorted(set(reads(node)) - set(names)):
        raise invalid("bad_attr", "attrs", f'a graph reads "{unknown[0][:100]}"; the inputs are input_0, input_1, ...')
    count = spec.outputs or _usual_output_count(schema, node, spec, tensors)
    least, most = max(schema.min_output, 1), min(schema.max_output, MAX_INPUTS)
    if not least <= count <= most:
        raise invalid("bad_request", "outputs", f"{spec.op} gives from {least} to {most} outputs, not {count}")
    node.output.extend(f"output_{number}" for number in range(count))
    entries = zip(names, spec.inputs, strict=True)
    inputs = {name: TensorType(x.dtype).with_shape(x.shape or ()) for name, x in entries if x and x.value is None}
    weights = {t.name: t.value for t in tensors if t.value is not None}
    return Model(inputs, [node], list(node.output), weights, {"": opset}, dims=spec_dimensions(spec))


@contextmanager
def naming_inputs() -> Iterator[None]:
    """Where the op needs a constant, say which entry of the spec's `inputs` that is."""
    try:
        yield
    except NodesRefused as refusal:
        node = refusal.nodes[0]
        operands = node.operands if isinstance(node, Refusal) else []
        fields = [f"inputs[{found[1]}]" for name in operands if (found := re.fullmatch(r"input_(\d+)", name))]
        if not fields:
            raise
        reason = f'{without_advice(node.reason)}; add a "value" to {" and ".join(fields)}'
        raise NodesRefused([node.model_copy(update={"reason": reason})]) from None


def _check_inputs(schema: onnx.defs.OpSchema, spec: OpSpec) -> None:
    optional = [each.option == schema.FormalParameterOption.Optional for each in schema.inputs]
    if not schema.min_input <= len(spec.inputs) <= schema.max_input:
        formals = zip(schema.inputs, optional, strict=True)
        names = ", ".join(each.name + "?" * is_optional for each, is_optional in formals)
        problem = f"{spec.op} takes the inputs ({names}) but got {len(spec.inputs)}; give one entry for each"
        raise invalid("wrong_arity", "inputs", problem)
    for position, entry in enumerate(spec.inputs):
        if entry is None and not any(optional[position : position + 1]):
            raise invalid("wrong_arity", f"inputs[{position}]", "is not optional; give its shape or value")


def _usual_output_count(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, spec: OpSpec, tensors: Sequence[Tensor]
) -> int:
    """The outputs that an op must have, or all if it may leave out any."""
    if graphs := subgraphs(node):
        return len(graphs[0].output) - (node.op_type == "Loop")
    if node.op_type == "Split":
        sizes = tensors[1].size if len(tensors) > 1 else np.size(spec.attrs.get("split", 0))
        return int(spec.attrs.get("num_outputs") or sizes)
    return schema.min_output or schema.max_output


def _attribute(schema: onnx.defs.OpSchema, name: str, value: Any, limits: Limits) -> AttributeProto:
    field = f"attrs.{name[:100]}"
    if name not in schema.attributes:
        known = nearest(name, schema.attributes) or sorted(schema.attributes)
        fix = f"use {', '.join(known)}" if known else "it takes none"
        raise invalid("bad_attr", field, f"{schema.name} has no such attr; {fix}")
    kind: Any = schema.attributes[name].type
    try:
        return helper.make_attribute(name, _as_kind(kind.value, value, field, limits), attr_type=kind.value)
    except (TypeError, ValueError, OverflowError, onnx.parser.ParseError):
        wanted = HOW_TO_WRITE.get(kind.value, f"of ONNX's type {kind.name}")
        raise invalid("bad_attr", field, f"must be {wanted}") from None


def _as_kind(kind: int, value: Any, field: str, limits: Limits) -> Any:
    if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
        return np.array(value, float).tolist()
    if kind == AttributeProto.GRAPH:
        return onnx.parser.parse_graph(value)
    if kind == AttributeProto.TENSOR:
        entry = OpInput.model_validate(value) if isinstance(value, dict) else OpInput(value=value)
        array = attr_tensor(entry, field, limits).value
        if array is None:
            raise ValueError
        return numpy_helper.from_array(array)
    return value
