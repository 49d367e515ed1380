"""Machines whose clocks differ agree, since they go by PostgreSQL's."""

import time

import pytest

from service.settings import Settings
from service.store import artifacts, blobs, claims, jobs, sign_ins, tokens, workers
from service.store.audit import SERVER
from service.store.claims import SHORT
from service.store.database import connect, migrate
from service.store.models import Job
from service.store.routing import Skills
from service.upkeep import Upkeep
from tests.support.storing import add_artifact, write_blob

YEAR = 365 * 86400


@pytest.mark.parametrize("writer", [-YEAR, YEAR], ids=["behind", "ahead"])
def test_nothing_lapses_or_lingers_by_a_machines_own_clock(postgresql, monkeypatch, tmp_path, writer):
    engine, true_time = connect(postgresql.new_database()), time.time
    migrate(engine)

    monkeypatch.setattr(time, "time", lambda: true_time() + writer)
    artifact, upload = add_artifact(engine, "built"), write_blob(engine, b"on its way to a job")
    with engine.begin() as connection:
        held, lapsed, first = (
            jobs.enqueue(connection, "default", "compile", key, {}, {}, None)[0]["id"] for key in "abc"
        )
        assert claims.renew(connection, claims.claim(connection, held, "live", 0), 600)
        claims.claim(connection, lapsed, "silent", -1)
        for name, seconds in (("live", 600), ("silent", -1)):
            workers.announce(connection, workers.Announcement(name, "", "toolchain", frozenset(), [], 0), seconds)
        for secret, days in (("current", 1), ("expired", -1)):
            tokens.add(connection, "default", secret, secret, ["read"], days)
        cookie = sign_ins.add(connection, None, b"admin")

    monkeypatch.setattr(time, "time", lambda: true_time() - writer)
    upkeep = Upkeep(Settings(home=tmp_path, max_cache_bytes=1), engine)
    upkeep.sweep()
    upkeep.clean_up()
    assert blobs.open_blob(engine, upload).read() == b"on its way to a job"
    with engine.begin() as connection:
        assert [jobs.get(connection, "default", each)["status"] for each in (held, lapsed, first)] == [
            "running",
            "queued",
            "queued",
        ]
        assert [each.name for each in workers.live(connection)] == ["live"]
        assert [tokens.find(connection, secret).is_expired for secret in ("current", "expired")] == [False, True]
        assert sign_ins.find(connection, cookie)
        assert artifacts.find_hit(connection, "default", "built").id == artifact.id
        jobs.cancel(connection, Job.id == lapsed, SERVER)
        second, _ = jobs.enqueue(connection, "default", "compile", "d", {}, {}, None)
        assert claims.next_queued(connection, [SHORT], Skills()) == first
        assert abs(second["created_at"] - true_time()) < 86400
    engine.dispose()
