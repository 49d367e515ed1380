"""The entries of a `.pt2`, whether it is still a zip or came unpacked."""

import json
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ops.paging import file_bytes
from workers.converters.common.uploads import Uploads
from workers.graph.refusals import bad_file, damaged

# Every archive has this entry at its root.
MARKER = "archive_format"
# Up to the lengths of the name and of the extra field, which the data follows.
LOCAL_HEADER = struct.Struct("<26xHH")
CHUNK_BYTES = 2**20


class Archive(ABC):
    """Entries are named from the root folder, which is called after the file that was saved."""

    file: str
    names: Collection[str]

    @abstractmethod
    def _read(self, name: str) -> np.ndarray: ...

    def read(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise damaged(self.file, f'lacks its entry "{name[:200]}"')
        return self._read(name)

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name).tobytes())
        except (ValueError, RecursionError) as error:
            raise damaged(self.file, f'has an entry "{name}" that is no JSON ({str(error)[:200]})') from None


class Folder(Archive):
    def __init__(self, uploads: Uploads, marker: str) -> None:
        self._uploads, self._root = uploads, marker.removesuffix(MARKER)
        self.file = self._root.rstrip("/") or marker
        self.names = {name.removeprefix(self._root) for name in uploads.paths if name.startswith(self._root)}

    def _read(self, name: str) -> np.ndarray:
        self._uploads.used.add(self._root + name)
        path = self._uploads.paths[self._root + name]
        return file_bytes(path, 0, path.stat().st_size)


class Zip(Archive):
    """An entry that is stored as it is, as PyTorch stores them all, is mapped and not copied."""

    def __init__(self, uploads: Uploads, file: str) -> None:
        self.file, self._path = file, uploads.path(file)
        with self._refusing_damage():
            self._zip = zipfile.ZipFile(self._path)
        self._entries = {each.filename.split("/", 1)[-1]: each for each in self._zip.infolist()}
        self.names = self._entries.keys()
        inflated = sum(each.file_size for each in self._entries.values() if each.compress_type != zipfile.ZIP_STORED)
        if inflated > uploads.room:
            advice = "send it as torch.export.save wrote it, or raise OPFORGE_MAX_UNPACKED_BYTES"
            raise bad_file(file, f"unpacks to {inflated} bytes, which is over the limit; {advice}", "too_large")

    def _read(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        if not entry.CRC:  # PyTorch can be told to write no checksums.
            entry.CRC = None  # type: ignore[assignment]
        with self._refusing_damage(), self._zip.open(entry) as stream:
            if entry.compress_type != zipfile.ZIP_STORED:
                return np.frombuffer(stream.read(), "uint8")
            while stream.read(CHUNK_BYTES):  # The last read checks the checksum.
                pass
            lengths = LOCAL_HEADER.unpack(file_bytes(self._path, entry.header_offset, LOCAL_HEADER.size).tobytes())
            start = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
            return file_bytes(self._path, start, min(entry.file_size, entry.compress_size))

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
            raise damaged(self.file, f"is no whole zip, as a .pt2 is ({str(error)[:200]})") from None


def open_archive(uploads: Uploads) -> Archive:
    if not uploads.ending(".pt2") and (marker := uploads.optional("the model", MARKER)):
        return Folder(uploads, marker)
    return Zip(uploads, uploads.lone("the model", ".pt2"))
