"""`profile` and `tune`, on a running service."""

import json
import platform
import sqlite3

import numpy as np
import pytest

from tests.support.building import parse_model, run_onnxruntime, values
from tests.support.requests import unpack
from tests.support.running import exp_of

MODEL = parse_model(
    "g (float[24,64] x) => (y) { [dense] m = MatMul(x, w) [relu] r = Relu(m) [softmax] y = Softmax(r) }", w=(64, 96)
)


def convert(server, **options):
    files = [("files", ("net.onnx", MODEL.SerializeToString()))]
    return server.http.post("/convert?wait=120", files=files, data={"options": json.dumps(options)}).json()


def test_a_profile_gives_each_kernels_nodes_share_and_speed(server):
    plain, profiled = (convert(server, **options)["artifact"]["manifest"] for options in ({}, {"profile": True}))
    assert "profile" not in plain
    product, *rest = kernels = profiled["profile"]["kernels"]
    assert (product["kernel"], product["nodes"]) == ("packed_matmul", ["dense", "relu"])
    assert {node for entry in rest for node in entry["nodes"]} == {"softmax"}
    assert sum(entry["share"] for entry in kernels) == pytest.approx(1, abs=1e-3)
    assert product["gflops"] * product["microseconds"] * 1e3 == pytest.approx(2 * 24 * 64 * 96, rel=0.05)


def test_tuning_is_verified_stored_and_reused(server, tmp_path):
    plain, tuned, again = convert(server), convert(server, tune=100), convert(server, tune=100.0)
    assert not tuned["cached"] and tuned["artifact"]["id"] != plain["artifact"]["id"]
    assert again["cached"] and again["artifact"]["id"] == tuned["artifact"]["id"]
    manifest, x = tuned["artifact"]["manifest"], values((24, 64))
    assert (manifest["tuning"]["measured"], manifest["verification"]["status"]) == (1, "passed")
    bundle = unpack(server.http.get(tuned["artifact"]["url"]).content, tmp_path)
    np.testing.assert_allclose(bundle(x)[0], run_onnxruntime(MODEL, x)[0], 1e-4)

    with sqlite3.connect(server.home / "opforge.db") as database:
        stored = database.execute("select op, shapes, final from tuned_schedules").fetchall()
        assert stored == [("batch_matmul", "24x64,64x96", True)]
        database.execute("update tuned_schedules set variant = 'panels of 1'")
    later = convert(server, tune=5)["artifact"]["manifest"]
    assert (later["tuning"]["rounds"], later["tuning"]["reused"]) == (0, 1)
    assert later["kernels"][0]["variant"] == "panels of 1"


def test_what_cannot_be_timed_is_refused(server):
    foreign = "aarch64" if platform.machine() == "x86_64" else "x86-64-v3"
    assert server.compile(exp_of(5, target=foreign, profile=True)).json()["error"]["code"] == "not_runnable"
    assert convert(server, to="onnx", tune=1)["error"]["details"]["field"] == "options.tune"
    for options in ({"tune": -1}, {"tune": True}, {"tune": 1e9}, {"tune": 1, "kernels": "reference"}):
        assert server.compile(exp_of(5, **options)).json()["error"]["details"]["field"] == "tune"
