"""Python's own built-in functions."""

import ast
import math
from functools import partial, reduce
from typing import Any

from ops.dsl.arithmetic import apply, result
from ops.dsl.builder import Builder
from ops.dsl.conditions import truth
from ops.dsl.functions.table import builtin
from ops.dsl.operands import as_array, is_weak
from ops.dsl.operators import as_text, operate
from ops.dsl.refusals import Refusal
from ops.dsl.sequences import items, series
from ops.dsl.subscripts import index_array, stepped
from ops.dsl.traced import cast
from ops.dsl.values import Array, Builtin, Series, as_value, describe, integer, is_number, size, static
from ops.ir.dimensions import minimum, most
from ops.library.computes import fits

ERRORS = ("Exception", "ValueError", "TypeError", "RuntimeError", "IndexError", "AssertionError", "NotImplementedError")


def _bound(b: Builder, value: Any) -> Any:
    if isinstance(value, Array) and not value.ndim and (value.body.axes or not value.body.is_known):
        return Array((), index_array(b, value).body, weak=True)
    return integer(value, "a range's bound")


@builtin("range")
def range_(b: Builder, start: Any, stop: Any = None, step: Any = 1, /) -> Series:
    start, stop = (0, _bound(b, start)) if stop is None else (_bound(b, start), _bound(b, stop))
    if not (step := integer(step, "a range's step")):
        raise Refusal("a range's step cannot be 0; leave it out")
    counts_up, ends_in_order = (start, step) == (0, 1), (stop, start) if step > 0 else (start, stop)
    count = stop if counts_up else operate(b, ast.Sub, *ends_in_order)
    if abs(step) > 1:
        count = operate(b, ast.FloorDiv, operate(b, ast.Add, count, abs(step) - 1), abs(step))
    if isinstance(count, Array) and len(ends := set(b.bounds().of(count.body))) == 1:
        count = ends.pop()
    return Series(count if isinstance(count, Array) else max(count, 0), partial(stepped, b, start, step), counts_up)


@builtin("len")
def len_(b: Builder, value: Any, /) -> Any:
    if isinstance(value, tuple | list | str):
        return len(value)
    count = series(b, value).count
    return apply(b, "maximum", count, 0) if isinstance(count, Array) else count


@builtin("zip")
def zip_(b: Builder, first: Any, *others: Any, strict: bool = False) -> Series:
    parts = [series(b, each) for each in (first, *others)]
    counts = [size(part.count, "the length of what is zipped") for part in parts]
    if strict and not fits(counts, counts[:1] * len(counts)):
        raise Refusal(f"the lengths {sorted(set(counts), key=most)} differ; make them equal, or leave strict out")

    def item(at: Any) -> tuple[Any, ...]:
        b.spend(len(parts))
        return tuple(part.item(at) for part in parts)

    return Series(as_value(reduce(minimum, counts)), item)


@builtin("enumerate")
def enumerate_(b: Builder, values: Any, start: Any = 0) -> Series:
    inner = series(b, values)
    return Series(inner.count, lambda at: (operate(b, ast.Add, at, start), inner.item(at)))


@builtin("reversed")
def reversed_(b: Builder, values: Any, /) -> Series:
    inner = series(b, values)
    return Series(inner.count, lambda at: inner.item(stepped(b, operate(b, ast.Sub, inner.count, 1), -1, at)))


@builtin("sorted")
def sorted_(b: Builder, values: Any, /, *, reverse: bool = False) -> list[Any]:
    numbers = [static(each, "what is sorted") for each in items(b, values)]
    if not all(map(is_number, numbers)):
        raise Refusal("only numbers can be sorted; for a tensor, use onnx.TopK")
    return sorted(numbers, reverse=bool(reverse))


@builtin("isinstance")
def isinstance_(b: Builder, value: Any, kinds: Any, /) -> bool:
    known = {kind.__name__: kind for kind in (bool, int, float, str, tuple, list)}
    asked = kinds if isinstance(kinds, tuple) else (kinds,)
    if not all(isinstance(kind, Builtin) and kind.name in known for kind in asked):
        raise Refusal(f"isinstance takes only {', '.join(known)}; for a tensor, test its dtype or ndim")
    if isinstance(value, Array) and value.weak:
        value = {"bool": False, "int64": 0}.get(value.dtype, 0.0)
    return isinstance(value, tuple(known[kind.name] for kind in asked))


def _python_number(b: Builder, value: Any, dtype: str) -> Any:
    """An element becomes a Python number. A whole tensor is cast."""
    if not isinstance(value, Array):
        raise Refusal(f"{describe(value)} is no number; give a number or an element")
    if value.ndim:
        return as_array(b, value, b.float_dtype if dtype == "float64" else dtype)
    return result(b, (), cast(value.body, dtype), weak=True)


@builtin("int")
def int_(b: Builder, value: Any = 0, /) -> Any:
    if not is_number(value):
        return _python_number(b, value, "int64")
    if not math.isfinite(value):
        raise Refusal(f"no integer is {value}; keep it as a float")
    return operate(b, ast.Add, int(value), 0)


@builtin("float")
def float_(b: Builder, value: Any = 0.0, /) -> Any:
    return float(value) if isinstance(value, int | float | str) else _python_number(b, value, "float64")


@builtin("bool")
def bool_(b: Builder, value: Any = False, /) -> Any:
    holds = truth(b, value)
    return holds if isinstance(holds, bool) else Array((), holds, weak=True)


@builtin("item", method=True)
def item(b: Builder, x: Any) -> Any:
    array = as_array(b, x)
    if array.size != 1 or is_weak(x):
        raise Refusal(f"{describe(x)} is not one element; index it first")
    only = Array((), array.broadcast_at(array.axes))
    return _python_number(b, only, "float64" if x.dtype.is_float else "int64" if x.dtype.is_integer else "bool")


@builtin("str", "repr", *ERRORS)
def text(b: Builder, *parts: Any) -> str:
    """An exception is only its message."""
    return " ".join(as_text(b, part) for part in parts[:20])


builtin("tuple")(lambda b, values=(), /: tuple(items(b, values)))
builtin("list")(lambda b, values=(), /: list(items(b, values)))
builtin("slice")(lambda b, start, /, *rest: slice(start, *rest))
builtin("divmod")(lambda b, x, y, /: (operate(b, ast.FloorDiv, x, y), operate(b, ast.Mod, x, y)))
builtin("pow")(lambda b, x, y: operate(b, ast.Pow, x, y))
