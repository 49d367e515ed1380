"""The service gives its advice in the terms of HTTP and JSON. These say the same for each way in."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

# From a pattern to what replaces it.
Spellings = Mapping[str, str | Callable[[re.Match[str]], str]]
Entries = list[dict[str, Any]]

INPUTS_EXAMPLE = r'"inputs": (\[\{"name": "(?:[^"\\]|\\.)*", .*?\}\])'
DIMS_EXAMPLE = r'"dims": (\{(?:"(?:[^"\\]|\\.)*": (?:\d+|\{[^{}]*\})(?:, )?)+\})'


def respelled(text: str, spellings: Spellings) -> str:
    for pattern, spelling in spellings.items():
        text = re.sub(pattern, spelling, text)
    return text


def _example(spell: Callable[[Any], str]) -> Callable[[re.Match[str]], str]:
    def replacement(found: re.Match[str]) -> str:
        try:
            return spell(json.loads(found[1]))
        except (ValueError, KeyError):  # A tensor's name may look like the end of the example.
            return found[0]

    return replacement


def _sizes(entry: dict[str, Any], separator: str) -> str:
    has_names = any(isinstance(size, str) for size in entry["shape"])
    return ("," if has_names else separator).join(map(str, entry["shape"]))


def _as_dim_flags(dims: dict[str, Any]) -> str:
    def spelled(sizes: int | dict[str, int]) -> str:
        if isinstance(sizes, int):
            return str(sizes)
        others = (f",{key}={sizes[key]}" for key in ("step", "typical") if sizes.get(key, 1) not in (1, None))
        return f"{sizes.get('min', 1)}..{sizes['max']}{''.join(others)}"

    return " ".join(f"--dim {shlex.quote(f'{name}={spelled(sizes)}')}" for name, sizes in dims.items())


def _as_toml_dims(dims: dict[str, Any]) -> str:
    def spelled(sizes: int | dict[str, int]) -> str:
        return str(sizes) if isinstance(sizes, int) else f"{{ {', '.join(f'{k} = {n}' for k, n in sizes.items())} }}"

    pairs = (f"{json.dumps(name, ensure_ascii=False)} = {spelled(sizes)}" for name, sizes in dims.items())
    return f"dims = {{ {', '.join(pairs)} }}"


def _as_flags(entries: Entries) -> str:
    return " ".join(
        f"--input {shlex.quote(each['name'] + '=' + _sizes(each, 'x'))}"
        if "shape" in each
        else f"--value {shlex.quote(each['name'] + '=' + json.dumps(each['value'], separators=(',', ':')))}"
        for each in entries
    )


def _as_omg_flags(entries: Entries) -> str:
    if "shape" not in entries[0]:
        return f"with `opforge convert` and {_as_flags(entries)}"
    return "--input_shape=" + shlex.quote(";".join(f"{each['name']}:{_sizes(each, ',')}" for each in entries))


def _as_toml(entries: Entries) -> str:
    tables = (
        ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in each.items()) for each in entries
    )
    return f"inputs = [{', '.join(f'{{ {table} }}' for table in tables)}]"


SHELL: Spellings = {
    r"GET /(jobs|artifacts|ops|targets|formats|tokens|projects) lists": r"`opforge \1` lists",
    r"DELETE /artifacts/(\w+)/pin": r"run `opforge artifacts unpin \1`",
    r"GET /pipelines lists": "`opforge pipeline list` lists",
    r"GET /steps lists": "`opforge pipeline steps` lists",
    r"force=True|\?force=true": "--force",
    r"; details\.nodes has all \d+": "; and others",
}
COMPILE: Spellings = {
    **SHELL,
    r'(?<=\}\]), (?="dims": )': " ",
    DIMS_EXAMPLE: _example(_as_dim_flags),
    r"(options\.|^)dims: ": "--dim: ",
    r'an input\'s "shape"': "the shape of an --input",
    r'"to": "(\w+)"': r"--to \1",
}
CONVERT: Spellings = {
    **COMPILE,
    INPUTS_EXAMPLE: _example(_as_flags),
    r"options\.inputs\[\d+\]\.value: ": "--value: ",
    r"options\.inputs: ": "--input: ",
    r'^weights: (.*)use "file", or leave this key out': r"--weights: \1use --weights file, or leave the flag out",
    r"options\.state(\[\d+\](\.\w+)?)?: ": "--state: ",
    r"options\.precision: ": "--precision: ",
    r"options\.accuracy\.(min_cosine|max_top1_drop): ": lambda found: f"--{found[1].replace('_', '-')}: ",
    r"options\.accuracy: ": "--min-cosine, --max-top1-drop: ",
    r"set min_cosine": "give --min-cosine",
    r"send a dataset\.npz too": "give one with --dataset",
    r"name it dataset\.npz": "give it with --dataset",
    r'a "value" in "inputs"': "a --value",
    r'"inputs" and "outputs" cut': "--input and --output-tensor cut",
    r'name (its|other) "outputs"': r"name \1 outputs with --output-tensor",
    r'in "inputs"': "with --input",
}
OMG: Spellings = {
    **SHELL,
    r"give each a max, for example .*": "write a range in place of a size, as 1~8",
    INPUTS_EXAMPLE: _example(_as_omg_flags),
    r"options\.inputs: ": "--input_shape: ",
    r'shapes in "inputs"': "shapes with --input_shape",
}
PROJECT: Spellings = {
    **SHELL,
    r"send a dataset\.npz too|name it dataset\.npz": 'set dataset = "FILE"',
    r'(?<=\}\]), (?="dims": )': " and ",
    DIMS_EXAMPLE: _example(_as_toml_dims),
    INPUTS_EXAMPLE: _example(_as_toml),
    r'"to": "(\w+)"': r'to = "\1"',
}
