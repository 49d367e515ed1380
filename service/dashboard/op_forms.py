"""The fields of an op's form: from its entry in the catalogue, or from its ONNX schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

import onnx.defs
from onnx import helper

from opforge.plugin import DTYPES
from ops.dsl.source import Source
from ops.opsets import DEFAULT_OPSET
from ops.tvm_code.source import TvmSource

ONNX_DTYPES = {"float32": "float", "float64": "double"}
AttrType = onnx.defs.OpSchema.AttrType
ONNX_KINDS = {
    **dict.fromkeys((AttrType.STRING, AttrType.GRAPH), "string"),
    **dict.fromkeys((AttrType.INTS, AttrType.FLOATS, AttrType.STRINGS), "list"),
    AttrType.TENSOR: "json",
}
JSON_KINDS = {"string": "string", "array": "list", "integer": "number", "number": "number"}
OWN_INPUTS = "This source can name its own inputs, so it may need none here."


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
    """`kind` says how its text becomes JSON: `string`, `number`, `list`, `json` or `any`. A choice is JSON."""

    name: str
    kind: str
    required: bool
    default: Any = None
    hint: str = ""
    choices: list[Any] = field(default_factory=list)

    def written(self, value: Any) -> str:
        """Never blank, as that means the default."""
        text = json.dumps(value, ensure_ascii=False)
        if self.kind == "string" and isinstance(value, str) and re.fullmatch(r'(?!null$)[^\s"](.*\S)?', value):
            return value if value.isprintable() else text
        return text[1:-1] if self.kind == "list" and re.fullmatch(r"\[(?!null])[^\[\]]+]", text) else text

    @property
    def written_default(self) -> str:
        return "" if self.default is None else self.written(self.default)


@dataclass(frozen=True)
class OpForm:
    name: str
    summary: str
    inputs: list[InputField]
    attrs: list[AttrField]
    # Of an ONNX op, or of a source that calls one.
    opset: int | None = None
    has_optional_outputs: bool = False
    # It may take attrs that its syntax does not show, and `entries` are the definitions that could be built.
    is_tvm_code: bool = False
    entries: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        """For op_fields.js."""
        inputs = [asdict(each) | {"usual_dtype": each.usual_dtype} for each in self.inputs]
        attrs = [asdict(each) | {"default": None, "written_default": each.written_default} for each in self.attrs]
        return asdict(self) | {"inputs": inputs, "attrs": attrs}


def form_of_entry(entry: Mapping[str, Any]) -> OpForm:
    """Of a built-in, saved or custom op, as `GET /ops` describes it."""
    dtypes, schema = tuple(entry.get("dtypes", DTYPES)), entry["attrs"]
    names = entry["inputs"]
    inputs = [InputField(name.rstrip("?."), dtypes, name.endswith("?"), name.endswith("...")) for name in names]
    required = schema.get("required", ())
    attrs = [_attr_of_json_schema(name, each, name in required) for name, each in schema.get("properties", {}).items()]
    return OpForm(entry["name"], entry["summary"], inputs, attrs)


def form_of_source(source: Source) -> OpForm:
    form = form_of_entry(source.op.describe())
    if not isinstance(source, TvmSource):
        return replace(form, opset=DEFAULT_OPSET if source.uses_onnx else None)
    form = replace(form, is_tvm_code=True, entries=[each.name for each in source.functions])
    if not source.is_huawei and source.op.inputs != ("input...",):
        return form
    # A Huawei function's parameters are all attrs, and it makes its own placeholders.
    named = [AttrField(each.name, "any", False) for each in form.inputs if not each.repeats]
    return replace(form, inputs=[InputField("input", DTYPES, True, True, OWN_INPUTS)], attrs=named + form.attrs)


def _attr_of_json_schema(name: str, schema: Mapping[str, Any], required: bool) -> AttrField:
    options = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]
    only = options[0] if len(options) == 1 else {}
    choices = [False, True] if only.get("type") == "boolean" else only.get("enum", [])
    choices = [*choices, None] if choices and len(options) < len(schema.get("anyOf", ())) else choices
    kind = "json" if choices else JSON_KINDS.get(only.get("type", ""), "any")
    hint = "" if choices else " or ".join(map(_type_in_words, options))
    return AttrField(name, kind, required, schema.get("default"), hint, choices)


def _type_in_words(schema: Mapping[str, Any]) -> str:
    if schema.get("type") == "array":
        return f"list of {schema.get('items', {}).get('type', 'value')}s"
    return schema.get("type", "any value")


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
