"""Keep a large model's weights in files, so that they take memory only while a step reads them."""

import ctypes
import gc
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

# A model with fewer bytes of weights stays in memory, and so does any smaller array.
MIN_PAGED_BYTES, MIN_SPILLED_BYTES = 2**24, 2**12
# Each map holds a file open, so arrays share one of this many bytes.
MAX_SEGMENT_BYTES = 2**28
PIECE_BYTES = 2**24
ALIGNMENT = 64

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_by_file: weakref.WeakValueDictionary[tuple[int, ...], mmap.mmap] = weakref.WeakValueDictionary()


class _Segment(mmap.mmap):
    """A nameless file that arrays are added to. It goes with the last of them."""

    file: IO[bytes]
    process: int

    @classmethod
    def of_size(cls, size: int, folder: Path | None) -> "_Segment":
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as the map
        file.truncate(size)
        _maps.add(segment := cls(file.fileno(), size, access=mmap.ACCESS_READ))
        segment.file, segment.process = file, os.getpid()
        weakref.finalize(segment, file.close)
        return segment

    def has_room(self, size: int) -> bool:
        """A forked child would write over what its parent adds."""
        return self.process == os.getpid() and self.file.tell() + ALIGNMENT + size <= len(self)

    def add(self, array: np.ndarray) -> np.ndarray:
        offset = self.file.seek(-self.file.tell() % ALIGNMENT, os.SEEK_CUR)
        write_array(self.file, array)
        self.file.flush()
        return np.frombuffer(self, array.dtype, array.size, offset).reshape(array.shape)


_turn = threading.Lock()


def _in_a_file(array: np.ndarray, folder: Path | None = None) -> np.ndarray:
    with _turn:
        segments = [each for each in _maps if isinstance(each, _Segment)]
        segment = next((each for each in segments if each.has_room(array.nbytes)), None)
        if segment is None:
            # They grow with the model, since a sandbox counts even their unused ends.
            usual = min(max(MIN_PAGED_BYTES, sum(map(len, segments))), MAX_SEGMENT_BYTES)
            segment = _Segment.of_size(max(array.nbytes, usual), folder)
        return segment.add(array)


def _can_be_paged(array: np.ndarray) -> bool:
    """Not one that is paged already, nor one that repeats a value."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    is_paged = isinstance(owner, mmap.mmap) and owner in _maps and array.flags.aligned
    repeats = any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True))
    return not (is_paged or repeats or array.dtype.hasobject) and array.nbytes >= MIN_SPILLED_BYTES


def file_bytes(path: Path, offset: int, length: int) -> np.ndarray:
    """Read-only. A large file is mapped, and must not change while they are in use."""
    with path.open("rb") as file:
        facts = os.fstat(file.fileno())
        if facts.st_size < MIN_PAGED_BYTES:
            file.seek(offset)
            return np.frombuffer(file.read(length), "uint8")
        if (pages := _by_file.get(key := (facts.st_dev, facts.st_ino, facts.st_size))) is None:
            _maps.add(pages := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            _by_file[key] = pages
    return np.frombuffer(pages, "uint8", length, offset)


def paged(weights: Mapping[str, np.ndarray], folder: Path) -> dict[str, np.ndarray]:
    """The same values, read-only if they are many."""
    arrays = {id(array): array for array in weights.values() if _can_be_paged(array)}
    if sum(array.nbytes for array in arrays.values()) < MIN_PAGED_BYTES:
        return dict(weights)
    views = {key: _in_a_file(array, folder) for key, array in arrays.items()}
    return {name: views.get(id(array), array) for name, array in weights.items()}


def spilled(array: np.ndarray) -> np.ndarray:
    """For what is made of weights and then kept. If those are paged, so is this, and it is read-only."""
    return _in_a_file(array) if _maps and _can_be_paged(array) else array


def write_array(file: IO[bytes], array: np.ndarray) -> None:
    data = np.ravel(array).view("uint8").data
    for start in range(0, len(data), PIECE_BYTES):
        file.write(data[start : start + PIECE_BYTES])
        _drop_pages()


def release_memory() -> None:
    """Give back what the last step read and freed. With no large model about, that is not worth its time."""
    if not _maps:
        return
    gc.collect()
    _drop_pages()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)


def _drop_pages() -> None:
    for pages in _maps:
        pages.madvise(mmap.MADV_DONTNEED)
