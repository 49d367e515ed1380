"""Keep a large model's weights in a file, so that they take memory only while a step reads them."""

import ctypes
import gc
import mmap
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

import numpy as np

from opforge.plugin import DTYPES

MIN_PAGED_BYTES = 2**24
ALIGNMENT = 64

_maps: WeakSet[mmap.mmap] = WeakSet()


def paged(weights: Mapping[str, np.ndarray], folder: Path) -> dict[str, np.ndarray]:
    """The same values, read-only. An array that repeats one value stays as it is."""
    arrays = {id(a): a for a in weights.values() if a.dtype.name in DTYPES and a.size and all(a.strides)}
    if sum(array.nbytes for array in arrays.values()) < MIN_PAGED_BYTES:
        return dict(weights)
    with tempfile.TemporaryFile(dir=folder) as file:
        offsets = {}
        for key, array in arrays.items():
            offsets[key] = file.seek(-file.tell() % ALIGNMENT, 1)
            write_array(file, array)
        file.flush()
        _maps.add(pages := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    views = {key: np.frombuffer(pages, a.dtype, a.size, offsets[key]).reshape(a.shape) for key, a in arrays.items()}
    return {name: views.get(id(array), array) for name, array in weights.items()}


def write_array(file: BinaryIO, array: np.ndarray) -> None:
    file.write(np.ravel(array).view("uint8").data)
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
