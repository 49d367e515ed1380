"""Files that users type."""

import json
import sys
from pathlib import Path
from typing import Any

from opforge.errors import InputError
from opforge.specs import imports_tvm

STANDARD_INPUT = Path("-")
MAX_BYTES = 2**26


def read_text(path: Path) -> str:
    """The same text on every system, so that it has the same hash."""
    with open(sys.stdin.fileno(), "rb", closefd=False) if path == STANDARD_INPUT else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError("too_large", f'"{path}" is over {MAX_BYTES} bytes; check that it is the right file')
    if b"\0" in data:
        raise InputError("bad_file", f'"{path}" is binary or UTF-16; save it as UTF-8')
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, subject: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise InputError("bad_json", f'{subject} gives the key "{key}" twice; keep one')
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError("bad_json", f"{subject} is not valid JSON: {error}") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), f'"{path}"')


def source_keys(text: str) -> dict[str, str]:
    """Of the op spec for a Python file."""
    return {"source": text} | ({"language": "tvm"} if imports_tvm(text) else {})
