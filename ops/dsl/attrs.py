"""An attr's type comes from its annotation, or else from its default."""

import ast
import math
import operator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from opforge.errors import invalid
from ops.dsl.refusals import Refusal
from ops.dsl.syntax import MAX_INTEGER_BITS

MAX_ITEMS = 4096
# JSON has no such numbers.
NON_FINITE = ("nan", "inf", "-inf")
SCALARS = {"bool": bool, "int": int, "float": float, "str": str}
SEQUENCES = {"list", "tuple", "List", "Tuple", "Sequence"}
REQUIRED: Any = object()


@dataclass(frozen=True)
class Attr:
    """`type` is a Python type: `bool`, `int`, `float`, `str`, a `list` or union of those, a `Literal`, or `Any`."""

    name: str
    type: Any
    default: Any = REQUIRED

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    def checked(self, value: Any) -> Any:
        """Model files have no bools or tuples, and some have only floats, so what is exactly convertible is taken."""
        field = f"attrs.{self.name}"
        if not is_plain(value):
            problem = f"must be a number of up to {MAX_INTEGER_BITS} bits, a string, or up to {MAX_ITEMS} of them"
            raise invalid("bad_attr", field, problem)
        is_text = self.type in (str, str | None, list[str])
        for spelling in (_respelled(value, is_text), _respelled(value, is_text, int), _respelled(value, is_text, bool)):
            try:
                return _adapter(self.type).validate_python(spelling)
            except ValidationError:
                continue
        wanted = self.type.__name__ if self.type in SCALARS.values() else str(self.type).replace("typing.", "")
        raise invalid("bad_attr", field, f"must be {wanted}, not {str(value)[:100]!r}; change it")

    def schema(self) -> dict[str, Any]:
        return _adapter(self.type).json_schema() | ({} if self.required else {"default": as_json(self.default)})


def as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def make_attr(parameter: ast.arg, default: Any) -> Attr:
    if not is_plain(None if default is REQUIRED else default):
        raise Refusal("an attr's default must be a number, a bool, a string, None or a list; change it", parameter)
    kind = (parameter.annotation and _annotated(parameter.annotation)) or _type_of(default)
    attr = Attr(parameter.arg, kind | None if default is None and kind is not Any else kind)
    if default is REQUIRED:
        return attr
    try:
        return Attr(attr.name, attr.type, attr.checked(default))
    except Exception as error:
        raise Refusal(f"the default of {error}".replace("attrs.", ""), parameter) from None


def _annotated(node: ast.expr) -> Any:
    """None for an annotation that says nothing we know."""
    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            return list[Any] if name in SEQUENCES else SCALARS.get(name)
        case ast.Constant(value=None):
            return type(None)
        case ast.BinOp(op=ast.BitOr()):
            return _union([_annotated(node.left), _annotated(node.right)])
        case ast.Subscript(value=ast.Name(id=name) | ast.Attribute(attr=name)):
            items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            values = tuple(item.value for item in items if isinstance(item, ast.Constant))
            if name == "Literal" and items and len(values) == len(items) and ... not in values:
                return Literal[values]
            inner = _union([_annotated(item) for item in items if getattr(item, "value", None) is not ...])
            if name in SEQUENCES:
                return list[inner or Any]  # type: ignore[misc]
            return {"Optional": inner and inner | None, "Union": inner}.get(name)
    return None


def _union(kinds: list[Any]) -> Any:
    return reduce(operator.or_, kinds) if kinds and all(kinds) else None


def _type_of(default: Any) -> Any:
    if isinstance(default, list | tuple):
        kinds = {_type_of(item) for item in default}
        return list[kinds.pop() if len(kinds) == 1 else Any]  # type: ignore[misc]
    # `beta=1` often means a float.
    return {bool: bool, int: int | float, float: float, str: str}.get(type(default), Any)


def is_plain(value: Any, room: list[int] | None = None, depth: int = 0) -> bool:
    """Whether it is small, and JSON can say it."""
    room = room or [MAX_ITEMS + 2]
    room[0] -= 1
    if isinstance(value, list | tuple):
        return depth < 8 and all(room[0] > 0 and is_plain(item, room, depth + 1) for item in value)
    if isinstance(value, int):
        return value.bit_length() <= MAX_INTEGER_BITS
    return value is None or isinstance(value, float) or (isinstance(value, str) and len(value) <= MAX_ITEMS)


def _respelled(value: Any, is_text: bool, exactly: type | None = None) -> Any:
    if isinstance(value, list | tuple):
        return [_respelled(item, is_text, exactly) for item in value]
    if exactly and type(value) in (int, float) and abs(value) < 2**63 and exactly(value) == value:
        return exactly(value)
    return float(value) if value in NON_FINITE and not is_text else value


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(strict=True))
