"""Faults, one after another, on two APIs and two workers. Each accepted job ends once, with a whole artifact."""

import hashlib
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from service.broker import celery_app, send_build
from service.settings import Settings
from service.store.database import connect
from tests.support.building import parse_model
from tests.support.cluster import Cluster
from tests.support.running import PLUGIN, descendants, exp_of, is_alive, kill
from tests.support.storing import damage, full_database
from tests.support.waiting import eventually

_numbers = itertools.count(1)


def new_name():
    return f"op{next(_numbers)}"


@pytest.fixture(scope="module")
def started(tmp_path_factory, postgresql, redis):
    with Cluster(
        tmp_path_factory.mktemp("cluster"),
        OPFORGE_DATABASE_URL=postgresql.new_database(),
        OPFORGE_BROKER_URL=redis.new_broker(),
        OPFORGE_LEASE_SECONDS=6,
        OPFORGE_DRAIN_SECONDS=120,
        PYTHONPATH=PLUGIN,
    ) as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    started.restart_the_dead()
    started.wait_until_whole()
    yield started
    jobs = [job for job in started.http.get("/jobs?limit=1000").json()["items"] if not job["cached"]]
    endings = sum(value for name, value in started.metrics().items() if name.startswith("jobs_ended_total"))
    assert endings == len(jobs) == sum(job["finished_at"] is not None for job in jobs)
    artifacts = started.http.get("/artifacts?limit=1000").json()["items"]
    assert len(artifacts) == sum(job["status"] == "succeeded" for job in jobs)
    for artifact in artifacts:
        assert hashlib.sha256(started.http.get(artifact["url"]).content).hexdigest() == artifact["sha256"]


def finish(cluster, job_id, build=1):
    """Let the nth hanging build of a job go on. The job's status and attempts."""
    kill(cluster.hanging_processes(job_id, build)[1])
    job = cluster.job(job_id, wait=120)
    return job["status"], job["attempts"]


def host_building(cluster, job_id):
    (worker,) = (worker for worker in cluster.workers() if job_id in worker["jobs"])
    return cluster.host_of(worker)


def convert_exp(cluster, size):
    model = parse_model(f"g (float[{size}] x) => (y) {{ y = Exp(x) }}").SerializeToString()
    return cluster.http.post("/convert", files={"files": (f"{new_name()}.onnx", model)}).json()["id"], model


def test_a_killed_build_is_tried_again(cluster):
    job_id, build = cluster.start_hanging_build(name=new_name())
    kill(build[0])
    assert finish(cluster, job_id, build=2) == ("succeeded", 2)
    assert "queued again: the build's process ended (Killed)" in cluster.http.get(f"/jobs/{job_id}/log").text


def test_a_killed_linker_is_tried_again(cluster):
    job_id = cluster.compile(exp_of(7006), wait=0).json()["id"]
    kill(cluster.hanging_processes(job_id)[0])
    assert finish(cluster, job_id, build=2) == ("succeeded", 2)
    assert "queued again: zig build-lib ended with -9" in cluster.http.get(f"/jobs/{job_id}/log").text


def test_a_message_delivered_twice_builds_once(cluster):
    job_id, _ = cluster.start_hanging_build(name=new_name())
    broker = celery_app(Settings(broker_url=cluster.settings["OPFORGE_BROKER_URL"]))
    assert all(send_build(broker, each) for each in (job_id, job_id, "no such job"))
    assert cluster.compile(exp_of(1)).status_code == 200, "the idle worker has been through them"
    assert finish(cluster, job_id) == ("succeeded", 1)


def test_jobs_run_when_redis_is_flushed_or_down_and_after_its_restart(cluster, redis):
    hanging = [cluster.start_hanging_build(name=new_name())[0] for _ in cluster.hosts]
    queued = [cluster.compile(exp_of(size), wait=0).json()["id"] for size in (2, 3, 4)]
    redis.flush()
    assert {finish(cluster, job_id) for job_id in hanging} == {("succeeded", 1)}
    assert {cluster.job(job_id, wait=120)["status"] for job_id in queued} == {"succeeded"}
    redis.stop()
    try:
        assert cluster.compile(exp_of(5)).status_code == 200
        assert cluster.http.get("/readyz").json()["broker"] == "down"
    finally:
        redis.start()
    assert cluster.compile(exp_of(6)).status_code == 200
    assert cluster.http.get("/readyz").json()["broker"] == "up"


def test_a_build_and_its_client_outlast_a_restart_of_postgresql(cluster, postgresql):
    name = new_name()
    job_id, build = cluster.start_hanging_build(name=name)
    misses = cluster.metrics()["cache_misses_total"]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(cluster.compile, exp_of(7003, name=name))
        eventually(lambda: cluster.metrics()["cache_misses_total"] > misses)
        postgresql.stop()
        try:
            kill(build[1])
            eventually(lambda: not is_alive(build[0]))
            replies = [cluster.compile(exp_of(7)), *map(cluster.http.get, ("/jobs", "/readyz", "/metrics", "/workers"))]
            replies.append(cluster.client("any token").get(f"/jobs/{job_id}"))
            assert {(reply.status_code, reply.headers["Retry-After"]) for reply in replies} == {(503, "5")}
            assert cluster.http.get("/healthz").status_code == 200
        finally:
            postgresql.start()
        job = waiting.result().json()
    assert (job["id"], job["status"], job["attempts"]) == (job_id, "succeeded", 1)


def test_a_full_disk_fails_the_job_with_the_cause_and_leaves_no_artifact(cluster):
    failures = {"the worker's disk": cluster.compile(exp_of(7005)).json()}
    with full_database(connect(cluster.database_url), chunks=0):
        failures["the database"] = cluster.compile(exp_of(8)).json()
    for place, job in failures.items():
        assert (job["error"]["code"], job["attempts"], job["artifact"]) == ("out_of_space", 3, None)
        assert job["error"]["message"].startswith(place)
    assert cluster.compile(exp_of(8)).status_code == 200


def test_a_damaged_upload_is_not_built_and_sending_it_again_mends_it(cluster):
    hanging = [cluster.start_hanging_build(name=new_name())[0] for _ in cluster.hosts]
    job_id, model = convert_exp(cluster, 9)
    damage(connect(cluster.database_url), hashlib.sha256(model).hexdigest(), 0)
    for each in hanging:
        finish(cluster, each)
    assert cluster.job(job_id, wait=120)["error"]["code"] == "damaged"
    assert cluster.job(convert_exp(cluster, 9)[0], wait=120)["status"] == "succeeded"


def test_a_compile_overtakes_a_queue_of_long_conversions(cluster):
    conversions = [convert_exp(cluster, 7003)[0] for _ in range(6)]
    eventually(lambda: cluster.metrics()["queue_depth:long"] == 4)
    assert cluster.compile(exp_of(10)).status_code == 200
    assert [cluster.job(each)["status"] for each in conversions] == ["running"] * 2 + ["queued"] * 4
    for each in reversed(conversions):
        cluster.http.post(f"/jobs/{each}/cancel")


def test_the_job_of_a_killed_worker_runs_again(cluster):
    job_id, build = cluster.start_hanging_build(name=new_name())
    kill(descendants(host_building(cluster, job_id).process.pid)[0])
    eventually(lambda: not any(map(is_alive, build)))
    assert finish(cluster, job_id, build=2) == ("succeeded", 2)


def test_sigterm_lets_a_build_and_its_client_finish(cluster):
    name = new_name()
    job_id, build = cluster.start_hanging_build(name=name)
    host, api = host_building(cluster, job_id), cluster.apis[0]
    misses = cluster.metrics()["cache_misses_total"]
    with ThreadPoolExecutor() as pool:
        url, spec = f"{cluster.url}/compile?wait=120", exp_of(7003, name=name)
        waiting = pool.submit(httpx.post, url, json=spec, headers=cluster.http.headers, timeout=150)
        eventually(lambda: cluster.metrics()["cache_misses_total"] > misses)
        for command in (host, api):
            command.process.send_signal(signal.SIGTERM)
        eventually(lambda: "draining" in [worker["state"] for worker in cluster.workers()])
        assert cluster.compile(exp_of(11)).status_code == 200
        assert (host.process.poll(), api.process.poll()) == (None, None)
        kill(build[1])
        assert (waiting.result().status_code, waiting.result().json()["attempts"]) == (200, 1)
    assert (host.process.wait(60), api.process.wait(60)) == (0, 0)


def test_every_job_ends_after_everything_is_killed_at_once(cluster, postgresql, redis):
    hanging = [cluster.start_hanging_build(name=new_name())[0] for _ in cluster.hosts]
    queued = [cluster.compile(exp_of(12), wait=0).json()["id"], convert_exp(cluster, 13)[0]]
    for command in (*cluster.apis, *cluster.hosts):
        command.kill()
    for server in (postgresql, redis):
        server.stop()
        server.start()
    cluster.restart_the_dead()
    cluster.wait_until_whole()
    assert {finish(cluster, job_id, build=2) for job_id in hanging} == {("succeeded", 2)}
    assert {cluster.job(job_id, wait=120)["status"] for job_id in queued} == {"succeeded"}
    assert len(list((cluster.folder / "workers" / "scratch").iterdir())) == 2, "those of the dead are removed"


def test_the_logs_follow_a_job_and_hold_no_token(cluster):
    token = cluster.http.post("/tokens", json={"name": "ci", "scopes": ["build"]}).json()
    job_id = cluster.client(token["token"]).post("/compile?wait=120", json=exp_of(14)).json()["id"]
    records = [record for command in cluster.started for record in command.records()]
    story = sorted((record for record in records if record.get("job") == job_id), key=lambda record: record["time"])
    assert [record["message"].split()[-1] for record in story] == ["queued", "started", "succeeded"]
    assert (story[0]["token_id"], story[1]["worker"][:6], story[2]["level"]) == (token["id"], "worker", "INFO")
    for command in cluster.started:
        assert token["token"] not in command.log.read_text()
        assert cluster.token not in command.log.read_text()
