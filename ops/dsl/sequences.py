"""What can be looped over: tuples, ranges, a tensor's first axis, and generators."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from ops.dsl.builder import Builder
from ops.dsl.refusals import NotStatic, Refusal
from ops.dsl.subscripts import subscript
from ops.dsl.values import Array, Series, as_value, describe


@runtime_checkable
class Generator(Protocol):
    def unrolled(self) -> Iterator[Any]: ...
    def reduced(self, reduction: Any) -> Any: ...


def series(b: Builder, value: Any) -> Series:
    if isinstance(value, Series):
        return value
    if isinstance(value, Array) and value.ndim:
        return Series(as_value(value.shape[0]), lambda at: subscript(b, value, at))
    if isinstance(value, tuple | list | Generator):
        listed = list(items(b, value))
        return Series(len(listed), lambda at: subscript(b, listed, at), is_lazy=False)
    fix = f"use range({value})" if isinstance(value, int) else "give a tuple, a range or a tensor"
    raise Refusal(f"{describe(value)} has no items; {fix}")


def items(b: Builder, value: Any) -> Iterator[Any]:
    """One by one. Each costs a step."""
    if isinstance(value, tuple | list | Generator):
        found = value.unrolled() if isinstance(value, Generator) else iter(value)
    elif isinstance(count := (each := series(b, value)).count, Array):
        raise NotStatic("the length of this range varies, so it cannot be listed; use it in sum, max, min or prod")
    else:
        found = map(each.item, range(count))
    for item in found:
        b.spend(1)
        yield item
