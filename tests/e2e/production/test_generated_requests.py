"""Schemathesis over the OpenAPI document: whatever is sent, the fault is never ours, and replies match it."""

import json
import secrets
from contextlib import suppress

import httpx
import pytest
import schemathesis
from hypothesis import given
from hypothesis import strategies as st
from schemathesis import GenerationMode

from opforge.specs import BuildOptions
from tests.e2e.production.generating import examples
from tests.e2e.production.op_specs import CALLS, spoilt_specs
from tests.support.building import parse_model
from tests.support.openapi import Reference
from tests.support.running import Server, eventually, exp_of

TOKEN = secrets.token_hex(16)
MODEL = parse_model("g (float[1,3,2,2] x) => (y) { y = Relu(x) }").SerializeToString()
OPS = [*CALLS, "onnx.Conv", "onnx.Softmax", "onnx.Reshape", "onnx.Loop"]
# Drawn text is never a real one of these.
NAMES = ("target", "name", "source", "format", "outputs", "output_dtype")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"OPFORGE_ADMIN_TOKEN": TOKEN, "OPFORGE_MAX_TENSOR_BYTES": 2**20}
    with Server(tmp_path_factory.mktemp("home"), **settings) as running:
        yield running


def quick(fields):
    """With no long wait or tuning, unless the number is one to refuse."""
    for key in fields.keys() & {"wait", "tune"} if isinstance(fields, dict) else ():
        with suppress(TypeError, ValueError, OverflowError):
            fields[key] = 0 if 0 <= float(fields[key]) <= 3600 else fields[key]
    return fields


def plausible(options):
    return {key: value for key, value in quick(options).items() if key not in NAMES}


def send(server, case, draw, ids):
    """Half of the requests get real ids, ops and files, so that they pass the first check."""
    quick(case.query)
    body = quick(case.body) if isinstance(case.body, dict) else {}
    if draw(st.booleans()):
        case.path_parameters = {name: ids.get(name, value) for name, value in (case.path_parameters or {}).items()}
        if case.path == "/compile":
            options = {key: value for key, value in body.items() if key in BuildOptions.model_fields}
            named = st.sampled_from(OPS).map(lambda op: plausible(body) | {"op": op})
            spec = draw(spoilt_specs().map(lambda spec: spec | plausible(options)) | named)
            return server.http.post("/compile", content=json.dumps(spec, default=str))
        if case.path == "/convert" and isinstance(options := body.get("options"), dict):
            if isinstance(inputs := options.get("inputs"), list):
                options["inputs"] = [each | {"name": "x"} for each in inputs[:1] if isinstance(each, dict)]
            form = {"options": json.dumps(plausible(options), default=str)}
            return server.http.post("/convert", files={"files": ("net.onnx", MODEL)}, data=form)
    return case.call(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=120)


def as_httpx(reply):
    headers = {name: values[0] for name, values in reply.headers.items()}
    request = httpx.Request(reply.request.method, reply.request.url)
    return httpx.Response(reply.status_code, headers=headers, content=reply.content, request=request)


def jobs(server, status):
    page = server.http.get("/jobs", params={"status": status}).json()
    yield from page["items"]
    while page["next"]:
        page = server.http.get("/jobs", params={"status": status, "cursor": page["next"]}).json()
        yield from page["items"]


@pytest.mark.parametrize("mode", list(GenerationMode), ids=lambda mode: mode.value)
def test_no_request_is_a_server_error(server, mode):
    job = server.compile(exp_of(3)).json()
    ids = {"job_id": job["id"], "artifact_id": job["artifact"]["id"], "name": "manifest.json"}
    operations = [
        each.ok() for each in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations()
    ]
    reference = Reference(server.http.get("/openapi.json").json())
    assert {"/compile", "/convert", "/tokens"} <= {operation.path for operation in operations}

    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
        has_inputs = bool(operation.body or operation.query or operation.path_parameters)
        cases = operation.as_strategy(generation_mode=mode if has_inputs else GenerationMode.POSITIVE)

        @examples(25 if operation.body else 6 if has_inputs else 1)
        @given(case=cases, data=st.data())
        def check(case, data):
            reply = send(server, case, data.draw, ids)
            assert reply.status_code < 500, reply.text
            reference.check(reply if isinstance(reply, httpx.Response) else as_httpx(reply))
            if reply.status_code >= 400:
                assert reply.json()["error"].keys() == {"code", "message", "details"}

        check()

    eventually(lambda: not any([*jobs(server, "queued"), *jobs(server, "running")]), 600)
    for failed in jobs(server, "failed"):
        assert server.http.get(f"/jobs/{failed['id']}/bundle").status_code == 422, failed
    assert "Traceback" not in server.log.read_text()
