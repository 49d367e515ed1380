"""Load a native bundle with our own loader. The Python file inside a bundle is never run."""

import json
import os
import platform
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

from opforge.client.folders import FILE_NAME, MANIFEST, extract
from opforge.errors import InputError
from opforge.loader import Bundle, WeightsError
from opforge.specs import is_library

ABI_VERSION = 1
RUNTIMES = {"onnx": "ONNX Runtime or OpenVINO", "openvino": "OpenVINO"}


def load(bundle: str | os.PathLike[str] | IO[bytes], threads: int = 0) -> Bundle:
    """A callable on NumPy arrays, from a bundle's folder or zip. Its library is native code, so trust its source."""
    scratch = tempfile.TemporaryDirectory(prefix="opforge-", ignore_cleanup_errors=True)
    try:
        loaded = _load(Path(bundle) if isinstance(bundle, str | os.PathLike) else bundle, Path(scratch.name), threads)
    except BaseException:
        scratch.cleanup()
        raise
    weakref.finalize(loaded, scratch.cleanup)
    return loaded


def _load(bundle: Path | IO[bytes], scratch: Path, threads: int) -> Bundle:
    copy = scratch / "bundle"
    if isinstance(bundle, Path) and bundle.is_dir():
        manifest = _native_manifest(bundle)
        copy.mkdir()
        weights = bundle / manifest["weights"] if "weights" in manifest else None
        for name in (MANIFEST, manifest["library"]):
            shutil.copyfile(bundle / name, copy / name)
    else:
        extract(bundle, copy)
        manifest, weights = _native_manifest(copy), None
    try:
        return Bundle(copy, threads, copy=False, weights=weights)
    except WeightsError as error:
        raise InputError("bad_bundle", str(error)) from None
    except (OSError, RuntimeError) as error:
        machine = f"{platform.system()} on {platform.machine()}"
        problem = f"the bundle is for {manifest['target']}, and this machine ({machine}) cannot run it"
        advice = "run it where it is meant for, or build it for a target of this machine; GET /targets lists them"
        raise InputError("not_runnable", f"{problem}; {advice}", {"cause": str(error)}) from error


def _native_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        kind, library = manifest.get("to", "native"), manifest.get("library", "")
        is_whole = FILE_NAME.fullmatch(library) and (folder / library).is_file()
        if "weights" in manifest and not FILE_NAME.fullmatch(manifest["weights"]):
            raise ValueError
    except (FileNotFoundError, ValueError, AttributeError, TypeError):
        raise InputError("bad_bundle", f'"{folder}" is not a bundle: it has no readable {MANIFEST}') from None
    if not is_library(kind):
        other = f"run its {manifest.get('model')} with {RUNTIMES[kind]}, or " if kind in RUNTIMES else ""
        problem = f'the bundle was made with "to": "{kind}" and has no library'
        raise InputError("not_runnable", f'{problem}; {other}convert the model with "to": "native"')
    if not is_whole:
        raise InputError("bad_bundle", f'the bundle lacks its library "{library}"; download it again')
    if manifest.get("abi_version") != ABI_VERSION:
        raise InputError("bad_bundle", f"the bundle has ABI version {manifest.get('abi_version')}; upgrade opforge")
    return manifest
