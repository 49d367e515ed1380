"""Delete the objects and multipart uploads that no blob has. Any number of processes may do so at once."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from sqlalchemy import Engine, delete, select, update

from service.store import folders, objects
from service.store.models import Folder, StoredObject

if TYPE_CHECKING:
    from service.store.bucket import Bucket

BATCH = 1000


def remove(engine: Engine, stalled_since: float, whole_listing: bool = False) -> int:
    """How many went. A write that has made no progress since that moment counts as dead."""
    bucket, count = folders.bucket_of(engine), 0
    if bucket is None:
        return 0
    for folder in folders.at(engine, bucket):
        if folder.is_owned and folders.take_turn(engine, bucket, folder.name):
            count += _remove_unused(engine, bucket, folder.name, stalled_since)
            count += _abort_unknown(engine, bucket, folder.name)
            count += _remove_unknown(engine, bucket, folder.name, None if whole_listing else folder.listed_to)
    return count


def _remove_unused(engine: Engine, bucket: "Bucket", folder: str, stalled_since: float) -> int:
    unused = (StoredObject.folder == folder, StoredObject.sha256.is_(None))
    with engine.begin() as connection:
        # Either this or a write's `attach` has the row first, and then the other finds none.
        stalled = update(StoredObject).where(*unused, StoredObject.touched_at < stalled_since)
        connection.execute(stalled.values(touched_at=objects.ABANDONED))
        abandoned = select(StoredObject.key, StoredObject.digests.is_(None))
        found = connection.execute(abandoned.where(*unused, StoredObject.touched_at == objects.ABANDONED)).all()
    for key, is_unfinished in found:
        # Some stores list uploads only by their whole key.
        for upload in bucket.unfinished_uploads(key) if is_unfinished else ():
            bucket.abort(*upload)
        bucket.delete(key)
        with engine.execution_options(durable=False).begin() as connection:
            connection.execute(delete(StoredObject).filter_by(key=key))
    return len(found)


def _unknown(engine: Engine, folder: str, keys: Collection[str]) -> set[str]:
    """Those of our form with no row. They were listed first, so a write under way has its row by now."""
    ours = [key for key in keys if objects.KEY.fullmatch(key) and key.startswith(f"{folder}/")]
    with engine.connect() as connection:
        batches = (StoredObject.key.in_(ours[start : start + BATCH]) for start in range(0, len(ours), BATCH))
        return set(ours).difference(*(connection.scalars(select(StoredObject.key).where(each)) for each in batches))


def _abort_unknown(engine: Engine, bucket: "Bucket", folder: str) -> int:
    uploads = bucket.unfinished_uploads(f"{folder}/")
    unknown = _unknown(engine, folder, [key for key, _ in uploads])
    for key, upload_id in uploads:
        if key in unknown:
            bucket.abort(key, upload_id)
    return len(unknown)


def _remove_unknown(engine: Engine, bucket: "Bucket", folder: str, listed_to: str | None) -> int:
    """What landed after its row was gone, or after a backup. One page from `listed_to`, or with None every page."""
    after, count = listed_to or "", 0
    while True:
        keys, after = bucket.list_page(folder, after)
        for key in _unknown(engine, folder, keys):
            bucket.delete(key)
            count += 1
        if listed_to is not None or not after:
            break
    if after != listed_to:
        with engine.begin() as connection:
            connection.execute(update(Folder).filter_by(name=folder).values(listed_to=after))
    return count
