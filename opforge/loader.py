"""Call a compiled opforge bundle from Python. Needs only NumPy.

from opforge_bundle import Bundle

with Bundle() as bundle:  # The folder of this file; or give another bundle's.
    outputs = bundle(*inputs)
"""

from __future__ import annotations

import _ctypes
import ctypes
import json
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

ENTRY_POINTS = ("create", "run", "output_shape", "destroy")
ERRORS = {
    1: "the data gives an index or a size that is out of range",
    2: "a buffer is missing",
    3: "the device's driver failed",
}
CHUNK_BYTES = 2**20


class _Library:
    """It is unloaded with its last context."""

    def __init__(self, path: Path) -> None:
        # For a name that it has loaded, the system gives that library again, whatever file has the name now.
        # So each file gets a spelling of its own.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{path.stat().st_ino:b}")
        self.symbols = ctypes.CDLL(f"{path.parent}/{detour}{path.name}" if os.name == "posix" else str(path))
        unload = getattr(_ctypes, "dlclose" if os.name == "posix" else "FreeLibrary")
        weakref.finalize(self, unload, self.symbols._handle).atexit = False


class _Copy(_Library):
    """To write over a loaded file would change the code and the weights under its contexts."""

    def __init__(self, path: Path) -> None:
        # Beside it, as the folder for temporary files may be in memory, or allow no code.
        with tempfile.NamedTemporaryFile(prefix=".opforge-", dir=path.parent) as copy:
            shutil.copyfile(path, copy.name)
            super().__init__(Path(copy.name))
            self._file = os.dup(copy.fileno())
        weakref.finalize(self, os.close, self._file)

    def equals(self, path: Path) -> bool:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return size == os.fstat(self._file).st_size and all(
                file.read(CHUNK_BYTES) == os.pread(self._file, CHUNK_BYTES, at) for at in range(0, size, CHUNK_BYTES)
            )


_copies: weakref.WeakValueDictionary[Path, _Copy] = weakref.WeakValueDictionary()
_bundles: weakref.WeakSet[Bundle] = weakref.WeakSet()


def _load(path: Path, copy: bool) -> _Library:
    """Contexts of the same bytes share one copy. Windows lets nobody write over a loaded library, so it needs none."""
    if copy and os.name == "posix":
        with suppress(OSError):  # The folder is read-only or full.
            if (library := _copies.get(path)) is None or not library.equals(path):
                library = _copies[path] = _Copy(path)
            return library
    return _Library(path)


def _after_fork() -> None:
    """A thread that was in a call did not come along, and would never end its turn."""
    for bundle in _bundles:
        bundle._turn = threading.Lock()


if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)


def _destroy(destroy: Any, context: int, library: _Library) -> None:
    """Holding the library keeps it loaded until then."""
    destroy(context)


class Bundle:
    """One context of the library. It takes calls in turn; make one for each thread to run them side by side.

    It runs a copy, so the folder may be rebuilt meanwhile. With `copy=False`, processes share the file's memory.
    """

    def __init__(self, folder: str | Path = Path(__file__).parent, threads: int = 0, copy: bool = True) -> None:
        self.manifest = json.loads(Path(folder, "manifest.json").read_bytes())
        target = self.manifest["target"]
        try:
            library = _load(Path(folder, self.manifest["library"]).resolve(strict=True), copy)
        except OSError as error:
            raise RuntimeError(f"this Python cannot load a library for {target}: {error}") from None
        pointer = ctypes.c_void_p

        def function(suffix: str, result: Any, *arguments: Any) -> Any:
            symbol = library.symbols[f"{self.manifest['name']}_{suffix}"]
            symbol.restype, symbol.argtypes = result, arguments
            return symbol

        self._run = function("run", ctypes.c_int, pointer, pointer, pointer)
        self._output_shape = function("output_shape", ctypes.POINTER(ctypes.c_int64), pointer, ctypes.c_int)
        self._context = function("create", pointer, ctypes.c_int)(threads)
        if not self._context:
            raise RuntimeError(f"this machine cannot run {target} code, or memory ran out")
        self._destroy = weakref.finalize(self, _destroy, function("destroy", None, pointer), self._context, library)
        self._turn = threading.Lock()
        _bundles.add(self)

    def __call__(self, *inputs: Any, out: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
        """The outputs, in the manifest's order. They are written to the arrays in `out`, if given.

        A `bounded` output's array in `out` has the manifest's shape. Its result is a view of that array's start.
        """
        arrays = [np.require(array, requirements=["C", "A"]) for array in inputs]
        ports = self.manifest["outputs"]
        outputs = [np.empty(port["shape"], port["dtype"]) for port in ports] if out is None else list(out)
        pointers = [self._pointers("inputs", arrays), self._pointers("outputs", outputs)]
        for position, array in enumerate(() if out is None else outputs):
            if not array.flags.carray or any(
                np.may_share_memory(array, other) for other in arrays + outputs[:position]
            ):
                raise ValueError("each array in `out` must be writable and contiguous, and overlap no other")
        with self._turn:
            if not self._destroy.alive:
                raise RuntimeError("this bundle is closed")
            if status := self._run(self._context, *pointers):
                raise RuntimeError(f"the run failed with code {status}: {ERRORS.get(status)}")
            return [self._real_part(position, array) for position, array in enumerate(outputs)]

    def _real_part(self, position: int, array: np.ndarray) -> np.ndarray:
        if not self.manifest["outputs"][position].get("bounded"):
            return array
        shape = self._output_shape(self._context, position)[: array.ndim]
        return array.reshape(-1)[: math.prod(shape)].reshape(shape)

    def _pointers(self, side: str, arrays: list[np.ndarray]) -> Any:
        ports = self.manifest[side]
        if len(arrays) != len(ports):
            raise TypeError(f"the {side} are {[port['name'] for port in ports]}, but {len(arrays)} were given")
        for port, array in zip(ports, arrays, strict=True):
            if array.dtype != port["dtype"] or list(array.shape) != port["shape"]:
                raise ValueError(
                    f"{port['name']} must be {port['dtype']}{port['shape']}, not {array.dtype}{list(array.shape)}"
                )
        return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))

    def close(self) -> None:
        with self._turn:
            self._destroy()

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
