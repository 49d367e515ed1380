"""Limits on a build's input, and the care with which the worker reads its output."""

import os

import pytest

from opforge import InputError, OpforgeError
from opforge.specs import Limits
from tests.support.building import parse_model
from tests.support.files import zipped
from workers.converters.common.uploads import unpack
from workers.sandbox import usage
from workers.sandbox.scratch import MAX_JSON_BYTES, Scratch

CHAIN = "g (float[4] x) => (y) { a = Neg(x) \n b = Exp(a) \n c = Neg(b) \n y = Exp(c) }"
LOOP = """g (float[4] x) => (y) { y = Loop(passes, "", x)
    <body = b (int64 i, bool go, float[4] v) => (bool on, float[4] w) { on = Identity(go) \n w = Sin(v) }> }"""


@pytest.mark.parametrize(
    ("graph", "limit", "when"), [(CHAIN, 3, "in its file"), (LOOP, 2, "once converted"), (LOOP, 20, "once unrolled")]
)
def test_too_many_nodes_are_refused(forge, monkeypatch, graph, limit, when):
    monkeypatch.setattr(forge.builder, "limits", Limits(max_nodes=limit))
    with pytest.raises(InputError, match=f"^the model has over {limit} nodes {when}.*OPFORGE_MAX_NODES"):
        forge.model(parse_model(graph, passes=16))


def test_files_are_counted_with_those_in_every_zip(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.zip").write_bytes(zipped({f"{name}{number}": b"x" for number in range(2)}))
    assert len(unpack(tmp_path, ["a.zip", "b.zip"], tmp_path, Limits(max_files=4)).paths) == 4
    with pytest.raises(InputError, match=r"over 4.*OPFORGE_MAX_FILES"):
        unpack(tmp_path, ["a.zip", "b.zip", "c.onnx"], tmp_path, Limits(max_files=4))


def test_a_full_disk_is_not_blamed_on_the_zip(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"net.onnx": b"x"}))
    (tmp_path / "unpacked-0-0").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        unpack(tmp_path, ["a.zip"], tmp_path, Limits())


def test_too_many_files_or_threads_stop_a_build(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / name).touch()
    watch = usage.Watch(os.getsid(0), tmp_path, usage.Allowance(2**60, 2**60, files=2))
    with pytest.raises(OpforgeError, match="made over 2 files"):
        watch.check_files()
    monkeypatch.setattr(usage, "MAX_THREADS", 0)
    with pytest.raises(OpforgeError, match="started over 0 processes and threads"):
        watch.check()


def huge(path):
    with path.open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: path.symlink_to(__file__), "no plain file"),
        (os.mkfifo, "no plain file"),
        (os.mkdir, "no plain file"),
        (huge, "of over"),
        (lambda path: path.write_text("[" * 100_000), "cannot be read"),
        (lambda path: path.write_text('{"a label of its own": 1}'), "cannot be read"),
    ],
    ids=range(6),
)
def test_the_worker_trusts_no_file_of_a_build(tmp_path, make, complaint):
    scratch = Scratch(tmp_path)
    scratch.bundle.mkdir()
    scratch.archive.touch()
    make(scratch.bundle / "manifest.json")
    with pytest.raises(OpforgeError, match=complaint):
        scratch.check_result()
    for name in ("failure", "winners", "stages"):
        make(tmp_path / f"{name}.json")
    assert scratch.read_stages() == {}
    for read in (scratch.read_failure, scratch.read_winners):
        with pytest.raises(OpforgeError, match=complaint):
            read()
