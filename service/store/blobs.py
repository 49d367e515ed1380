"""Bytes, in chunks under their SHA-256. They stream both ways, and each chunk is a short transaction of its own."""

import hashlib
import io
import logging
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from sqlalchemy import ColumnElement, Connection, Engine, LargeBinary, cast, delete, exists, func, select, update

from service.store import clock, reads
from service.store.database import upsert
from service.store.errors import DATABASE_FAULTS, TryLater, is_out_of_space
from service.store.models import Artifact, Blob, Chunk, JobFile, PipelineFile

CHUNK_BYTES = 2**20
CHUNKS_A_DELETE = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Content:
    sha256: str
    size: int

    @classmethod
    def of(cls, file: Any) -> "Content":
        file.seek(0)
        return cls(hashlib.file_digest(file, "sha256").hexdigest(), file.seek(0, io.SEEK_END))


class Damaged(TryLater):
    def __init__(self) -> None:
        super().__init__(503, "damaged", "the stored bytes do not match their hash; send the request again", 2)


def _digest(sha256: str, number: int, data: bytes) -> str:
    """Of the place too, so that a sound chunk in the wrong row is noticed."""
    digest = hashlib.sha256(f"{sha256}/{number}/".encode())
    digest.update(data)
    return digest.hexdigest()


def write(engine: Engine, content: Content, file: BinaryIO) -> None:
    """Refer to the blob only after this returns: until then it may be partial. It mends a damaged copy."""
    file.seek(0)
    numbers, touched_at = range(max(math.ceil(content.size / CHUNK_BYTES), 1)), None
    # The commit that refers to the blob syncs its chunks too.
    unsynced = engine.execution_options(durable=False)
    try:
        for number in numbers:
            touched_at = _write_chunk(unsynced, content.sha256, number, file.read(CHUNK_BYTES))
    except DATABASE_FAULTS as error:
        if is_out_of_space(error) and touched_at:
            # Give the room back, unless someone else has used the blob since.
            with suppress(*DATABASE_FAULTS):
                _delete_unreferenced(engine, Blob.sha256 == content.sha256, Blob.touched_at == touched_at)
        raise
    if len(numbers) > 1:
        # A write that stalled for the whole grace may have lost its first chunks.
        with engine.connect() as connection:
            if (connection.scalar(select(func.count()).where(Chunk.sha256 == content.sha256)) or 0) < len(numbers):
                raise Damaged


def _write_chunk(engine: Engine, sha256: str, number: int, data: bytes) -> float:
    """When the blob was touched."""
    chunk = {"sha256": sha256, "number": number, "data": data, "digest": _digest(sha256, number, data)}
    with engine.begin() as connection:
        now = clock.now(connection)
        blob = upsert(connection, Blob).values(sha256=sha256, touched_at=now)
        connection.execute(blob.on_conflict_do_update(index_elements=["sha256"], set_={"touched_at": now}))
        row = upsert(connection, Chunk)
        new = {"data": row.excluded.data, "digest": row.excluded.digest}
        differs = (Chunk.data != row.excluded.data) | (Chunk.digest != row.excluded.digest)
        row = row.on_conflict_do_update(index_elements=["sha256", "number"], set_=new, where=differs)
        connection.execute(row, chunk)
    return now


def reuse(engine: Engine, sha256: str) -> Content | None:
    """As `write` for bytes that are here already, or None unless they are whole and sound."""
    extent = select(func.count(), func.max(Chunk.number), func.sum(func.length(Chunk.data))).filter_by(sha256=sha256)
    with engine.begin() as connection:
        # First, so that a deletion that is under way goes no further.
        touch(connection, [sha256])
        count, last, size = connection.execute(extent).one()
    if not count or count != last + 1:
        return None
    content = Content(sha256, int(size))
    with suppress(Damaged), open_blob(engine, content) as file:
        return content if Content.of(file) == content else None
    return None


def open_blob(engine: Engine, content: Content) -> BinaryIO:
    """A read gives only bytes that match their hash, and otherwise raises `Damaged`."""
    return io.BufferedReader(_Reader(engine, content), CHUNK_BYTES)


class _Reader(io.RawIOBase):
    def __init__(self, engine: Engine, content: Content) -> None:
        self._engine, self._content, self._position = engine, content, 0
        self._number, self._data = -1, b""
        reads.count(content.sha256, 1)

    def close(self) -> None:
        if not self.closed:
            reads.count(self._content.sha256, -1)
        super().close()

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
        if number != self._number:
            self._number, self._data = number, self._checked_chunk(number)
        data = memoryview(self._data)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _checked_chunk(self, number: int) -> bytes:
        sha256 = self._content.sha256
        # In SQLite, damage may change a value's type too.
        query = select(cast(Chunk.data, LargeBinary), Chunk.digest).filter_by(sha256=sha256, number=number)
        with self._engine.begin() as connection:
            data, digest = connection.execute(query, execution_options={"binary": True}).first() or (b"", "")
            if digest == _digest(sha256, number, data):
                return data
            log.error("chunk %d of the blob %s is damaged", number, sha256, extra={"sha256": sha256})
            connection.execute(update(Artifact).filter_by(sha256=sha256).values(damaged=True))
        raise Damaged


def touch(connection: Connection, hashes: Collection[str]) -> None:
    for sha256 in sorted(hashes):
        connection.execute(update(Blob).filter_by(sha256=sha256).values(touched_at=clock.NOW))


def delete_unused_since(engine: Engine, moment: float) -> None:
    _delete_unreferenced(engine, Blob.touched_at < moment)


def _delete_unreferenced(engine: Engine, *conditions: ColumnElement[bool]) -> None:
    referrers = (Artifact.sha256, JobFile.sha256, PipelineFile.sha256)
    unused = (*conditions, *(~exists().where(column == Blob.sha256) for column in referrers))
    with engine.connect() as connection:
        for sha256 in connection.scalars(select(Blob.sha256).where(*unused)).all():
            while _delete_some_chunks(connection, sha256, unused):
                connection.commit()
            connection.commit()


def _delete_some_chunks(connection: Connection, sha256: str, unused: Sequence[ColumnElement[bool]]) -> bool:
    """Whether there are more. A few at a time, as all of a large blob would hold SQLite's lock for seconds."""
    # An update that changes nothing takes the lock.
    lock = update(Blob).where(Blob.sha256 == sha256, *unused).values(touched_at=Blob.touched_at)
    if not connection.execute(lock).rowcount:
        return False
    some = select(Chunk.number).filter_by(sha256=sha256).limit(CHUNKS_A_DELETE).correlate(None)
    deleted = connection.execute(delete(Chunk).where(Chunk.sha256 == sha256, Chunk.number.in_(some)))
    if deleted.rowcount == CHUNKS_A_DELETE:
        return True
    connection.execute(delete(Blob).filter_by(sha256=sha256))
    return False
