"""The fields of an op's form: from its entry in the catalogue, or from its ONNX schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx.defs
from onnx import helper

from opforge.plugin import DTYPES

ONNX_DTYPES = {"float32": "float", "float64": "double"}
AttrType = onnx.defs.OpSchema.AttrType
ONNX_KINDS = {
    **dict.fromkeys((AttrType.STRING, AttrType.GRAPH), "text"),
    **dict.fromkeys((AttrType.INTS, AttrType.FLOATS, AttrType.STRINGS), "list"),
    AttrType.TENSOR: "json",
}
JSON_KINDS = {"string": "text", "array": "list", "integer": "number", "number": "number"}


@dataclass(frozen=True)
class InputField:
    name: str
    dtypes: tuple[str, ...]
    optional: bool
    repeats: bool
    hint: str = ""

    @property
    def usual_dtype(self) -> str:
        return next((dtype for dtype in ("float32", "int64") if dtype in self.dtypes), self.dtypes[0])


@dataclass(frozen=True)
class AttrField:
    """`kind` says how its text becomes JSON: `text`, `number`, `list` or `json`. A choice is JSON."""

    name: str
    kind: str
    required: bool
    default: Any = None
    hint: str = ""
    choices: list[Any] = field(default_factory=list)

    def written(self, value: Any) -> str:
        if value is None:
            return ""
        if self.choices or not (self.kind == "text" and isinstance(value, str)):
            value = json.dumps(value)
        return value[1:-1] if self.kind == "list" and re.fullmatch(r"\[[^\[\]]+\]", value) else value


@dataclass(frozen=True)
class OpForm:
    name: str
    summary: str
    inputs: list[InputField]
    attrs: list[AttrField]
    # Of an ONNX op.
    opset: int | None = None
    has_optional_outputs: bool = False


def form_of_entry(entry: Mapping[str, Any]) -> OpForm:
    """Of a built-in, saved or custom op, as `GET /ops` describes it."""
    dtypes, schema = tuple(entry.get("dtypes", DTYPES)), entry["attrs"]
    names = entry["inputs"]
    inputs = [InputField(name.rstrip("?."), dtypes, name.endswith("?"), name.endswith("...")) for name in names]
    required = schema.get("required", ())
    attrs = [_attr_of_json_schema(name, each, name in required) for name, each in schema.get("properties", {}).items()]
    return OpForm(entry["name"], entry["summary"], inputs, attrs)


def _attr_of_json_schema(name: str, schema: Mapping[str, Any], required: bool) -> AttrField:
    options = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]
    only = options[0] if len(options) == 1 else {}
    choices = [False, True] if only.get("type") == "boolean" else only.get("enum", [])
    kind = "json" if choices else JSON_KINDS.get(only.get("type", ""), "json")
    hint = "" if choices else " or ".join(map(_type_in_words, options))
    return AttrField(name, kind, required, schema.get("default"), hint, choices)


def _type_in_words(schema: Mapping[str, Any]) -> str:
    if schema.get("type") == "array":
        return f"list of {schema.get('items', {}).get('type', 'value')}s"
    return schema.get("type", "any JSON")


def form_of_onnx(op_type: str, opset: int) -> OpForm:
    schema = onnx.defs.get_schema(op_type, opset)
    options, inputs = schema.FormalParameterOption, []
    for each in schema.inputs:
        dtypes = tuple(dtype for dtype in DTYPES if f"tensor({ONNX_DTYPES.get(dtype, dtype)})" in each.types) or DTYPES
        optional, repeats = each.option == options.Optional, each.option == options.Variadic
        inputs.append(InputField(each.name, dtypes, optional, repeats, _first_sentence(each.description)))
    attrs = [_attr_of_onnx(each) for _, each in sorted(schema.attributes.items())]
    has_optional_outputs = schema.min_output < schema.max_output
    return OpForm(f"onnx.{op_type}", summary_of_onnx(op_type), inputs, attrs, opset, has_optional_outputs)


@cache
def summary_of_onnx(op_type: str) -> str:
    """Empty for a plugin's op that ONNX does not have."""
    return _first_sentence(onnx.defs.get_schema(op_type).doc or "")[:300] if onnx.defs.has(op_type) else ""


def _attr_of_onnx(attr: onnx.defs.OpSchema.Attribute) -> AttrField:
    default = helper.get_attribute_value(attr.default_value) if attr.default_value.type else None
    kind = ONNX_KINDS.get(attr.type, "number")
    return AttrField(attr.name, kind, attr.required, _plain(default), _first_sentence(attr.description))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float):
        return float(f"{value:.7g}")
    return value.decode() if isinstance(value, bytes) else value


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[a-z)`]{2}\.) (?=[A-Z])", " ".join(text.split()), maxsplit=1)[0].replace("`", "")
