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
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

ENTRY_POINTS = (
    "create",
    "create_from_file",
    "create_from_memory",
    "set_dims",
    "run",
    "output_shape",
    "set_seed",
    "reset",
    "destroy",
)
PAST_LIMIT, BAD_DIMS, WEIGHTS_MISSING, WEIGHTS_MISMATCH, STATE_FULL = 4, 5, 6, 7, 9
ERRORS = {
    1: "the data gives an index or a size that is out of range",
    2: "a buffer is missing",
    3: "the device's driver failed",
    PAST_LIMIT: "a size or a count of passes is past the max_dynamic_size that it was built with",
    BAD_DIMS: "the model cannot run with these sizes, or they do not follow on from its state",
    STATE_FULL: "the state is full; call reset(), or build it with a larger max",
}
CHUNK_BYTES = 2**20
# As in dlpack.h: the kinds of dtype by their codes; the CPU's memory, plain or pinned by a GPU; and two flags.
DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
DLPACK_BOOL, DLPACK_HOST_DEVICES, DLPACK_READ_ONLY, DLPACK_COPIED = 6, (1, 3, 11), 1, 2


class WeightsError(RuntimeError):
    """A bundle's weights file is missing, or is not the one that was built with its library."""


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


def _create(library: Library, name: str, threads: int, weights: Path | None) -> ctypes.c_void_p:
    create = library.symbols[f"{name}_create_from_file" if weights else f"{name}_create"]
    create.restype, error = ctypes.c_void_p, ctypes.c_int()
    arguments = (os.fsencode(weights), ctypes.byref(error)) if weights else ()
    if context := create(ctypes.c_int(threads), *arguments):
        return ctypes.c_void_p(context)
    if weights and error.value in (WEIGHTS_MISSING, WEIGHTS_MISMATCH):
        problem = "cannot be read" if weights.exists() else "is missing"
        problem = "is cut short, or is another build's" if error.value == WEIGHTS_MISMATCH else problem
        raise WeightsError(f'the weights file "{weights}" {problem}; use the one that came with the library')
    raise MemoryError


class Context:
    """The C ABI as it is: one context of a library whose symbols start with `name`. It checks no buffer."""

    def __init__(self, library: Library, name: str, threads: int, weights: Path | None = None) -> None:
        self._run, self._output_shape = library.symbols[f"{name}_run"], library.symbols[f"{name}_output_shape"]
        destroy, self._output_shape.restype = library.symbols[f"{name}_destroy"], ctypes.POINTER(ctypes.c_int64)
        self._pointer = _create(library, name, threads, weights)
        self._symbols, self._name = library.symbols, name
        self.destroy = weakref.finalize(self, _destroy, destroy, self._pointer, library)

    def bind(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> Callable[[], int]:
        """A run on these buffers, which gives its status. It keeps them and this context alive."""
        pointers = ((ctypes.c_void_p * len(side))(*(each.ctypes.data for each in side)) for side in (inputs, outputs))
        run = partial(self._run, self._pointer, *pointers)
        vars(run)["owners"] = self, *inputs, *outputs
        return run

    def set_dims(self, sizes: Sequence[int]) -> int:
        """It gives the status."""
        return int(self._symbols[f"{self._name}_set_dims"](self._pointer, (ctypes.c_int64 * len(sizes))(*sizes)))

    def set_seed(self, seed: int) -> None:
        self._symbols[f"{self._name}_set_seed"](self._pointer, ctypes.c_uint64(seed))

    def reset(self) -> None:
        self._symbols[f"{self._name}_reset"](self._pointer)

    def output_shape(self, position: int, rank: int) -> list[int]:
        return list(self._output_shape(self._pointer, position)[:rank])


def why_not_runnable(folder: str | Path) -> str | None:
    """Whether this machine can load a bundle's library, and has its instructions. A weights file is not opened."""
    manifest = json.loads(Path(folder, "manifest.json").read_bytes())
    try:
        library = Library(Path(folder, manifest["library"]).resolve(strict=True))
        Context(library, manifest["name"], 1, Path(os.devnull) if "weights" in manifest else None).destroy()
    except OSError as error:
        return f"this Python cannot load a library for {manifest['target']}: {error}"
    except MemoryError:
        return f"this machine's CPU lacks the instructions of {manifest['target']}, or memory ran out"
    except WeightsError:  # The CPU is checked first.
        pass
    return None


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


class _Borrowed:
    """A DLPack tensor's memory, for NumPy. `np.from_dlpack` takes no bfloat16, and in older versions only reads.

    The capsule is never marked as used, so it gives the memory back when it goes, with the last view of this.
    """

    def __init__(self, tensor: Any) -> None:
        try:
            self._capsule = tensor.__dlpack__(max_version=(1, 0))
        except TypeError:  # It is from before DLPack 1.0.
            self._capsule = tensor.__dlpack__()
        name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(self._capsule, name(self._capsule))
        if name(self._capsule) == b"dltensor_versioned":
            managed = _DLManagedTensorVersioned.from_address(address)
            if managed.version[0] != 1:
                raise BufferError(f"it has version {managed.version[0]} of DLPack")
            own, flags = managed.tensor, managed.flags
        else:
            own, flags = _DLTensor.from_address(address), 0
        if own.device_type not in DLPACK_HOST_DEVICES:
            raise BufferError("it is not in the CPU's memory")
        if own.lanes != 1 or own.bits % 8 or own.code not in (*DLPACK_KINDS, DLPACK_BOOL):
            raise BufferError("NumPy has no such dtype")
        self.dtype = "bool" if own.code == DLPACK_BOOL else f"{DLPACK_KINDS[own.code]}{own.bits}"
        shape, dtype = tuple(own.shape[: own.ndim]), np.dtype(self.dtype.replace("bfloat", "uint"))
        if not own.data and math.prod(shape):
            raise BufferError("it has no memory")
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "strides": tuple(each * dtype.itemsize for each in own.strides[: own.ndim]) if own.strides else None,
            # An empty tensor may have no address. What is written to a copy would be lost.
            "data": (own.data + own.byte_offset or address, bool(flags & (DLPACK_READ_ONLY | DLPACK_COPIED))),
        }


def _as_array(value: Any, port: Mapping[str, Any], is_output: bool) -> np.ndarray:
    """An output is a view of `value`. An input may be a copy."""
    if isinstance(value, np.ndarray) or not (is_output or hasattr(value, "__dlpack__")):
        return np.asanyarray(value)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{port['name']} must be a NumPy array or a DLPack tensor, not a {type(value).__name__}")
    if hasattr(value, "is_neg") and not is_output:  # PyTorch keeps a gradient and a lazy sign outside of DLPack.
        value = value.detach().resolve_neg()
    try:
        if hasattr(value, "is_neg") and value.is_neg():
            raise BufferError("it is a negated view")
        borrowed = _Borrowed(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if hasattr(value, "__array__") and not is_output:
            with suppress(Exception):  # Some frameworks copy from their device.
                return np.asarray(value)
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{port['name']} cannot be {'written' if is_output else 'read'}: {cause}") from error
    if borrowed.dtype == "bfloat16" != port["dtype"]:
        raise ValueError(f"{port['name']} must be {port['dtype']}, not bfloat16")
    return np.asarray(borrowed)


def named_shape(port: Mapping[str, Any]) -> list[int | str]:
    """With the name of each dynamic dimension in place of its largest size."""
    return [name or size for size, name in zip_longest(port["shape"], port.get("axes") or ())]


def fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(isinstance(b, str) or a == b for a, b in zip(shape, wanted, strict=True))


def dims_of(manifest: Mapping[str, Any], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The size of each dimension, in the manifest's order, from the shapes of inputs that have the right ranks."""
    found: dict[str, tuple[int, str]] = {}
    for port, shape in zip(manifest["inputs"], shapes, strict=True):
        for name, size in zip(port.get("axes") or (), shape, strict=False):
            if name is not None and found.setdefault(name, (size, port["name"]))[0] != size:
                first, other = found[name]
                raise ValueError(f"{name} is {first} in {other}, and {size} in {port['name']}; make them equal")
    for each in manifest.get("dims") or ():
        size, port_name = found[each["name"]]
        if not each["min"] <= size <= each["max"] or size % each["step"]:
            steps = f", in multiples of {each['step']}" * (each["step"] > 1)
            raise ValueError(
                f"{each['name']} is {size} in {port_name}; it must be from {each['min']} to {each['max']}{steps}"
            )
    return {each["name"]: found[each["name"]][0] for each in manifest.get("dims") or ()}


class Bundle:
    """One context of the library. It takes calls in turn; make one for each thread to run them side by side.

    It runs a copy, so the folder may be rebuilt meanwhile. With `copy=False`, processes share the file's memory.
    A weights file is always mapped, from the folder or from the path `weights`. Replace it, and never write over it.
    """

    def __init__(
        self,
        folder: str | Path = Path(__file__).parent,
        threads: int = 0,
        copy: bool = True,
        weights: str | Path | None = None,
    ) -> None:
        self.manifest = json.loads(Path(folder, "manifest.json").read_bytes())
        target = self.manifest["target"]
        try:
            library = _load(Path(folder, self.manifest["library"]).resolve(strict=True), copy)
        except OSError as error:
            raise RuntimeError(f"this Python cannot load a library for {target}: {error}") from None
        file = Path(weights or Path(folder, self.manifest["weights"])) if "weights" in self.manifest else None
        try:
            self.context = Context(library, self.manifest["name"], threads, file)
        except MemoryError:
            raise RuntimeError(f"this machine cannot run {target} code, or memory ran out") from None
        self._turn = threading.Lock()
        _bundles.add(self)

    def __call__(self, /, *inputs: Any, out: Sequence[Any] | None = None, **named: Any) -> list[np.ndarray]:
        """The outputs, in the manifest's order. They are written to the arrays in `out`, if given.

        Inputs go by position, by keyword, or in one dict by name. Dynamic dimensions are read from their shapes.

        An array in `out` has its output's shape, or the manifest's largest. The result is then a view of its start.

        A DLPack tensor, such as PyTorch's, may stand for any array. The results are NumPy arrays all the same.

        NumPy has no bfloat16, so pass its bits as uint16, or an array of `ml_dtypes`. Outputs come in the same form.
        """
        given = self._arrays("inputs", self._in_order(inputs, named))
        arrays = [np.require(array, requirements=["C", "A"]) for array in given]
        ports = self.manifest["outputs"]
        self._check("inputs", arrays, [[named_shape(port)] for port in self.manifest["inputs"]])
        dims = dims_of(self.manifest, [array.shape for array in arrays])
        bfloat16 = next((array.dtype for array in arrays if array.dtype.name == "bfloat16"), np.dtype("uint16"))
        with self._turn:
            context = self._open_context()
            if dims and context.set_dims(list(dims.values())):
                raise ValueError(f"the model cannot run with {', '.join(f'{name} = {n}' for name, n in dims.items())}")
            shapes = [context.output_shape(at, len(x["shape"])) if dims else x["shape"] for at, x in enumerate(ports)]
            if out is None:
                dtypes = (bfloat16 if port["dtype"] == "bfloat16" else port["dtype"] for port in ports)
                outputs = list(map(np.empty, shapes, dtypes))
            else:
                self._check_out(arrays, outputs := self._arrays("outputs", list(out)), shapes)
            if status := context.bind(arrays, outputs)():
                raise RuntimeError(f"the run failed with code {status}: {ERRORS.get(status)}")
            return [self._real_part(position, array) for position, array in enumerate(outputs)]

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        if len(inputs) == 1 and isinstance(first := inputs[0], Mapping):
            inputs, named = [], {**first, **named}
        names = [port["name"] for port in self.manifest["inputs"]]
        if named and set(named) != set(names[len(inputs) :]):
            raise TypeError(f"the inputs are {names}, but {len(inputs)} by position and {list(named)} were given")
        return [*inputs, *(named[name] for name in names if name in named)]

    def _arrays(self, side: str, values: Sequence[Any]) -> list[np.ndarray]:
        ports = self.manifest[side]
        if len(values) != len(ports):
            raise TypeError(f"the {side} are {[port['name'] for port in ports]}, but {len(values)} were given")
        return [_as_array(value, port, side == "outputs") for value, port in zip(values, ports, strict=True)]

    def _check_out(self, inputs: list[np.ndarray], outputs: list[np.ndarray], shapes: Sequence[list[int]]) -> None:
        self._check(
            "outputs", outputs, [[own, x["shape"]] for own, x in zip(shapes, self.manifest["outputs"], strict=True)]
        )
        for position, array in enumerate(outputs):
            others = inputs + outputs[:position]
            if not array.flags.carray or any(np.may_share_memory(array, other) for other in others):
                raise ValueError("each array in `out` must be writable and contiguous, and overlap no other")

    def set_seed(self, seed: int) -> None:
        """For a model that draws random numbers. After the same seed, its runs draw the same ones."""
        if not 0 <= seed < 2**64:
            raise ValueError(f"a seed is from 0 up to 2**64, not {seed}")
        with self._turn:
            self._open_context().set_seed(seed)

    def reset(self) -> None:
        """For a model with state, which each call otherwise takes from the one before. The next starts again."""
        with self._turn:
            context = self._open_context()
            if "state" in self.manifest:
                context.reset()

    def _open_context(self) -> Context:
        if not self.context.destroy.alive:
            raise RuntimeError("this bundle is closed")
        return self.context

    def _real_part(self, position: int, array: np.ndarray) -> np.ndarray:
        if not ("dims" in self.manifest or self.manifest["outputs"][position].get("bounded")):
            return array
        shape = self.context.output_shape(position, array.ndim)
        return array if shape == list(array.shape) else array.reshape(-1)[: math.prod(shape)].reshape(shape)

    def _check(self, side: str, arrays: list[np.ndarray], shapes: Sequence[Sequence[Sequence[int | str]]]) -> None:
        """Each array may have any of its shapes, in which a name stands for any size."""
        for port, array, allowed in zip(self.manifest[side], arrays, shapes, strict=True):
            names = ("bfloat16", "uint16") if port["dtype"] == "bfloat16" else (port["dtype"],)
            has_shape = any(fits(array.shape, shape) for shape in allowed)
            if array.dtype.name not in names or not array.dtype.isnative or not has_shape:
                wanted = f"{port['dtype']}[{', '.join(map(str, allowed[0]))}]"
                raise ValueError(f"{port['name']} must be {wanted}, not {array.dtype}{list(array.shape)}")

    def close(self) -> None:
        with self._turn:
            self.context.destroy()

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
