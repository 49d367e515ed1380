"""What decides an artifact's bytes, besides the request."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points, version
from pathlib import Path

from ops.plugins import PLUGIN_GROUP

LIBRARIES = ("apache-tvm", "apache-tvm-ffi", "ml-dtypes", "ziglang", "onnx", "onnxruntime", "openvino", "numpy")
OWN_MODULES = (
    "opforge.dtypes",
    "opforge.graph",
    "opforge.loader",
    "opforge.manifest",
    "opforge.plugin",
    "opforge.targets",
    "workers",
)


def _source_hash(modules: Iterable[str]) -> str:
    """By content, so that an edit counts though no version number changes."""
    digest = hashlib.sha256()
    for module in map(import_module, modules):
        folders = getattr(module, "__path__", None)
        files = (
            sorted(file for folder in folders for file in Path(folder).rglob("*"))
            if folders
            else [Path(module.__file__ or "")]
        )
        for file in files:
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


@cache
def toolchain() -> dict[str, str]:
    parts = {name: version(name) for name in LIBRARIES} | {"opforge": _source_hash(OWN_MODULES)}
    for entry in sorted(entry_points(group=PLUGIN_GROUP), key=lambda entry: entry.name):
        parts[f"plugin:{entry.name}"] = _source_hash([entry.module.partition(".")[0]])
    return parts


def toolchain_hash() -> str:
    return hashlib.sha256(json.dumps(toolchain(), sort_keys=True).encode()).hexdigest()
