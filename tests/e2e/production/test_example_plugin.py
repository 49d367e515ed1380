"""examples/plugin, installed by pip beside a real service."""

import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from opforge.manifest import Manifest
from tests.support.building import Built, assert_identical, parse_model, ulps, values
from tests.support.running import Server

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugin"
DEVICE = "acme"
X = np.concatenate([values(185), np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-30, 1e30])])


def power(exponent):
    return {"op": "pow", "inputs": [{"shape": [X.size]}, {"value": exponent}]}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A service with the plugin, and the job that one request gave before it was installed."""
    home, packages = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("packages")
    with Server(home) as server:
        before = server.compile(power(1.5)).json()
        assert server.compile(power(1.5)).json()["cached"]
    offline = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", packages, EXAMPLE], check=True)
    with Server(home, PYTHONPATH=packages) as server:
        yield server, before


@pytest.fixture
def server(history):
    return history[0]


def fetched(server, reply, folder):
    assert reply.status_code == 200, reply.text
    artifact = reply.json()["artifact"]
    zipfile.ZipFile(io.BytesIO(server.http.get(artifact["url"]).content)).extractall(folder)
    assert artifact["manifest"]["verification"]["status"] == "passed"
    return Built(Manifest.model_validate(artifact["manifest"]), folder)


def test_it_imports_only_public_names():
    sources = "".join(file.read_text() for file in EXAMPLE.rglob("*.py"))
    assert not {"ops", "workers", "service", "migrations"} & set(re.findall(r"^ *(?:from|import) (\w+)", sources, re.M))


def test_its_kernel_outscores_the_built_in_one_and_the_old_artifact_is_no_hit(history, tmp_path):
    server, before = history
    reply = server.compile(power(1.5))
    built = fetched(server, reply, tmp_path)
    assert not reply.json()["cached"]
    assert reply.json()["artifact"]["id"] != before["artifact"]["id"]
    (old,), (new,) = before["artifact"]["manifest"]["kernels"], built.manifest.kernels
    assert (old["kernel"], new.kernel) == ("vector", "acme_three_halves")
    assert {each.kernel: each.score for each in new.others}["vector"] < new.score
    with np.errstate(invalid="ignore"):
        assert ulps(built(X), X.astype("float64") ** 1.5).max() <= 1.5

    (other,) = server.compile(power(1.25)).json()["artifact"]["manifest"]["kernels"]
    assert other["kernel"] == "vector"
    assert {"kernel": "acme_three_halves", "declined": "the exponent is not the constant 1.5"} in other["others"]


@pytest.mark.parametrize(("target", "kernel"), [("host", "vector"), (DEVICE, "acme_loop")])
def test_its_op_is_listed_and_runs_on_both_devices(server, tmp_path, target, kernel):
    assert "acme.squared_relu" in server.http.get("/ops").text
    x = np.tile(X, 1000)
    spec = {"op": "acme.squared_relu", "inputs": [{"shape": [x.size]}], "attrs": {"scale": 3}, "target": target}
    built = fetched(server, server.compile(spec), tmp_path)
    assert built.kernels == [kernel]
    with np.errstate(over="ignore"):
        assert_identical(built(x), np.where(x < 0, 0, x * x) * 3)


@pytest.mark.parametrize("options", [{}, {"target": DEVICE}, {"to": "onnx"}, {"to": "openvino"}], ids=str)
def test_its_mapping_serves_every_output(server, tmp_path, options):
    files = {"files": ("net.prototxt", (EXAMPLE / "net.prototxt").read_bytes())}
    reply = server.http.post("/convert?wait=120", files=files, data={"options": json.dumps(options)})
    x = values((1, 3, 8, 8))
    np.testing.assert_allclose(fetched(server, reply, tmp_path)(x), np.where(x < 0, 0, x * x) / 2, rtol=1e-6)


def test_its_device_says_why_it_declines(server):
    assert DEVICE in server.http.get("/targets").text
    reply = server.compile({"op": "exp", "inputs": [{"shape": [4]}], "target": DEVICE, "fallback": False})
    assert reply.status_code == 422
    assert "acme declines it: it runs only acme.squared_relu" in reply.json()["error"]["message"]


def test_its_device_takes_turns_with_the_cpu(server, tmp_path):
    x, w = values(50), values(50, seed=1)
    text = "g (float[50] x) => (y, b) { a = Sub(x, w) b = Abs(a) c = Neg(b) y = Sub(c, a) }"
    files = {"files": ("net.onnx", parse_model(text, w=w).SerializeToString())}
    reply = server.http.post("/convert?wait=120", files=files, data={"options": json.dumps({"target": DEVICE})})
    built = fetched(server, reply, tmp_path)
    assert [choice.device for choice in built.manifest.kernels] == ["acme", "cpu", "acme", "acme"]
    assert_identical(np.stack(built(x)), np.stack([-abs(x - w) - (x - w), abs(x - w)]))
