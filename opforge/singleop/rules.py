"""From an entry to a spec. A rule takes the inputs by position and the attrs by keyword, as Ascend IR names them.

One with the keyword `output` also gets the description of its output.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import ValidationError, validate_call

from opforge.errors import InputError, invalid
from opforge.plugin import Function
from opforge.singleop.entries import Entry, TensorDesc, dtype_named

Spec = dict[str, Any]
RULES: dict[str, Callable[..., Spec]] = {}
# Their tensors may differ in layout.
CHANGE_LAYOUT = {"Conv2D", "Transpose", "TransposeD"}


def as_spec(entry: Entry) -> Spec:
    """An op that has no rule here keeps its name and its attrs: it may be a saved op, or a plugin's."""
    layouts = sorted({each.layout for each in (*entry.inputs, *entry.output_desc) if each} - {"ND"})
    if len(layouts) > 1 and entry.op not in CHANGE_LAYOUT:
        problem = f"its tensors are in {' and '.join(layouts)}, and no data is transposed here; use one format"
        raise invalid("bad_request", "input_desc", problem)
    if entry.op == "Conv2D" and entry.input_desc and entry.output_desc[0].layout != entry.input_desc[0].layout:
        raise invalid("bad_request", "output_desc[0].format", "differs from that of x; use one format for both")
    if entry.op not in RULES:
        return call(entry.op, *entry.inputs) | {"attrs": entry.attrs}
    rule = RULES[entry.op]
    signature = inspect.signature(rule)
    output = {"output": entry.output_desc[0]} if "output" in signature.parameters else {}
    _check_names(
        entry, signature.replace(parameters=[p for p in signature.parameters.values() if p.name not in output])
    )
    try:
        return _typed(rule)(*entry.inputs, **entry.attrs, **output)
    except ValidationError as failure:
        error = failure.errors()[0]
        if isinstance(place := error["loc"][0], int):
            raise invalid("wrong_arity", f"input_desc[{place}]", f"{entry.op} needs this input; describe it") from None
        raise invalid("bad_attr", f"attr.{place}", error["msg"]) from None


@cache
def _typed(rule: Callable[..., Spec]) -> Callable[..., Spec]:
    return validate_call(rule)


def _check_names(entry: Entry, signature: inspect.Signature) -> None:
    attrs = {name: each for name, each in signature.parameters.items() if each.kind == each.KEYWORD_ONLY}
    for name in entry.attrs.keys() - attrs.keys():
        known = f"use {', '.join(attrs)}" if attrs else "it takes none"
        raise invalid("bad_attr", f"attr.{name[:100]}", f"{entry.op} has no such attr here; {known}")
    for name in (name for name, each in attrs.items() if each.default is each.empty and name not in entry.attrs):
        raise invalid("bad_attr", f"attr.{name}", f"{entry.op} needs this attr; add it")
    try:
        signature.bind(*entry.inputs, **entry.attrs)
    except TypeError:
        names = ", ".join(name for name in signature.parameters if name not in attrs)
        problem = f"{entry.op} takes the inputs ({names}) but got {len(entry.inputs)}; give one entry for each"
        raise invalid("wrong_arity", "input_desc", problem) from None


def rule(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def call(op: str, /, *inputs: TensorDesc | list[int] | int | None, **attrs: Any) -> Spec:
    """Plain integers are constant inputs."""
    entries = [
        each.as_input() if isinstance(each, TensorDesc) else None if each is None else {"value": each, "dtype": "int64"}
        for each in inputs
    ]
    return {"op": op, "inputs": entries, "attrs": attrs}


def written(source: str, /, *inputs: TensorDesc, **attrs: Any) -> Spec:
    """For an op that is several of ours."""
    return {"source": source, "inputs": [each.as_input() for each in inputs], "attrs": attrs}


def integers(operand: TensorDesc, role: str) -> list[int]:
    if not operand.is_const or not all(isinstance(each, int) for each in operand.const_value or ()):
        problem = f'"{role}" must be known when compiling; give it "is_const": true, and integers as "const_value"'
        raise invalid("not_constant", "input_desc", problem)
    return operand.const_value or []


def one(numbers: list[int], role: str) -> int:
    if len(numbers) != 1:
        raise InputError("bad_attr", f'"{role}" has {len(numbers)} entries, and only one can be built here')
    return numbers[0]


def dtype_of(attr: str, name: str | int) -> str:
    try:
        return dtype_named(name)
    except ValueError as error:
        raise invalid("bad_attr", f"attr.{attr}", str(error)) from None
