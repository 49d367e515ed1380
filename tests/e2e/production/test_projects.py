"""A second project, against every route of the OpenAPI document and every page, on a real service."""

import hashlib
import json
import re
import subprocess
from types import SimpleNamespace

import pytest
from fastapi.openapi.utils import get_openapi

from benchmarks.ocr_cases import run, warm_up
from service.dashboard.site import PAGES
from service.store.database import connect
from tests.support.pipelines import store
from tests.support.running import OPFORGE, PLUGIN, Server, exp_of
from tests.support.saved_ops import convert, scaling
from tests.support.storing import damage
from tests.support.waiting import eventually
from tests.workers.pipelines.loading import COLOUR_FILES, plain, saved

MODEL = COLOUR_FILES["colours/model.onnx"]
# It is in every name that the first project gives.
MARK = "confidential"
SPEC = exp_of(77, name=f"{MARK}_exp")


@pytest.fixture(scope="module")
def server(tmp_path_factory, postgresql):
    settings = {"PYTHONPATH": PLUGIN, "OPFORGE_DATABASE_URL": postgresql.new_database()}
    with Server(tmp_path_factory.mktemp("home"), **settings) as running:
        yield running


def member(server, project, scope="admin"):
    made = server.http.post("/tokens", json={"name": project, "scopes": [scope], "project": project}).json()
    return SimpleNamespace(id=made["id"], secret=made["token"], http=server.client(made["token"]))


def operations(server):
    """The method, the path and the query's parameters of each route and page."""
    pages = [route for page in PAGES for route in page.router.routes]
    for route in pages:
        route.include_in_schema = True
    try:
        paths = get_openapi(title="pages", version="0", routes=pages)["paths"]
    finally:
        for route in pages:
            route.include_in_schema = False
    for path, methods in (paths | server.http.get("/openapi.json").json()["paths"]).items():
        for method, operation in methods.items():
            yield method, path, [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]


def overview(server, someone):
    """All that a token can read without an id, less what the clock or its own requests change."""
    passing = r'\d{4}-\d\d-\d\dT[\d:.+]+|<time.*?</time>|<svg role="img".*?</svg>|opforge_request_errors_total{.*?\n'
    passing += r'|name="csrf_token" value="\w+"'
    paths = [path for method, path, _ in operations(server) if method == "get" and "{" not in path]
    return {path: re.sub(passing, "", someone.http.get(path).text, flags=re.DOTALL) for path in paths}


@pytest.fixture(scope="module")
def first(server):
    """A project with one of everything. `others` are the tokens of two more, with what they saw before."""
    others = [member(server, "second"), member(server, "default", "code")]
    before = [overview(server, each) for each in others]
    team = member(server, MARK)
    http = team.http
    built = http.post("/compile?wait=120", json=SPEC).json()
    assert http.post("/compile", json=SPEC).json()["cached"]
    assert http.put(f"/artifacts/{built['artifact']['id']}/pin").is_success
    assert http.put(f"/ops/{MARK}_op", content=scaling("Scaled", 2)).is_success
    assert convert(team, "Scaled")["status"] == "succeeded"
    failed = convert(team, f"{MARK}_layer")
    check = http.post(
        "/convert?wait=120", files={"files": (f"{MARK}.onnx", MODEL)}, data={"options": '{"to": "check"}'}
    )
    pipeline = store(http).json()["id"]
    assert warm_up(http, pipeline, f"{MARK}.png", saved(plain()))[0]["engines"] == {"cls": "native"}
    jobs = [each["id"] for each in http.get("/jobs?limit=1000").json()["items"]]
    ran = http.get("/jobs?kind=pipeline").json()["items"][0]
    team.ids = [built["id"], failed["id"], ran["id"], pipeline, team.id, f"{MARK}_op", MARK]
    team.ids += [job["artifact"]["id"] for job in (built, check.json(), ran)]
    team.secrets = [*team.ids, *jobs, hashlib.sha256(MODEL).hexdigest(), built["artifact"]["sha256"]]
    team.built, team.pipeline, team.others = built, pipeline, list(zip(others, before, strict=True))
    # The overview's history is sampled.
    eventually(lambda: re.search(r"by 1\scache hit", http.get("/").text))
    return team


def test_nothing_that_a_project_does_shows_in_anothers_lists_counts_or_pages(server, first):
    for other, before in first.others:
        for path, text in overview(server, other).items():
            assert text == before[path], path
    seen = overview(server, server)
    assert [MARK in seen[path] for path in ("/jobs", "/artifacts", "/tokens", "/audit", "/metrics")] == [True] * 5


def test_anothers_id_answers_as_an_unknown_one_on_every_route_and_page(server, first):
    second, before = first.others[0][0], overview(server, first)
    own_pipeline = store(second.http).json()["id"]
    assert own_pipeline != first.pipeline
    bodies = {"/ops/{name}": {"content": "not Python"}, "/projects/{name}/quota": {"json": {"quota_bytes": 1}}}

    def answer(client, method, path, query, value):
        # The last part names something inside the first.
        url = re.sub("{.*?}", value, path.replace("/files/{name}", "/files/manifest.json"))
        reply = client.request(method, url, params=dict.fromkeys(query, value) or None, **bodies.get(path, {}))
        return reply.status_code, re.sub(
            r"\d{4}-\d\d-\d\dT[\d:.+]+|<time.*?</time>", "", reply.text.replace(value, "ID")
        )

    tried = set()
    for method, path, query in operations(server):
        # These take no ids, and the cursor is one only as a place in time.
        names = [name for name in query if name not in ("cursor", "limit", "wait", "force", "project", "next")]
        asks = [(path, [])] * ("{" in path)
        if method == "get":
            mine = path.replace("{pipeline_id}", own_pipeline)
            asks += [(mine, [name]) for name in names] + [(mine, names)] * (len(names) > 1)
        for where, keys in asks:
            for value in first.ids:
                unknown = value[:-4] + "0000" if re.fullmatch("[0-9a-f]+", value) else "q" * len(value)
                got = answer(second.http, method, where, keys, value)
                assert got == answer(second.http, method, where, keys, unknown), (method, where, keys, value)
                assert got[0] < 500
                assert not [each for each in first.secrets if each in got[1]], (method, where, keys)
                if method == "get" and "{" in where and answer(first.http, method, where, keys, value)[0] == 200:
                    tried.add(path)
        assert second.http.request(method, re.sub("{.*?}", "x", path), params={"project": MARK}).status_code == (
            403 if "project" in query else second.http.request(method, re.sub("{.*?}", "x", path)).status_code
        )
    # So the ids were real ones for these routes.
    assert {"/jobs/{job_id}/log", "/artifacts/{artifact_id}/wheel", "/ops/{name}", "/pipelines/{pipeline_id}"} <= tried
    assert {f"/dashboard/{kind}s/{{{kind}_id}}" for kind in ("job", "artifact", "pipeline")} <= tried
    assert overview(server, first) == before


def test_equal_requests_of_two_projects_share_nothing(server, first):
    third = member(server, "third")
    assert member(server, "third", "read").http.post("/compile", json=SPEC).status_code == 403
    (item,) = third.http.post("/compile/batch?wait=120", json=[SPEC]).json()["items"]
    mine, theirs = item["job"]["artifact"], first.built["artifact"]
    assert (item["job"]["cached"], mine["pinned"], mine["id"] == theirs["id"]) == (False, False, False)
    assert third.http.delete(f"/artifacts/{mine['id']}").status_code == 204
    assert first.http.post("/compile", json=SPEC).json()["cached"]

    assert convert(third, "Scaled")["error"]["code"] == "unsupported_ops"
    near = third.http.post("/compile", json={"op": f"{MARK}_o", "inputs": [{"shape": [1]}]})
    assert (near.status_code, f"{MARK}_op" in near.text) == (422, False)

    pipeline = store(third.http).json()["id"]
    assert run(third.http, pipeline, "a.png", saved(plain()))[0]["engines"] == {"cls": "onnxruntime"}
    (build,) = third.http.get(f"/pipelines/{pipeline}").json()["builds"]
    assert third.http.get(f"/jobs/{build['job']}?wait=120").json()["artifact"]["project"] == "third"
    by_admin = server.http.post(f"/pipelines/{pipeline}/run?wait=120", files={"files": ("a.png", saved(plain()))})
    assert by_admin.json()["artifact"]["project"] == "third"
    assert third.http.delete(f"/pipelines/{pipeline}").status_code == 204
    events = third.http.get("/audit?kind=pipeline").json()["items"]
    assert [(each["action"], each["by"]["token_id"]) for each in events] == [("deleted", third.id), ("made", third.id)]


def test_a_damaged_artifact_is_rebuilt_in_its_own_project_whoever_downloads_it(server, first):
    artifact, engine = first.built["artifact"], connect(server.database_url)
    damage(engine, artifact["sha256"], 0)
    engine.dispose()
    assert hashlib.sha256(server.http.get(artifact["url"]).content).hexdigest() == artifact["sha256"]
    latest = server.http.get("/jobs?limit=1").json()["items"][0]
    assert (latest["project"], latest["cached"], latest["artifact"]["id"]) == (MARK, False, artifact["id"])


def test_a_running_job_goes_on_for_those_who_still_want_it_and_is_hidden_from_others(server, first):
    colleague, second = member(server, MARK, "build"), first.others[0][0]
    (job_id,) = {each.http.post("/compile", json=exp_of(7003)).json()["id"] for each in (first, colleague)}
    server.hanging_processes(job_id)
    for someone, shown in ((first, [job_id]), (server, [job_id]), (second, [])):
        (worker,) = someone.http.get("/workers").json()["items"]
        assert (worker["state"], worker["jobs"]) == ("building", shown)
        assert (job_id in someone.http.get("/").text) == bool(shown)
    assert second.http.post(f"/jobs/{job_id}/cancel?force=true").status_code == 404
    assert first.http.post(f"/jobs/{job_id}/cancel").json()["status"] == "running"
    assert colleague.http.post(f"/jobs/{job_id}/cancel").json()["cancelled_by"]["token_id"] == colleague.id


def test_the_commands_make_a_project_limit_it_and_show_its_log(server):
    def opforge(line, token="", status=0):
        environment = server.environment | {"OPFORGE_URL": server.url, "OPFORGE_TOKEN": token}
        done = subprocess.run([OPFORGE, *line.split()], env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout.strip()

    root = opforge("admin-token --name rescue")
    made = json.loads(opforge("tokens create lead --scope admin --project tiny --json", root))
    assert opforge("projects quota tiny 2KiB", root).split()[-3:] == ["tiny", "0B", "2.0KiB"]
    job = server.client(made["token"]).post("/compile?wait=120", json=exp_of(5))
    assert (job.status_code, job.json()["status"], job.json()["error"]["code"]) == (422, "failed", "quota_exceeded")
    assert server.client(made["token"]).get("/artifacts").json()["items"] == []
    assert "revoke it with --force" in opforge(f"tokens revoke {made['id']}", made["token"], status=2)
    opforge(f"tokens revoke {made['id']} --force", made["token"])
    log = opforge("audit --project tiny", root)
    assert re.findall(r"tiny +(\w+) +(made|limited|revoked) +(\w+)", log) == [
        ("lead", "revoked", "token"),
        ("rescue", "limited", "project"),
        ("rescue", "made", "token"),
        ("rescue", "made", "project"),
    ]
    assert "a command on the server" in opforge("audit --project default --kind token", root)
