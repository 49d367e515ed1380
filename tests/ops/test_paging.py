"""A large model's weights stay in a file, and no step keeps its copy of them for the next."""

import errno
import os
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from opforge.errors import InputError
from opforge.loader import Bundle
from opforge.specs import Limits
from ops import paging
from tests.support.building import parse_model, values
from workers.compiler import linker


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(paging, "MIN_PAGED_BYTES", 1)
    monkeypatch.setattr(paging, "MIN_SPILLED_BYTES", 1)


def test_paged_weights_keep_their_values_once_released(tmp_path):
    matrix = values((5, 7))
    weights = {
        "odd": values(3, "int8"),
        "matrix": matrix,
        "same": matrix,
        "transposed": matrix.T,
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), "int64"),
        "text": np.array(["a"], object),
        "filled": np.broadcast_to(np.float32(1), (2**20, 2**20)),
    }
    paged = paging.paged(weights, tmp_path)
    paging.release_memory()
    assert paged.pop("filled") is weights.pop("filled")
    assert paged["same"] is paged["matrix"]
    for name, array in weights.items():
        np.testing.assert_array_equal(paged[name], array, strict=True)
        assert paged[name].flags.aligned


def test_no_copy_of_the_weights_is_left_when_the_linker_starts(forge, monkeypatch):
    weights, x, link, held = values((2000, 2000), "float16"), values((1, 2000)), linker.link, []

    def measured_link(*arguments):
        held.append(tracemalloc.get_traced_memory()[0])
        link(*arguments)

    monkeypatch.setattr(linker, "link", measured_link)
    model = parse_model("net (float[1, 2000] x) => (y) { v = Cast <to = 1> (w) y = MatMul(x, v) }", w=weights)
    tracemalloc.start()
    try:
        built = forge.model(model, verify=False)
    finally:
        tracemalloc.stop()
    # The upload's own bytes are still held by the caller.
    assert held[0] < 1.5 * weights.nbytes
    np.testing.assert_allclose(built(x), x.astype("float64") @ weights, atol=1e-2)


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_exports_of_paged_weights(forge, to):
    weights, x = values((40, 50)), values((1, 40))
    built = forge.model(parse_model("net (float[1, 40] x) => (y) { y = MatMul(x, w) }", w=weights), to=to)
    np.testing.assert_allclose(built(x), x.astype("float64") @ weights, atol=1e-3)


def test_create_maps_the_weights_that_are_prefetched_and_not_a_table_that_is_looked_up(forge):
    table, weights = values((8192, 1024)), values((1024, 2048))
    graph = "net (int64[32] ids) => (y) { x = Gather(table, ids) y = MatMul(x, w) }"
    built = forge.model(parse_model(graph, table=table, w=weights), verify=False)
    with Bundle(built.folder, copy=False):
        regions = Path("/proc/self/smaps").read_text().split(str(built.folder / built.manifest.library))[1:]
    mapped = sum(1024 * int(re.search(r"Rss: +(\d+) kB", region)[1]) for region in regions)
    assert weights.nbytes <= mapped < weights.nbytes + table.nbytes / 2


def test_a_forked_child_and_its_parent_do_not_write_over_each_other(tmp_path):
    held = paging.paged({"w": values(100)}, tmp_path)
    ours, theirs = values(100, seed=1), values(100, seed=2)
    (go, start), (result, end) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            spilled = paging.spilled(theirs)
            os.write(end, b"!")
            os.read(go, 1)
            os.write(end, spilled.tobytes())
        finally:
            os._exit(0)
    os.close(end)
    os.read(result, 1)
    spilled = paging.spilled(ours)
    os.write(start, b"!")
    os.waitpid(child, 0)
    assert (os.read(result, 1000), spilled.tobytes()) == (theirs.tobytes(), ours.tobytes())
    np.testing.assert_array_equal(held["w"], values(100))
    for each in (go, start, result):
        os.close(each)


def test_a_weight_may_be_larger_than_the_limit_on_a_tensor(forge, monkeypatch):
    monkeypatch.setattr(forge.builder, "limits", Limits(max_tensor_bytes=1000))
    weights, x = values((40, 50), "float16"), values((1, 50))
    graph = "net (float[1, 50] x) => (y) { t = Transpose(w) v = Cast <to = 1> (t) y = MatMul(x, v) }"
    built = forge.model(parse_model(graph, w=weights), verify=False)
    np.testing.assert_allclose(built(x), x.astype("float64") @ weights.T, atol=1e-3)
    graph = "net (float[1, 50] x) => (y) { t = Concat <axis = 0> (w, w) y = Add(x, t) }"
    with pytest.raises(InputError, match=r'tensor "t".*the limit is 1000'):
        forge.model(parse_model(graph, w=(4, 50)))


def test_a_full_disk_is_not_blamed_on_the_node_that_was_folded(forge, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr("workers.compiler.lowering.nodes.spilled", fail)
    model = parse_model("net (float[1, 50] x) => (y) { v = Neg(w) y = MatMul(x, v) }", w=(50, 40))
    with pytest.raises(OSError, match="full"):
        forge.model(model)
