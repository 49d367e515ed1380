"""`/compile/batch` and `/ops/{name}`, on one running service."""

import io
import json
import zipfile

import numpy as np
import onnx
import pytest

from opforge.loader import Bundle
from tests.support.building import HOST, run_onnxruntime, values
from tests.support.running import exp_of
from tests.support.saved_ops import X, batch, convert, scaling

ZIP = {"Accept": "application/zip"}
TENSOR = {"format": "ND", "shape": [3, 3], "type": "int32"}
ADD = {"op": "Add", "name": "add", "input_desc": [TENSOR, TENSOR], "output_desc": [TENSOR]}


def with_scope(server, scope):
    return server.client(server.http.post("/tokens", json={"name": scope, "scopes": [scope]}).json()["token"])


def test_a_job_for_each_pair_and_one_bad_spec_sinks_no_other(server):
    failing = {"op": "onnx.Relu", "inputs": [{"shape": [2]}], "attrs": {"slope": 1}}
    specs = [exp_of(5), {"op": "expp", "inputs": []}, 7, failing, exp_of(5, target="aarch64")]
    reply = batch(server, {"specs": specs, "targets": ["host", "z80"]})
    body = reply.json()
    assert (reply.status_code, body["succeeded"], body["under_way"], body["failed"]) == (207, 1, 0, 9)
    on_host = [(item["spec"], item["status"], (item["error"] or {}).get("code")) for item in body["items"][::2]]
    codes = [None, "unknown_op", "bad_request", "bad_attr", "bad_request"]
    assert on_host == [(index, 422 if code else 200, code) for index, code in enumerate(codes)]
    first, second = body["items"][:2]
    assert (first["target"], second["target"], second["error"]["code"]) == (HOST, "z80", "unknown_target")
    assert server.compile(exp_of(5)).json()["artifact"]["id"] == first["job"]["artifact"]["id"]
    assert body["items"][6]["job"]["status"] == "failed"
    refused = batch(server, specs[:2], headers=ZIP)
    assert (refused.status_code, refused.json()["error"]["details"]) == (422, {"spec": 1})


def test_a_singleop_file_as_windows_saves_it_gives_one_zip(server, tmp_path):
    text = "\ufeff" + json.dumps([{"compile_flag": 1}, ADD], indent=2).replace("\n", "\r\n")
    accepted = server.http.post("/compile/batch?target=host&target=x86-64-v2", content=text.encode())
    assert (accepted.status_code, accepted.json()["under_way"]) == (202, 2)
    reply = server.http.post("/compile/batch?wait=120&target=host&target=x86-64-v2", content=text.encode(), headers=ZIP)
    zipfile.ZipFile(io.BytesIO(reply.content)).extractall(tmp_path)
    assert json.loads((tmp_path / "batch.json").read_text())["succeeded"] == 2
    x = values((3, 3), "int32")
    with Bundle(tmp_path / HOST / "1_add") as add:
        np.testing.assert_array_equal(add(x, x.T.copy())[0], x + x.T)


def test_outputs_that_show_only_in_the_build_are_checked_too(server):
    images = {"format": "NHWC", "shape": [1, 3, 3, 1], "type": "float"}
    attrs = [{"name": name, "type": "list_int", "value": [size] * 4} for name, size in (("strides", 1), ("pads", 0))]
    item = {"op": "Conv2D", "input_desc": [images, images], "output_desc": [images], "attr": attrs}
    (refused,) = batch(server, [item]).json()["items"]
    assert (refused["status"], refused["job"]) == (422, None)
    assert "Conv2D gives [1, 1, 1, 1]" in refused["error"]["message"]


def test_a_reader_takes_the_hits_of_a_batch(server):
    server.compile(exp_of(5))
    items = with_scope(server, "read").post("/compile/batch", json=[exp_of(5), exp_of(6)]).json()["items"]
    assert [item["status"] for item in items] == [200, 403]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ([], "at least 1"),
        (exp_of(1), 'no key "op"'),
        ({"specs": [exp_of(1)] * 501, "targets": ["host", "aarch64"]}, "at most 1000 jobs"),
    ],
)
def test_a_malformed_batch_starts_nothing(server, body, words):
    reply = batch(server, body)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (422, True), reply.text


def factor_of(server, job):
    model = server.http.get(f"/artifacts/{job['artifact']['id']}/files/model.onnx").content
    return run_onnxruntime(onnx.load_from_string(model), np.ones_like(X))[0][0, 0]


def test_a_saved_op_is_listed_compiled_by_name_and_never_a_stale_hit(server, tmp_path):
    spec = {"op": "team.scale", "inputs": [{"shape": [1, 4]}], "attrs": {"by": 2}}
    saved = server.http.put("/ops/team.scale", content=scaling("First", 3).replace("\n", "\r\n"))
    assert (saved.status_code, saved.json()["summary"], saved.json()["inputs"]) == (201, "Scales.", ["x"])
    assert saved.json() in server.http.get("/ops").json()["items"]
    assert server.http.get("/ops/team.scale").json()["source"] == scaling("First", 3)
    assert server.compile(spec).json()["cached"] is False

    assert server.http.put("/ops/team.scale", json={"source": scaling("First", 5)}).status_code == 200
    (item,) = batch(server, [spec]).json()["items"]
    assert item["job"]["cached"] is False
    zipfile.ZipFile(io.BytesIO(server.http.get(item["job"]["artifact"]["url"]).content)).extractall(tmp_path)
    with Bundle(tmp_path) as bundle:
        assert bundle.manifest["name"] == "team_scale"
        np.testing.assert_allclose(bundle(X)[0], X * 10, 1e-6)
    tensor = {"format": "ND", "shape": [1, 4], "type": "float"}
    entry = {"op": "team.scale", "input_desc": [tensor], "output_desc": [tensor]}
    entry["attr"] = [{"name": "by", "type": "float", "value": 2}]
    assert batch(server, [entry]).json()["items"][0]["job"]["artifact"]["id"] == item["job"]["artifact"]["id"]

    assert server.compile(spec | {"op": "team.scal"}).json()["error"]["details"]["nearest"] == ["team.scale"]
    assert [server.http.delete("/ops/team.scale").status_code for _ in range(2)] == [204, 404]
    assert server.compile(spec).json()["error"]["code"] == "unknown_op"


def test_a_conversion_is_a_hit_while_the_ops_that_it_used_are_unchanged(server):
    assert convert(server, "Second")["error"]["code"] == "unsupported_ops"
    assert convert(server, "Second", to="check")["result"]["converts"]["native"] is False
    plain = convert(server, "AbsVal")
    sha256 = server.http.put("/ops/second", content=scaling("Second", 3)).json()["sha256"]
    queued = convert(server, "Second", wait=0)
    server.http.put("/ops/second", content=scaling("Second", 5))
    first = server.job(queued["id"], wait=120)
    assert (factor_of(server, first), first["artifact"]["manifest"]["request"]["saved_ops"]) == (3, {"second": sha256})
    assert factor_of(server, convert(server, "Second")) == 5
    assert convert(server, "Second", to="check")["result"]["converts"]["native"] is True
    assert factor_of(server, convert(server, "Second", source=scaling("Second", 7))) == 7

    server.http.put("/ops/unrelated", content=scaling("Third", 2))
    assert [convert(server, kind)["cached"] for kind in ("Second", "AbsVal")] == [True, True]
    server.http.put("/ops/unrelated", content=scaling("AbsVal", 2))
    assert factor_of(server, convert(server, "AbsVal")) == 2
    for name in ("second", "unrelated"):
        server.http.delete(f"/ops/{name}")
    assert convert(server, "AbsVal")["artifact"]["id"] == plain["artifact"]["id"]
    assert convert(server, "Second")["status"] == "failed"


def test_who_may_save_what(server):
    reader, first, second = (with_scope(server, scope) for scope in ("read", "build", "build"))
    source = scaling("Fourth", 2)
    assert [each.put("/ops/mine", content=source).status_code for each in (reader, first, second)] == [403, 201, 403]
    assert [each.put("/ops/mine", content=source).status_code for each in (server.http, first)] == [200, 200]
    refusals = [
        ("exp", source, 409, "built_in_op"),
        ("custom_Exp", source, 409, "built_in_op"),
        ("onnx.LSTM", source, 409, "built_in_op"),
        ("9 lives", source, 422, "bad_name"),
        ("other", source, 409, "mapping_taken"),
        ("other", scaling("ReLU", 2), 403, "forbidden"),
        ("mine", "import os\n" + source, 422, "bad_source"),
        ("mine", "x = '\0'\n" + source, 422, "bad_source"),
        ("mine", json.dumps({"source": "# \ud800\n" + source}), 422, "bad_source"),
        ("mine", source.replace("caffe", "torch"), 422, "bad_mapping"),
        ("mine", "#" * 2**21, 413, "too_large"),
    ]
    for name, body, status, code in refusals:
        reply = first.put(f"/ops/{name}", content=body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (status, code), reply.text
    assert reader.get("/ops/mine").json()["source"] == source
    assert reader.get("/ops/custom_Exp").json()["name"] == "caffe.exp"
    assert [each.delete("/ops/mine").status_code for each in (second, first)] == [403, 204]
    assert server.http.delete("/ops/exp").status_code == 409
