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
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

ENTRY_POINTS = ("create", "run", "output_shape", "set_seed", "destroy")
PAST_LIMIT = 4
ERRORS = {
    1: "the data gives an index or a size that is out of range",
    2: "a buffer is missing",
    3: "the device's driver failed",
    PAST_LIMIT: "a loop would make more passes than the max_dynamic_size that it was built with",
}
CHUNK_BYTES = 2**20


class Library:
    """It is unloaded with its last context."""

    def __init__(self, path: Path) -> None:
        # For a name that it has loaded, the system gives that library again, whatever file has the name now.
        # So each file gets a spelling of its own.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{path.stat().st_ino:b}")
        self.symbols = ctypes.CDLL(f"{path.parent}/{detour}{path.name}" if os.name == "posix" else str(path))
        unload = getattr(_ctypes, "dlclose" if os.name == "posix" else "FreeLibrary")
        weakref.finalize(self, unload, self.symbols._handle).atexit = False


class _Copy(Library):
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


def _load(path: Path, copy: bool) -> Library:
    """Contexts of the same bytes share one copy. Windows lets nobody write over a loaded library, so it needs none."""
    if copy and os.name == "posix":
        with suppress(OSError):  # The folder is read-only or full.
            if (library := _copies.get(path)) is None or not library.equals(path):
                library = _copies[path] = _Copy(path)
            return library
    return Library(path)


def _after_fork() -> None:
    """A thread that was in a call did not come along, and would never end its turn."""
    for bundle in _bundles:
        bundle._turn = threading.Lock()


if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)


def _destroy(destroy: Any, context: ctypes.c_void_p, library: Library) -> None:
    """Holding the library keeps it loaded until then."""
    destroy(context)


class Context:
    """The C ABI as it is: one context of a library whose symbols start with `name`. It checks no buffer."""

    def __init__(self, library: Library, name: str, threads: int) -> None:
        self._run, self._output_shape = library.symbols[f"{name}_run"], library.symbols[f"{name}_output_shape"]
        create, destroy = library.symbols[f"{name}_create"], library.symbols[f"{name}_destroy"]
        create.restype, self._output_shape.restype = ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64)
        self._pointer = ctypes.c_void_p(create(ctypes.c_int(threads)))
        if not self._pointer:
            raise MemoryError
        self._symbols, self._name = library.symbols, name
        self.destroy = weakref.finalize(self, _destroy, destroy, self._pointer, library)

    def bind(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> Callable[[], int]:
        """A run on these buffers, which gives its status. It keeps them and this context alive."""
        pointers = ((ctypes.c_void_p * len(side))(*(each.ctypes.data for each in side)) for side in (inputs, outputs))
        run = partial(self._run, self._pointer, *pointers)
        vars(run)["owners"] = self, *inputs, *outputs
        return run

    def set_seed(self, seed: int) -> None:
        self._symbols[f"{self._name}_set_seed"](self._pointer, ctypes.c_uint64(seed))

    def output_shape(self, position: int, rank: int) -> list[int]:
        return list(self._output_shape(self._pointer, position)[:rank])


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
        try:
            self.context = Context(library, self.manifest["name"], threads)
        except MemoryError:
            raise RuntimeError(f"this machine cannot run {target} code, or memory ran out") from None
        self._turn = threading.Lock()
        _bundles.add(self)

    def __call__(self, *inputs: Any, out: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
        """The outputs, in the manifest's order. They are written to the arrays in `out`, if given.

        A `bounded` output's array in `out` has the manifest's shape. Its result is a view of that array's start.

        NumPy has no bfloat16, so pass its bits as uint16, or an array of `ml_dtypes`. Outputs come in the same form.
        """
        arrays = [np.require(array, requirements=["C", "A"]) for array in inputs]
        ports = self.manifest["outputs"]
        bfloat16 = next((array.dtype for array in arrays if array.dtype.name == "bfloat16"), np.dtype("uint16"))
        made = (np.empty(port["shape"], bfloat16 if port["dtype"] == "bfloat16" else port["dtype"]) for port in ports)
        outputs = list(made if out is None else out)
        self._check("inputs", arrays)
        self._check("outputs", outputs)
        for position, array in enumerate(() if out is None else outputs):
            others = arrays + outputs[:position]
            if not array.flags.carray or any(np.may_share_memory(array, other) for other in others):
                raise ValueError("each array in `out` must be writable and contiguous, and overlap no other")
        with self._turn:
            if status := self._open_context().bind(arrays, outputs)():
                raise RuntimeError(f"the run failed with code {status}: {ERRORS.get(status)}")
            return [self._real_part(position, array) for position, array in enumerate(outputs)]

    def set_seed(self, seed: int) -> None:
        """For a model that draws random numbers. After the same seed, its runs draw the same ones."""
        if not 0 <= seed < 2**64:
            raise ValueError(f"a seed is from 0 up to 2**64, not {seed}")
        with self._turn:
            self._open_context().set_seed(seed)

    def _open_context(self) -> Context:
        if not self.context.destroy.alive:
            raise RuntimeError("this bundle is closed")
        return self.context

    def _real_part(self, position: int, array: np.ndarray) -> np.ndarray:
        if not self.manifest["outputs"][position].get("bounded"):
            return array
        shape = self.context.output_shape(position, array.ndim)
        return array.reshape(-1)[: math.prod(shape)].reshape(shape)

    def _check(self, side: str, arrays: list[np.ndarray]) -> None:
        ports = self.manifest[side]
        if len(arrays) != len(ports):
            raise TypeError(f"the {side} are {[port['name'] for port in ports]}, but {len(arrays)} were given")
        for port, array in zip(ports, arrays, strict=True):
            names = ("bfloat16", "uint16") if port["dtype"] == "bfloat16" else (port["dtype"],)
            if array.dtype.name not in names or not array.dtype.isnative or list(array.shape) != port["shape"]:
                raise ValueError(
                    f"{port['name']} must be {port['dtype']}{port['shape']}, not {array.dtype}{list(array.shape)}"
                )

    def close(self) -> None:
        with self._turn:
            self.context.destroy()

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
