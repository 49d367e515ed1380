"""Declare the FlatBuffers tables that a reader needs, and decode them to dicts without trusting any offset."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flatbuffers import flexbuffers, number_types
from flatbuffers.table import Table

Fields = dict[str, Any]
# A vtable starts with its own size and its table's, and then has two bytes for each field.
FIRST_SLOT, SLOT_BYTES, OFFSET_BYTES = 4, 2, 4
# Tables may share what they point to, so a small file could otherwise decode to a huge model.
MAX_ITEMS_PER_BYTE = 4
MAX_FLEXIBLE_KEYS = 256
DECODING_ERRORS = (struct.error, TypeError, ValueError, LookupError, OverflowError, AssertionError)


class TooLarge(Exception):
    """A valid file may be past our limits."""


class Malformed(Exception):
    """Its text goes on from the file's name."""


@dataclass(frozen=True)
class Scalar:
    """An enum has `labels`, which count from 0."""

    flags: Any
    default: Any = 0
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Vector:
    """Of scalars, which become a view of the file, or of tables."""

    item: "Scalar | Layout"


@dataclass(frozen=True)
class Union:
    """The field before it says which member it is. A member's undeclared fields appear too, as `field_N`."""

    members: Mapping[int, "Layout"]


class Text:
    pass


# A table's fields in the order of their slots. None is a field that is not read.
Layout = Mapping[str, "Scalar | Vector | Union | Text | Layout | None"]

BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT32, INT64, FLOAT32 = (
    Scalar(getattr(number_types, f"{name}Flags"))
    for name in ("Bool", "Uint8", "Uint16", "Uint32", "Uint64", "Int8", "Int32", "Int64", "Float32")
)
TEXT, BYTES = Text(), Vector(UINT8)


def enum(*labels: str) -> Scalar:
    return Scalar(INT8.flags, labels=labels)


def decode(data: bytes, root: Layout) -> Fields:
    """An absent scalar has its default, an absent vector or text is empty, and an absent table is None."""
    try:
        return _Decoder(data).table(Table(data, 0).Indirect(0), root)
    except DECODING_ERRORS:
        raise Malformed("is cut short or damaged") from None


def flexible_map(data: bytes) -> Fields | None:
    """The entries of a FlexBuffers map of plain values, or None for any other bytes."""
    try:
        entries = flexbuffers.GetRoot(data).AsMap
        if len(entries) > MAX_FLEXIBLE_KEYS:
            return None
        values = {entries.Keys[at].AsKey: entries[at] for at in range(len(entries))}
        if all(map(_is_plain, values.values())):
            return {key: each.Value for key, each in values.items()}
    except DECODING_ERRORS:
        pass
    return None


def _is_plain(value: Any) -> bool:
    """A number, a string, or a short vector of those."""
    vector = value.AsVector if value.IsVector else value.AsTypedVector if value.IsTypedVector else None
    if value.IsFixedTypedVector:
        return True
    items = [value] if vector is None else (vector[at] for at in range(len(vector)))
    is_short = vector is None or len(vector) <= MAX_FLEXIBLE_KEYS
    return is_short and all(each.IsNumeric or each.IsBool or each.IsString for each in items)


class _Decoder:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.items_left = MAX_ITEMS_PER_BYTE * len(data)

    def table(self, position: int, layout: Layout) -> Fields:
        self._count(len(layout))
        table, fields, previous = Table(self.data, position), {}, None
        for slot, (name, kind) in enumerate(layout.items()):
            if kind is not None:
                offset = table.Offset(FIRST_SLOT + SLOT_BYTES * slot)
                previous = fields[name] = self._field(table, offset, kind, previous)
        return fields

    def _field(self, table: Table, offset: int, kind: Any, previous: Any) -> Any:
        if isinstance(kind, Scalar):
            number = table.Get(kind.flags, table.Pos + offset) if offset else kind.flags.py_type(kind.default)
            return dict(enumerate(kind.labels)).get(number, f"number {number}") if kind.labels else number
        if isinstance(kind, Text):
            text = self._vector(table, offset, UINT8).tobytes()
            self._count(len(text))
            return text.decode(errors="backslashreplace")
        if isinstance(kind, Vector):
            return self._vector(table, offset, kind.item)
        if not offset:
            return None
        position = table.Indirect(table.Pos + offset)
        if isinstance(kind, Union):
            return self._member(position, kind.members.get(previous, {}))
        return self.table(position, kind)

    def _vector(self, table: Table, offset: int, item: Scalar | Layout) -> Any:
        if not isinstance(item, Scalar):
            start, count = (table.Vector(offset), table.VectorLen(offset)) if offset else (0, 0)
            return [self.table(table.Indirect(start + OFFSET_BYTES * at), item) for at in range(count)]
        if not offset:
            return np.empty(0, number_types.to_numpy_type(item.flags))
        view = table.GetVectorAsNumpy(item.flags, offset)
        if item is not UINT8:
            self._count(len(view))
        return view

    def _member(self, position: int, layout: Layout) -> Fields:
        table = Table(self.data, position)
        vtable = position - table.Get(number_types.SOffsetTFlags, position)
        slots = range(len(layout), (table.Get(number_types.VOffsetTFlags, vtable) - FIRST_SLOT) // SLOT_BYTES)
        self._count(len(slots))
        undeclared = {f"field_{slot}": True for slot in slots if table.Offset(FIRST_SLOT + SLOT_BYTES * slot)}
        return self.table(position, layout) | undeclared

    def _count(self, items: int) -> None:
        self.items_left -= items
        if self.items_left < 0:
            raise Malformed("describes more than it has room for")
