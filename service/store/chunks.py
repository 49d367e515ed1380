"""A blob's bytes as rows of the database. Each is a short transaction of its own."""

import hashlib
import math

from sqlalchemy import Connection, Engine, delete, func, select

from service.store import clock
from service.store.contents import CHUNK_BYTES
from service.store.database import upsert
from service.store.models import Blob, Chunk

CHUNKS_A_DELETE = 16


def numbers(size: int) -> range:
    return range(max(math.ceil(size / CHUNK_BYTES), 1))


def digest(sha256: str, number: int, data: bytes) -> str:
    """Of the place too, so that a sound chunk in the wrong row is noticed."""
    found = hashlib.sha256(f"{sha256}/{number}/".encode())
    found.update(data)
    return found.hexdigest()


def claim_blob(connection: Connection, sha256: str) -> float:
    """Add or touch its row, which takes its lock. Returns the time."""
    now = clock.now(connection)
    blob = upsert(connection, Blob).values(sha256=sha256, touched_at=now)
    connection.execute(blob.on_conflict_do_update(index_elements=["sha256"], set_={"touched_at": now}))
    return now


def write(engine: Engine, sha256: str, number: int, data: bytes) -> float:
    """When the blob was touched."""
    chunk = {"sha256": sha256, "number": number, "data": data, "digest": digest(sha256, number, data)}
    with engine.begin() as connection:
        now = claim_blob(connection, sha256)
        row = upsert(connection, Chunk)
        new = {"data": row.excluded.data, "digest": row.excluded.digest}
        differs = (Chunk.data != row.excluded.data) | (Chunk.digest != row.excluded.digest)
        row = row.on_conflict_do_update(index_elements=["sha256", "number"], set_=new, where=differs)
        connection.execute(row, chunk)
    return now


def are_all_there(connection: Connection, sha256: str, size: int) -> bool:
    return (connection.scalar(select(func.count()).where(Chunk.sha256 == sha256)) or 0) >= len(numbers(size))


def size_of(connection: Connection, sha256: str) -> int | None:
    """None if there are none, or there is a gap."""
    extent = select(func.count(), func.max(Chunk.number), func.sum(func.length(Chunk.data))).filter_by(sha256=sha256)
    count, last, size = connection.execute(extent).one()
    return int(size) if count and count == last + 1 else None


def delete_some(connection: Connection, sha256: str) -> bool:
    """Whether there are more. A few at a time, as all of a large blob would hold SQLite's lock for seconds."""
    some = select(Chunk.number).filter_by(sha256=sha256).limit(CHUNKS_A_DELETE).correlate(None)
    deleted = connection.execute(delete(Chunk).where(Chunk.sha256 == sha256, Chunk.number.in_(some)))
    return deleted.rowcount == CHUNKS_A_DELETE
