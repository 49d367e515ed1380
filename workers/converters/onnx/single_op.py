"""The model of one node that an `onnx.*` op spec means."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from opforge.errors import invalid, nearest
from opforge.specs import Limits, OpSpec
from ops.requests import input_tensors
from workers.converters.model import Model
from workers.converters.source import SourceTensor

FLOAT_KINDS = (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS)


def single_op_model(spec: OpSpec, limits: Limits) -> Model:
    op_type, opset = spec.op.removeprefix("onnx."), spec.opset or 0
    if not onnx.defs.has(op_type, opset):
        newest = onnx.defs.get_schema(op_type).since_version
        raise invalid("bad_opset", "opset", f'opset {opset} has no {op_type}; add "opset": {newest}')
    schema = onnx.defs.get_schema(op_type, opset)
    if not schema.min_input <= len(spec.inputs) <= schema.max_input:
        names = ", ".join(each.name for each in schema.inputs)
        raise invalid(
            "wrong_arity",
            "inputs",
            f"{spec.op} takes the inputs ({names}) but got {len(spec.inputs)}; give one entry for each",
        )
    tensors = input_tensors(spec, [f"input_{position}" for position in range(len(spec.inputs))], limits)

    sizes = tensors[1].size if len(tensors) > 1 else np.size(spec.attrs.get("split", 0))
    parts = spec.attrs.get("num_outputs", sizes) if op_type == "Split" else schema.min_output
    attributes = [_attribute(schema, name, value) for name, value in sorted(spec.attrs.items())]
    if not 1 <= parts <= max(tensors[0].shape, default=1) + sizes:
        raise invalid("bad_attr", "attrs.num_outputs", f"{parts} parts do not fit the input; use fewer")
    node = helper.make_node(
        op_type, [tensor.name for tensor in tensors], [f"output_{n}" for n in range(parts)], spec.op
    )
    node.attribute.extend(attributes)
    inputs = {t.name: SourceTensor(t.dtype, t.shape) for t in tensors if t.value is None}
    weights = {t.name: t.value for t in tensors if t.value is not None}
    return Model(inputs, [node], list(node.output), weights, {"": opset})


def _attribute(schema: onnx.defs.OpSchema, name: str, value: Any) -> onnx.AttributeProto:
    if name not in schema.attributes:
        known = nearest(name, schema.attributes) or sorted(schema.attributes)
        raise invalid(
            "bad_attr",
            f"attrs.{name[:100]}",
            f"{schema.name} has no such attr; " + (f"use {', '.join(known)}" if known else "it takes none"),
        )
    kind: Any = schema.attributes[name].type
    try:
        return helper.make_attribute(
            name, np.array(value, float).tolist() if int(kind) in FLOAT_KINDS else value, attr_type=int(kind)
        )
    except (TypeError, ValueError, OverflowError):
        raise invalid("bad_attr", f"attrs.{name}", f"must be of ONNX's type {kind.name}") from None
