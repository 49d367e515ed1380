"""Which folders of the bucket are this database's.

A folder has a random name, and a marker object with a count that the database keeps too. Each clean-up raises the count
in both. No marker means another store, and a marker that is ahead means that this database is a copy or a backup.
"""

import logging
import secrets
from typing import TYPE_CHECKING, Any

from sqlalchemy import Engine, Row, exists, insert, select, update

from opforge.errors import InputError
from service.store.errors import WrongStore
from service.store.models import Folder, StoredObject

if TYPE_CHECKING:
    from service.store.bucket import Bucket

MARKER = "owner"
# More than another database's clean-ups that are under way can catch up on.
ADOPTION_LEAD = 1000
HOLDS_BLOBS = exists().where(StoredObject.folder == Folder.name, StoredObject.sha256.is_not(None))

log = logging.getLogger(__name__)


def use_bucket(engine: Engine, url: str) -> None:
    """The engine carries it, so whoever can reach the index can reach the bytes."""
    if url:
        from service.store.bucket import Bucket  # Its library takes a while to load.

        engine.update_execution_options(bucket=Bucket(url))


def bucket_of(engine: Engine) -> "Bucket | None":
    return engine.get_execution_options().get("bucket")


def bucket_at(engine: Engine, url: str) -> "Bucket":
    """The bucket, if it is the one that the database names."""
    bucket = bucket_of(engine)
    if bucket is None:
        advice = "set it so; to do without the store, first run `opforge storage move database` with it"
        raise WrongStore("is not set", f"stored bytes lie at {url}, but OPFORGE_BLOB_URL is not set; {advice}")
    if bucket.url != url:
        advice = "set it back, or copy the objects there and run `opforge storage adopt`"
        raise WrongStore("names another", f"stored bytes lie at {url}, but OPFORGE_BLOB_URL is {bucket.url}; {advice}")
    return bucket


def _marker(bucket: "Bucket", folder: str) -> int | None:
    text = (bucket.get(f"{folder}/{MARKER}") or b"").strip()
    return int(text) if text.isdigit() and len(text) < 19 else None


def _mark(bucket: "Bucket", folder: str, turn: int) -> None:
    bucket.put(f"{folder}/{MARKER}", f"{turn}\n".encode())


def require_marker(bucket: "Bucket", folder: str) -> int:
    if (turn := _marker(bucket, folder)) is None:
        advice = "check the endpoint, or if the objects are lost, run `opforge storage adopt --allow-missing`"
        problem = f"{bucket.url} has no {folder}/{MARKER}, so it is not the store that was written to; {advice}"
        raise WrongStore("leads to another", problem)
    return turn


def at(engine: Engine, bucket: "Bucket") -> list[Row[Any]]:
    with engine.connect() as connection:
        return list(connection.execute(select(Folder).filter_by(url=bucket.url).order_by(Folder.name)))


def for_writing(engine: Engine, bucket: "Bucket") -> str | None:
    """None while new bytes go to the database."""
    known = at(engine, bucket)
    if any(folder.is_closed for folder in known):
        return None
    # Processes that start together may each make one, which does no harm.
    return next((folder.name for folder in known if folder.is_owned), None) or _new(engine, bucket)


def _new(engine: Engine, bucket: "Bucket") -> str:
    name = f"opforge-{secrets.token_hex(8)}"
    _mark(bucket, name, 0)
    with engine.begin() as connection:
        connection.execute(insert(Folder).values(name=name, url=bucket.url, turn=0, is_owned=True))
    return name


def set_closed(engine: Engine, is_closed: bool) -> None:
    with engine.begin() as connection:
        connection.execute(update(Folder).values(is_closed=is_closed))


def check(engine: Engine) -> None:
    """Raises unless this process can reach every stored byte."""
    bucket = bucket_of(engine)
    in_use = HOLDS_BLOBS | (Folder.is_owned & (Folder.url == bucket.url)) if bucket else HOLDS_BLOBS
    with engine.connect() as connection:
        found = connection.execute(select(Folder.name, Folder.url).where(in_use)).all()
    for name, url in found:
        require_marker(bucket_at(engine, url), name)


def recognise(engine: Engine, bucket: "Bucket") -> None:
    """At a start, let go of the folders that are empty and gone, and of those that another database went on with."""
    for folder in (each for each in at(engine, bucket) if each.is_owned):
        turn = _marker(bucket, folder.name)
        is_lost = ~HOLDS_BLOBS if turn is None else Folder.turn < turn
        with engine.begin() as connection:
            lost = update(Folder).where(Folder.name == folder.name, is_lost).values(is_owned=False)
            if connection.execute(lost).rowcount and turn is not None:
                _warn_of_copy(bucket, folder.name)


def take_turn(engine: Engine, bucket: "Bucket", folder: str) -> bool:
    """Whether this database may delete in the folder. If so, no copy that was made of it until now may."""
    # The database is raised first and read last, so its own processes never see the marker ahead of it.
    seen, row = require_marker(bucket, folder), update(Folder).filter_by(name=folder, is_owned=True)
    with engine.begin() as connection:
        turn = connection.scalar(row.where(Folder.turn >= seen).values(turn=Folder.turn + 1).returning(Folder.turn))
        if turn is None and connection.execute(row.values(is_owned=False)).rowcount:
            _warn_of_copy(bucket, folder)
    if turn is not None:
        _mark(bucket, folder, turn)
    return turn is not None


def _warn_of_copy(bucket: "Bucket", folder: str) -> None:
    log.warning(
        "%s/%s was used by a later state of this database, so nothing is written or deleted there; "
        "if this is a restored backup and the original is gone, run `opforge storage adopt`",
        bucket.url,
        folder,
    )


def adopt(engine: Engine, bucket: "Bucket", allow_missing: bool) -> int:
    """Own the database's folders at this bucket, wherever they were. Returns how many objects are not there."""
    with engine.connect() as connection:
        known = connection.execute(select(Folder, HOLDS_BLOBS.label("holds_blobs"))).all()
    turns = {folder.name: _marker(bucket, folder.name) for folder in known}
    known = [folder for folder in known if folder.holds_blobs or turns[folder.name] is not None]
    missing = {folder.name: _count_missing(engine, bucket, folder.name) for folder in known}
    # A backup names objects that were evicted since. At a new place, a gap is more likely an unfinished copy.
    lacking = sum(missing[each.name] for each in known if each.url != bucket.url or turns[each.name] is None)
    if lacking and not allow_missing:
        advice = "copy them there, or pass --allow-missing to have them treated as damaged"
        raise InputError("objects_missing", f"{bucket.url} lacks {lacking} of the stored objects; {advice}")
    for folder in known:
        turn = max(folder.turn, turns[folder.name] or 0) + ADOPTION_LEAD
        with engine.begin() as connection:
            row = update(Folder).filter_by(name=folder.name)
            connection.execute(row.values(url=bucket.url, turn=turn, is_owned=True))
        _mark(bucket, folder.name, turn)
    return sum(missing.values())


def _count_missing(engine: Engine, bucket: "Bucket", folder: str) -> int:
    stored = select(StoredObject.key).where(StoredObject.folder == folder, StoredObject.sha256.is_not(None))
    with engine.connect() as connection:
        wanted, after = set(connection.scalars(stored)), ""
    while True:
        keys, after = bucket.list_page(folder, after)
        wanted.difference_update(keys)
        if not after:
            return len(wanted)
