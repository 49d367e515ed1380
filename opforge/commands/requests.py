"""From flags to a request. The service checks its keys, so an option that it gains needs no new flag."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opforge.client.texts import parse_json, read_json, read_text, source_keys
from opforge.errors import InputError, invalid

Request = dict[str, Any]
DYNAMIC_SIZES = ("?", "-1")
SIZE = r"\s*(?:[0-9]{1,19}|\?|-1)\s*"
# Not one such as Nx3x224x224, which means several sizes.
DIMENSION_NAME = re.compile(r"(?!.*(?:\dx|x\d))[^\W\d][\w.]*")
RANGE = re.compile(r"(.+?)=(?:([0-9]{1,19})|([0-9]{0,19})\.\.([0-9]{1,19})((?:,(?:step|typical)=[0-9]{1,19})*))")


def parse_named_shape(text: str, flag: str) -> list[int | str | None]:
    """As 1x3x224x224, 1,3,224,224 or [batch, 3, 224, 224]. A scalar's is []."""
    inside = text.strip().strip("[]()").strip().removesuffix(",")
    parts = [part.strip() for part in inside.split(",")] if inside else []
    if not text.strip() or not all(re.fullmatch(f"{SIZE}(x{SIZE})*", x) or DIMENSION_NAME.fullmatch(x) for x in parts):
        advice = "write it as 1x3x224x224, with names as batch,3,224,224, or as [] for a scalar"
        raise invalid("bad_shape", flag, f'"{text}" is no shape; {advice}')
    sizes = [size.strip() for part in parts for size in ([part] if DIMENSION_NAME.fullmatch(part) else part.split("x"))]
    return [None if size in DYNAMIC_SIZES else int(size) if size.isdecimal() else size for size in sizes]


def parse_shape(text: str, flag: str) -> list[int | None]:
    shape = parse_named_shape(text, flag)
    sizes = [size for size in shape if not isinstance(size, str)]
    if sizes != shape:
        raise invalid("bad_shape", flag, f'"{text}" is no shape of numbers; write it as 1x3x224x224')
    return sizes


def with_dims(request: Request, texts: Sequence[str]) -> Request:
    """They join the request's own."""
    dims = request.get("dims") or {}
    if not texts or not isinstance(dims, dict):
        return request
    for text in texts:
        if not (found := RANGE.fullmatch(re.sub(r"\s*([=,]|\.\.)\s*", r"\1", text.strip()))):
            advice = "write it as tokens=1..512 or height=32..1280,step=32,typical=640; batch=4 fixes one"
            raise invalid("bad_request", "--dim", f'"{text}" is no range; {advice}')
        name, fixed, low, high, others = found.groups()
        keys = {"min": low, "max": high} | dict(re.findall(r"(\w+)=(\d+)", others or ""))
        dims = dims | {name: int(fixed) if fixed else {key: int(size) for key, size in keys.items() if size}}
    return request | {"dims": dims}


def state(texts: Sequence[str] | None) -> Any:
    if not texts or list(texts) == ["variables"]:
        return texts and texts[0]
    for text in (text for text in texts if text.count("=") != 1):
        raise invalid(
            "bad_request", "--state", f'"{text}" is no pair; write it as INPUT=OUTPUT, or give only `variables`'
        )
    return [dict(zip(("input", "output"), map(str.strip, text.split("=")), strict=True)) for text in texts]


def _typed_shape(text: str) -> Request:
    shape, _, dtype = text.partition(":")
    return {"shape": parse_named_shape(shape, "--input")} | ({"dtype": dtype} if dtype else {})


def op_input(text: str) -> Any:
    is_json = text.lstrip().startswith("{") or text == "null"
    return parse_json(text, "--input") if is_json else _typed_shape(text)


def model_input(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return parse_json(text, "--input")
    # A name may end in ":0", so a colon stands for "=" only before two sizes or more.
    found = re.fullmatch(r"(.+)=(.*)", text) or re.fullmatch(r"(.+):([-?\d]+[x,].*)", text)
    if not found and re.fullmatch(r"[-?\d]+([x,][-?\d]+)+", text):
        raise invalid("bad_request", "--input", f"name the input, as NAME={text}; `opforge check` lists the names")
    return {"name": found[1], **_typed_shape(found[2])} if found else {"name": text}


def _assignment(text: str, flag: str) -> tuple[str, Any]:
    """The value is JSON, or else a bare word."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise invalid("bad_request", flag, f'"{text}" has no value; write it as KEY=VALUE')
    value = {"True": "true", "False": "false"}.get(value, value)
    try:
        return key, parse_json(value, f"{flag} {key}")
    except InputError:
        if value.lstrip().startswith(("{", "[", '"')):
            raise
        return key, value


def with_values(request: Request, texts: Sequence[str]) -> Request:
    """Each goes to the entry of "inputs" that has its name, or else to a new one."""
    inputs = request.get("inputs", [])
    if not texts or not isinstance(inputs, list):
        return request
    for name, value in (_assignment(text, "--value") for text in texts):
        if value is None or (isinstance(value, str) and value not in ("nan", "inf", "-inf")):
            problem = f'"{name}" needs a number, true, false, or a JSON list such as {name}=[1,2]'
            raise invalid("bad_value", "--value", problem)
        if not (named := [each for each in inputs if isinstance(each, dict) and each.get("name") == name]):
            named = [{"name": name}]
            inputs = [*inputs, *named]
        named[0]["value"] = value
    return request | {"inputs": inputs}


def attributes(texts: Sequence[str]) -> Request:
    return dict(_assignment(text, "--attr") for text in texts)


def amended(request: Any, flags: Mapping[str, Any], settings: Sequence[str] | None) -> Request:
    """Flags that were given replace the request's own keys."""
    if not isinstance(request, dict):
        raise InputError("bad_request", 'a request is a JSON object, such as {"target": "aarch64"}')
    request = request | {key: value for key, value in flags.items() if value}
    for key, value in (_assignment(text, "--set") for text in settings or ()):
        *parents, last = key.split(".")
        place: Any = request
        try:
            for part in parents:
                if isinstance(place, dict) and not isinstance(place.get(part), dict | list):
                    place[part] = {}
                place = place[int(part) if isinstance(place, list) else part]
            place[int(last) if isinstance(place, list) else last] = value
        except (ValueError, IndexError, TypeError):
            problem = f'the request has no "{key}"; a list takes the position of an item, as inputs.0.dtype'
            raise invalid("bad_request", "--set", problem) from None
    return request


def json_or_file(text: str, flag: str) -> Any:
    return parse_json(text, flag) if text.lstrip().startswith(("{", "[")) else read_json(Path(text))


def op_request(op: str) -> Any:
    """From an op's name, a Python file, or JSON: as text, in a file or on standard input."""
    if op.lower().endswith(".py"):
        return source_keys(read_text(Path(op)))
    is_json = op == "-" or op.lower().endswith(".json") or op.lstrip().startswith(("{", "[")) or "/" in op
    return json_or_file(op, "the op") if is_json else {"op": op}
