"""A run's record as a table, for people."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ABOUT_THE_RECORD = ("fn", "frame_id", "engines", "picture", "files", "error")
# Past these, a value is shown as its size.
MAX_ROWS, MAX_NUMBERS_IN_A_CELL = 1000, 16


@dataclass(frozen=True)
class Table:
    """The lists that have an item for each thing found are its columns, with the words first. The rest are facts."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    facts: dict[str, str]

    @staticmethod
    def count_in(record: Mapping[str, Any]) -> int:
        """How many things were found."""
        lists = (value for key, value in record.items() if key not in ABOUT_THE_RECORD and _is_column(key, value))
        return max(map(len, lists), default=0)

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Table":
        values = {key: value for key, value in record.items() if key not in ABOUT_THE_RECORD}
        lists = {key: value for key, value in values.items() if _is_column(key, value)}
        count = cls.count_in(record)
        columns = [key for key, value in lists.items() if len(value) == count]
        columns.sort(key=lambda key: (_shape(lists[key][:1])[1:], not _is_text(lists[key])))
        rows = [[_cell(lists[key][position]) for key in columns] for position in range(count)]
        facts = {key: _cell(value) for key, value in values.items() if key not in columns and value != []}
        frame = f", frame {record['frame_id']}" if "frame_id" in record else ""
        return cls(f"{record.get('fn')}{frame}", columns, rows, facts)


def _is_column(key: str, value: Any) -> bool:
    return isinstance(value, list) and len(value) <= MAX_ROWS and not key.endswith("_map")


def _is_text(values: list[Any]) -> bool:
    return any(isinstance(each, str) for each in values[:1])


def _shape(value: Any) -> list[int]:
    return [len(value), *(_shape(value[0]) if value else ())] if isinstance(value, list) else []


def _cell(value: Any) -> str:
    if not isinstance(value, list):
        return f"{value:.3f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
    if math.prod(shape := _shape(value)) > MAX_NUMBERS_IN_A_CELL:
        return f"{' x '.join(map(str, shape))} values"
    return f"[{', '.join(map(_cell, value))}]"
