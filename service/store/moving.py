"""Move blobs between the database and the bucket, while the service runs.

A copy is whole and checked before the other goes, so a move may stop anywhere, and the next one finishes it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from sqlalchemy import Engine, Row, Select, exists, func, or_, select

from service.store import blobs, chunks, folders, objects
from service.store.contents import Content, Damaged
from service.store.errors import StoreFault
from service.store.models import Blob, Chunk, StoredObject

if TYPE_CHECKING:
    from service.store.bucket import Bucket

# `passed` is a blob that was deleted meanwhile, or that is partial and so far unused.
Outcome = Literal["moved", "damaged", "passed"]
BATCH = 1000

IN_DATABASE = select(Blob.sha256).where(exists().where(Chunk.sha256 == Blob.sha256))
IN_STORE = select(Blob.sha256).where(exists().where(StoredObject.sha256 == Blob.sha256))


def count(engine: Engine, which: Select[Any]) -> int:
    with engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(which.subquery())) or 0


def _each(engine: Engine, which: Select[Any]) -> Iterator[str]:
    """Each once. It looks again at the end, for those that writes under way have added."""
    seen: set[str] = set()
    for _ in range(2):
        page = [""]
        while page:
            with engine.connect() as connection:
                page = list(connection.scalars(which.where(Blob.sha256 > page[-1]).order_by(Blob.sha256).limit(BATCH)))
            yield from (sha256 for sha256 in page if sha256 not in seen)
            seen.update(page)


def to_store(engine: Engine, bucket: "Bucket") -> Iterator[Outcome]:
    folders.set_closed(engine, False)
    for sha256 in _each(engine, IN_DATABASE):
        try:
            _copy_to_store(engine, bucket, sha256)
            yield "moved"
        except Damaged:
            with engine.begin() as connection:
                is_used = or_(*(exists().where(column == sha256) for column in blobs.REFERRERS))
                if is_damaged := connection.scalar(select(is_used)):
                    blobs.mark_damaged(connection, sha256)
            yield "damaged" if is_damaged else "passed"


def _copy_to_store(engine: Engine, bucket: "Bucket", sha256: str) -> None:
    earlier = objects.find(engine, StoredObject.sha256 == sha256)
    if earlier and _is_sound(engine, earlier):
        blobs.hand_over(engine, sha256, earlier.key)
        return
    with engine.connect() as connection:
        size = blobs.size_of(connection, sha256)
    if size is None:
        raise Damaged
    if (folder := folders.for_writing(engine, bucket)) is None:
        raise StoreFault("a move to the database has begun meanwhile; run one move at a time")
    content = Content(sha256, size)
    with blobs.open_blob(engine, content) as file, objects.uploaded(engine, bucket, folder, content, file) as key:
        copy = objects.find(engine, StoredObject.key == key)
        if not (copy and _is_sound(engine, copy)):
            raise StoreFault("it gave back other bytes than it was sent; check it, and any proxy before it")
        blobs.hand_over(engine, sha256, key)


def _is_sound(engine: Engine, stored: Row[*tuple[Any, ...]]) -> bool:
    reader, progress = objects.Reader(engine, stored), objects.Progress(engine, stored.key)
    for number in chunks.numbers(stored.size):
        progress.note()
        if stored.size and reader.chunk(number) is None:
            return False
    return True


def to_database(engine: Engine) -> Iterator[Outcome]:
    folders.set_closed(engine, True)
    for sha256 in _each(engine, IN_STORE):
        stored = objects.find(engine, StoredObject.sha256 == sha256)
        yield _copy_to_database(engine, Content(sha256, stored.size), stored.key) if stored else "passed"


def _copy_to_database(engine: Engine, content: Content, key: str) -> Outcome:
    outcome: Outcome = "moved"
    try:
        with blobs.open_blob(engine, content) as file:
            blobs.write_chunks(engine, content, file)
    except Damaged:
        # The reader has marked its artifacts, and the object must not keep the store in use for ever.
        outcome = "damaged"
    with engine.begin() as connection:
        if not blobs.lock(connection, content.sha256):
            return "passed"
        if outcome == "moved" and not chunks.are_all_there(connection, content.sha256, content.size):
            return "passed"
        objects.detach(connection, content.sha256, StoredObject.key == key)
    return outcome
