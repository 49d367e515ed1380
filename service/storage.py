"""What `opforge storage` does, and the check of the object store at each start."""

import logging
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING

from humanize import naturalsize
from rich.console import Console
from rich.progress import track
from sqlalchemy import Engine, func, select

from opforge.errors import InputError
from service.settings import Settings
from service.store import clock, folders, moving, objects, orphans
from service.store.errors import StoreFault
from service.store.models import Chunk, Folder, StoredObject

if TYPE_CHECKING:
    from service.store.bucket import Bucket

STORE_START_SECONDS = 10
CLOSED = "new bytes go to the database since the last move there; `opforge storage move store` undoes that"

log = logging.getLogger(__name__)


def check(engine: Engine) -> None:
    """That every stored byte is in reach, and that the key may do all that we will."""
    bucket = folders.bucket_of(engine)
    if bucket:
        _wait_for(bucket)
        folders.recognise(engine, bucket)
    folders.check(engine)
    if not bucket:
        return
    if (folder := folders.for_writing(engine, bucket)) is None:
        log.warning(CLOSED)
        return
    # It has the form of an orphan, so the clean-up takes one that a crash leaves.
    probe = objects.new_key(folder, "0" * 64)
    bucket.put(probe, b"")
    bucket.delete(probe)
    bucket.unfinished_uploads(probe)


def _wait_for(bucket: "Bucket") -> None:
    """After a power cut it may start later than we do."""
    deadline = time.monotonic() + STORE_START_SECONDS
    while True:
        try:
            bucket.list_page("opforge")
            return
        except StoreFault as fault:
            if not fault.may_be_starting or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _bucket(engine: Engine) -> "Bucket":
    if bucket := folders.bucket_of(engine):
        return bucket
    raise InputError("bad_setting", "OPFORGE_BLOB_URL is not set; set it as the service has it, as s3://BUCKET/PREFIX")


def _blobs(count: int) -> str:
    return f"{count} blob{'s' * (count != 1)}"


def status(engine: Engine) -> None:
    totals = select(Folder.name, Folder.url, Folder.is_owned, func.count(), func.sum(StoredObject.size))
    totals = totals.join(StoredObject).where(StoredObject.sha256.is_not(None)).group_by(Folder.name)
    with engine.connect() as connection:
        size = connection.scalar(select(func.sum(func.length(Chunk.data)))) or 0
        stored = connection.execute(totals.order_by(Folder.name)).all()
    print(f"the database: {_blobs(moving.count(engine, moving.IN_DATABASE))}, {naturalsize(size, binary=True)}")
    for name, url, is_owned, count, size in stored:
        note = "" if is_owned else "; only read, until `opforge storage adopt`"
        print(f"{url}/{name}: {_blobs(count)}, {naturalsize(size, binary=True)}{note}")
    bucket = folders.bucket_of(engine)
    if bucket and any(folder.is_closed for folder in folders.at(engine, bucket)):
        print(CLOSED)
    else:
        print(f"new bytes go to {bucket.url if bucket else 'the database'}")
    folders.check(engine)


def move(settings: Settings, engine: Engine, to_store: bool) -> None:
    bucket = _bucket(engine)
    check(engine)
    source = moving.IN_DATABASE if to_store else moving.IN_STORE
    steps = moving.to_store(engine, bucket) if to_store else moving.to_database(engine)
    console, total = Console(stderr=True), moving.count(engine, source)
    try:
        outcomes = Counter(track(steps, "moving", total, console=console, disable=not console.is_terminal))
    except KeyboardInterrupt:
        sys.exit("opforge: the move is interrupted, and nothing is lost; run it again to finish")
    _remove_orphans(settings, engine)
    print(f"moved {_blobs(outcomes['moved'])} to {bucket.url if to_store else 'the database'}")
    if outcomes["damaged"]:
        print(f"left out {_blobs(outcomes['damaged'])} with damage; the next request builds or uploads each again")
    if left := moving.count(engine, source) - (outcomes["damaged"] if to_store else 0):
        print(f"{_blobs(left)} changed meanwhile or had a write under way; run it again")


def clean(settings: Settings, engine: Engine) -> None:
    _bucket(engine)
    check(engine)
    print(f"unused objects and unfinished uploads removed: {_remove_orphans(settings, engine)}")


def _remove_orphans(settings: Settings, engine: Engine) -> int:
    with engine.connect() as connection:
        now = clock.now(connection)
    return orphans.remove(engine, now - settings.stall_seconds, whole_listing=True)


def adopt(engine: Engine, allow_missing: bool) -> None:
    bucket = _bucket(engine)
    missing = folders.adopt(engine, bucket, allow_missing)
    print(f"this database now owns its objects at {bucket.url}")
    if missing:
        print(f"{missing} of them are not there; the next request builds or uploads each again")
