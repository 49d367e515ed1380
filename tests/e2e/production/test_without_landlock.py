"""A service in a container that refuses Landlock's calls."""

import subprocess

import pytest

from service.store.database import connect
from tests.support.building import values
from tests.support.pipelines import store
from tests.support.running import OPFORGE, Command, Server, exp_of
from tests.support.storing import damage
from tests.support.tvm_code import spec_of
from tests.workers.pipelines.loading import plain, saved

REFUSE_LANDLOCK = """
import errno, seccompy
rules = seccompy.Filter(seccompy.Action.ALLOW)
rules.errno("landlock_create_ruleset", errno.ENOSYS)
rules.load()
"""
REASON = "without Landlock, a worker runs only the jobs of the service&#39;s admins"


@pytest.fixture
def server(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REFUSE_LANDLOCK)
    with Server(tmp_path / "home", PYTHONPATH=tmp_path) as running:
        yield running


def test_only_admins_jobs_run_until_the_operator_opts_in_and_the_others_say_why(server, tmp_path):
    token = server.http.post("/tokens", json={"name": "ci", "scopes": ["build"]}).json()
    builder, engine = server.client(token["token"]), connect(server.database_url)
    assert [worker["admin_jobs_only"] for worker in server.workers()] == [True]

    check = store(builder).json()
    assert check["blocked"]["code"] == "no_confined_worker"
    assert store(server.http).json()["id"] == check["id"]
    run, image = f"/pipelines/{check['id']}/run", {"files": ("a.png", saved(plain()))}
    waiting = [builder.post("/compile", json=exp_of(1)).json()["id"], builder.post(run, files=image).json()["id"]]

    # These were sent later, to the same lanes.
    artifact = server.compile(exp_of(2)).json()["artifact"]
    assert server.http.post(f"{run}?wait=120", files={"files": ("b.png", saved(plain()))}).status_code == 200
    assert builder.post("/compile", json=exp_of(2)).json()["cached"]
    damage(engine, artifact["sha256"], 0)
    assert builder.get(artifact["url"]).json()["error"]["code"] == "damaged"
    waiting.append(server.http.get("/jobs?kind=compile&status=queued").json()["items"][0]["id"])
    for job in map(server.job, waiting):
        assert (job["status"], job["attempts"], job["blocked"]["code"]) == ("queued", 0, "no_confined_worker")

    environment = {"OPFORGE_URL": server.url, "OPFORGE_TOKEN": token["token"]}
    command = [OPFORGE, "jobs", "wait", waiting[0], "--timeout", "0.1"]
    assert "without Landlock" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    for page in (f"/dashboard/jobs/{waiting[0]}", "/dashboard/jobs"):
        assert REASON in builder.get(page).text

    with Command(server.home, "worker", PYTHONPATH=tmp_path, OPFORGE_ALLOW_UNCONFINED_BUILDS="true"):
        assert [server.job(each, wait=120)["status"] for each in waiting] == ["succeeded"] * 3
        refused = server.compile(spec_of("def f(x):\n    return x", values(3)))
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "no_sandbox")
    engine.dispose()
