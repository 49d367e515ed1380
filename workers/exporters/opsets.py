"""Bring a model to another opset, newer or older. A node that the opset cannot express is refused.

ONNX's own converter goes down only a little way, changes what an old Resize computes, and names no node when it fails.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opforge.errors import InputError
from ops.requests import DEFAULT_OPSET
from workers.compiler.lowering.decomposition import WRITTEN_EARLY
from workers.exporters.custom.nodes import written_out
from workers.exporters.decompositions import lowering_for, restatement_for
from workers.exporters.unfusing import expanded, is_fused
from workers.graph.builder import Value
from workers.graph.custom.uses import use_of
from workers.graph.folding import is_standard
from workers.graph.model import Model, attributes, every_node
from workers.graph.rewriting import Rewriter

# Inputs by their names in older opsets, where some are attributes.
OLD_NAMES = {"K": "k", "constant_value": "value", "input_mean": "mean", "input_var": "var"}
# What an op did before it had the attribute, where that is not the attribute's default.
IMPLIED = {
    "RoiAlign": {"coordinate_transformation_mode": "output_half_pixel"},
    "Resize": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
}
# The opset that brought in a value of an older attribute.
NEW_VALUES = {
    ("Pad", "wrap"): 19,
    ("Resize", "cubic"): 11,
    ("Resize", "half_pixel_symmetric"): 19,
    **{(op, reduction): 18 for op in ("ScatterND", "ScatterElements") for reduction in ("max", "min")},
    **{(op, "mean"): 29 for op in ("ScatterND", "ScatterElements")},
}


@dataclass
class Draft:
    """A node between two opsets. `fields` has its inputs and attributes alike, by name."""

    op_type: str
    fields: dict[str, Any]
    output_count: int
    data: Value


def in_opset(model: Model, target: int) -> Model:
    source = model.opsets[""]
    is_plain = source == target and not model.uses
    if is_plain and not any(_needs_rewriting(node, source) for node in every_node(model.nodes)):
        return model
    g = Rewriter(model)
    converted = g.rewrite(lambda node: g.typed(convert(g, source, target, node), target))
    domains = {node.domain for node in every_node(converted.nodes)}
    opsets = {domain: version for domain, version in model.opsets.items() if domain in domains}
    return replace(converted, opsets=opsets | {"": target}, uses=())


def _needs_rewriting(node: onnx.NodeProto, opset: int) -> bool:
    return is_fused(node) or restatement_for(node) is not None or _is_early(node, opset)


def _is_early(node: onnx.NodeProto, opset: int) -> bool:
    return not node.domain and opset < WRITTEN_EARLY.get(node.op_type, 0)


def convert(g: Rewriter, source: int, target: int, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if use := use_of(node, g.model.uses):
        return [new for each in written_out(g, node, use) for new in convert(g, DEFAULT_OPSET, target, each)]
    if is_fused(node):
        return [new for each in expanded(g, node) for new in convert(g, DEFAULT_OPSET, target, each)]
    if rule := restatement_for(node):
        return [new for each in g.apply(rule, node) for new in convert(g, DEFAULT_OPSET, target, each)]
    source = WRITTEN_EARLY[node.op_type] if _is_early(node, source) else source
    if not is_standard(node) or source == target:
        return [node]
    if node.op_type == "Constant" and (value := g.values[node.output[0]].value) is not None:
        return [helper.make_node("Constant", [], node.output, node.name, value=numpy_helper.from_array(value))]
    if rule := lowering_for(node, g.operands(node), source, target):
        return [new for each in g.apply(rule, node) for new in convert(g, DEFAULT_OPSET, target, each)]
    op_type = {"Scatter": "ScatterElements"}.get(node.op_type, node.op_type) if target >= 11 else node.op_type
    op_type = "Upsample" if op_type == "Resize" and target < 10 else op_type
    if not onnx.defs.has(op_type, target):
        body = g.function_body(node, source)
        if body is None:
            raise _inexpressible(node.op_type, target)
        for each in body:
            g.enter_subgraphs(each, partial(convert, g, source, target))
        return [new for each in body for new in convert(g, source, target, each)]
    old, new = onnx.defs.get_schema(node.op_type, source), onnx.defs.get_schema(op_type, target)
    return [node if old.since_version == new.since_version else _respelled(g, node, old, new, target)]


def _respelled(
    g: Rewriter, node: onnx.NodeProto, old: onnx.defs.OpSchema, new: onnx.defs.OpSchema, target: int
) -> onnx.NodeProto:
    operands = g.operands(node)
    old_inputs, new_inputs = ([OLD_NAMES.get(each.name, each.name) for each in schema.inputs] for schema in (old, new))
    inputs_change = old_inputs != new_inputs or node.op_type in ("Resize", "Split")
    moved = dict(zip(old_inputs, operands, strict=False)) if inputs_change else {}
    if moved and node.op_type == "Scan":
        raise _inexpressible("Scan with a batch axis" if target > 8 else "Scan without a batch axis", target)
    fields = attributes(node) | {name: each for name, each in moved.items() if each}
    draft = Draft(node.op_type, fields, len(node.output), operands[0] if operands else Value(g, ""))
    _spell_out_defaults(draft, old, new)
    _adjust(draft, old.since_version, target)

    inputs = [_input(g, draft, name) for name in new_inputs] if moved else list(node.input)
    while inputs and not inputs[-1]:
        inputs.pop()
    result = helper.make_node(new.name, inputs, node.output, node.name)
    for name, value in fields.items():
        if name in new.attributes:
            result.attribute.append(_attribute(draft, new.attributes[name], value, target))
        elif isinstance(value, Value) or value != IMPLIED.get(node.op_type, {}).get(name, _default(old, name)):
            raise _inexpressible(f'"{name}" for {node.op_type}', target)
    return result


def _spell_out_defaults(draft: Draft, old: onnx.defs.OpSchema, new: onnx.defs.OpSchema) -> None:
    for name in old.attributes:
        if _default(old, name) not in (None, _default(new, name)) and name in new.attributes:
            draft.fields.setdefault(name, _default(old, name))
    for name, implied in IMPLIED.get(draft.op_type, {}).items():
        draft.fields.setdefault(name, _default(old, name) or implied)


def _adjust(draft: Draft, source: int, target: int) -> None:
    """The changes that the schemas do not show."""
    fields = draft.fields
    match draft.op_type:
        case "Split" if source < 18 <= target and "split" not in fields:
            fields["num_outputs"] = draft.output_count
        case "Split" if target < 18 and fields.pop("num_outputs", None):
            # Where the size is open and the parts are uneven, the older Split fails its run.
            size = draft.data.shape and draft.data.shape[fields.get("axis", 0)]
            if size and size % draft.output_count:
                part = -(-size // draft.output_count)
                fields["split"] = np.diff(np.minimum(np.arange(draft.output_count + 1) * part, size)).tolist()
        case "Resize":
            _adjust_resize(fields, target)
        case "Pad" if target < 18 and "axes" in fields:
            pads = np.zeros((2, draft.data.rank), "int64")
            pads[:, fields.pop("axes").known("axes")] = fields["pads"].known("pads").reshape(2, -1)
            fields["pads"] = pads.ravel().tolist()
        case "Slice" if target < 10 and "steps" in fields and (fields["steps"].known("steps") == 1).all():
            del fields["steps"]
        case "Reshape" if target < 14 and fields.get("allowzero") and draft.data.shape and all(draft.data.shape):
            del fields["allowzero"]
        case "GridSample" if "mode" in fields and fields["mode"] != "nearest":
            fields["mode"] = "bi" * (target < 20) + fields["mode"].removeprefix("bi")
        case "DFT" if (source < 20) != (target < 20):
            fields.setdefault("axis", 1 if source < 20 else -2)
        case "AveragePool" | "LpPool" | "MaxPool" if set(fields.get("dilations", ())) == {1}:
            del fields["dilations"]
        case "Cast" | "QuantizeLinear" if target < 19:
            fields.pop("saturate", None)  # It is for float8 alone, which came with it.
    if "axes" in fields and np.size(getattr(fields["axes"], "value", ())):
        fields.pop("noop_with_empty_axes", None)


def _adjust_resize(fields: dict[str, Any], target: int) -> None:
    if fields.get("mode", "nearest") != "nearest":
        del fields["nearest_mode"]
    elif target == 10 and "scales" in fields and (fields["scales"].known("scales") < 1).any():
        raise _inexpressible("a Resize that rounds down as it shrinks", target)
    for name in ("roi", "scales"):
        if name in fields and fields[name].shape == (0,):
            del fields[name]
        if target in (11, 12):
            fields.setdefault(name, np.zeros(0, "float32"))


def _input(g: Rewriter, draft: Draft, name: str) -> str:
    value = draft.fields.pop(name, None)
    if value is None or isinstance(value, Value):
        return value.name if value else ""
    if name in ("min", "max", "value"):
        if draft.data.dtype is None:
            raise ValueError("the type of its input is unknown")
        return g.constant(value, draft.data.dtype).name
    dtype = "float32" if name in ("ratio", "roi", "scales") else "int64"
    return g.constant([value] if name == "k" else value, dtype).name


def _attribute(draft: Draft, formal: Any, value: Any, target: int) -> onnx.AttributeProto:
    kind = formal.type.value
    if isinstance(value, Value):
        array = value.known(formal.name)
        array = array.astype("float64") if kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS) else array
        value = array.item() if kind in (onnx.AttributeProto.INT, onnx.AttributeProto.FLOAT) else array.ravel().tolist()
    if isinstance(value, str) and NEW_VALUES.get((draft.op_type, value), 0) > target:
        raise _inexpressible(f'"{value}" for {draft.op_type}', target)
    if target < 11 and formal.name in ("axis", "axes") and np.min(value, initial=0) < 0:
        rank = draft.data.rank + np.size(value) * (draft.op_type == "Unsqueeze")
        value = (np.array(value) % rank).tolist()
    return helper.make_attribute(formal.name, value, attr_type=kind)


def _default(schema: onnx.defs.OpSchema, name: str) -> Any:
    formal = schema.attributes.get(name)
    value = helper.get_attribute_value(formal.default_value) if formal and formal.default_value.type else None
    return value.decode() if isinstance(value, bytes) else value


def _inexpressible(what: str, target: int) -> InputError:
    return InputError("unsupported_opset", f'opset {target} has no {what}; ask for another "opset"')
