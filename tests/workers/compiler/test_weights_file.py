"""Weights in a file beside the library."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge.errors import InputError
from opforge.loader import Bundle, WeightsError
from tests.support.building import assert_identical, needs_cc, parse_model, values
from tests.workers.compiler.test_bundles import build_example, run
from workers.artifacts import write_zip

TEXT = "g (float[3,64] x) => (y) { p = MatMul(x, w) y = Add(p, b) }"
NET, X = parse_model(TEXT, w=(64, 512), b=(512,)), values((3, 64))


@pytest.fixture(scope="module")
def built(forge):
    return forge.model(NET, weights="file")


@pytest.fixture(scope="module")
def embedded(forge):
    return forge.model(NET, verify=False)


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built.folder, tmp_path / "bündle 1")


def test_the_libraries_lack_the_weights_and_give_the_same_results(built, embedded):
    size = {file.name: file.stat().st_size for file in built.folder.iterdir()}
    assert (built.manifest.weights, built.manifest.weights_bytes) == ("net.weights", size["net.weights"])
    assert max(size["libnet.so"], size["libnet.a"]) < 4 * 64 * 512 < size["net.weights"]
    assert built.manifest.verification.status == "passed"
    assert embedded.manifest.weights is None and not (embedded.folder / "net.weights").exists()
    assert_identical(built(X), embedded(X))


def test_past_a_size_they_move_there_unless_asked_not_to(forge, monkeypatch):
    monkeypatch.setattr("workers.compiler.weights.MAX_AUTO_EMBEDDED_BYTES", 4 * 64 * 512)
    assert forge.model(NET, verify=False).manifest.weights == "net.weights"
    assert forge.model(NET, verify=False, weights="embedded").manifest.weights is None


def test_each_context_maps_the_file_read_only_until_it_is_destroyed(folder):
    def modes():
        return [line.split()[1] for line in Path("/proc/self/maps").read_text().splitlines() if "1/net.weights" in line]

    with Bundle(folder), Bundle(folder):
        assert modes() == ["r--s", "r--s"]
    assert modes() == []


@pytest.mark.parametrize("how", ["path", "relative path", "link"])
def test_create_finds_the_file_by_itself(folder, tmp_path, how):
    (tmp_path / "libnet.so").symlink_to(folder / "libnet.so")
    path = {"path": folder / "libnet.so", "relative path": "./libnet.so", "link": tmp_path / "libnet.so"}[how]
    script = f"import ctypes, os; net = ctypes.CDLL({str(path)!r}); os.chdir('/'); print(bool(net.net_create(1)))"
    assert run(sys.executable, "-S", "-c", script, cwd=folder) == "True\n"


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [
        (Path.unlink, "is missing"),
        (lambda file: os.truncate(file, 0), "is cut short"),
        (lambda file: os.truncate(file, file.stat().st_size - 1), "is cut short"),
        (lambda file: file.write_bytes(bytes(file.stat().st_size)), "another build's"),
        (lambda file: (file.unlink(), file.mkdir()), "another build's"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(folder, harm, complaint):
    harm(folder / "net.weights")
    with pytest.raises(WeightsError, match=f"net.weights.*{complaint}"):
        Bundle(folder)
    with pytest.raises(InputError, match=complaint):
        opforge.load(folder)
    assert not ctypes.CDLL(folder / "libnet.so").net_create(1)


def test_the_file_of_a_model_that_differs_in_one_weight_is_refused(forge, built):
    other = parse_model(TEXT, w=(64, 512), b=(512,))
    other.graph.initializer[0].raw_data = bytes(4) + other.graph.initializer[0].raw_data[4:]
    theirs = forge.model(other, weights="file", verify=False)
    assert theirs.manifest.weights_bytes == built.manifest.weights_bytes
    with pytest.raises(WeightsError, match="another build's"):
        Bundle(built.folder, weights=theirs.folder / "net.weights")


def test_weights_in_memory_must_be_whole_and_aligned(built):
    library, content = ctypes.CDLL(built.folder / "libnet.so"), np.fromfile(built.folder / "net.weights", "uint8")
    library.net_create_from_memory.restype, room = ctypes.c_void_p, np.zeros(content.size + 128, "uint8")

    def status(skew, size):
        place, error = room[-room.ctypes.data % 64 + skew :], ctypes.c_int(-1)
        place[: content.size] = content
        context = library.net_create_from_memory(1, place.ctypes, ctypes.c_size_t(size), ctypes.byref(error))
        library.net_destroy(ctypes.c_void_p(context))
        return bool(context), error.value

    assert [status(0, content.size), status(4, content.size), status(0, 64)] == [(True, 0), (False, 7), (False, 7)]


def test_the_client_loads_a_folder_or_a_zip(built, tmp_path):
    write_zip(built.folder, tmp_path / "net.zip")
    for bundle in (built.folder, tmp_path / "net.zip"):
        assert_identical(opforge.load(bundle)(X)[0], built(X))


@needs_cc
def test_a_static_program_looks_beside_itself_or_takes_a_path(built, embedded, tmp_path):
    want = run(build_example(embedded, "libnet.a", "-lm", "-pthread"))
    example = build_example(built, "libnet.a", "-lm", "-pthread")
    assert run(example, cwd="/") == want
    moved = shutil.move(example, tmp_path)
    assert run(moved, built.folder / "net.weights") == want
    alone = subprocess.run(moved, capture_output=True, text=True)
    assert (alone.returncode, alone.stderr) == (1, "net.weights cannot be read\n")
