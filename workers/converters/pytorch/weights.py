"""The parameters, buffers and constants of a program, as views of the archive's bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from opforge.plugin import DTYPES
from workers.converters.pytorch.archive import Archive
from workers.converters.pytorch.program import Meta, read_meta
from workers.graph.refusals import bad_file, damaged

SAVE_AGAIN = "load it in PyTorch 2.9 or later, or export the model there, and save it with torch.export.save"
FOLDERS = ("weights", "constants")


@dataclass(frozen=True)
class Payload:
    """Tied weights have equal payloads."""

    entry: str
    meta: Meta | None
    is_pickled: bool


def read_payloads(archive: Archive, model: str) -> dict[str, Payload]:
    """By the names that the module has for them."""
    payloads = {}
    for folder in FOLDERS:
        config = f"data/{folder}/{model}_{folder}_config.json"
        if config not in archive.names and f"data/{folder}/{model}.pt" in archive.names:
            problem = f"has its {folder} in a pickle, as PyTorch 2.8 wrote them, and no pickle is loaded"
            raise bad_file(archive.file, f"{problem}; {SAVE_AGAIN}", "unsupported_format")
        for name, each in archive.read_json(config)["config"].items():
            meta = read_meta(each["tensor_meta"]) if each["tensor_meta"] else None
            payloads[name] = Payload(f"data/{folder}/{each['path_name']}", meta, bool(each["use_pickle"]))
    return payloads


class Weights(Mapping[str, np.ndarray]):
    """By their names in the graph. Each is read on first use, so one that is not needed is not refused."""

    def __init__(self, archive: Archive, payloads: Mapping[str, Payload]) -> None:
        self._file, self._payloads = archive.file, payloads
        self._storage, self._array = cache(archive.read), cache(self._read)

    def __iter__(self) -> Iterator[str]:
        return iter(self._payloads)

    def __len__(self) -> int:
        return len(self._payloads)

    def __contains__(self, name: object) -> bool:
        return name in self._payloads

    def __getitem__(self, name: str) -> np.ndarray:
        return self._array(name)

    def _read(self, name: str) -> np.ndarray:
        payload = self._payloads[name]
        if payload.is_pickled or payload.meta is None:
            problem = (
                f'has "{name}" as a pickle, as a tensor subclass or a custom object is saved, and no pickle is loaded'
            )
            raise bad_file(self._file, f"{problem}; export the model with plain tensors", "unsupported_format")
        meta: Any = payload.meta
        if meta.dtype not in (*DTYPES, "complex64", "complex128"):
            problem = f'has the {meta.dtype} weight "{name}", a type that is not supported; export it in float32'
            raise bad_file(self._file, problem, "unsupported_format")
        if 0 in meta.sizes:
            return np.zeros(meta.sizes, meta.dtype)
        storage, itemsize = self._storage(payload.entry), np.dtype(meta.dtype).itemsize
        if not storage.size:
            problem = f'has no values for "{name}", as when a model is exported on the meta device'
            raise bad_file(self._file, f"{problem}; export it with its weights loaded")
        try:
            # NumPy checks the bounds, but its sums may overflow.
            last = meta.offset + sum((size - 1) * stride for size, stride in zip(meta.sizes, meta.strides, strict=True))
            if min(meta.offset, *meta.strides, 0) < 0 or (last + 1) * itemsize > len(storage):
                raise ValueError
            strides = [stride * itemsize for stride in meta.strides]
            array = np.ndarray(meta.sizes, meta.dtype, storage, meta.offset * itemsize, strides)
        except (TypeError, ValueError, OverflowError):
            raise damaged(self._file, f'has {len(storage)} bytes for "{name}", which do not fit its shape') from None
        return array if array.flags.aligned else array.copy()
