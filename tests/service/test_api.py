"""The HTTP contract, on a running service with real workers."""

import hashlib
import io
import json
import re
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from service.store.database import connect
from tests.support.building import HOST, parse_model, values
from tests.support.requests import ZIP, convert, dense, new_token, unpack
from tests.support.running import eventually, exp_of, is_alive


@pytest.mark.skipif("config.option.cluster", reason="it is about the first start on one machine")
def test_the_printed_curl_line_gives_a_working_bundle(server, tmp_path):
    subprocess.run(re.search("^curl .*", server.log.read_text(), re.M)[0], shell=True, check=True, cwd=tmp_path)
    x = values(1000)
    np.testing.assert_allclose(unpack((tmp_path / "exp.zip").read_bytes(), tmp_path)(x)[0], np.exp(x), 1e-6)
    assert (server.home / "admin-token").stat().st_mode & 0o777 == 0o600
    assert (server.home / "admin-token").read_text().strip() not in server.log.read_text()


def test_a_job_from_202_to_its_bundle(server):
    accepted = server.compile(exp_of(11), wait=0)
    assert (accepted.status_code, accepted.json()["artifact"]) == (202, None)
    job = server.http.get(accepted.headers["Location"], params={"wait": 120}).json()
    assert (job["kind"], job["status"], job["cached"], job["error"]) == ("compile", "succeeded", False, None)
    artifact = job["artifact"]
    assert (artifact["manifest"]["target"], artifact["manifest"]["verification"]["status"]) == (HOST, "passed")
    for url in (artifact["url"], f"/jobs/{job['id']}/bundle"):
        content = server.http.get(url).content
        assert (hashlib.sha256(content).hexdigest(), len(content)) == (artifact["sha256"], artifact["size"])
    assert server.http.get(f"/artifacts/{artifact['id']}/files/manifest.json").json() == artifact["manifest"]
    assert "verification passed" in server.http.get(f"/jobs/{job['id']}/log").text
    assert server.http.post(f"/jobs/{job['id']}/cancel").status_code == 409


def test_twenty_equal_requests_make_one_build(server):
    with ThreadPoolExecutor(20) as pool:
        jobs = [reply.json() for reply in pool.map(server.compile, [exp_of(12)] * 20)]
    assert len({job["artifact"]["id"] for job in jobs}) == 1
    assert len({job["id"] for job in jobs if not job["cached"]}) == 1


BASE = {"op": "caffe.exp", "inputs": [{"shape": [13]}]}


@pytest.mark.parametrize(
    ("change", "cached"),
    [
        ({"op": "custom_Exp"}, True),
        ({"attrs": {"base": -1, "scale": 1.0}}, True),
        ({"inputs": [{"dtype": "single", "shape": [13]}], "target": HOST, "kernels": "tuned"}, True),
        ({"name": "caffe_exp", "verify": {"required": False}}, True),
        ({"op": "custom_exp"}, False),
        ({"inputs": [{"shape": [13, 1]}]}, False),
        ({"inputs": [{"shape": [13], "dtype": "float64"}]}, False),
        ({"attrs": {"scale": 2}}, False),
        ({"target": "x86-64-v2" if HOST != "x86-64-v2" else "aarch64"}, False),
        ({"kernels": "reference"}, False),
        ({"name": "other"}, False),
        ({"verify": False}, False),
    ],
    ids=str,
)
def test_what_is_a_hit(server, change, cached):
    first, second = server.compile(BASE).json(), server.compile(BASE | change).json()
    assert second["cached"] is cached
    assert (second["artifact"]["id"] == first["artifact"]["id"]) is cached
    assert server.job(second["id"]) == second


def test_a_model_is_converted_and_cached_by_its_contents(server, tmp_path):
    model = dense(columns=1500)
    job = convert(server, model.SerializeToString(), "My Net.onnx").json()
    assert (job["kind"], job["artifact"]["name"]) == ("convert", "My_Net")
    x, w = values((2, 400)), np.frombuffer(model.graph.initializer[0].raw_data, "float32").reshape(400, -1)
    np.testing.assert_allclose(
        unpack(server.http.get(job["artifact"]["url"]).content, tmp_path)(x)[0], np.maximum(x @ w, 0), atol=1e-4
    )
    assert convert(server, model.SerializeToString(), "C:\\models\\renamed.onnx", name="My_Net").json()["cached"]
    assert not convert(server, dense().SerializeToString(), "My Net.onnx").json()["cached"]


def test_a_check_succeeds_with_the_nodes_that_fail_a_conversion(server):
    model = parse_model("g (float[N,400] x) => (y) { [first] a = acme.Odd(x) b = Relu(a) [second] y = acme.Even(b) }")
    checked, converted = (convert(server, model.SerializeToString(), to=to) for to in ("check", "onnx"))
    assert (checked.status_code, converted.status_code) == (200, 422)
    assert checked.json()["result"]["converts"] == {"native": False, "onnx": False, "openvino": False}
    for nodes in (checked.json()["result"]["nodes"], converted.json()["error"]["details"]["nodes"]):
        assert [node["name"] for node in nodes] == ["first", "second"]


@pytest.mark.parametrize(("to", "files"), [("onnx", ["model.onnx"]), ("openvino", ["model.bin", "model.xml"])])
def test_an_export_is_a_zip_of_the_model(server, to, files):
    artifact = convert(server, dense().SerializeToString(), to=to).json()["artifact"]
    assert artifact["manifest"]["verification"]["status"] == "passed"
    names = zipfile.ZipFile(io.BytesIO(server.http.get(artifact["url"]).content)).namelist()
    assert sorted(names) == ["manifest.json", *files]


@pytest.mark.parametrize("path", ["bundle", "files/libnet.so", "files/net.h"])
def test_downloads_have_etag_and_range(server, path):
    url = f"/artifacts/{convert(server, dense(columns=3000).SerializeToString()).json()['artifact']['id']}/{path}"
    whole = server.http.get(url)
    size, middle = len(whole.content), len(whole.content) // 2
    for asked, want in (
        (f"7-{middle}", slice(7, middle + 1)),
        (f"{middle}-", slice(middle, size)),
        ("-5", slice(size - 5, size)),
    ):
        part = server.http.get(url, headers={"Range": f"bytes={asked}"})
        assert (part.status_code, part.content) == (206, whole.content[want])
        assert part.headers["Content-Range"] == f"bytes {want.start}-{want.stop - 1}/{size}"
    assert server.http.get(url, headers={"Range": f"bytes={size}-"}).status_code == 416
    assert server.http.get(url, headers={"Range": "bytes=0-1", "If-Range": '"old"'}).content == whole.content
    assert server.http.get(url, headers={"If-None-Match": whole.headers["ETag"]}).status_code == 304
    assert server.http.head(url).headers["Content-Length"] == str(size)


def test_artifacts_are_filtered_paged_and_deleted(server):
    specs = [{"op": "minimum", "inputs": [{"shape": [n, 5]}, {"shape": [5]}]} for n in (1, 2, 3)]
    jobs = [server.compile(spec).json() for spec in specs]
    newest_first = [job["artifact"]["id"] for job in reversed(jobs)]

    def found(**query):
        page = server.http.get("/artifacts", params=query).json()
        return [item["id"] for item in page["items"]], page["next"]

    first, cursor = found(op="custom_minimum", target="host", limit=2)
    assert (first, found(op="minimum", cursor=cursor)) == (newest_first[:2], (newest_first[2:], None))
    assert found(shape="2x5") == found(shape="[2, 5]") == found(shape=["5", "2,5"]) == ([newest_first[1]], None)
    assert (
        found(op="minimum", target="aarch64" if HOST != "aarch64" else "x86-64-v2")
        == found(op="' OR 1=1 --\0")
        == ([], None)
    )

    assert server.http.delete(f"/artifacts/{newest_first[-1]}").status_code == 204
    assert server.http.get(f"/jobs/{jobs[0]['id']}/bundle").status_code == 404
    rebuilt = server.compile(specs[0]).json()
    assert (rebuilt["cached"], rebuilt["artifact"]["sha256"]) == (False, jobs[0]["artifact"]["sha256"])
    assert server.http.get("/jobs?status=succeeded&limit=1").json()["items"] == [rebuilt]


def test_a_shape_finds_the_artifacts_whose_ranges_hold_it(server):
    dims = {"n": {"min": 100, "max": 200, "step": 10}, "k": {"min": 300, "max": 400}}
    spec = {"op": "batch_matmul", "inputs": [{"shape": [2, "n", "k"]}, {"shape": ["k", "k"]}], "dims": dims}
    wanted = [server.compile(spec).json()["artifact"]["id"]]

    def found(*shapes):
        return [item["id"] for item in server.http.get("/artifacts", params={"shape": shapes}).json()["items"]]

    assert found("2x100x400") == found("333x333") == found("2x200x300", "300x300") == wanted
    for shape in ("2x105x300", "2x90x300", "2x100x401", "1x100x300", "300x301", "100x300", f"2x100x{10**18}"):
        assert found(shape) == []


def test_a_wrong_kernel_fails_the_job_and_nothing_is_cached(server):
    for _ in range(2):
        reply = server.compile(exp_of(7001))
        assert (reply.status_code, reply.json()["status"], reply.json()["artifact"]) == (500, "failed", None)
        assert reply.json()["error"]["code"] == "verification_failed"
    assert server.http.get("/artifacts?shape=7001").json()["items"] == []
    assert server.http.get(f"/jobs/{reply.json()['id']}").status_code == 200
    assert server.http.post("/compile?wait=120", json=exp_of(7001), headers=ZIP).status_code == 500


def test_a_crash_fails_one_job_only(server):
    for _ in range(2):
        job = server.compile(exp_of(7002)).json()
        assert (job["error"]["code"], job["attempts"]) == ("build_crashed", 3)
    assert "Segmentation fault" in job["error"]["message"]
    assert server.compile(exp_of(14)).status_code == 200


def test_cancelling_stops_the_build_and_all_that_it_started(server):
    job_id, processes = server.start_hanging_build()
    assert server.http.get(f"/jobs/{job_id}/bundle?wait=0.1").status_code == 504
    assert server.http.post("/compile", json=exp_of(7003), headers=ZIP).json()["error"]["details"] == {"job": job_id}
    assert server.compile(exp_of(15)).status_code == 200, "the other worker takes it"
    assert server.http.post(f"/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    eventually(lambda: not any(map(is_alive, processes)))
    assert server.http.get(f"/jobs/{job_id}/bundle").status_code == 409


def test_a_build_does_not_inherit_the_services_settings(server):
    log = server.http.get(f"/jobs/{server.compile(exp_of(7004)).json()['id']}/log").text
    assert "environment" in log
    assert "OPFORGE_" not in log


def test_the_catalogues_come_from_the_registries(server):
    ops = {op["name"]: op for op in server.http.get("/ops").json()["items"]}
    gpu_kernels = [f"{device}_{kind}" for device in ("cuda", "opencl") for kind in ("fused", "reference")]
    assert ops["exp"]["kernels"] == ["acme_exp", "reference", "vector", *gpu_kernels]
    assert ops["paddle.box_coder"]["inputs"] == ["prior_box", "target_box", "prior_box_var?"]
    targets = {target["name"]: target["host"] for target in server.http.get("/targets").json()["items"]}
    assert targets == {name: name == HOST for name in {*targets, "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"}}
    assert {"Conv", "Exp"} <= {
        each["name"]: set(each["nodes"]) for each in server.http.get("/formats").json()["items"]
    }["onnx"]
    assert server.http.get("/readyz").json()["workers"] == 2
    assert "opforge_workers 2.0" in server.http.get("/metrics").text


def test_every_route_but_healthz_needs_a_token(server):
    stranger = httpx.Client(base_url=server.url, timeout=150)
    paths = stranger.get("/openapi.json").json()["paths"]
    assert len(paths) > 15
    for path, method in [(route, verb) for route, verbs in paths.items() for verb in verbs]:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            reply = stranger.request(method, re.sub("{.*?}", "x", path), headers=headers)
            assert reply.status_code == (200 if path == "/healthz" else 401), path


def test_scopes(server):
    reader, builder = (server.client(new_token(server, scope)["token"]) for scope in ("read", "build"))
    assert reader.post("/compile", json=exp_of(16)).status_code == 403
    job = builder.post("/compile?wait=120", json=exp_of(16)).json()
    assert reader.post("/compile", json=exp_of(16), headers=ZIP).headers["Content-Type"] == "application/zip"
    assert reader.post(f"/jobs/{job['id']}/cancel").status_code == 403
    for refused in (
        builder.get("/tokens"),
        builder.post("/tokens", json={}),
        builder.delete(f"/artifacts/{job['artifact']['id']}"),
    ):
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, "forbidden")


def test_tokens_are_shown_once_stored_hashed_and_end(server):
    lasting, brief = new_token(server, "read", expires_in_days=1), new_token(server, "read", expires_in_days=1e-6)
    assert server.client(lasting["token"]).get("/jobs").status_code == 200
    assert lasting["id"] in server.http.get("/tokens").text
    assert lasting["token"] not in server.http.get("/tokens").text
    with connect(server.database_url).connect() as connection:
        assert lasting["token"] not in str(connection.exec_driver_sql("SELECT * FROM tokens").all())
    eventually(lambda: "expired" in server.client(brief["token"]).get("/jobs").text)
    assert server.http.delete(f"/tokens/{lasting['id']}").status_code == 204
    assert server.client(lasting["token"]).get("/jobs").status_code == 401


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_as_windows_saves_it_is_the_same_spec(server, encoding):
    text = json.dumps(exp_of(17), indent=4).replace("\n", "\r\n").encode(encoding)
    assert (
        server.http.post("/compile?wait=120", content=text).json()["artifact"]
        == server.compile(exp_of(17)).json()["artifact"]
    )


def spec(op, *shapes, dtype="float32", **rest):
    return {"op": op, "inputs": [{"shape": shape, "dtype": dtype} for shape in shapes], **rest}


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        (spec("batch_matmull"), "unknown_op", "op: .* did you mean batch_matmul"),
        (spec("subtract", [2]), "wrong_arity", r"inputs: subtract takes the inputs \(x, y\) but got 1"),
        (spec("caffe.concat"), "wrong_arity", "but got 0"),
        (spec("subtract", [2, 3], [4]), "bad_shape", r"inputs: the shapes \[2, 3\] and \[4\] do not broadcast"),
        (spec("batch_matmul", [2, 3], [4, 5]), "bad_shape", "inner sizes 3 and 4"),
        (spec("caffe.concat", [2, 3], [4, 5]), "bad_shape", r"inputs\[1\].shape: "),
        (spec("paddle.box_coder", [5, 4], [5, 3]), "bad_shape", r"inputs\[1\].shape: .* must be \[N, 4\]"),
        (spec("cumprod", [2], attrs={"axes": 0}), "bad_attr", "attrs.axes: .* use axis"),
        (spec("cumprod", [2], attrs={"axis": 1}), "bad_attr", "attrs.axis: .* use -1 to 0"),
        (spec("cumprod", [2], attrs={"reverse": "yes"}), "bad_attr", "attrs.reverse: .* boolean"),
        (spec("tile", [2]), "bad_attr", "attrs.multiples: tile needs this attr"),
        (spec("caffe.reduction", [2], attrs={"operation": "MAX"}), "bad_attr", "'SUMSQ' or 'MEAN'"),
        (spec("caffe.exp", [2], attrs={"base": 0}), "bad_attr", "attrs.base: "),
        (spec("exp", [2], dtype="int32"), "bad_dtype", r"inputs\[0\].dtype: .* use one of float16, float32, float64"),
        (spec("exp", [2], dtype="fp32"), "bad_dtype", "no dtype"),
        ({"op": "pow", "inputs": [{"shape": []}, {"shape": [], "dtype": "half"}]}, "bad_dtype", "the same dtype"),
        (spec("exp", [2], target="x86_64_v3"), "unknown_target", "target: .* x86-64-v3"),
        (spec("exp", [10**5, 10**5]), "tensor_too_large", r"inputs\[0\].shape: .* OPFORGE_MAX_TENSOR_BYTES"),
        (spec("exp", [0, 10**30]), "tensor_too_large", r"inputs\[0\].shape: "),
        (spec("subtract", [10**5, 1], [10**5]), "tensor_too_large", "output: "),
        (spec("tile", [2], attrs={"multiples": [10**40]}), "tensor_too_large", "too large"),
        (spec("exp", [-1]), "bad_request", r"inputs\[0\].shape\[0\]: "),
        (spec("exp", [2], name="x; rm"), "bad_name", 'name: .* try "x_rm"'),
        (spec("exp", [2], name="timer"), "bad_name", "clashes"),
        (spec("exp", [2], atrs={}), "bad_request", 'no key "atrs"; use attrs'),
        (spec("exp", [2], verify={"rtol": -1}), "bad_request", "verify.rtol: "),
        ({"op": "abs", "inputs": [{"value": [1.5], "dtype": "int8"}]}, "bad_value", r"inputs\[0\].value: "),
        ({"op": "abs", "inputs": [{"value": [[1], [2, 3]]}]}, "bad_value", "evenly nested"),
        ({"op": "abs", "inputs": [{"value": [1, 2], "shape": [3]}]}, "bad_value", r"has the shape \[2\], not \[3\]"),
        (spec("onnx.Softmax", [2], attrs={"axes": 0}), "bad_attr", "attrs.axes: .* use axis"),
        ('{"op": "exp",', "bad_json", "line 1 column 14"),
        ('{"op": "exp", "op": "log"}', "bad_json", "given twice"),
        ('{"op": "\\ud800", "inputs": []}', "unknown_op|bad_request", "op: "),
        pytest.param("[" * 100_000, "bad_json", "body: ", id="deep"),
        ("[]", "bad_request", "must be an object"),
    ],
)
def test_a_bad_spec_names_the_field_and_the_fix(server, body, code, message):
    reply = server.http.post("/compile?wait=120", content=body if isinstance(body, str) else json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, set(error)) == (422, {"code", "message", "details"})
    assert re.fullmatch(code, error["code"])
    assert re.search(message, error["message"])


def test_bad_conversions_are_4xx(server):
    whole = dense().SerializeToString()
    for reply, status, message in (
        (convert(server, whole[:-500]), 422, 'files: "net.onnx" is cut short'),
        (convert(server, b""), 422, "is empty"),
        (convert(server, whole, inputs=[]), 422, "dynamic dimension 0"),
        (convert(server, whole, to="pdf"), 422, "options.to: "),
        (convert(server, whole, file=".."), 422, "files: each file needs"),
        (convert(server, bytes(10**7)), 413, "OPFORGE_MAX_UPLOAD_BYTES"),
        (server.http.post("/convert", json={}), 422, "curl -F files=@NAME"),
        (
            server.http.post("/convert", files={"files": whole}, data={"target": "host"}),
            422,
            'put it in the JSON of "options"',
        ),
        (
            server.http.post("/convert", content=b"x", headers={"Content-Type": "multipart/form-data; boundary=b"}),
            400,
            "multipart",
        ),
        (server.http.get("/jobs/nothing"), 404, "no such job"),
        (server.http.get("/jobs/x?wait=301"), 422, "wait: .* 300"),
        (server.http.put("/compile"), 405, "Method"),
    ):
        assert (reply.status_code, bool(re.search(message, reply.json()["error"]["message"]))) == (status, True), (
            reply.text
        )
