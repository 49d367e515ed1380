"""The store, on SQLite and on PostgreSQL."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, delete, func, select, update

from opforge import OpforgeError
from service.store import artifacts, blobs, claims, counters, housekeeping, jobs, workers
from service.store.audit import SERVER
from service.store.claims import LONG, SHORT
from service.store.database import migrate
from service.store.models import Artifact, Base, Chunk, Job, LogEntry
from service.store.projects import EVERY
from service.store.routing import Skills
from tests.support.storing import add_artifact, write_blob


def count(engine, model):
    with engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(model))


def totals(engine):
    with engine.connect() as connection:
        return counters.read(connection, EVERY)


def enqueue(engine, key, kind="compile", request=(), files=(), token=None):
    with engine.begin() as connection:
        return jobs.enqueue(connection, "default", kind, key, dict(request), dict(files), token)[0]


def test_the_migrations_give_the_models_schema(engine):
    migrate(engine)
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_stored_data_survives_the_migrations_and_old_damage_is_noticed(empty_engine):
    migrate(empty_engine, "0003")
    old, data = MetaData(), os.urandom(blobs.CHUNK_BYTES + 5)
    old.reflect(empty_engine)
    sound, damaged = (blobs.Content(hashlib.sha256(each).hexdigest(), len(data)) for each in (data, data[::-1]))
    shared = {"kind": "convert", "request_key": "key", "created_at": 5}
    with empty_engine.begin() as connection:

        def insert(table, **values):
            connection.execute(old.tables[table].insert(), values)

        for content in (sound, damaged):
            insert("blobs", sha256=content.sha256, touched_at=0)
            insert("chunks", sha256=content.sha256, number=0, data=data[:-5])
            insert("chunks", sha256=content.sha256, number=1, data=data[-5:])
        texts = dict.fromkeys(("id", "toolchain", "target", "name", "manifest"), "a")
        insert("artifacts", **shared, **texts, **vars(sound), build_seconds=1)
        insert("workers", name="old", toolchain="a", seen_at=1, live_until=1)
        for status, cached, error in (
            ("succeeded", True, None),
            ("failed", False, '{"code": "x"}'),
            ("queued", False, None),
        ):
            insert("jobs", **shared, id=status, status=status, cached=cached, error=error, attempts=0)
    migrate(empty_engine)
    assert blobs.open_blob(empty_engine, sound).read() == data
    with pytest.raises(blobs.Damaged):
        blobs.open_blob(empty_engine, damaged).read(1)
    with empty_engine.connect() as connection:
        assert artifacts.find_hit(connection, "default", "key").used_at == 5
        assert claims.next_queued(connection, [LONG], Skills()) == "queued"
    assert totals(empty_engine) == {"hits": {"": 1}, "misses": {"": 2}, "ended": {"failed": 1}, "failures": {"x": 1}}


def test_jobs_from_schema_0007_are_an_admins_if_their_token_is(empty_engine):
    migrate(empty_engine, "0007")
    old = MetaData()
    old.reflect(empty_engine)
    with empty_engine.begin() as connection:
        for name, scopes in (("admin", "read admin"), ("builder", "read build")):
            token = {"id": name, "name": "admin", "secret_sha256": name, "scopes": scopes, "created_at": 1}
            connection.execute(old.tables["tokens"].insert(), token)
        job = {"kind": "compile", "status": "queued", "request_key": "key", "cached": False, "attempts": 0}
        rows = [job | {"id": str(each), "token_id": each, "created_at": 1} for each in ("admin", "builder", None)]
        connection.execute(old.tables["jobs"].insert(), rows)
        connection.execute(old.tables["workers"].insert().values(name="w", toolchain="a", seen_at=1, live_until=2**40))
    migrate(empty_engine)
    with empty_engine.connect() as connection:
        by_admin = {job.id: job.by_admin for job in connection.execute(jobs.visible("default"))}
        assert by_admin == {"admin": True, "builder": False, "None": True}
        assert workers.takers(connection) == [Skills(runs_code=True)]


def test_an_older_opforge_refuses_a_newer_schema(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(OpforgeError, match="a newer opforge has migrated the database"):
        migrate(engine)


def test_a_job_is_claimed_once_and_only_its_last_claim_ends_it(engine):
    job_id = enqueue(engine, "key")["id"]
    assert enqueue(engine, "key")["id"] == job_id
    with engine.begin() as connection:
        lapsed = claims.claim(connection, job_id, "first", lease_seconds=-1)
        assert claims.claim(connection, job_id, "second", 60) is None
        claims.recover(connection, max_attempts=3)
        current = claims.claim(connection, job_id, "second", 60)
        claims.recover(connection, max_attempts=3, dead_worker="first")
        claims.fail(connection, lapsed, OpforgeError("late", "from a worker that was given up on"))
        assert not claims.renew(connection, lapsed, 60)
        assert claims.succeed(connection, current, "artifact")
    assert enqueue(engine, "key")["id"] != job_id
    assert totals(engine)["ended"] == {"succeeded": 1}


def test_the_next_job_is_the_oldest_that_the_worker_can_build_in_its_first_lane(engine):
    engine = engine.execution_options(admission=jobs.Admission(plugins={("op", "acme.twice"): "acme"}))
    special = enqueue(engine, "1", request={"op": "acme.twice"})["id"]
    tuned, _ = enqueue(engine, "2", request={"tune": 5})["id"], enqueue(engine, "3", "convert")
    short, _ = enqueue(engine, "4")["id"], enqueue(engine, "5")
    with engine.begin() as connection:
        assert claims.next_queued(connection, [SHORT, LONG], Skills({"acme"})) == special
        assert claims.next_queued(connection, [SHORT, LONG], Skills()) == short
        assert claims.next_queued(connection, [LONG, SHORT], Skills()) == tuned

        def blocked(plugins, paused=None):
            workers.announce(connection, workers.Announcement("w", "host", "t", plugins, [], 0, paused), 60)
            return [
                getattr(jobs.get(connection, "default", each)["blocked"], "code", None) for each in (special, short)
            ]

        assert blocked({"acme"}) == [None, None]
        assert blocked(set()) == ["no_worker_with_plugin", None]
        assert blocked({"acme"}, "out_of_space") == ["no_workers", "no_workers"]


def test_the_limit_of_waiting_jobs_is_exact_and_for_each_token(engine):
    engine = engine.execution_options(admission=jobs.Admission(max_waiting=5))

    def submit(key):
        with suppress(OpforgeError):
            return enqueue(engine, key, token="busy")

    with ThreadPoolExecutor(8) as pool:
        accepted = list(filter(None, pool.map(submit, map(str, range(24)))))
    assert (len(accepted), count(engine, Job), totals(engine)["misses"]) == (5, 5, {"": 5})
    assert submit(accepted[0]["request_key"])["id"] == accepted[0]["id"]
    assert enqueue(engine, "other", token="idle")["status"] == "queued"


def test_blobs_stream_by_chunks_and_go_when_nothing_needs_them(engine):
    data = os.urandom(2 * blobs.CHUNK_BYTES + 5)
    content, _ = write_blob(engine, data), write_blob(engine, data)
    stream = blobs.open_blob(engine, content)
    assert stream.read() == data
    stream.seek(blobs.CHUNK_BYTES - 3)
    assert stream.read(9) == data[blobs.CHUNK_BYTES - 3 :][:9]

    def chunks_after_clean_up(grace=-1):
        blobs.delete_unused_since(engine, time.time() - grace)
        return count(engine, Chunk)

    assert chunks_after_clean_up(grace=900) == 3
    job = enqueue(engine, "key", "convert", files={"net.onnx": content})
    assert chunks_after_clean_up() == 3
    with engine.begin() as connection:
        jobs.cancel(connection, Job.id == job["id"], SERVER)
    assert chunks_after_clean_up() == 0


LOSE_THE_LAST = delete(Chunk).filter_by(number=2)
DAMAGE = {
    "missing": [LOSE_THE_LAST],
    "emptied": [update(Chunk).filter_by(number=2).values(data=b"")],
    "moved": [LOSE_THE_LAST, update(Chunk).filter_by(number=0).values(number=2)],
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_noticed_in_any_chunk_and_a_write_mends_it(engine, kind):
    data = os.urandom(3 * blobs.CHUNK_BYTES)
    content = write_blob(engine, data)
    with engine.begin() as connection:
        for statement in DAMAGE[kind]:
            connection.execute(statement)
    stream = blobs.open_blob(engine, content)
    stream.seek(len(data) - 1)
    with pytest.raises(blobs.Damaged):
        stream.read()
    write_blob(engine, data)
    assert blobs.open_blob(engine, content).read() == data


def test_eviction_takes_the_least_recently_used_and_spares_pins(engine):
    pinned, hit, read, *others = (add_artifact(engine, str(number)) for number in range(6))
    with engine.begin() as connection:
        artifacts.set_pin(connection, "default", pinned.id, True)
        jobs.record_hit(connection, "default", "compile", "1", hit.id, None)
    housekeeping.mark_read(engine, [read.sha256], [read.id])

    def left(cap, grace=-1):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: housekeeping.evict(engine, cap, time.time() - grace), range(3)))
        with engine.connect() as connection:
            return set(connection.scalars(select(Artifact.id)))

    assert len(left(6000)) == len(left(1, grace=900)) == 6
    assert left(4500) == {pinned.id, hit.id, read.id, others[2].id}
    assert left(2000) == {pinned.id, read.id}
    assert left(1) == {pinned.id}
    assert (totals(engine)["evictions"], totals(engine)["hits"]) == ({"": 5}, {"": 1})


def test_old_jobs_expire_and_the_counters_do_not_fall(engine, monkeypatch):
    monkeypatch.setattr(housekeeping, "BATCH", 2)
    artifact, stuck, running = add_artifact(engine, "built"), enqueue(engine, "stuck"), enqueue(engine, "running")
    with engine.begin() as connection:
        claims.claim(connection, running["id"], "worker", 60)
        hits = [jobs.record_hit(connection, "default", "compile", "built", artifact.id, None) for _ in range(5)]
        jobs.append_log(connection, hits[0]["id"], "text")
    housekeeping.count_hits(engine)
    moment, fresh = time.time(), enqueue(engine, "fresh")
    housekeeping.expire_jobs(engine, moment)
    with engine.connect() as connection:
        left = {job.id: job.status for job in connection.execute(jobs.visible("default"))}
    assert left == {stuck["id"]: "failed", running["id"]: "running", fresh["id"]: "queued"}
    assert (count(engine, LogEntry), count(engine, Artifact)) == (0, 1)
    assert {name: totals(engine)[name] for name in ("hits", "ended", "failures")} == {
        "hits": {"": 5},
        "ended": {"succeeded": 1, "failed": 1},
        "failures": {"expired": 1},
    }
