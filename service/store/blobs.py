"""Bytes, in chunks under their SHA-256. They stream both ways, and each chunk is a short transaction of its own."""

import hashlib
import io
import time
from dataclasses import dataclass
from typing import Any, BinaryIO

from sqlalchemy import Engine, delete, exists, select

from service.store.database import upsert
from service.store.models import Artifact, Blob, Chunk, JobFile

CHUNK_BYTES = 2**20
UNREFERENCED_SECONDS = 3600


@dataclass(frozen=True)
class Content:
    sha256: str
    size: int

    @classmethod
    def of(cls, file: Any) -> "Content":
        file.seek(0)
        return cls(hashlib.file_digest(file, "sha256").hexdigest(), file.seek(0, io.SEEK_END))


def write(engine: Engine, content: Content, file: BinaryIO) -> None:
    """Refer to the blob only after this returns: until then it may be partial."""
    with engine.begin() as connection:
        row = upsert(connection, Blob).values(sha256=content.sha256, touched_at=time.time())
        connection.execute(row.on_conflict_do_update(index_elements=["sha256"], set_={"touched_at": time.time()}))
    file.seek(0)
    for number, data in enumerate(iter(lambda: file.read(CHUNK_BYTES), b"")):
        with engine.begin() as connection:
            connection.execute(
                upsert(connection, Chunk).on_conflict_do_nothing(),
                {"sha256": content.sha256, "number": number, "data": data},
            )


def open_blob(engine: Engine, content: Content) -> BinaryIO:
    return io.BufferedReader(_Reader(engine, content), CHUNK_BYTES)


class _Reader(io.RawIOBase):
    def __init__(self, engine: Engine, content: Content) -> None:
        self._engine, self._content, self._position = engine, content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._content.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._content.size:
            return 0
        number, start = divmod(self._position, CHUNK_BYTES)
        with self._engine.connect() as connection:
            chunk = connection.execute(
                select(Chunk.data).filter_by(sha256=self._content.sha256, number=number)
            ).scalar_one()
        data = chunk[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def delete_unreferenced(engine: Engine) -> None:
    unused = (
        Blob.touched_at < time.time() - UNREFERENCED_SECONDS,
        ~exists().where(Artifact.sha256 == Blob.sha256),
        ~exists().where(JobFile.sha256 == Blob.sha256),
    )
    with engine.connect() as connection:
        for sha256 in connection.scalars(select(Blob.sha256).where(*unused)).all():
            connection.execute(delete(Blob).where(Blob.sha256 == sha256, *unused))
            connection.commit()
