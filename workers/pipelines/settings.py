"""Check the settings in a config against a function's keyword-only parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from opforge.errors import InputError, invalid, nearest
from ops.pipeline_steps import settings_of
from workers.pipelines.paths import Paths

Form = TypeVar("Form", bound=BaseModel)
STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, protected_namespaces=())


@contextmanager
def within(field: str) -> Iterator[None]:
    """Put a place in the config before an error's own."""
    try:
        yield
    except InputError as error:
        inner = error.details.get("field")
        place = f"{field}.{inner}" if inner else field
        problem = error.message.removeprefix(f"{inner}: ")
        raise InputError(error.code, f"{place}: {problem}", error.details | {"field": place}) from None


def checked(form: type[Form], values: Any, paths: Paths | None = None) -> Form:
    try:
        return form.model_validate(values, context=paths)
    except ValidationError as failure:
        # A mistyped key is also a missing one.
        error = min(failure.errors(include_input=False), key=lambda each: each["type"] != "extra_forbidden")
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in error["loc"])[1:]
        problem = error["msg"].removeprefix("Value error, ")
        if error["type"] == "missing":
            problem = "is missing; add it"
        elif error["type"] == "extra_forbidden":
            known = nearest(field, form.model_fields) or list(form.model_fields)
            problem = "there is no such setting; " + (f"use {', '.join(known)}" if known else "this entry has none")
        raise (invalid("bad_config", field, problem) if field else InputError("bad_config", problem)) from None


def bound(function: Callable[..., Any], settings: Mapping[str, Any], paths: Paths) -> Callable[..., Any]:
    fields: dict[str, Any] = {}
    for each in settings_of(function):
        annotation = Any if each.annotation is each.empty else each.annotation
        fields[each.name] = annotation, ... if each.default is each.empty else each.default
    return partial(function, **dict(checked(create_model("Settings", __config__=STRICT, **fields), settings, paths)))
