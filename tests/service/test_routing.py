"""Which worker a job goes to, on SQLite and on PostgreSQL."""

import os

from opforge.targets import Ability
from service.store import artifacts, claims, jobs, tokens, workers
from service.store.audit import SERVER
from service.store.claims import LONG, SHORT
from service.store.models import Job
from service.store.routing import Skills
from tests.support.storing import MANIFEST, write_blob

NATIVE, EMULATED, BUILDS, CANNOT = Ability(True, "native"), Ability(True, "emulated"), Ability(True), Ability(False)
FLEET = {
    "bare": {"x86": NATIVE, "arm": BUILDS, "mac": BUILDS, "cuda-sm80": CANNOT, "npu": CANNOT},
    "qemu": {"x86": NATIVE, "arm": EMULATED, "mac": BUILDS, "cuda-sm80": BUILDS, "npu": CANNOT},
    "jetson": {"x86": BUILDS, "arm": NATIVE, "mac": BUILDS, "cuda-sm80": NATIVE, "npu": CANNOT},
}
# A request, who takes it, and who does once the Jetson is gone.
ROUTES = [
    ({"target": "x86"}, "bare qemu", "bare qemu"),
    ({"target": "arm"}, "qemu jetson", "qemu"),
    ({"target": "arm", "verify": False}, "bare qemu jetson", "bare qemu"),
    ({"target": "arm", "profile": True}, "jetson", "bare qemu"),
    ({"target": "x86", "tune": 5}, "bare qemu", "bare qemu"),
    ({"target": "mac"}, "bare qemu jetson", "bare qemu"),
    ({"target": "host", "to": "onnx"}, "bare qemu jetson", "bare qemu"),
    ({"target": "arm+cuda-sm87"}, "jetson", "qemu"),
    ({"target": "x86+cuda-sm80"}, "qemu jetson", "qemu"),
    # So that it fails with the reason, and does not wait for ever.
    ({"target": "npu"}, "bare qemu jetson", "bare qemu"),
]


def announce(connection, name, seconds=60, paused=None):
    workers.announce(connection, workers.Announcement(name, "", "t", frozenset(), [], 0, paused, FLEET[name]), seconds)


def test_a_job_goes_to_the_live_workers_that_suit_it_best(engine):
    with engine.begin() as connection:

        def takers(*names):
            return " ".join(n for n in names if claims.next_queued(connection, [SHORT, LONG], Skills(set(), FLEET[n])))

        for request, all_up, without_jetson in ROUTES:
            for name in FLEET:
                announce(connection, name)
            job, _ = jobs.enqueue(connection, "default", "compile", "key", request, {}, None)
            assert takers(*FLEET) == all_up, request
            for gone in ({"seconds": -1}, {"paused": "draining"}):
                announce(connection, "jetson", **gone)
                assert takers("bare", "qemu") == without_jetson, request
            jobs.cancel(connection, Job.id == job["id"], SERVER)


def test_a_job_that_waits_for_a_verifier_holds_up_no_other(engine):
    with engine.begin() as connection:
        announce(connection, "jetson")
        _, later = (
            jobs.enqueue(connection, "default", "compile", t, {"target": t}, {}, None)[0]["id"] for t in ("arm", "mac")
        )
        assert claims.next_queued(connection, [SHORT], Skills(set(), FLEET["bare"])) == later


def test_a_worker_without_landlock_leaves_all_but_admins_jobs_to_others(engine):
    bare, confined = Skills(set(), FLEET["jetson"], admin_jobs_only=True), Skills(set(), FLEET["bare"])
    with engine.begin() as connection:
        admin, builder = (tokens.add(connection, "default", scope, scope, [scope]).id for scope in ("admin", "build"))

        def send(key, token_id):
            return jobs.enqueue(connection, "default", "compile", key, {"target": "arm"}, {}, token_id)[0]

        def next_for(skills):
            return claims.next_queued(connection, [SHORT], skills)

        workers.announce(
            connection, workers.Announcement("w", "", "t", frozenset(), [], 0, None, bare.targets, True), 60
        )
        first, second = send("first", builder), send("second", admin)
        assert (first["blocked"].code, second["blocked"]) == ("no_confined_worker", None)
        # Though only the other could verify it.
        assert (next_for(bare), next_for(confined)) == (second["id"], first["id"])
        assert send("second", builder)["blocked"] is None
        assert send("first", admin)["blocked"] is None
        assert (next_for(bare), next_for(confined)) == (first["id"], None)


def test_a_verified_artifact_takes_the_place_of_one_that_awaited_it_and_never_the_reverse(engine):
    first, second, third, fourth = (write_blob(engine, os.urandom(9)) for _ in range(4))
    with engine.begin() as connection:
        job = claims.claim(
            connection, jobs.enqueue(connection, "default", "compile", "key", {}, {}, None)[0]["id"], "w", 60
        )

        def add(content, awaits_verifier):
            return artifacts.get(
                connection, "default", artifacts.add(connection, job, "t", MANIFEST, content, False, awaits_verifier)
            )

        kept = add(first, True).id
        assert add(second, True).sha256 == first.sha256
        assert [artifacts.reuse(connection, "key", "t", can_verify) for can_verify in (False, True)] == [kept, None]
        for content, awaits_verifier in ((third, False), (fourth, True)):
            found = add(content, awaits_verifier)
            assert (found.id, found.sha256, found.awaits_verifier) == (kept, third.sha256, False)
