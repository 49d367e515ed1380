"""Limits, pins and full disks, on an API in this process with small settings and no worker."""

import errno
import hashlib
import json
import os
import socket
import tempfile
import time

import pytest
from sqlalchemy import select

from service.settings import Settings
from service.store import blobs
from service.store.models import Blob
from service.upkeep import Upkeep
from tests.support.in_process import serving
from tests.support.running import Client, exp_of
from tests.support.storing import add_artifact, full_database
from tests.support.waiting import eventually

TOKEN = "long enough to be an admin token"
SETTINGS = {"max_files": 3, "max_json_bytes": "2MiB", "max_json_depth": 8, "max_waiting_jobs": 2, "grace_seconds": 0}


@pytest.fixture
def api(engine, tmp_path):
    client, settings = Client(), Settings(home=tmp_path, admin_token=TOKEN, max_cache_bytes=2500, **SETTINGS)
    with serving(settings, engine) as client.port:
        client.url, client.upkeep = f"http://127.0.0.1:{client.port}", Upkeep(settings, engine)
        with client.client(TOKEN) as client.http:
            yield client


def upload(api, *contents, **more):
    return api.http.post("/convert", files=[("files", (f"{n}.onnx", each)) for n, each in enumerate(contents)], **more)


def status_before_the_body(api, size):
    with socket.create_connection(("127.0.0.1", api.port), timeout=60) as connection:
        head = (
            f"Authorization: Bearer {TOKEN}\r\nContent-Type: multipart/form-data; boundary=b\r\nContent-Length: {size}"
        )
        connection.sendall(f"POST /convert HTTP/1.1\r\nHost: opforge\r\n{head}\r\n\r\n".encode())
        return int(connection.recv(1000).split()[1])


def nested(depth):
    return {"op": "abs", "inputs": [{"value": json.loads("[" * (depth - 3) + "1" + "]" * (depth - 3))}]}


def test_each_limit_takes_its_size_and_names_its_setting_past_that(api):
    def padded(size):
        return "{}".ljust(size)

    assert upload(api, b"a", b"b", b"c", data={"options": padded(2**21)}).status_code == 202
    assert api.compile(nested(8), wait=0).status_code == 202
    for reply, status, setting in (
        (upload(api, *[b"a"] * 4), 413, "FILES"),
        (upload(api, *[b"a"] * 2000), 413, "FILES"),
        (upload(api, b"a", data={"options": padded(2**21 + 1)}), 413, "JSON_BYTES"),
        (api.http.post("/convert", files={"files": b"a", "options": padded(2**21 + 1)}), 413, "JSON_BYTES"),
        (api.http.post("/compile", content=iter([b" " * 2**20] * 3)), 413, "JSON_BYTES"),
        (api.compile(nested(9)), 422, "JSON_DEPTH"),
        (upload(api, b"a", data={"options": "[" * 10**5}), 422, "JSON_DEPTH"),
        (api.compile(exp_of(1)), 429, "WAITING_JOBS"),
    ):
        assert (reply.status_code, f"OPFORGE_MAX_{setting}" in reply.json()["error"]["message"]) == (status, True)
    assert int(reply.headers["Retry-After"]) > 0
    assert (status_before_the_body(api, 2**33 + 1), status_before_the_body(api, 2**25)) == (413, 429)
    assert api.metrics()["request_errors_total:too_many_jobs"] == 2
    (conversion,) = api.http.get("/jobs?kind=convert&status=queued").json()["items"]
    api.http.post(f"/jobs/{conversion['id']}/cancel")
    assert api.compile(exp_of(1), wait=0).status_code == 202


def test_pins(api, engine):
    first, second, third = (f"/artifacts/{add_artifact(engine, key).id}" for key in "abc")
    reader, builder = (
        api.client(api.http.post("/tokens", json={"name": "ci", "scopes": [scope]}).json()["token"])
        for scope in ("read", "build")
    )
    assert (reader.put(f"{first}/pin").status_code, builder.delete(f"{first}/pin").status_code) == (403, 403)
    assert [builder.put(f"{url}/pin").json()["pinned"] for url in (first, first, second)] == [True] * 3
    assert builder.put(f"{third}/pin").json()["error"]["code"] == "too_many_pins"
    assert api.http.delete(first).json()["error"]["code"] == "pinned"
    assert len(api.http.get("/artifacts?pinned=true").json()["items"]) == 2
    api.upkeep.clean_up()
    assert [api.http.get(url).status_code for url in (first, second, third)] == [200, 200, 404]
    assert (api.http.put(f"{third}/pin").status_code, api.http.delete(third).status_code) == (404, 404)
    assert api.http.delete(f"{first}/pin").json()["pinned"] is False
    assert api.http.delete(first).status_code == 204


def test_a_download_outlives_its_artifacts_eviction_however_long_it_stalls(api, engine):
    artifact = add_artifact(engine, "key", size=24 * blobs.CHUNK_BYTES)

    def is_gone_after_a_grace():
        began = time.time()
        api.upkeep.sweep()
        blobs.delete_unused_since(engine, began)
        with engine.connect() as connection:
            return not connection.scalar(select(Blob.sha256))

    with api.http.stream("GET", f"/artifacts/{artifact.id}/bundle") as download:
        api.upkeep.clean_up()
        assert api.http.get(f"/artifacts/{artifact.id}").status_code == 404
        assert not is_gone_after_a_grace() and not is_gone_after_a_grace()
        assert hashlib.sha256(download.read()).hexdigest() == artifact.sha256
    eventually(is_gone_after_a_grace)


def test_a_full_disk_refuses_an_upload_and_keeps_none_of_it(api, engine, monkeypatch):
    data = os.urandom(4 * blobs.CHUNK_BYTES)

    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(tempfile.SpooledTemporaryFile, "rollover", no_room)
        replies = {"the API's disk": upload(api, data)}
    with full_database(engine, chunks=2):
        replies["the database"] = upload(api, data)
    for place, reply in replies.items():
        assert (reply.status_code, "Retry-After" in reply.headers) == (507, True)
        assert reply.json()["error"]["message"].startswith(f"{place} is out of space")
    with engine.connect() as connection:
        assert (connection.scalar(select(Blob.sha256)), api.http.get("/jobs").json()["items"]) == (None, [])
    assert upload(api, data).status_code == 202
