"""Fill and damage a store, with no worker."""

import io
import os
from contextlib import contextmanager

from sqlalchemy import event, select, update

from opforge.manifest import Manifest, Verification
from service.store import artifacts, blobs, claims, jobs
from service.store.models import Chunk

MANIFEST = Manifest(
    name="a", inputs=[], outputs=[], verification=Verification(status="passed"), request={}, toolchain={}
)


def write_blob(engine, data):
    content = blobs.Content.of(io.BytesIO(data))
    blobs.write(engine, content, io.BytesIO(data))
    return content


def add_artifact(engine, key, size=1000, project="default"):
    """The artifact of a job that succeeded, with random bytes for its bundle."""
    content = write_blob(engine, os.urandom(size))
    with engine.begin() as connection:
        job = claims.claim(
            connection, jobs.enqueue(connection, project, "compile", key, {}, {}, None)[0]["id"], "worker", 60
        )
        artifact_id = artifacts.add(connection, job, "toolchain", MANIFEST, content, had_uploads=False)
        claims.succeed(connection, job, artifact_id)
        return artifacts.get(connection, project, artifact_id)


def damage(engine, sha256, number):
    """Flip one bit."""
    with engine.begin() as connection:
        data = bytearray(connection.scalar(select(Chunk.data).filter_by(sha256=sha256, number=number)))
        data[len(data) // 2] ^= 1
        connection.execute(update(Chunk).filter_by(sha256=sha256, number=number).values(data=bytes(data)))


@contextmanager
def full_database(engine, chunks):
    """With room for this many more chunks. On SQLite, only for this engine."""
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            pages, size = (connection.exec_driver_sql(f"PRAGMA page_{each}").scalar() for each in ("count", "size"))
        most = pages + int((chunks + 0.5) * blobs.CHUNK_BYTES / size)

        def limit(connection, *_):
            connection.execute(f"PRAGMA max_page_count={most}")

        event.listen(engine.pool, "checkout", limit)
        yield
        most = 2**30
        return
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE FUNCTION no_room() RETURNS trigger AS 'BEGIN RAISE disk_full; END' LANGUAGE plpgsql;"
            f"CREATE TRIGGER no_room BEFORE INSERT ON chunks FOR EACH ROW WHEN (NEW.number >= {chunks})"
            "EXECUTE FUNCTION no_room()"
        )
    yield
    with engine.begin() as connection:
        connection.exec_driver_sql("DROP FUNCTION no_room CASCADE")
