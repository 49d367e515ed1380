"""What an operator sees of a running service, and how it mends its cache."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from service.store.database import connect
from tests.support.requests import ZIP, convert, dense, new_token
from tests.support.running import exp_of, kill
from tests.support.storing import damage


def test_counters_have_each_event_once(server):
    before = server.metrics()
    server.compile(exp_of(31))
    with ThreadPoolExecutor(8) as pool:
        assert all(reply.json()["cached"] for reply in pool.map(server.compile, [exp_of(31)] * 40))
    server.compile(exp_of(7001))
    after = server.metrics()
    expected = {
        "cache_hits_total": 40,
        "cache_misses_total": 2,
        "jobs:succeeded": 41,
        "jobs_ended_total:succeeded": 1,
        "job_failures_total:verification_failed": 1,
        "stage_seconds_count:queued": 2,
        "stage_seconds_count:compile": 2,
        "stage_seconds_count:store": 1,
        "artifacts": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert after["stage_seconds_sum:verify"] > before.get("stage_seconds_sum:verify", 0)


def test_the_workers_list_and_the_queue_depth_show_what_is_under_way(server):
    builds = dict(server.start_hanging_build(name=name) for name in ("first", "second"))
    queued = server.compile(exp_of(32), wait=0).json()
    assert (queued["blocked"], server.metrics()["queue_depth:short"]) == (None, 1)
    assert "waiting for a worker to be free" in server.http.get(f"/jobs/{queued['id']}/log").text
    listed = server.workers()
    assert sorted((worker["state"], *worker["jobs"]) for worker in listed) == [("building", job) for job in builds]
    assert "acme" in listed[0]["plugins"]
    ready = server.http.get("/readyz").json()
    assert (ready["broker"], ready["missing_protections"]) == ("up", sorted(listed[0]["missing_protections"]))
    kill(*(sleeper for _, sleeper in builds.values()))
    assert {server.job(job, wait=120)["status"] for job in (*builds, queued["id"])} == {"succeeded"}


def test_a_read_token_sees_no_secret(server):
    token = new_token(server, "read")["token"]
    reader, job_id = server.client(token), server.compile(exp_of(7004)).json()["id"]
    paths = ("/readyz", "/workers", "/metrics", "/jobs", "/artifacts", f"/jobs/{job_id}/log")
    seen = "".join(reader.get(path).raise_for_status().text for path in paths)
    for secret in (token, server.http.headers["Authorization"].split()[1], "postgresql:", "redis:", "sqlite:"):
        assert secret not in seen


@pytest.mark.parametrize("route", ["post", "bundle", "files/manifest.json"])
def test_a_damaged_op_is_rebuilt_while_its_client_waits(server, route):
    artifact = server.compile(exp_of(33)).json()["artifact"]
    server.http.put(f"/artifacts/{artifact['id']}/pin")
    built = server.metrics()["jobs_ended_total:succeeded"]
    damage(connect(server.database_url), artifact["sha256"], 0)
    if route == "post":
        reply = server.http.post("/compile?wait=120", json=exp_of(33), headers=ZIP)
    else:
        reply = server.http.get(f"/artifacts/{artifact['id']}/{route}")
    if route.startswith("files"):
        assert reply.json() == artifact["manifest"]
    else:
        assert hashlib.sha256(reply.content).hexdigest() == artifact["sha256"]
    assert server.metrics()["jobs_ended_total:succeeded"] == built + 1
    assert server.compile(exp_of(33)).json()["artifact"] == artifact | {"pinned": True}


def test_late_damage_cuts_a_download_short_and_the_next_request_rebuilds(server):
    model = dense(columns=1400).SerializeToString()
    artifact = convert(server, model).json()["artifact"]
    damage(connect(server.database_url), artifact["sha256"], 2)
    with pytest.raises(httpx.RemoteProtocolError, match="without sending complete message body"):
        server.http.get(artifact["url"])
    refused = server.http.get(artifact["url"])
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "damaged")
    again = convert(server, model).json()
    assert (again["cached"], again["artifact"]["id"]) == (False, artifact["id"])
    assert hashlib.sha256(server.http.get(artifact["url"]).content).hexdigest() == artifact["sha256"]
