"""Declare once the attributes that several mappings take."""

from collections.abc import Callable, Sequence
from inspect import Signature, signature
from typing import Any

from opforge.plugin import Function

Ints = Sequence[int]


def forwards_to(callee: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a mapping that hands its `**attrs` to `callee`. An attribute that neither of them names is still refused."""

    def declare(mapping: Function) -> Function:
        own = {name: each for name, each in signature(mapping).parameters.items() if each.kind != each.VAR_KEYWORD}
        keywords = (each for each in signature(callee).parameters.values() if each.kind == each.KEYWORD_ONLY)
        vars(mapping)["__signature__"] = Signature([*own.values(), *(k for k in keywords if k.name not in own)])
        return mapping

    return declare
