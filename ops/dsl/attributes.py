"""`value.name`. Only what is listed here exists: nothing is ever looked up on a Python object."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ops.dsl.builder import Builder
from ops.dsl.functions.shapes import swapaxes, transpose
from ops.dsl.functions.table import METHODS
from ops.dsl.refusals import Refusal, suggestion
from ops.dsl.values import Array, Builtin, DTypeValue, Namespace, as_value, describe

OF_TENSORS: dict[str, Callable[[Builder, Array], Any]] = {
    "shape": lambda b, x: tuple(map(as_value, x.shape)),
    "ndim": lambda b, x: x.ndim,
    "size": lambda b, x: as_value(x.size),
    "dtype": lambda b, x: DTypeValue(x.dtype),
    "T": transpose,
    "mT": lambda b, x: swapaxes(b, x, -1, -2),
}
OF_DTYPES: dict[str, Callable[[str], Any]] = {
    "name": str,
    "type": DTypeValue,
    "kind": lambda name: np.dtype(name).kind,
    "itemsize": lambda name: np.dtype(name).itemsize,
}
OF_STRINGS = {"lower": str.lower, "upper": str.upper, "startswith": str.startswith, "endswith": str.endswith}
# These change a list, so the interpreter does them.
OF_LISTS = {"append", "extend", "insert", "pop"}


def attribute(b: Builder, value: Any, name: str) -> Any:
    known: set[str] = set()
    match value:
        case Namespace():
            return value.member(name)
        case Array() if name in OF_TENSORS:
            return OF_TENSORS[name](b, value)
        case Array() | int() | float():
            if name in METHODS:
                return Builtin(name, partial(_on, value, METHODS[name]))
            known = METHODS.keys() | (OF_TENSORS if isinstance(value, Array) else set[str]())
        case DTypeValue() if name in OF_DTYPES:
            return OF_DTYPES[name](str(value))
        case str():
            if name in OF_STRINGS:
                return Builtin(name, lambda b, *affix: OF_STRINGS[name](str(value), *affix))  # type: ignore[operator]
            known = set(OF_DTYPES if isinstance(value, DTypeValue) else OF_STRINGS)
        case list():
            known = OF_LISTS
    fix = suggestion(name, known, "see docs/custom-ops.md for those that there are")
    raise Refusal(f'{describe(value)} has no attribute "{name[:100]}"; {fix}')


def _on(value: Any, method: Builtin, b: Builder, /, *values: Any, **keywords: Any) -> Any:
    return method.called(b, (value, *values), keywords)
