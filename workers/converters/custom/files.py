"""The functions that a conversion is given: in `.py` files among its uploads, and as saved ops."""

import json
from dataclasses import dataclass, field
from typing import Any

from opforge.plugin import Registry
from opforge.specs import has_mappings
from ops.dsl.source import Function
from ops.mappings import MAX_FILE_BYTES, SAVED_OPS_FILE, Key, at_mapping, mapped_by, names_for
from ops.tvm_code.source import parse_file
from workers.converters.common.uploads import Uploads
from workers.graph.refusals import bad_file


@dataclass
class Functions:
    """An upload's mapping comes before a saved op's."""

    registry: Registry
    uploaded: dict[Key, Function] = field(default_factory=dict)
    # Each saved op is parsed only when it is needed, so that one of them cannot fail every conversion.
    saved: dict[Key, dict[str, Any]] = field(default_factory=dict)
    # The hashes of the saved ops that were needed, by name.
    saved_in_use: dict[str, str] = field(default_factory=dict)
    without_mappings: list[str] = field(default_factory=list)

    @property
    def keys(self) -> set[Key]:
        return {*self.uploaded, *self.saved}

    def key_for(self, format_name: str, node_type: str) -> Key | None:
        keys = [(format_name, name) for name in names_for(format_name, node_type)]
        return next((key for table in (self.uploaded, self.saved) for key in keys if key in table), None)

    def function(self, key: Key) -> Function:
        if key in self.uploaded:
            return self.uploaded[key]
        saved = self.saved[key]
        self.saved_in_use[saved["name"]] = saved["sha256"]
        source = parse_file(
            saved["source"], f'the saved op "{saved["name"]}"', saved.get("language"), saved.get("entry")
        )
        return mapped_by(source, self.registry)[key]


def take_functions(uploads: Uploads, registry: Registry, may_bring_code: bool) -> Functions:
    """Read them, and leave the model's own files. A saved op's code was allowed when it was saved."""
    functions, names = Functions(registry), uploads.ending(".py")
    if saved_file := uploads.paths.pop(SAVED_OPS_FILE, None):
        functions.saved = {(key[0], key[1]): op for op in json.loads(saved_file.read_bytes()) for key in op["maps"]}
    for name in sorted(names):
        with uploads.paths.pop(name).open("rb") as file:
            data = file.read(MAX_FILE_BYTES)
        if not has_mappings(data):
            functions.without_mappings.append(name)
            continue
        if b"\0" in data:
            raise bad_file(name, "is binary or UTF-16; save it as UTF-8", "bad_source")
        source = parse_file(data.decode("utf-8-sig", "replace"), name)
        if source.language and not may_bring_code:
            raise bad_file(name, 'is TVM code, which needs the scope "code"; use a token that has it', "forbidden")
        for key, function in mapped_by(source, registry).items():
            first = functions.uploaded.setdefault(key, function)
            if first.source.digest != function.source.digest:
                raise at_mapping(function, f'"{first.source.lines.label}" maps "{key[1]}" too; keep one of them')
    if names and not uploads.paths:
        raise bad_file(names[0], "came without a model; send them together", "missing_file")
    return functions
