"""What projects share in the store, on SQLite and on PostgreSQL: the workers, the cache's cap, and the old schema."""

import hashlib
import json
import time

from sqlalchemy import MetaData, insert

from opforge.manifest import Winner
from service.store import (
    artifacts,
    claims,
    counters,
    history,
    housekeeping,
    interests,
    jobs,
    pipelines,
    projects,
    saved_ops,
    schedules,
    tokens,
    uploads,
)
from service.store.audit import Actor
from service.store.claims import SHORT
from service.store.database import connect, migrate, page
from service.store.models import Artifact, Job
from service.store.routing import Skills
from tests.support.storing import add_artifact

WINNER = {"op": "conv", "shapes": "1x3", "kernel": "direct", "variant": "wide", "final": True}


def test_all_that_schema_0007_stored_belongs_to_default(empty_engine):
    migrate(empty_engine, "0007")
    old, request = MetaData(), {"op": "exp"}
    old.reflect(empty_engine)
    key = hashlib.sha256(json.dumps(["compile", request, {}], sort_keys=True).encode()).hexdigest()
    made = {"request_key": key, "created_at": 1}
    artifact = dict.fromkeys(("id", "toolchain", "kind", "target", "name", "manifest", "sha256"), "a")
    job = {"id": "j", "kind": "compile", "status": "queued", "cached": False, "attempts": 0, "token_id": "t"}
    rows = {
        "tokens": {"id": "t", "name": "ci", "secret_sha256": tokens.digest_of("s"), "scopes": "admin", "created_at": 1},
        "blobs": {"sha256": "a", "touched_at": 1},
        "artifacts": artifact | made | {"size": 1, "build_seconds": 1},
        "artifact_shapes": {"shape": "8", "artifact_id": "a"},
        "workers": {"name": "w", "toolchain": "a", "seen_at": 1, "live_until": 1},
        "jobs": job | made | {"active_key": key},
        "saved_ops": {"name": "twice", "source": "text", "sha256": "h", "description": "{}", "saved_at": 1},
        "pipelines": {"id": "p", "name": "ocr", "description": "{}"} | made,
        "tuned_schedules": {"cpu": "c", "toolchain": "a", "layer": "l"} | WINNER,
        "counters": {"name": "hits", "label": "", "value": 7},
        "samples": dict.fromkeys((*history.TOTALS, *history.LEVELS), 3) | {"minute": int(time.time() // 60) - 5},
    }
    with empty_engine.begin() as connection:
        for table, row in rows.items():
            connection.execute(old.tables[table].insert(), row)
    migrate(empty_engine)

    def found(project):
        return [
            artifacts.find_hit(connection, project, artifacts.request_key(project, "compile", request, {})),
            connection.execute(artifacts.matching(project, None, [[8]], None, None)).all(),
            tokens.get(connection, project, "t"),
            jobs.get(connection, project, "j"),
            uploads.reuse(connection, project, "a"),
            saved_ops.get(connection, project, "twice"),
            pipelines.find(connection, project, key),
            schedules.known(connection, project, "c", "a"),
            counters.read(connection, project),
            max(period.queued for period in history.periods(connection, project, 1, 60)),
            projects.get(connection, project, project),
        ]

    with empty_engine.begin() as connection:
        assert all(found("default"))
        assert not any(found("red"))
        assert tokens.is_service_admin(connection, tokens.find(connection, "s").id)
        assert max(period.queued for period in history.periods(connection, projects.EVERY, 1, 60)) == 3
        assert interests.has_asked(connection, "j", Actor("t", "ci"))


def test_projects_take_turns_at_the_workers_however_many_jobs_each_has_queued(engine):
    def next_build():
        return claims.next_queued(connection, [SHORT], Skills())

    def next_run():
        return claims.queued_for_pipelines(connection, Skills())[0][0]

    def start(pick):
        return claims.claim(connection, pick(), "worker", 60)

    with engine.begin() as connection:
        for kind, pick in (("compile", next_build), (jobs.CHECK, next_run)):
            for key in ("a1", "a2", "a3", "a4", "b1", "b2", "b3", "b4", "c1"):
                jobs.enqueue(connection, kind + key[0], kind, kind + key, {}, {}, None)
            order = []
            for _ in range(5):
                order.append(job := start(pick))
                claims.succeed(connection, job, None)
            # While a job of one project runs on, the other workers serve the others.
            order.append(start(pick))
            for _ in range(2):
                order.append(job := start(pick))
                claims.succeed(connection, job, None)
            assert " ".join(job.request_key[-2:] for job in order) == "a1 b1 c1 a2 b2 a3 b3 b4"
            claims.succeed(connection, start(pick), None)


def test_a_full_cache_evicts_from_the_project_that_holds_the_most(engine):
    for project, count in (("small", 1), ("middle", 3), ("large", 6)):
        for number in range(count):
            add_artifact(engine, f"{project}{number}", project=project)

    def left(cap):
        housekeeping.evict(engine, cap, time.time() + 60)
        with engine.connect() as connection:
            return [artifacts.total_bytes(connection, each) for each in ("small", "middle", "large")]

    assert left(8000) == [1000, 3000, 4000]
    assert left(5000) == [1000, 2000, 2000]


def test_only_an_admin_of_default_vouches_for_a_job_on_a_worker_that_cannot_confine_it(engine):
    with engine.begin() as connection:
        for project, is_trusted in (("default", True), ("red", False)):
            token = tokens.add(connection, project, project, "boss", ["admin"])
            assert jobs.enqueue(connection, project, "compile", project, {}, {}, token.id)[0]["by_admin"] == is_trusted


def test_tuned_schedules_and_history_are_each_projects_own(engine):
    with engine.begin() as connection:
        for project in ("red", "blue"):
            projects.ensure(connection, project)
        schedules.save(connection, "red", "cpu", "toolchain", {"layer": Winner(**WINNER)})
        jobs.enqueue(connection, "red", "compile", "key", {}, {}, None)
    history.Recorder(engine).record()
    with engine.connect() as connection:
        for project, count in (("red", 1), ("blue", 0)):
            periods = history.periods(connection, project, 1, 5)
            assert len(schedules.known(connection, project, "cpu", "toolchain")) == count
            assert (sum(x.misses for x in periods), max(x.queued for x in periods)) == (count, count)


def test_sqlite_does_not_read_a_whole_project_to_find_a_few_of_its_rows(tmp_path):
    migrate(engine := connect(f"sqlite:///{tmp_path}/test.db"))
    add_artifact(engine, "key")
    count, steps = 2000, []
    with engine.begin() as connection:
        for table in (Artifact.__table__, Job.__table__):
            row = connection.execute(table.select()).mappings().one()
            connection.execute(insert(table), [{**row, "id": str(n), "request_key": str(n)} for n in range(count)])
        connection.connection.set_progress_handler(lambda: steps.append(1), 1)
        for look_up in (
            lambda: artifacts.find_hit(connection, "default", "key"),
            lambda: artifacts.by_ids(connection, "default", ["1", "2", "3"]),
            lambda: page(connection, artifacts.matching("default", "abs", [], None, None), Artifact.id, None, 5),
            lambda: page(connection, artifacts.matching("default", None, [[8]], None, None), Artifact.id, None, 5),
            lambda: page(connection, jobs.matching("default", None, "convert"), Job.id, None, 5),
            lambda: page(connection, jobs.matching("default", "failed", None), Job.id, None, 5),
            lambda: page(connection, jobs.matching("red", None, None), Job.id, None, 5),
        ):
            steps.clear()
            look_up()
            assert 0 < len(steps) < count
    engine.dispose()
