"""The OpenAPI document is true: its examples work, real replies match it, and so does a client made from it."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.building import parse_model
from tests.support.openapi import Reference
from tests.support.pipelines import store
from tests.support.running import PLUGIN, Server, exp_of
from tests.support.saved_ops import scaling
from tests.workers.pipelines.loading import COLOUR_CONFIG, COLOUR_FILES, plain, saved

ROOT = Path(__file__).parents[3]
GENERATOR = ROOT / ".venv-openapi" / "bin"
MODEL = parse_model("g (float[1,3] x) => (y) { y = Relu(x) }").SerializeToString()
ZIP = {"Accept": "application/zip"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), PYTHONPATH=PLUGIN) as running:
        yield running


def test_the_examples_work_and_every_success_of_every_route_is_as_documented(server):
    http, reference = server.http, Reference.watching(server.http)
    for method, path, operation in reference.operations():
        for media_type, body in operation.get("requestBody", {}).get("content", {}).items():
            if media_type != "multipart/form-data":
                text = json.dumps(body["example"]) if media_type == "application/json" else body["example"]
                reply = http.request(method, path.format(name="default"), content=text, params={"wait": 120})
                assert reply.status_code in (200, 201), reply.text
    form = reference.document["paths"]["/convert"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    texts = {name: json.dumps(part["example"]) for name, part in form["properties"].items() if name != "files"}
    job = http.post("/convert?wait=120", files={"files": ("net.onnx", MODEL)}, data=texts).json()
    assert job["status"] == "succeeded"

    pipeline, image = store(http).json()["id"], {"files": ("a.png", saved(plain()))}
    http.post(f"/pipelines/{pipeline}/run?wait=120", files=image)
    http.post("/convert?wait=120", files={"files": ("net.onnx", MODEL)}, data={"options": '{"to": "check"}'})
    http.put("/ops/scale", content=scaling("Scaled", 2))
    for headers in ({}, ZIP):
        http.post("/compile/batch?wait=120", json=[exp_of(1), {"op": "expp"}], headers=headers)
        http.post("/convert?wait=120", files={"files": ("net.onnx", b"no model")}, headers=headers)

    # All that is under way, and then cancelled.
    hanging, _ = server.start_hanging_build()
    for headers in ({}, ZIP):
        http.post("/compile", json=exp_of(7003), headers=headers)
        http.post("/compile/batch", json=[exp_of(7003)], headers=headers)
        http.post("/convert", files={"files": ("net.onnx", b"queued")}, headers=headers)
    http.post(f"/pipelines/{pipeline}/run", files=image)
    files = [("config", ("other.yml", f"{COLOUR_CONFIG}\n")), *(("files", each) for each in COLOUR_FILES.items())]
    http.post("/pipelines?wait=0", files=files)
    http.get(f"/jobs/{hanging}/bundle")
    http.post(f"/jobs/{hanging}/cancel")
    http.get(f"/jobs/{hanging}/bundle")

    token = http.get("/tokens").json()["items"][0]["id"]
    ids = {"job_id": job["id"], "artifact_id": job["artifact"]["id"], "pipeline_id": pipeline, "token_id": token}
    http.put(f"/artifacts/{ids['artifact_id']}/pin")
    last_to_first = sorted(reference.operations(), key=lambda each: (each[0] == "delete", -len(each[1])))
    for method, path, operation in last_to_first:
        url = path.format(**ids, name="manifest.json" if "files" in path else "default")
        reply = http.request(method, url) if method in ("get", "delete") else None
        if "206" in operation["responses"]:
            for headers in (
                {"Range": "bytes=0-9"},
                {"Range": f"bytes={10**9}-"},
                {"If-None-Match": reply.headers["ETag"]},
            ):
                http.get(url, headers=headers)
        http.request(method, url, headers={"Authorization": "Bearer wrong"})

    wanted = {
        (method, path, status)
        for method, path, operation in reference.operations()
        for status in operation["responses"]
        if status < "400" or status == "401"
    }
    assert wanted - reference.seen == set()


def test_a_generated_client_builds_downloads_and_tells_errors_apart(server, tmp_path):
    if not GENERATOR.exists() and not os.environ.get("CI"):
        pytest.skip("needs `make .venv-openapi/bin/python`")
    (config,) = re.findall("```yaml\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.S)
    (tmp_path / "config.yml").write_text(config)
    (tmp_path / "net.onnx").write_bytes(MODEL)

    def run(*command):
        environment = {"PATH": str(GENERATOR), "PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    flags = f"--url {server.url}/openapi.json --config config.yml --meta none --output-path opforge_api"
    run(GENERATOR / "openapi-python-client", "generate", *flags.split(), "--fail-on-warning")
    token = server.http.headers["Authorization"].removeprefix("Bearer ")
    program = Path(__file__).with_name("generated_client.py")
    assert run(GENERATOR / "python", "-P", program, server.url, token, "net.onnx") == "done\n"
