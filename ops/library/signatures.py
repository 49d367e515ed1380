"""Read an op's inputs and typed attrs from its compute function."""

import inspect
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from opforge.errors import invalid, nearest
from opforge.plugin import Definition, NodeMapping


@cache
def parameters(definition: Definition) -> list[inspect.Parameter]:
    return list(inspect.signature(definition.compute, eval_str=True).parameters.values())


def input_names(definition: Definition) -> list[str]:
    """With `?` after an optional input, and `...` after one that repeats."""
    inputs = (p for p in parameters(definition) if p.kind != p.KEYWORD_ONLY)
    return [p.name + ("..." if p.kind == p.VAR_POSITIONAL else "" if p.default is p.empty else "?") for p in inputs]


def check_arity(definition: Definition, count: int) -> None:
    names = input_names(definition)
    least = sum(not name.endswith("?") for name in names)
    if count < least or (count > len(names) and not names[-1].endswith("...")):
        problem = f"{definition.name} takes the inputs ({', '.join(names)}) but got {count}; give one entry for each"
        raise invalid("wrong_arity", "inputs", problem)


@cache
def attrs_model(definition: Definition) -> type[BaseModel]:
    attrs = (p for p in parameters(definition) if p.kind == p.KEYWORD_ONLY)
    fields: dict[str, Any] = {p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in attrs}
    config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, validate_default=True)
    return create_model(definition.name, __config__=config, **fields)


def complete_attrs(definition: Definition, attrs: dict[str, Any]) -> dict[str, Any]:
    """The attrs, checked, with every default filled in."""
    model = attrs_model(definition)
    try:
        return model.model_validate(attrs).model_dump()
    except ValidationError as failure:
        error = failure.errors()[-1]
        name, problem = str(error["loc"][0])[:100], error["msg"]
        if error["type"] == "extra_forbidden":
            known = nearest(name, model.model_fields) or list(model.model_fields)
            advice = f"use {', '.join(known)}" if known else "it takes none"
            problem = f"{definition.name} has no such attr; {advice}"
        elif error["type"] == "missing":
            problem = f"{definition.name} needs this attr; add it"
        raise invalid("bad_attr", f"attrs.{name}", problem) from None


@cache
def keywords_of(mapping: NodeMapping) -> tuple[frozenset[str], bool]:
    """The keywords that a mapping names, and whether it takes any other too."""
    parameters = list(inspect.signature(mapping.function).parameters.values())[1:]
    named = frozenset(each.name for each in parameters if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD))
    return named, any(each.kind == each.VAR_KEYWORD for each in parameters)


def node_context(definition: Definition, node: Any, opset: int) -> dict[str, int]:
    """What an ONNX op's compute asks to be told of its node."""
    context = {"opset": opset, "output_count": len(node.output)}
    return {each.name: context[each.name] for each in parameters(definition) if each.name in context}
