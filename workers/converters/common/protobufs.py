"""Declare the protobuf fields that a reader needs, so that no framework and no generated code is required."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto


@dataclass(frozen=True)
class Enum:
    numbers: Mapping[str, int]


def enum(*names: str, **numbers: int) -> Enum:
    """Values that count from 0, and then any that have numbers of their own."""
    return Enum({name: number for number, name in enumerate(names)} | numbers)


def declare(package: str, types: Mapping[str, Enum | Mapping[str, tuple[Any, ...]]]) -> dict[str, Any]:
    """The proto2 message classes, by name.

    A field is `name: (number, type)` or `(number, type, default)`. Its type is a scalar's name or a key of `types`,
    with `[]` after a repeated one. A map is a repeated message of `key` and `value`.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    for name, members in types.items():
        message = file.message_type.add(name=name)
        if isinstance(members, Enum):
            # Inside a message of its own, since the values of sibling enums share one scope.
            values = message.enum_type.add(name="Values")
            for label, number in members.numbers.items():
                values.value.add(name=label, number=number)
            continue
        for label, (number, spelling, *default) in members.items():
            kind = spelling.removesuffix("[]")
            entry = message.field.add(name=label, number=number)
            entry.label = Field.LABEL_OPTIONAL if kind == spelling else Field.LABEL_REPEATED
            if kind in types:
                entry.type_name = f".{package}.{kind}" + ".Values" * isinstance(types[kind], Enum)
                entry.type = Field.TYPE_ENUM if isinstance(types[kind], Enum) else Field.TYPE_MESSAGE
            else:
                entry.type = getattr(Field, f"TYPE_{kind.upper()}")
            if default:
                entry.default_value = str(default[0]).lower() if kind == "bool" else str(default[0])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}")) for name in types}
