"""Bytes in SeaweedFS: the store's own functions on both databases, and then the real service and its commands."""

import hashlib
import io
import os
import sqlite3
import time
import traceback
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from sqlalchemy import event, func, inspect, select

from opforge.errors import InputError
from service import storage
from service.store import blobs, folders, moving, orphans
from service.store.blobs import CHUNK_BYTES, Content, Damaged
from service.store.bucket import PART_BYTES, Bucket
from service.store.database import connect, migrate
from service.store.errors import StoreFault, WrongStore
from service.store.models import Artifact, Chunk, StoredObject
from tests.support.building import parse_model
from tests.support.object_store import ENVIRONMENT, KEY, READER, SECRET, place, seaweedfs  # noqa: F401 - fixtures
from tests.support.running import PLUGIN, Command, Server, descendants, exp_of, kill
from tests.support.storing import add_artifact, damage, write_blob
from tests.support.waiting import eventually

# ruff: noqa: F811 - fixtures

LONG_AGO = 1


def process(database_url, blob_url=""):
    """The engine of one more process."""
    engine = connect(database_url)
    folders.use_bucket(engine, blob_url)
    if not inspect(engine).has_table("objects"):
        migrate(engine)
    return engine


def url_of(engine):
    return engine.url.render_as_string(hide_password=False)


@pytest.fixture(params=["sqlite", "postgresql"])
def engine(request, tmp_path, place):
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/a.db" if is_sqlite else request.getfixturevalue("postgresql").new_database()
    engine = process(url, place.url)
    storage.check(engine)
    yield engine
    engine.dispose()


def count(engine, model, *conditions):
    with engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(model).where(*conditions))


def is_whole(engine, stored):
    with blobs.open_blob(engine, Content(stored.sha256, stored.size)) as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == stored.sha256


def clean_up(engine):
    """As if the grace had passed."""
    blobs.delete_unused_since(engine, time.time())
    return orphans.remove(engine, time.time())


class Midway(io.BytesIO):
    """Something happens when a write has read most of it, and its multipart upload has begun."""

    def __init__(self, place, happening):
        super().__init__(os.urandom(3 * PART_BYTES + 5))
        self.content = Content(hashlib.sha256(self.getvalue()).hexdigest(), len(self.getvalue()))
        self._place, self._happening = place, happening

    def read(self, size):
        if self._happening and self.tell() >= 2 * PART_BYTES:
            eventually(self._place.uploads)
            happening, self._happening = self._happening, None
            happening()
        return super().read(size)


def test_bytes_of_any_size_lie_in_the_store_alone_and_once(engine, place):
    for size in (0, 1, CHUNK_BYTES, PART_BYTES + CHUNK_BYTES + 5):
        data = os.urandom(size)
        content = write_blob(engine, data)
        assert write_blob(engine, data) == blobs.reuse(engine, content.sha256) == content
        assert place.get(place.key_of(content.sha256)) == data
        with blobs.open_blob(engine, content) as file:
            for start in (max(size - 3, 0), 0, CHUNK_BYTES - 3, 2 * CHUNK_BYTES, 5 * CHUNK_BYTES + 1):
                file.seek(start)
                assert file.read(CHUNK_BYTES + 9) == data[start:][: CHUNK_BYTES + 9]
    assert (count(engine, Chunk), blobs.reuse(engine, "0" * 64)) == (0, None)
    assert (clean_up(engine), place.keys(), count(engine, StoredObject)) == (4, set(), 0)


def test_memory_does_not_grow_with_the_blob(tmp_path, place):
    engine = process(f"sqlite:///{tmp_path}/a.db", place.url)
    with (tmp_path / "large").open("w+b") as file:
        file.truncate(16 * PART_BYTES)
        content = Content.of(file)
        tracemalloc.start()
        try:
            blobs.write(engine, content, file)
            assert is_whole(engine, content)
            assert tracemalloc.get_traced_memory()[1] < 10 * PART_BYTES
        finally:
            tracemalloc.stop()


def test_damage_is_noticed_and_the_next_write_mends_it(engine, place):
    harms = {
        "flipped": lambda key, data: place.put(key, data[:-1] + bytes([data[-1] ^ 1])),
        "cut short": lambda key, data: place.put(key, data[:-1]),
        "cut at a chunk": lambda key, data: place.put(key, data[:CHUNK_BYTES]),
        "deleted": lambda key, _: place.delete(key),
    }
    for name, harm in harms.items():
        artifact = add_artifact(engine, name, 2 * CHUNK_BYTES)
        key = place.key_of(artifact.sha256)
        harm(key, data := place.get(key))
        with pytest.raises(Damaged):
            is_whole(engine, artifact)
        assert count(engine, Artifact, Artifact.damaged, Artifact.id == artifact.id) == 1
        assert blobs.reuse(engine, artifact.sha256) is None
        write_blob(engine, data)
        clean_up(engine)
        assert is_whole(engine, artifact) and place.key_of(artifact.sha256) != key


def test_a_clean_up_takes_our_orphans_and_nothing_else(engine, place, tmp_path):
    neighbour = process(f"sqlite:///{tmp_path}/neighbour.db", place.url)
    ours = add_artifact(engine, "key")
    folder = place.key_of(ours.sha256).partition("/")[0]
    unused = write_blob(engine, b"both have this")
    write_blob(neighbour, b"both have this")
    orphan = f"{folder}/{'a' * 64}.{'b' * 16}"
    foreign = {"notes.txt", f"{folder}/notes.txt", orphan.replace(folder, f"{folder}0")}
    for key in (orphan, *foreign):
        place.put(key, b"x")
        place.begin_upload(key)
    before = place.keys()
    clean_up(engine)
    (evicted,) = before - place.keys() - {orphan}
    assert evicted.startswith(f"{folder}/{unused.sha256}") and orphan not in place.keys()  # noqa: SIM118 - no dict
    assert place.uploads() == foreign
    assert is_whole(engine, ours) and is_whole(neighbour, unused)


def test_a_clean_up_spares_a_write_under_way_and_fails_one_that_stalled(engine, place):
    spared = Midway(place, lambda: orphans.remove(engine, LONG_AGO, whole_listing=True))
    blobs.write(engine, spared.content, spared)
    assert is_whole(engine, spared.content)

    stalled = Midway(place, lambda: clean_up(engine))
    with pytest.raises(StoreFault):
        blobs.write(engine, stalled.content, stalled)
    clean_up(engine)
    assert (blobs.reuse(engine, stalled.content.sha256), place.keys(), place.uploads()) == (None, set(), set())


def test_a_write_that_fails_reads_no_further(tmp_path, place, monkeypatch):
    for name, value in READER.items():
        monkeypatch.setenv(name, value)
    with (tmp_path / "large").open("w+b") as file:
        size = file.truncate(100 * PART_BYTES)
        with pytest.raises(StoreFault, match="access is denied"):
            Bucket(place.url).upload("large", file, size)
        assert file.tell() < 10 * PART_BYTES


def test_a_process_that_looks_elsewhere_says_so_and_harms_nothing(engine, place, seaweedfs):
    artifact, unused = add_artifact(engine, "key"), write_blob(engine, b"unused")
    for blob_url, complaint in (("", "is not set"), (seaweedfs.new_place().url, "is s3://opforge/team/")):
        other = process(url_of(engine), blob_url)
        for attempt in (storage.check, folders.check, lambda other: is_whole(other, artifact)):
            with pytest.raises(WrongStore, match=f"lie at s3://opforge/{place.prefix}, but .* {complaint}"):
                attempt(other)
        assert clean_up(other) == 0
    assert is_whole(engine, artifact) and is_whole(engine, unused)

    # As the same URL is at another endpoint.
    for key in place.keys(markers=True):
        place.delete(key)
    for attempt in (storage.check, clean_up, lambda engine: is_whole(engine, artifact)):
        with pytest.raises(WrongStore, match="not the store that was written to"):
            attempt(engine)
    assert count(engine, Artifact, Artifact.damaged) == 0
    assert folders.adopt(engine, folders.bucket_of(engine), allow_missing=True) == 1
    with pytest.raises(Damaged):
        is_whole(engine, artifact)


def test_objects_that_were_copied_elsewhere_are_adopted_once_all_are_there(engine, place, seaweedfs):
    artifact, new = add_artifact(engine, "key"), seaweedfs.new_place()
    moved = process(url_of(engine), new.url)
    with pytest.raises(InputError, match="lacks 1 of the stored objects"):
        folders.adopt(moved, folders.bucket_of(moved), allow_missing=False)
    for key in place.keys(markers=True):
        new.put(key, place.get(key))
    assert folders.adopt(moved, folders.bucket_of(moved), allow_missing=False) == 0
    storage.check(moved)
    assert is_whole(moved, artifact)


def test_a_restored_database_reads_and_deletes_nothing_until_it_adopts(tmp_path, place):
    original = process(f"sqlite:///{tmp_path}/a.db", place.url)
    early = write_blob(original, b"before the backup")
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        database.execute(f"VACUUM INTO '{tmp_path}/b.db'")
    late = add_artifact(original, "late")
    orphans.remove(original, LONG_AGO)

    copy = process(f"sqlite:///{tmp_path}/b.db", place.url)
    storage.check(copy)
    own = add_artifact(copy, "own")
    assert is_whole(copy, early)
    assert (clean_up(copy), orphans.remove(original, time.time())) == (0, 0)
    assert is_whole(original, early) and is_whole(original, late) and is_whole(copy, own)

    folders.adopt(copy, folders.bucket_of(copy), allow_missing=False)
    assert (clean_up(original), clean_up(copy)) == (0, 2)
    assert place.keys() == {place.key_of(own.sha256)}


@pytest.mark.parametrize("to_store", [True, False])
def test_a_move_may_stop_at_any_commit_and_a_reader_never_notices(engine, place, monkeypatch, to_store):
    monkeypatch.setattr("service.store.chunks.CHUNKS_A_DELETE", 2)
    artifact = add_artifact(process(url_of(engine)) if to_store else engine, "key", 2 * CHUNK_BYTES + 5)
    mover, commits_left = process(url_of(engine), place.url), 0

    @event.listens_for(mover, "commit")
    def die(connection):
        nonlocal commits_left
        commits_left -= 1
        if commits_left < 0:
            connection.invalidate()
            raise SystemExit

    reader = blobs.open_blob(engine, Content(artifact.sha256, artifact.size))
    start = reader.read(5)
    source = moving.IN_DATABASE if to_store else moving.IN_STORE
    for allowed in range(100):
        commits_left = allowed
        with suppress(SystemExit):
            list(moving.to_store(mover, folders.bucket_of(mover)) if to_store else moving.to_database(mover))
        assert is_whole(engine, artifact)
        if not moving.count(engine, source):
            break
    clean_up(engine)
    assert allowed > 3 and hashlib.sha256(start + reader.read()).hexdigest() == artifact.sha256
    assert (len(place.keys()), count(engine, Chunk)) == ((1, 0) if to_store else (0, 3))
    # New bytes follow.
    write_blob(engine, b"new")
    assert len(place.keys()) == (2 if to_store else 0)


def test_a_move_leaves_out_what_is_damaged_or_partial(engine, place):
    plain = process(url_of(engine))
    sound, damaged = (add_artifact(plain, key, CHUNK_BYTES + 1) for key in "ab")
    damage(plain, damaged.sha256, 0)
    blobs.write(plain, Content("f" * 64, 5), io.BytesIO(b"start"))
    assert sorted(moving.to_store(engine, folders.bucket_of(engine))) == ["damaged", "moved", "passed"]
    clean_up(engine)
    assert place.keys() == {place.key_of(sound.sha256)}
    place.delete(place.key_of(sound.sha256))
    assert list(moving.to_database(engine)) == ["damaged"]
    assert count(engine, Artifact, Artifact.damaged) == 2
    storage.check(plain)


def test_writes_reads_moves_and_clean_ups_at_once_lose_nothing(engine, place):
    artifacts, bucket = [add_artifact(engine, str(n), CHUNK_BYTES + 1) for n in range(3)], folders.bucket_of(engine)

    def move():
        for _ in range(3):
            assert "damaged" not in [*moving.to_database(engine), *moving.to_store(engine, bucket)]

    def meanwhile(work):
        while not moves.done():
            work()

    def use():
        for each in artifacts:
            write_blob(engine, blobs.open_blob(engine, Content(each.sha256, each.size)).read())

    with ThreadPoolExecutor() as pool:
        moves = pool.submit(move)
        others = [pool.submit(meanwhile, each) for each in (use, use, lambda: orphans.remove(engine, LONG_AGO))]
        for each in (moves, *others):
            each.result()
    list(moving.to_store(engine, bucket))
    clean_up(engine)
    assert all(is_whole(engine, each) for each in artifacts) and len(place.keys()) == 3
    assert count(engine, Artifact, Artifact.damaged) == 0


def run(home, *arguments, **settings):
    command = Command(home, *arguments, **settings)
    try:
        return command.process.wait(100), command.log.read_text()
    finally:
        if command.process.poll() is None:
            command.kill()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"AWS_ACCESS_KEY_ID": "UNKNOWN"}, "does not know the key"),
        ({"AWS_ACCESS_KEY_ID": f"{KEY}\n"}, "stray characters"),
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET}!"}, "check AWS_SECRET_ACCESS_KEY"),
        (READER, "access is denied"),
    ],
)
def test_a_wrong_key_is_told_at_the_start_and_never_quoted(tmp_path, place, monkeypatch, caplog, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StoreFault, match=cause) as fault:
        storage.check(process(f"sqlite:///{tmp_path}/a.db", place.url))
    said = caplog.text + "".join(traceback.format_exception(fault.value))
    assert SECRET not in said and KEY not in said


def test_a_wrong_bucket_ends_the_start_with_a_line(tmp_path, seaweedfs):
    settings = ENVIRONMENT | {"OPFORGE_BLOB_URL": "s3://nothing", "AWS_ENDPOINT_URL": seaweedfs.endpoint}
    status, output = run(tmp_path, "worker", **settings)
    assert status == 1 and output.endswith("there is no such bucket; make it, or correct OPFORGE_BLOB_URL\n")


def test_the_service_moves_to_the_store_outlives_its_death_and_moves_back(tmp_path, place, seaweedfs):
    home, settings = tmp_path / "home", place.settings | {"PYTHONPATH": PLUGIN, "OPFORGE_CLEAN_UP_SECONDS": 0.5}
    home.mkdir()
    old = add_artifact(process(f"sqlite:///{home}/opforge.db"), "old", 2 * CHUNK_BYTES)
    engine = process(f"sqlite:///{home}/opforge.db", place.url)

    def downloads(server, artifact_id):
        reply = server.http.get(f"/artifacts/{artifact_id}/bundle")
        return reply.headers.get("etag") == f'"{hashlib.sha256(reply.content).hexdigest()}"'

    with Server(home, **settings) as server:
        assert run(home, "storage", "move", "store", **settings) == (
            0,
            f"moved 1 blob to s3://opforge/{place.prefix}\n",
        )
        model = parse_model("g (float[1,400] x) => (y) { y = MatMul(x, w) }", w=(400, 1000)).SerializeToString()
        converted = server.http.post("/convert?wait=120", files={"files": ("a.onnx", model)}).json()["artifact"]
        bundle, at = place.get(place.key_of(converted["sha256"])), f"/artifacts/{converted['id']}"
        assert downloads(server, converted["id"]) and downloads(server, old.id) and count(engine, Chunk) == 0
        assert server.http.get(f"{at}/bundle", headers={"Range": "bytes=1048570-"}).content == bundle[1048570:]
        manifest = zipfile.ZipFile(io.BytesIO(bundle)).read("manifest.json")
        assert server.http.get(f"{at}/files/manifest.json").content == manifest
        assert zipfile.ZipFile(io.BytesIO(server.http.get(f"{at}/wheel").content)).testzip() is None

        op = server.compile(exp_of(3)).json()["artifact"]
        place.delete(place.key_of(op["sha256"]))
        assert downloads(server, op["id"])

        job_id, build = server.start_hanging_build()
        assert set(build) < set(descendants(server.process.pid))
        assert not any(SECRET.encode() in Path(f"/proc/{pid}/environ").read_bytes() for pid in build)
        dying = Midway(place, seaweedfs.stop)
        try:
            with pytest.raises(StoreFault, match="does not answer"):
                blobs.write(engine, dying.content, dying)
            kill(build[1])
            upload = server.http.post("/convert", files={"files": ("b.onnx", b"new")})
            for reply in (upload, server.http.get(f"{at}/bundle"), server.http.get("/readyz")):
                assert (reply.status_code, reply.json()["error"]["code"]) == (503, "store_unavailable")
                assert "retry-after" in reply.headers
            eventually(lambda: any("store" in each["message"] and "worker" in each for each in server.records()))
            assert server.job(job_id)["status"] == "running"
        finally:
            seaweedfs.start()
        job = server.job(job_id, wait=120)
        assert job["status"] == "succeeded" and downloads(server, job["artifact"]["id"])
        assert downloads(server, converted["id"]) and server.http.get("/readyz").status_code == 200
        assert blobs.reuse(engine, dying.content.sha256) is None

        def has_no_orphan():
            with engine.connect() as connection:
                used = set(connection.scalars(select(StoredObject.key).where(StoredObject.sha256.is_not(None))))
            return (place.keys(), place.uploads(), count(engine, StoredObject)) == (used, set(), len(used))

        eventually(has_no_orphan)
        status, output = run(home, "serve", "--port", "0")
        assert status == 1 and "but OPFORGE_BLOB_URL is not set" in output
        assert run(home, "storage", "move", "database", **settings)[0] == 0
        assert downloads(server, converted["id"]) and place.keys() == set()
        status, output = run(home, "storage", "status")
        assert status == 0 and output.endswith("new bytes go to the database\n")
    log = server.log.read_text()
    assert SECRET not in log and KEY not in log and "exc_info" not in log
