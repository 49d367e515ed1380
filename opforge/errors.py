"""The one error shape of the API: a code, a message and details."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class OpforgeError(Exception):
    """A failure with a stable code. On its own it means that the fault is ours."""

    status = 500

    def __init__(self, code: str, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(code, message, details)
        self.code = code
        self.message = message
        self.details = details or {}

    def __str__(self) -> str:
        return self.message

    def as_json(self) -> dict[str, Any]:
        return {"code": self.code, "message": self.message, "details": self.details}


class InputError(OpforgeError):
    """The request is at fault. The message names the thing, what is wrong with it, and what to do."""

    status = 422


def invalid(code: str, field: str, problem: str, **details: Any) -> InputError:
    """An error in one field of a request, such as `inputs[1].shape`."""
    return InputError(code, f"{field}: {problem}", {"field": field, **details})


def nearest(name: str, choices: Iterable[str]) -> list[str]:
    """The choices that a mistyped name most likely meant."""
    return get_close_matches(name[:100], sorted(choices), n=3, cutoff=0.5)
