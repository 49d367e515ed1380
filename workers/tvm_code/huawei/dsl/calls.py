"""The DSL's calls by name."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

CALLS: dict[str, Callable[..., Any]] = {}


def call(*names: str) -> Callable[[Function], Function]:
    """Offer a function in `te.lang.cce`, under these names or else its own."""

    def offer(function: Function) -> Function:
        CALLS.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return offer
