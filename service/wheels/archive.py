"""A wheel's zip, whose size is known before its first byte. `ZipFile` could write that only to a file that seeks."""

import base64
import hashlib
import io
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import IO

from service.store.blobs import CHUNK_BYTES


@dataclass(frozen=True)
class Member:
    path: str
    size: int
    crc: int
    open: Callable[[], IO[bytes]]

    @classmethod
    def of(cls, path: str, data: bytes) -> "Member":
        return cls(path, len(data), zlib.crc32(data), partial(io.BytesIO, data))

    def entry(self, offset: int = 0) -> zipfile.ZipInfo:
        """Not compressed, since most of a wheel is weights."""
        entry = zipfile.ZipInfo(self.path)
        entry.external_attr, entry.header_offset, entry.CRC = 0o100644 << 16, offset, self.crc
        entry.file_size = entry.compress_size = self.size
        return entry

    @property
    def header(self) -> bytes:
        return self.entry().FileHeader()


class _Tail(io.BytesIO):
    """The end of a file, of which `start` bytes went elsewhere."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        raise io.UnsupportedOperation


class Archive:
    """The members, and then their hashes in the file `record`."""

    def __init__(self, members: Sequence[Member], record: str) -> None:
        self._members, self._record = members, record
        self._offsets = [0, *accumulate(len(each.header) + each.size for each in members)]
        self.size = self._offsets[-1] + len(self._ending([hashlib.sha256().digest()] * len(members)))

    def read(self, part: range) -> Iterator[bytes]:
        """What lies before `part` is read too, for its hashes."""
        at = 0
        for chunk in self._chunks():
            if wanted := chunk[max(part.start - at, 0) : part.stop - at]:
                yield wanted
            if (at := at + len(chunk)) >= part.stop:
                return

    def _chunks(self) -> Iterator[bytes]:
        digests = []
        for member in self._members:
            digests.append((yield from _stored(member)))
        yield self._ending(digests)

    def _ending(self, digests: Sequence[bytes]) -> bytes:
        """The record, and the zip's directory."""
        hashes = (base64.urlsafe_b64encode(each).decode().rstrip("=") for each in digests)
        lines = (f"{each.path},sha256={own},{each.size}\n" for each, own in zip(self._members, hashes, strict=True))
        data = f"{''.join(lines)}{self._record},,\n".encode()
        record, tail = Member.of(self._record, data), _Tail(self._offsets[-1])
        tail.write(record.header + data)
        with zipfile.ZipFile(tail, "w") as directory:
            directory.filelist += map(Member.entry, [*self._members, record], self._offsets)
        return tail.getvalue()


def _stored(member: Member) -> Generator[bytes, None, bytes]:
    """It returns the hash."""
    digest = hashlib.sha256()
    yield member.header
    with member.open() as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
            yield chunk
    return digest.digest()
