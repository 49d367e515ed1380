"""opforge.lock: the hash of each request, and of the files that it gave."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from opforge.client.folders import FILE_NAME, MANIFEST, replacing
from opforge.client.transport import to_json
from opforge.client.uploads import Uploads
from opforge.errors import InputError
from opforge.project.config import Entry, read_toml

HEADER = "# Written by `opforge build`. Commit it; `opforge build --locked` checks it.\nversion = 1\n"

FileName = Annotated[str, Field(pattern=f"^{FILE_NAME.pattern}$")]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Locked(BaseModel):
    """`target` is what the service built for, which says what "host" meant."""

    request: Sha256
    target: FileName | None = None
    files: dict[FileName, Sha256]

    @classmethod
    def of(cls, request: str, manifest: Mapping[str, Any], hashes: Mapping[str, str]) -> "Locked":
        """Without the manifest, whose timings and versions may differ between equal builds."""
        keys = ("library", "static_library", "import_library", "header", "weights")
        code = [manifest[key] for key in keys if key in manifest]
        names = code if "library" in manifest else hashes.keys() - {MANIFEST}
        return cls(request=request, target=manifest.get("target"), files={name: hashes[name] for name in names})

    def difference(self, locked: "Locked | None") -> str | None:
        if cause := request_difference(self.request, locked):
            return cause
        assert locked is not None
        if self.target != locked.target:
            return f"the service built it for {self.target}, not {locked.target}; name that target in place of host"
        names = sorted({name for name, _ in self.files.items() ^ locked.files.items()})
        cause = "the service's compiler or a saved op has changed"
        return f"the same request gave another {', '.join(names)}: {cause}" if names else None


class _File(BaseModel):
    version: Literal[1]
    bundles: dict[Annotated[str, Field(pattern=f"^{FILE_NAME.pattern}/{FILE_NAME.pattern}$")], Locked] = {}


def request_hash(entry: Entry, uploads: Uploads | None) -> str:
    """Made without the service, so that a stale lock fails before anything is built."""
    files = {name: each.sha256 for name, each in uploads.by_name.items()} if uploads else {}
    return hashlib.sha256(to_json([entry.request, files]).encode()).hexdigest()


def request_difference(request: str, locked: Locked | None) -> str | None:
    if locked is None:
        return "it is not in the lock"
    return None if request == locked.request else "its options or its files have changed"


def read_lock(path: Path) -> dict[str, Locked]:
    try:
        return _File.model_validate(read_toml(path)).bundles if path.exists() else {}
    except (InputError, ValidationError):
        problem = f'"{path}" is damaged, has a merge conflict, or is from a newer opforge'
        raise InputError("bad_lock", f"{problem}; restore it, or delete it and run `opforge build`") from None


def write_lock(path: Path, bundles: Mapping[str, Locked]) -> None:
    lines = [HEADER]
    for key, locked in sorted(bundles.items()):
        pairs = {"request": locked.request} | ({"target": locked.target} if locked.target else {})
        pairs |= {f"files.{json.dumps(name)}": sha256 for name, sha256 in sorted(locked.files.items())}
        lines += [f"[bundles.{json.dumps(key)}]", *(f"{name} = {json.dumps(text)}" for name, text in pairs.items()), ""]
    with replacing(path) as file:
        file.write("\n".join(lines).encode())
