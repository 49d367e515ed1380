"""Bytes under their SHA-256, as chunks in the database or as an object in a bucket. They stream both ways."""

import io
import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any, BinaryIO

from sqlalchemy import ColumnElement, Connection, Engine, LargeBinary, cast, delete, exists, select, update

from service.store import chunks, clock, folders, objects, reads
from service.store.contents import CHUNK_BYTES, Content, Damaged
from service.store.errors import STORAGE_FAULTS, is_out_of_space
from service.store.models import Artifact, Blob, Chunk, Folder, JobFile, PipelineFile, StoredObject

__all__ = ["CHUNK_BYTES", "Content", "Damaged"]

REFERRERS = (Artifact.sha256, JobFile.sha256, PipelineFile.sha256)

log = logging.getLogger(__name__)


def write(engine: Engine, content: Content, file: BinaryIO) -> None:
    """Refer to the blob only after this returns: until then it may be partial. It mends a damaged copy."""
    bucket = folders.bucket_of(engine)
    folder = bucket and folders.for_writing(engine, bucket)
    if not (bucket and folder):
        write_chunks(engine, content, file)
    elif reuse(engine, content.sha256) != content:
        with objects.uploaded(engine, bucket, folder, content, file) as key:
            hand_over(engine, content.sha256, key)


def write_chunks(engine: Engine, content: Content, file: BinaryIO) -> None:
    file.seek(0)
    numbers, touched_at = chunks.numbers(content.size), None
    # The commit that refers to the blob syncs its chunks too.
    unsynced = engine.execution_options(durable=False)
    try:
        for number in numbers:
            touched_at = chunks.write(unsynced, content.sha256, number, file.read(CHUNK_BYTES))
    except STORAGE_FAULTS as error:
        if is_out_of_space(error) and touched_at:
            # Give the room back, unless someone else has used the blob since.
            with suppress(*STORAGE_FAULTS):
                _delete_unreferenced(engine, Blob.sha256 == content.sha256, Blob.touched_at == touched_at)
        raise
    if len(numbers) > 1:
        # A write that stalled for the whole grace may have lost its first chunks. So may one that a move overtook.
        with engine.connect() as connection:
            is_whole = chunks.are_all_there(connection, content.sha256, content.size)
        if not (is_whole or objects.find(engine, StoredObject.sha256 == content.sha256)):
            raise Damaged


def hand_over(engine: Engine, sha256: str, key: str) -> None:
    """Make a sound object the blob's one copy."""
    with engine.begin() as connection:
        chunks.claim_blob(connection, sha256)
        objects.attach(connection, key, sha256)
        has_more = chunks.delete_some(connection, sha256)
    while has_more:
        with engine.execution_options(durable=False).begin() as connection:
            # Asked under the lock, since a move back may have made the chunks the one copy.
            is_attached = select(StoredObject.key).filter_by(key=key, sha256=sha256)
            is_spare = lock(connection, sha256) and connection.scalar(is_attached) is not None
            has_more = is_spare and chunks.delete_some(connection, sha256)


def reuse(engine: Engine, sha256: str) -> Content | None:
    """As `write` for bytes that are here already, or None unless they are whole and sound."""
    with engine.begin() as connection:
        # First, so that a deletion that is under way goes no further.
        touch(connection, [sha256])
        size = size_of(connection, sha256)
    if size is None:
        return None
    content = Content(sha256, size)
    with suppress(Damaged), open_blob(engine, content) as file:
        if Content.of(file) == content:
            # Gigabytes take a while to read, and the grace counts from the end.
            with engine.execution_options(durable=False).begin() as connection:
                return content if _touch(connection, sha256) else None
    return None


def size_of(connection: Connection, sha256: str) -> int | None:
    size = connection.scalar(select(StoredObject.size).filter_by(sha256=sha256))
    return chunks.size_of(connection, sha256) if size is None else size


def open_blob(engine: Engine, content: Content) -> BinaryIO:
    """A read gives only bytes that match their hash, and otherwise raises `Damaged`."""
    return io.BufferedReader(_Reader(engine, content), CHUNK_BYTES)


class _Reader(io.RawIOBase):
    def __init__(self, engine: Engine, content: Content) -> None:
        self._engine, self._content, self._position = engine, content, 0
        self._number, self._data = -1, b""
        self._object: objects.Reader | None = None
        reads.count(content.sha256, 1)

    def close(self) -> None:
        if not self.closed:
            reads.count(self._content.sha256, -1)
        self._object = None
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
        """The bytes may move at any moment, so they are damaged only if they still lie where they failed."""
        sha256 = self._content.sha256
        while not self._object or (data := self._object.chunk(number)) is None:
            place = self._locate(number)
            if place and place.digest == chunks.digest(sha256, number, place.data or b""):
                self._object = None
                return place.data
            if not (place and place.key) or (self._object and self._object.key == place.key):
                log.error("chunk %d of the blob %s is damaged", number, sha256, extra={"sha256": sha256})
                with self._engine.begin() as connection:
                    mark_damaged(connection, sha256)
                raise Damaged
            self._object = objects.Reader(self._engine, place)
        return data

    def _locate(self, number: int) -> Any:
        """The chunk's row and the blob's object. One statement sees both at one moment."""
        # In SQLite, damage may change a value's type too.
        query = (
            select(cast(Chunk.data, LargeBinary).label("data"), Chunk.digest, *objects.COLUMNS)
            .select_from(Blob)
            .outerjoin(Chunk, (Chunk.sha256 == Blob.sha256) & (Chunk.number == number))
            .outerjoin(StoredObject, StoredObject.sha256 == Blob.sha256)
            .where(Blob.sha256 == self._content.sha256)
        )
        with self._engine.connect() as connection:
            return connection.execute(query, execution_options={"binary": True}).first()


def mark_damaged(connection: Connection, sha256: str) -> None:
    connection.execute(update(Artifact).filter_by(sha256=sha256).values(damaged=True))


def touch(connection: Connection, hashes: Collection[str]) -> None:
    for sha256 in sorted(hashes):
        _touch(connection, sha256)


def _touch(connection: Connection, sha256: str) -> bool:
    return connection.execute(update(Blob).filter_by(sha256=sha256).values(touched_at=clock.NOW)).rowcount > 0


def lock(connection: Connection, sha256: str, *conditions: ColumnElement[bool]) -> bool:
    """Whether there is such a blob. An update that changes nothing takes its lock."""
    row = update(Blob).where(Blob.sha256 == sha256, *conditions)
    return connection.execute(row.values(touched_at=Blob.touched_at)).rowcount > 0


def delete_unused_since(engine: Engine, moment: float) -> None:
    _delete_unreferenced(engine, Blob.touched_at < moment)


def _delete_unreferenced(engine: Engine, *conditions: ColumnElement[bool]) -> None:
    """A blob's object outlives its row, until `orphans` removes it."""
    bucket = folders.bucket_of(engine)
    elsewhere = select(Folder.name).where(Folder.url != (bucket.url if bucket else ""))
    is_out_of_reach = exists().where(StoredObject.sha256 == Blob.sha256, StoredObject.folder.in_(elsewhere))
    unused = (*conditions, ~is_out_of_reach, *(~exists().where(column == Blob.sha256) for column in REFERRERS))
    with engine.connect() as connection:
        for sha256 in connection.scalars(select(Blob.sha256).where(*unused)).all():
            while lock(connection, sha256, *unused):
                if not chunks.delete_some(connection, sha256):
                    objects.detach(connection, sha256)
                    connection.execute(delete(Blob).filter_by(sha256=sha256))
                    break
                connection.commit()
            connection.commit()
