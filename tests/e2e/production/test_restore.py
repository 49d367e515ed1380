"""The manual's very commands for backup and restore, on both databases."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.building import parse_model
from tests.support.fixtures import require
from tests.support.running import PLUGIN, Server, exp_of, kill

MANUAL = (Path(__file__).parents[3] / "docs" / "production.md").read_text()


@pytest.mark.parametrize("database", ["SQLite", "PostgreSQL"])
def test_a_backup_of_a_running_service_restores_its_tokens_cache_and_queue(request, tmp_path, database):
    backup, restore = re.findall("```sh\n(.*?)```", MANUAL.partition(f"### {database}\n")[2], re.S)[:2]
    require(backup.split()[0])

    def new_database():
        is_sqlite = database == "SQLite"
        return {} if is_sqlite else {"OPFORGE_DATABASE_URL": request.getfixturevalue("postgresql").new_database()}

    def run(command, home, settings):
        environment = os.environ | settings | {"OPFORGE_HOME": str(home)}
        subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=environment)

    model = parse_model("g (float[N,400] x) => (y) { y = MatMul(x, w) }", w=(400, 1000)).SerializeToString()
    old, new = new_database(), new_database()
    with Server(tmp_path / "old", PYTHONPATH=PLUGIN, OPFORGE_LEASE_SECONDS=6, **old) as server:
        token = server.http.post("/tokens", json={"name": "ci", "scopes": ["read"]}).json()["token"]
        artifact = server.http.put(f"/artifacts/{server.compile(exp_of(3)).json()['artifact']['id']}/pin").json()
        bundle = server.http.get(artifact["url"]).content
        running, _ = server.start_hanging_build()
        queued = server.http.post("/convert", files={"files": ("a.onnx", model), "options": '{"to": "onnx"}'}).json()
        run(backup, server.home, old)
    run(restore, tmp_path / "new", new)
    with Server(tmp_path / "new", PYTHONPATH=PLUGIN, **new) as server:
        hit = server.client(token).post("/compile", json=exp_of(3)).json()
        assert (hit["cached"], hit["artifact"], server.http.get(artifact["url"]).content) == (True, artifact, bundle)
        kill(server.hanging_processes(running, attempt=2)[1])
        assert {server.job(job_id, wait=120)["status"] for job_id in (running, queued["id"])} == {"succeeded"}
