"""The client against scripted replies: retries, hashes, uploads and the user's files."""

import hashlib
import json
import os
from pathlib import Path

import httpx
import numpy as np
import pytest

import opforge
from opforge.client.settings import Address
from opforge.client.uploads import Uploads
from tests.opforge.client.helpers import job_of, refusal, scripted, zipped

SPEC = {"op": "exp", "inputs": [{"shape": [4]}]}
BUNDLE = zipped({"manifest.json": "{}", "libnet.so": "one", "example.c": "main"})


def unpack(bundle, folder="out", **options):
    return scripted(bundle)[0].unpack(opforge.Job(**job_of(bundle)), folder, **options)


def texts(folder):
    return {path.name: path.read_text() for path in Path(folder).iterdir() if not path.name.startswith(".")}


def test_a_build_outlasts_passing_faults(pauses):
    faults = [refusal(429, headers={"Retry-After": "7"}), httpx.ReadError("reset"), httpx.Response(502, text="<html>")]
    client, sent = scripted(*faults, job_of(status="queued"), refusal(503), job_of())
    assert client.compile(SPEC).status == "succeeded"
    assert [json.loads(request.content) for request in sent[:4]] == [SPEC] * 4
    assert pauses[0] == 7
    assert len(pauses) == 4


def test_a_token_is_asked_for_again_only_if_nothing_was_sent():
    client, sent = scripted(httpx.ConnectError("refused"), httpx.ReadError("reset"))
    with pytest.raises(opforge.ServiceError, match="no answer"):
        client.create_token("ci", ["read"])
    assert len(sent) == 2


@pytest.mark.parametrize(
    ("replies", "kind"),
    [
        ([refusal(422)], opforge.InputError),
        ([refusal(403)], opforge.AccessError),
        ([refusal(500)], opforge.ServiceError),
        ([refusal(503)] * 3, opforge.ServiceError),
        ([httpx.Response(404, text="Not Found")], opforge.ServiceError),
        ([httpx.Response(200, text="<html>")], opforge.ServiceError),
        ([{"hello": "world"}], opforge.ServiceError),
        ([job_of(status="queued"), job_of(status="failed"), refusal(422)], opforge.InputError),
        ([job_of(status="queued"), job_of(status="failed"), refusal(500)], opforge.ServiceError),
        ([job_of(status="queued"), job_of(status="cancelled"), refusal(409, "cancelled")], opforge.NotFinished),
        ([job_of(status="queued"), job_of(status="running")], opforge.NotFinished),
    ],
)
def test_an_error_says_whose_fault_it_is(replies, kind):
    client, sent = scripted(*replies, retries=2)
    with pytest.raises(kind):
        client.compile(SPEC, timeout=0)
    assert len(sent) == len(replies)


def test_specs_may_hold_arrays():
    client, sent = scripted(job_of())
    client.compile(opforge.OpSpec(op="abs", inputs=[opforge.OpInput(value=np.int32([1, 2]), dtype="int32")]))
    assert json.loads(sent[0].content) == {"op": "abs", "inputs": [{"value": [1, 2], "dtype": "int32"}]}


def test_a_download_counts_only_if_it_has_its_hash():
    job, damaged = opforge.Job(**job_of(BUNDLE)), BUNDLE.replace(b"one", b"two")
    assert scripted(damaged, BUNDLE[:20], BUNDLE)[0].download(job, "net.zip").read_bytes() == BUNDLE
    with pytest.raises(opforge.ServiceError, match="SHA-256"):
        scripted(damaged, damaged, retries=1)[0].download(job, "net.zip")
    assert Path("net.zip").read_bytes() == BUNDLE
    assert [path.name for path in Path().iterdir()] == ["net.zip"]


def test_only_files_that_the_service_lacks_are_sent_and_whole_after_a_retry():
    Path("net.prototxt").write_bytes(b"\xef\xbb\xbfthe\r\nlayers")
    Path("net.caffemodel").write_bytes(b"the\r\nweights")
    client, sent = scripted(refusal(409, "files_needed", files=["net.prototxt"]), refusal(503), job_of())
    client.convert(["net.prototxt", "net.caffemodel"])
    assert [b"the\nlayers" in request.content for request in sent] == [False, True, True]
    assert not any(b"weights" in request.content for request in sent)
    assert all(hashlib.sha256(b"the\r\nweights").hexdigest().encode() in request.content for request in sent)


def test_a_folder_has_one_hash_whatever_its_dates_hidden_files_and_bundles():
    def hashes():
        with Uploads("model") as uploads:
            return {name: each.sha256 for name, each in uploads.by_name.items()}

    Path("model/variables").mkdir(parents=True)
    (weights := Path("model/variables/data")).write_text("weights")
    before = hashes()
    os.utime(weights, (10**9, 10**9))
    Path("model/.DS_Store").write_text("x")
    unpack(BUNDLE, "model/out")
    assert hashes() == before
    weights.write_text("other")
    assert hashes()["model.zip"] != before["model.zip"]


def test_a_bundle_replaces_the_last_and_spares_the_users_files():
    unpack(BUNDLE)
    Path("out/notes.txt").write_text("mine")
    newer = zipped({"manifest.json": "{}", "libother.so": "two", "example.c": "main 2"})
    unpack(newer)
    assert texts("out") == {"manifest.json": "{}", "libother.so": "two", "example.c": "main 2", "notes.txt": "mine"}
    Path("out/example.c").write_text("edited")
    before = texts("out")
    with pytest.raises(opforge.InputError, match=r'example\.c" is in the way'):
        unpack(BUNDLE)
    assert texts("out") == before
    unpack(BUNDLE, force=True)
    assert texts("out") == {"manifest.json": "{}", "libnet.so": "one", "example.c": "main", "notes.txt": "mine"}


@pytest.mark.parametrize("bundle", [zipped({"manifest.json": "{}", "../x": ""}), zipped({"x": ""}), b"no zip"])
def test_what_is_no_bundle_leaves_nothing(bundle):
    with pytest.raises(opforge.InputError, match="is not a bundle"):
        unpack(bundle)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"target": "wasm32", "library": "net.wasm"}, "is for wasm32, and this machine .* cannot run it"),
        ({"target": "windows-x86-64", "library": "net.dll"}, "is for windows-x86-64, and this machine"),
        ({"to": "onnx", "model": "model.onnx"}, "run its model.onnx with ONNX Runtime"),
        ({"target": "aarch64", "library": "../net.so"}, "lacks its library"),
    ],
)
def test_loading_refuses_what_cannot_run_here(manifest, message):
    text = json.dumps({"name": "net", "abi_version": 1} | manifest)
    Path("net.zip").write_bytes(zipped({"manifest.json": text, "net.wasm": b"\0asm\1\0\0\0", "net.dll": b"MZ" * 99}))
    with pytest.raises(opforge.InputError, match=message):
        opforge.load("net.zip")


def test_the_saved_token_goes_only_to_the_local_service(monkeypatch):
    Path("home").mkdir()
    Path("home/url").write_text("http://127.0.0.1:8123\n")
    Path("home/admin-token").write_text("saved\n")
    assert Address.find(None, None).token == ""
    assert Address.find("http://127.0.0.1:8124", None).token == ""
    monkeypatch.delenv("OPFORGE_URL")
    assert Address.find(None, None) == Address("http://127.0.0.1:8123", "saved", True)


def test_lists_follow_their_pages():
    client, sent = scripted({"items": [job_of(id="1")], "next": "c"}, {"items": [job_of(id="2")], "next": None})
    assert [job.id for job in client.jobs(status="succeeded")] == ["1", "2"]
    assert dict(sent[1].url.params) == {"status": "succeeded", "cursor": "c"}


def test_a_larger_upload_is_given_longer_to_be_stored(monkeypatch):
    monkeypatch.setattr("opforge.client.transport.STORED_BYTES_A_SECOND", 10)
    Path("net.onnx").write_bytes(bytes(7000))
    client, sent = scripted(refusal(409, "files_needed", files=["net.onnx"]), job_of())
    client.convert("net.onnx")
    assert [request.extensions["timeout"]["read"] for request in sent] == [1000, 1000]
