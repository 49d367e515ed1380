"""The built-in functions and constants, by name."""

import math
from collections.abc import Callable
from typing import Any

from opforge.plugin import Function
from ops.dsl.values import DTYPES, Builtin, DTypeValue

BUILTINS: dict[str, Any] = {"pi": math.pi, "inf": math.inf, "nan": math.nan, "newaxis": None}
BUILTINS |= {name: DTypeValue(name) for name in DTYPES}
# Of a tensor. Each is called with the tensor first.
METHODS: dict[str, Builtin] = {}


def builtin(*names: str, method: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            BUILTINS[name] = entry = Builtin(name, function)
            if method:
                METHODS[name] = entry
        return function

    return register
