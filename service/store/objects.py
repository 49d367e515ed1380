"""A blob's bytes as one object of the bucket.

Every write has a key of its own, and a row from before its first byte. So an object never changes, one without a row is
an orphan, and no deletion can hit a later write of the same bytes.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from sqlalchemy import ColumnElement, Connection, Engine, Row, insert, select, update

from service.store import clock, folders
from service.store.contents import CHUNK_BYTES, Content, Damaged
from service.store.errors import STORAGE_FAULTS, StoreFault
from service.store.models import Folder, StoredObject

if TYPE_CHECKING:
    from service.store.bucket import Bucket

KEY = re.compile(r"[\w-]+/[0-9a-f]{64}\.[0-9a-f]{16}")
# The `touched_at` of an object that is given up. Nothing brings it back.
ABANDONED = 0
PROGRESS_SECONDS = 0.5
DIGEST_BYTES = 32
MAX_CHUNKS_A_REQUEST = 256
# What a `Reader` needs.
COLUMNS = (
    StoredObject.key,
    StoredObject.folder,
    StoredObject.size,
    StoredObject.digests,
    select(Folder.url).where(Folder.name == StoredObject.folder).correlate(StoredObject).label("url"),
)


def new_key(folder: str, sha256: str) -> str:
    return f"{folder}/{sha256}.{secrets.token_hex(8)}"


def find(engine: Engine, *conditions: ColumnElement[bool]) -> Row[*tuple[Any, ...]] | None:
    with engine.connect() as connection:
        return connection.execute(select(*COLUMNS).where(*conditions)).first()


@contextmanager
def uploaded(engine: Engine, bucket: "Bucket", folder: str, content: Content, file: BinaryIO) -> Iterator[str]:
    """The key of a whole object with these bytes, for the block to `attach`."""
    key = new_key(folder, content.sha256)
    with engine.begin() as connection:
        connection.execute(insert(StoredObject).values(key=key, folder=folder, size=content.size, touched_at=clock.NOW))
    try:
        source = _Source(file, Progress(engine, key))
        bucket.upload(key, source, content.size)
        if source.whole.hexdigest() != content.sha256:
            raise Damaged
        with engine.begin() as connection:
            _renew(connection, key, digests=b"".join(source.digests))
        yield key
    except BaseException:
        with suppress(*STORAGE_FAULTS), engine.begin() as connection:
            unused = update(StoredObject).filter_by(key=key, sha256=None)
            connection.execute(unused.values(touched_at=ABANDONED))
        raise


def _renew(connection: Connection, key: str, **values: object) -> None:
    row = update(StoredObject).where(StoredObject.key == key, StoredObject.touched_at != ABANDONED)
    if not connection.execute(row.values(touched_at=clock.NOW, **values)).rowcount:
        raise StoreFault("a write stalled for longer than OPFORGE_GRACE_SECONDS, and was cleaned up; try again")


class Progress:
    """Tells the clean-up, now and then, that an object's write goes on."""

    def __init__(self, engine: Engine, key: str) -> None:
        self._engine, self._key, self._told_at = engine.execution_options(durable=False), key, time.monotonic()

    def note(self) -> None:
        if time.monotonic() > self._told_at + PROGRESS_SECONDS:
            with self._engine.begin() as connection:
                _renew(connection, self._key)
            self._told_at = time.monotonic()


def attach(connection: Connection, key: str, sha256: str) -> None:
    """Make it the blob's object, in place of any other. The caller holds the blob's lock."""
    detach(connection, sha256, StoredObject.key != key)
    _renew(connection, key, sha256=sha256)


def detach(connection: Connection, sha256: str, *conditions: ColumnElement[bool]) -> None:
    """Leave the blob's object to the clean-up."""
    row = update(StoredObject).where(StoredObject.sha256 == sha256, *conditions)
    connection.execute(row.values(sha256=None, touched_at=ABANDONED))


class _Source:
    """Hashes what the upload reads. It cannot seek, so that is each byte once, in order."""

    def __init__(self, file: BinaryIO, progress: Progress) -> None:
        self._file, self._progress = file, progress
        self._rest = b""
        self.whole = hashlib.sha256()
        self.digests: list[bytes] = []
        file.seek(0)

    def read(self, size: int = -1) -> bytes:
        data = bytearray(self._rest)
        while (size < 0 or len(data) < size) and (chunk := self._file.read(CHUNK_BYTES)):
            self._progress.note()
            self.whole.update(chunk)
            self.digests.append(hashlib.sha256(chunk).digest())
            data += chunk
        size = len(data) if size < 0 else size
        self._rest = bytes(data[size:])
        return bytes(memoryview(data)[:size])


class Reader:
    """Chunks that are read in order share requests, which grow. So a download streams, and a seek fetches little."""

    def __init__(self, engine: Engine, row: Row[*tuple[Any, ...]]) -> None:
        self._bucket, self._row = folders.bucket_at(engine, row.url), row
        self.key: str = row.key
        self._pieces: Iterator[bytes] = iter(())
        # The chunks of the last request, and the first of them that is not yet read.
        self._asked, self._next = range(0), -1

    def chunk(self, number: int) -> bytes | None:
        """None if the object is damaged or gone."""
        # A store closes a connection that a slow client left idle, so only a second try's failure counts.
        follows = number == self._next
        if follows and number in self._asked:
            with suppress(StoreFault):
                if (data := self._take()) is not None:
                    return data
        count = min(4 * len(self._asked), MAX_CHUNKS_A_REQUEST) if follows else 1
        self._asked, self._next = range(number, number + max(count, 1)), number
        part = range(number * CHUNK_BYTES, min(self._asked.stop * CHUNK_BYTES, self._row.size))
        self._pieces = self._bucket.read(self.key, part, CHUNK_BYTES) if part else iter(())
        if (data := self._take()) is None:
            folders.require_marker(self._bucket, self._row.folder)
        return data

    def _take(self) -> bytes | None:
        data, number = next(self._pieces, b""), self._next
        self._next += 1
        digest = self._row.digests[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]
        return data if hashlib.sha256(data).digest() == digest else None
