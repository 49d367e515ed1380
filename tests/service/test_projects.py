"""Projects on an API in this process, with no worker. `tests/e2e/production/test_projects.py` walks every route."""

import ast
import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import service
from service.settings import Settings
from service.store import tokens, uploads
from service.upkeep import Upkeep
from tests.support.in_process import serving
from tests.support.openapi import Reference
from tests.support.running import exp_of
from tests.support.storing import add_artifact

OP = "def twice(x):\n    return x * 2\n"


class Api:
    """With no OPFORGE_ADMIN_TOKEN, so `root` is the only way in."""

    def __init__(self, port, settings, engine):
        self.url, self.engine, self.upkeep, self.clients = (
            f"http://127.0.0.1:{port}",
            engine,
            Upkeep(settings, engine),
            [],
        )
        self.reference = Reference(httpx.get(f"{self.url}/openapi.json", verify=False).json())
        with engine.begin() as connection:
            self.root = self._client(tokens.add(connection, "default", "root", "root", ["admin"]).id, "root")

    def _client(self, token_id, secret):
        client = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {secret}"}, verify=False, timeout=150
        )
        client.id = token_id
        client.event_hooks["response"].append(self.reference.check)
        self.clients.append(client)
        return client

    def token(self, project, scope="build", name="someone", **more):
        made = self.root.post("/tokens", json={"name": name, "scopes": [scope], "project": project, **more}).json()
        return self._client(made["id"], made["token"])


@pytest.fixture
def api(engine, tmp_path):
    settings = Settings(home=tmp_path, project_quota_bytes=3000, grace_seconds=0)
    with serving(settings, engine) as port:
        yield (running := Api(port, settings, engine))
        for client in running.clients:
            client.close()


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


def listed(client, path, key="id", **query):
    return [each[key] for each in client.get(path, params=query).json()["items"]]


def upload(client, data):
    return client.post("/convert", files={"files": ("net.onnx", data)})


def test_routes_and_pages_build_only_on_the_stores_base_queries():
    root = Path(service.__file__).parent
    for path in (*root.glob("api/**/*.py"), *root.glob("dashboard/**/*.py")):
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        names = {each.name for node in imports if node.module.startswith("sqlalchemy") for each in node.names}
        assert not names & {"select", "update", "delete", "insert", "text"}, f"{path} must start from a `visible`"


def test_a_hash_serves_only_the_project_that_sent_it_and_only_while_that_uses_it(api):
    red, blue, data = api.token("red"), api.token("blue"), b"weights"

    def named(client, content=data):
        stored = json.dumps({"net.onnx": hashlib.sha256(content).hexdigest()})
        return client.post("/convert", files={"stored": (None, stored), "options": (None, '{"to": "onnx"}')})

    reds = upload(red, data).json()
    assert refusal(named(blue)) == refusal(named(api.root)) == (409, "files_needed")
    assert named(blue).text == named(blue, b"never sent").text
    blues = upload(blue, data).json()
    assert (blues["id"] != reds["id"], blues["project"]) == (True, "blue")
    export = named(blue).json()
    for job in (blues, export):
        assert blue.post(f"/jobs/{job['id']}/cancel").json()["status"] == "cancelled"
    with api.engine.begin() as connection:
        uploads.forget_unused_since(connection, time.time() + 60)
    assert (named(blue).status_code, named(red).status_code) == (409, 202)


def test_admins_manage_their_own_project_and_those_of_default_every_one(api):
    red, blue, plain = api.token("red", "admin"), api.token("blue", "admin"), api.token("default")
    own = red.post("/tokens", json={"name": "ci", "scopes": ["read"]}).json()
    assert (own["project"], listed(red, "/tokens")) == ("red", [own["id"], red.id])
    for other in ("default", "blue", "unknown"):
        wish = {"name": "x", "scopes": ["admin"], "project": other}
        assert refusal(red.post("/tokens", json=wish)) == (403, "forbidden")
        assert red.get("/jobs", params={"project": other}).text == red.get("/jobs?project=never").text
    assert refusal(red.put("/projects/red/quota", json={"quota_bytes": 10**9})) == (403, "forbidden")
    assert refusal(red.delete(f"/tokens/{blue.id}")) == (404, "not_found")
    for name in ("", "*", "a b", "x" * 65):
        wish = {"name": "x", "scopes": ["read"], "project": name}
        assert refusal(api.root.post("/tokens", json=wish)) == (422, "bad_name")

    job, artifact = red.post("/compile", json=exp_of(1)).json(), add_artifact(api.engine, "key", project="red")
    assert listed(api.root, "/jobs", status="queued") == listed(red, "/jobs", status="queued") == [job["id"]]
    assert listed(api.root, "/jobs", project="blue") == listed(plain, "/jobs") == []
    assert listed(api.root, "/projects", "name") == ["blue", "default", "red"]
    assert listed(plain, "/projects", "name") == ["default"]
    assert refusal(api.root.get("/jobs?project=unknown")) == (404, "not_found")
    assert api.root.post("/compile?project=red", json=exp_of(1)).json()["id"] == job["id"]
    assert api.root.post("/compile", json=exp_of(1)).json()["id"] != job["id"]
    assert api.root.delete(f"/artifacts/{artifact.id}").status_code == 204

    # One name, and one mapped node type, in two projects.
    for client, source in ((red, OP), (blue, OP + "# Ours.\n")):
        assert client.put("/ops/twice", content='@maps("caffe", "Twice")\n' + source).status_code == 201
    assert blue.delete("/ops/twice").status_code == 204
    assert api.root.get("/ops/twice?project=red").json()["source"].endswith(OP)
    assert api.root.get("/ops/twice").status_code == 404


def test_a_cancel_withdraws_one_token_and_the_last_ends_the_job(api):
    ann, bob, eve = (api.token("red", name=name) for name in ("ann", "bob", "eve"))
    boss = api.token("red", "admin", "boss")

    def shared(*clients):
        (job_id,) = {client.post("/compile", json=exp_of(1)).json()["id"] for client in clients}
        return f"/jobs/{job_id}"

    def cancel(client, job, **query):
        reply = client.post(f"{job}/cancel", params=query).json()
        return reply["status"], reply["wanted_by"], reply["cancelled_by"]

    job = shared(ann, bob, boss)
    assert refusal(eve.post(f"{job}/cancel")) == refusal(ann.post(f"{job}/cancel?force=true")) == (403, "forbidden")
    assert cancel(boss, job) == cancel(boss, job) == ("queued", 2, None)
    assert cancel(ann, job) == ("queued", 1, None)
    assert shared(ann) == job
    assert cancel(bob, job) == ("queued", 1, None)
    assert cancel(ann, job) == cancel(ann, job) == ("cancelled", 0, {"token_id": ann.id, "name": "ann"})
    lines = bob.get(f"{job}/log").text.splitlines()
    assert ([line.split()[0] for line in lines[:-1]], lines[-1]) == (["boss", "ann", "bob"], "cancelled by ann")
    assert "cancelled by ann" in bob.get(f"{job}/bundle").json()["error"]["message"]

    by_boss = ("cancelled", 0, {"token_id": boss.id, "name": "boss"})
    assert cancel(boss, shared(ann, bob)) == cancel(boss, shared(ann, boss), force=True) == by_boss
    job = shared(ann, bob)
    boss.delete(f"/tokens/{bob.id}")
    assert cancel(ann, job)[0] == "cancelled"


def test_a_quota_evicts_only_its_own_projects_artifacts_and_then_refuses(api):
    red, blue = api.token("red"), api.token("blue")
    blues = add_artifact(api.engine, "blue", project="blue")
    pinned, old, recent = (add_artifact(api.engine, key, project="red").id for key in "abc")
    red.put(f"/artifacts/{pinned}/pin")

    refused = upload(red, b"x" * 2001)
    assert refusal(refused) == (422, "quota_exceeded")
    assert refused.json()["error"]["details"] == {"quota_bytes": 3000, "used_bytes": 3000, "needed_bytes": 2001}
    assert listed(red, "/artifacts") == [recent, old, pinned]
    assert upload(red, b"x" * 900).status_code == 202
    assert (listed(red, "/artifacts"), red.get("/projects/red").json()["used_bytes"]) == ([recent, pinned], 2900)

    assert api.root.put("/projects/red/quota", json={"quota_bytes": "1kB"}).json()["quota_bytes"] == 1000
    api.upkeep.clean_up()
    assert (listed(red, "/artifacts"), listed(blue, "/artifacts")) == ([pinned], [blues.id])
    assert refusal(red.post("/compile", json=exp_of(1))) == (422, "quota_exceeded")
    assert upload(blue, b"x" * 900).status_code == upload(api.root, b"x" * 5000).status_code == 202
    for size in (0, "much", 2**63):
        assert refusal(api.root.put("/projects/red/quota", json={"quota_bytes": size})) == (422, "bad_request")
    assert api.root.put("/projects/red/quota", json={"quota_bytes": None}).json()["quota_bytes"] == 3000

    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(lambda n: upload(red, bytes([n]) * 500).status_code, range(6)))
    assert sorted(statuses) == [202, 202, 422, 422, 422, 422]


def test_the_log_has_each_change_once_for_its_projects_admins(api):
    boss, ann, blue = api.token("red", "admin", "boss"), api.token("red", name="ann"), api.token("blue", "admin")
    artifact = f"/artifacts/{add_artifact(api.engine, 'key', project='red').id}"
    for client, method, path, body in (
        (ann, "PUT", f"{artifact}/pin", None),
        (boss, "DELETE", f"{artifact}/pin", None),
        (api.root, "DELETE", artifact, None),
        (ann, "PUT", "/ops/twice", OP),
        (ann, "PUT", "/ops/twice", OP + "# Edited.\n"),
        (boss, "DELETE", "/ops/twice", None),
        (boss, "DELETE", f"/tokens/{ann.id}", None),
    ):
        assert client.request(method, path, content=body).is_success
        client.request(method, path, content=body)
    events = boss.get("/audit").json()["items"][::-1]
    assert [f"{x['by']['name']} {x['action']} {x['subject']['kind']} {x['subject']['name']}" for x in events] == [
        "root made project red",
        "root made token boss",
        "root made token ann",
        "ann pinned artifact a",
        "boss unpinned artifact a",
        "root deleted artifact a",
        "ann made op twice",
        "ann replaced op twice",
        "boss deleted op twice",
        "boss revoked token ann",
    ]
    assert listed(api.root, "/audit", action="revoked", kind="token") == [events[-1]["id"]]
    assert set(listed(blue, "/audit", "project")) == {"blue"}
    assert refusal(api.token("red").get("/audit")) == (403, "forbidden")


def test_the_last_admin_token_is_revoked_only_by_force(api):
    red, blue = api.token("red", "admin"), api.token("blue", "admin")
    api.token("default", "admin", expires_in_days=1e-12)
    for client in (api.root, red):
        assert refusal(client.delete(f"/tokens/{client.id}")) == (409, "last_admin")
    assert red.delete(f"/tokens/{red.id}?force=true").status_code == 204
    assert api.root.delete(f"/tokens/{blue.id}").status_code == 204

    pair = [api.root, api.token("default", "admin")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda one, other: one.delete(f"/tokens/{other.id}"), pair, pair[::-1]))
    assert sorted(each.get("/tokens").status_code for each in pair) == [200, 401]
