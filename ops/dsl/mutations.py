"""Changes in place. Python shows them through every other name for the value; where we could not, we refuse."""

from typing import Any

from ops.dsl.builder import Builder
from ops.dsl.refusals import NotStatic, Refusal
from ops.dsl.sequences import items
from ops.dsl.values import Array, Builtin, describe, integer

# In NumPy, what these give shares its memory with what they take.
VIEWS = {"[]", "T", "mT", "reshape", "ravel", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "flip"}


METHODS: dict[str, Any] = {"append": list.append, "extend": list.extend, "insert": list.insert, "pop": list.pop}


class Mutations:
    def __init__(self, builder: Builder) -> None:
        self.b = builder
        # Stands for the call of a function that is being interpreted.
        self.frame: object = None
        self._owners: dict[int, tuple[list[Any], object, int]] = {}
        self._bases: dict[Array, Array] = {}
        self._overwritten: set[Array] = set()

    def claimed(self, value: Any) -> Any:
        """A list belongs to the function that first names it, under the conditions that hold there."""
        if isinstance(value, list):
            self._owners.setdefault(id(value), (value, self.frame, len(self.b.guards)))
        return value

    def _changing(self, value: list[Any]) -> list[Any]:
        if self._owners.get(id(value), (value, self.frame, len(self.b.guards)))[1:] != (self.frame, len(self.b.guards)):
            rule = "only the function that made a list can change it, where no condition varies"
            raise NotStatic(f"{rule}; make a new one")
        return value

    def method(self, owner: list[Any], name: str) -> Builtin:
        def call(b: Builder, *values: Any) -> Any:
            given = [list(items(b, *values))] if name == "extend" else values
            return METHODS[name](self._changing(owner), *given)

        return Builtin(name, call)

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        if not isinstance(owner, list):
            fix = "build a new one with compute or where" if isinstance(owner, Array) else "make it a list first"
            raise Refusal(f"an item of {describe(owner)} cannot be set; {fix}")
        if not -len(owner) <= (at := integer(key, "an index")) < len(owner):
            raise Refusal(f"there is no item {at} among {len(owner)}; append it", code="bad_index")
        self._changing(owner)[at] = value

    def noting(self, how: str, source: Any, found: Any) -> Any:
        """Remember that `found` is a view. A method's tensor is seen before the method is called."""
        if how in VIEWS and isinstance(found, Builtin):
            return Builtin(how, lambda b, *values, **named: self.noting(how, source, found.called(b, values, named)))
        source = source[0] if isinstance(source, list) and source and how != "[]" else source
        if how in VIEWS and isinstance(source, Array) and isinstance(found, Array) and found.ndim:
            self._bases[found] = self._bases.get(source, source)
        return found

    def overwrite(self, old: Array) -> None:
        self._overwritten.add(self._bases.get(old, old))

    def current(self, name: str, value: Any) -> Any:
        if isinstance(value, Array) and self._bases.get(value, value) in self._overwritten:
            problem = f'"{name}" shares its values with a tensor that was changed in place'
            raise Refusal(f"{problem}; write y = y + ... for y += ...")
        return value
